"""The ways to launch a product that are worth timing for a shape."""

import functools

import torch

from qbench_kernels.gpu.checks import Product
from qbench_kernels.gpu.matmul import matmul
from qbench_kernels.gpu.matvec import matvec
from qbench_kernels.gpu.operands import Operands


def variants(weight: Operands, tokens: int, dtype: torch.dtype) -> dict[str, Product]:
    """By name. `tokens` is a power of two. The first suits any GPU, and runs where nothing can be timed."""
    found = [functools.partial(matvec, rows=8, warps=1)] if tokens <= 4 else []
    if tokens > 2:
        found.append(functools.partial(matmul, rows=64, tokens=min(max(tokens, 16), 64), warps=4, stages=2, parts=2))
    return {f"{call.func.__name__} {call.keywords}": call for call in found}
