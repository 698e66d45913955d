"""Sends a packed weight's calls to the GPU kernels, each tuned for its shape and checked on its first use."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from qbench_kernels.gpu import trust, tuning
from qbench_kernels.gpu.decoding.operands import Operands
from qbench_kernels.gpu.launch import BoundProducts, aligned
from qbench_kernels.gpu.products import checks
from qbench_kernels.gpu.products.checks import Product, Sample
from qbench_kernels.gpu.products.decode import decode
from qbench_kernels.gpu.products.variants import special, variants
from qbench_kernels.layouts import Layout

# Larger batches fill the GPU with any tile, and share one choice.
_MOST_TUNED_TOKENS = 2048
_TRITON, _REFERENCE = "triton", "torch reference"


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
