"""Sends a packed weight's calls to the GPU kernels, each tuned for its shape and checked on its first use."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from qbench_kernels.gpu import trust, tuning
from qbench_kernels.gpu.decoding.operands import Operands
from qbench_kernels.gpu.launch import BoundProducts, aligned, hardware
from qbench_kernels.gpu.products import checks
from qbench_kernels.gpu.products.checks import Product, Sample
from qbench_kernels.gpu.products.decode import decode, through_cublas
from qbench_kernels.gpu.products.few_tokens import few_tokens, plan
from qbench_kernels.gpu.products.matmul import matmul
from qbench_kernels.gpu.products.matvec import matvec
from qbench_kernels.layouts import Layout

# From here cuBLAS wins. This is a rule, and not timed, so that peak memory repeats from run to run.
_FEWEST_FOR_CUBLAS = 512
# At this size a model waits for the host, so a product is two launches with no tensor map, though others run faster.
_SHORT_PROMPT = 256
_LARGEST_DECODED = 1 << 28  # weights
# Larger batches fill the GPU with any tile, and share one choice.
_MOST_TUNED_TOKENS = 2048
_TRITON, _REFERENCE = "triton", "torch reference"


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


class GpuWeight:
    """Its methods return None where the references must run instead. The planes are contiguous and not empty."""

    def __init__(self, layout: Layout, planes: Mapping[str, Tensor], cols: int) -> None:
        self._planes = planes
        self._weight = weight = Operands(layout, planes, cols)
        self._name = f"{layout.kind} (block {layout.block}, {weight.rows} x {cols}, aligned to {weight.align})"
        self._products: dict[tuple[int, torch.dtype, torch.dtype | None], Product] = {}
        self._served: set[str] = set()
        self.bound = BoundProducts(weight.device)
        # W8A8's products would hold copies of planes that are not aligned, and miss later writes.
        self.bound_w8a8 = BoundProducts(weight.device) if weight.align else None

    def path(self) -> str:
        """What has run so far, or else what is to run."""
        return " and ".join(sorted(self._served, key=lambda name: (name == _REFERENCE, name))) or _TRITON

    def decode(self, dtype: torch.dtype, indices: Tensor | None = None) -> Tensor | None:
        """All rows, or those at contiguous int64 `indices` [n]."""
        by_index = indices is not None
        kernel = f"{'looking up' if by_index else 'decoding'} {self._name} as {dtype}"
        with torch.cuda.device_of(self._planes["data"]):
            check = functools.partial(checks.decodes, self._weight, dtype=dtype, by_index=by_index)
            served = self._trusted(kernel, check)
            self._served.add(_TRITON if served else _REFERENCE)
            return decode(self._weight, dtype, indices) if served else None

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """x: [..., cols], not empty."""
        x, bias = aligned(x), None if bias is None else aligned(bias)
        with torch.cuda.device_of(x):
            bound = self.bound.find(x, bias)
            if bound is None:
                flat = x.view(-1, self._weight.cols)
                tokens = min(1 << (len(flat) - 1).bit_length(), _MOST_TUNED_TOKENS)
                case = tokens, x.dtype, None if bias is None else bias.dtype
                product = self._products.get(case) or self._choose(flat, bias, tokens)
                if product is None:
                    return None
                self._products[case] = product
                bound = self.bound.keep(x, bias, product(self._weight, x.shape))
            return bound(x, bias)

    def _choose(self, x: Tensor, bias: Tensor | None, tokens: int) -> Product | None:
        weight, offered = self._weight, variants(self._weight, tokens, x.dtype)
        case = f"{self._name} times {tokens} tokens of {x.dtype}{'' if bias is None else f' plus {bias.dtype}'}"
        first, other = next(iter(offered)), special(weight, tokens, x.dtype, None if bias is None else bias.dtype)

        def trusted(name: str, product: Product) -> bool:
            return self._trusted(
                f"{case} by {name}", functools.partial(checks.multiplies, product, weight, x=x, bias=bias)
            )

        if other and trusted(other.path, other.product):
            if other.wins:
                self._served.add(other.path)
                return other.product
            offered[other.path] = other.product
        # If Triton cannot compile here at all, the check finds that out and warns, where timing would raise.
        if not trusted(first, offered[first]):
            self._served.add(_REFERENCE)
            return None
        calls = {name: functools.partial(product(weight, x.shape), x, bias) for name, product in offered.items()}
        fastest = tuning.best(case, x.device, calls)
        self._served.add(fastest if other and fastest == other.path else _TRITON)
        return offered[fastest if trusted(fastest, offered[fastest]) else first]

    def _trusted(self, kernel: str, check: Callable[[Sample], bool | None]) -> bool:
        weight = self._weight
        return trust.trusted(kernel, weight.device, lambda: check(Sample(weight.layout, self._planes, weight.cols)))
