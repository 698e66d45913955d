"""Packed weights on the device of the GPU tests."""

import importlib.util
import math

import pytest
import torch

from packed_planes import INTEGER_LAYOUTS, LAYOUTS, expected_weights
from qbench_kernels.layouts import GGML_BLOCKS
from qbench_kernels.matmul import BoundWeight
from qbench_kernels.reference.decode import decode

_HAS_GGUF = importlib.util.find_spec("gguf") is not None
_needs_gguf = pytest.mark.skipif(not _HAS_GGUF, reason="the IQ types' tables come from gguf")
EVERY_LAYOUT = [
    pytest.param(spec, marks=[_needs_gguf] * spec.kind.startswith("iq")) for spec in LAYOUTS
] + INTEGER_LAYOUTS


def expected(spec, planes, cols, dtype=torch.float32):
    """Without gguf, the GGML types' weights come from the torch references, which other tests hold to gguf's."""
    if spec.kind in GGML_BLOCKS and not _HAS_GGUF:
        return decode(spec, {name: torch.from_numpy(plane) for name, plane in planes.items()}, cols).to(dtype)
    return torch.tensor(expected_weights(spec, planes, cols)).to(dtype)


def width(spec, least):
    """The first width from `least` on that holds whole blocks and whole units."""
    step = math.lcm(spec.block, 32)
    return -(-least // step) * step


def on_device(spec, planes, cols, device, offset=0):
    """Each plane starts `offset` bytes into its allocation, and bytes that are NaN in most formats follow it."""

    def place(plane):
        room = torch.full((offset + plane.size + 64,), 255, dtype=torch.uint8, device=device)
        return room[offset : offset + plane.size].view(plane.shape).copy_(torch.from_numpy(plane))

    return BoundWeight(spec, {name: place(plane) for name, plane in planes.items()}, cols)


def same_bits(found, expected):
    """Apart from NaN payloads."""
    found = found.cpu()
    same = (found == expected) & (found.signbit() == expected.signbit()) | found.isnan() & expected.isnan()
    return (found.dtype, found.shape) == (expected.dtype, expected.shape) and bool(same.all())
