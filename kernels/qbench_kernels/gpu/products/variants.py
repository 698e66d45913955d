"""The ways to compute a product: those that are known to win at a size, and the Triton variants that are timed."""

import functools
from typing import Any, NamedTuple

import torch
import triton

from qbench_kernels.gpu.decoding.operands import Operands
from qbench_kernels.gpu.launch import hardware
from qbench_kernels.gpu.products.checks import Product
from qbench_kernels.gpu.products.decode import through_cublas
from qbench_kernels.gpu.products.few_tokens import few_tokens
from qbench_kernels.gpu.products.few_tokens_plan import plan
from qbench_kernels.gpu.products.matmul import matmul
from qbench_kernels.gpu.products.matvec import matvec

# From here cuBLAS wins. This is a rule, and not timed, so that peak memory repeats from run to run.
_FEWEST_FOR_CUBLAS = 512
# At this size a model waits for the host, so a product is two launches with no tensor map, though others run faster.
_SHORT_PROMPT = 256
_LARGEST_DECODED = 1 << 28  # weights


class Special(NamedTuple):
    """A product other than the Triton variants."""

    path: str  # as reports name it
    product: Product
    wins: bool  # whether it is known to, and need not be timed


def special(weight: Operands, tokens: int, dtype: torch.dtype, bias: torch.dtype | None) -> Special | None:
    """`tokens` is a power of two."""
    if weight.device.type != "cuda" or dtype == torch.float32 or bias not in (None, dtype):
        return None
    gpu = hardware(weight.device)
    if found := plan(weight, tokens, dtype, gpu):
        # Large clusters leave multiprocessors idle, and with one token Triton may then be the faster.
        wins = gpu.major == 9 and (tokens > 1 or found.parts <= 4)
        return Special("cuda", functools.partial(few_tokens, found=found, dtype=dtype), wins)
    if tokens >= _FEWEST_FOR_CUBLAS and weight.rows * weight.cols <= _LARGEST_DECODED:
        return Special("triton decode + cublas", through_cublas, True)
    return None


def variants(weight: Operands, tokens: int, dtype: torch.dtype) -> dict[str, Product]:
    """By name. `tokens` is a power of two. The first suits any GPU, and runs where nothing can be timed."""
    found, gpu = [], hardware(weight.device)
    if tokens <= 4:
        found += [functools.partial(matvec, rows=rows, warps=warps) for rows, warps in ((8, 1), (4, 4), (4, 2), (4, 1))]
    for tile in _tiles(tokens, dtype, hopper=gpu.major == 9) if tokens > 2 else ():
        programs = triton.cdiv(weight.rows, tile["rows"]) * triton.cdiv(tokens, tile["tokens"])
        most = 1 if tokens == _SHORT_PROMPT else min(weight.cols // 512, 16)
        # Small tiles share a multiprocessor. Splitting the columns gives each of them work.
        for wanted in (4, 2) if tile["tokens"] <= 64 else (2, 1):
            parts = max(1, min(gpu.processors * wanted // programs, most))
            found.append(functools.partial(matmul, **tile, parts=parts))
    return {f"{call.func.__name__} {call.keywords}": call for call in found}


def _tiles(tokens: int, dtype: torch.dtype, *, hopper: bool) -> list[dict[str, Any]]:
    if dtype == torch.float32:
        return [{"rows": 64, "tokens": min(max(tokens, 16), 32), "warps": 4, "stages": 2}]
    tiles = [{"rows": 64, "tokens": min(max(tokens, 16), 64), "warps": 4, "stages": 2}]
    if tokens >= 128:
        tiles.append({"rows": 128, "tokens": 128, "warps": 8, "stages": 2})
    if hopper:
        heights = (128, 256) if tokens == _SHORT_PROMPT else (min(max(tokens, 16), 256),)
        deep = {"stages": 3, "tma": tokens >= 64 and tokens != _SHORT_PROMPT}
        tiles += [{"rows": rows, "tokens": n, "warps": rows // 16, **deep} for rows in (64, 128) for n in heights]
    return tiles
