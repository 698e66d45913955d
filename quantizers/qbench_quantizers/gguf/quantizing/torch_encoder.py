"""Encodes a file's chunks with the torch references, on any device that torch has."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from qbench_kernels.codebooks import GRID_SHAPES
from qbench_kernels.encoding import Floats, require_finite
from qbench_kernels.layouts import layout
from qbench_kernels.reference.encode import encode
from qbench_kernels.reference.encode_grid import encode_grid
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.tensors import ggml_name


class TorchEncoder:
    parallel = False  # torch has threads of its own, and a device has one queue
    chunk_weights = 1 << 23
    bytes_per_weight = 256  # the searches keep dozens of arrays of a chunk's size

    def __init__(self, device: str, threads: int) -> None:
        self._device = torch.device(available(device))
        self._threads = threads
        self.name = f"{self._device} (torch references)"

    def prepare(self, types: Collection[str]) -> None:
        pass

    def encode(self, type: str, weight: Floats, importance: Floats | None) -> NDArray[np.uint8]:
        require_finite(weight)
        torch.set_num_threads(self._threads)
        with within_memory(self._device):
            steering = None if importance is None else torch.tensor(importance, device=self._device)
            rows = torch.tensor(weight, device=self._device)
            if type in GRID_SHAPES:
                blocks, finite = encode_grid(type, rows, steering)
            else:
                planes, finite = encode(layout(type), rows, steering)
                blocks = planes["data"]
        if not finite:
            raise QbenchError(
                f"values are too large for {ggml_name(type)} (the largest weight is {np.abs(weight).max():.3g}): "
                "a stored number would not be finite. Use a type with more range."
            )
        return blocks.contiguous().cpu().numpy()


@contextmanager
def within_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise QbenchError(f"{device} ran out of memory. Lower --mem, or use --device cpu.") from None


def available(device: str) -> str:
    counts = {"cuda": torch.cuda.device_count(), "mps": int(torch.backends.mps.is_available()), "cpu": 1}
    if device == "auto":
        return next(kind for kind, count in counts.items() if count)
    kind, _, index = device.partition(":")
    if int(index or 0) >= counts[kind]:
        found = f"finds {counts[kind] or 'no'} {kind.upper()} device{'s' * (counts[kind] > 1)}"
        raise QbenchError(f"--device {device}: torch {torch.__version__} {found} here. Use --device cpu.")
    return device
