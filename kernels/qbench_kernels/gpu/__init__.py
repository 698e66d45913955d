"""The GPU kernels. Importing this module imports neither Triton nor torch."""

import functools
import importlib.util
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

# The first with bfloat16 tensor cores.
_OLDEST_CAPABILITY = (8, 0)

_interpreted = False


def serves(device: "torch.device") -> bool:
    """Whether tensors on `device` go to the Triton kernels."""
    return _runs_triton(device) if device.type == "cuda" else _interpreted and device.type == "cpu"


@functools.cache
def _runs_triton(device: "torch.device") -> bool:
    import torch

    return (
        torch.version.hip is None
        and torch.cuda.get_device_capability(device) >= _OLDEST_CAPABILITY
        and importlib.util.find_spec("triton") is not None
    )


@contextmanager
def interpreting() -> Iterator[None]:
    """For tests: CPU tensors go to the Triton kernels too. TRITON_INTERPRET=1 must be set before Triton's import."""
    global _interpreted
    previous, _interpreted = _interpreted, True
    try:
        yield
    finally:
        _interpreted = previous
