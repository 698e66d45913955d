"""The ways to launch a product that are worth timing for a shape."""

import functools
from typing import Any

import torch
import triton

from qbench_kernels.gpu.checks import Product
from qbench_kernels.gpu.matmul import matmul
from qbench_kernels.gpu.matvec import matvec
from qbench_kernels.gpu.operands import Operands

# Major capability and multiprocessors, where no GPU can be asked: under the interpreter.
_H100 = 9, 132


def variants(weight: Operands, tokens: int, dtype: torch.dtype) -> dict[str, Product]:
    """By name. `tokens` is a power of two. The first suits any GPU, and runs where nothing can be timed."""
    found = []
    if tokens <= 4:
        found += [functools.partial(matvec, rows=rows, warps=warps) for rows, warps in ((8, 1), (4, 4))]
    if tokens > 2:
        major, processors = _hardware(weight.device)
        for tile in _tiles(tokens, dtype, hopper=major == 9):
            programs = triton.cdiv(weight.rows, tile["rows"]) * triton.cdiv(tokens, tile["tokens"])
            # Small tiles share a multiprocessor. Splitting the columns gives each of them work.
            wanted = processors * (4 if tile["tokens"] <= 32 else 1)
            parts = max(1, min(wanted // programs, weight.cols // 512, 16))
            found.append(functools.partial(matmul, **tile, parts=parts))
    return {f"{call.func.__name__} {call.keywords}": call for call in found}


def _tiles(tokens: int, dtype: torch.dtype, *, hopper: bool) -> list[dict[str, Any]]:
    if dtype == torch.float32:
        return [{"rows": 64, "tokens": min(max(tokens, 16), 32), "warps": 4, "stages": 2}]
    tiles = [{"rows": 64, "tokens": min(max(tokens, 16), 64), "warps": 4, "stages": 2}]
    if tokens >= 128:
        tiles.append({"rows": 128, "tokens": 128, "warps": 8, "stages": 2})
    if tokens >= 256 and hopper:
        tiles.append({"rows": 128, "tokens": 256, "warps": 8, "stages": 2, "tma": True})
    return tiles


def _hardware(device: torch.device) -> tuple[int, int]:
    if device.type != "cuda":
        return _H100
    properties = torch.cuda.get_device_properties(device)
    return properties.major, properties.multi_processor_count
