"""Sends a packed weight's calls to the Triton kernels, each tuned for its shape and checked on its first use."""

import functools
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from qbench_kernels.gpu import checks, trust, tuning
from qbench_kernels.gpu.checks import Product, Sample
from qbench_kernels.gpu.decode import decode
from qbench_kernels.gpu.operands import Operands
from qbench_kernels.gpu.variants import variants
from qbench_kernels.layouts import Layout

# Larger batches fill the GPU with any tile, and share one choice.
_MOST_TUNED_TOKENS = 2048


class GpuWeight:
    """Its methods return None where the references must run instead. The planes are contiguous and not empty."""

    def __init__(self, layout: Layout, planes: Mapping[str, Tensor], cols: int) -> None:
        self._planes = planes
        self._weight = weight = Operands(layout, planes, cols)
        self._name = f"{layout.kind} (block {layout.block}, {weight.rows} x {cols}, aligned to {weight.align})"
        self._products: dict[tuple[int, torch.dtype, torch.dtype | None], Product] = {}
        self._served: set[bool] = set()

    def path(self) -> str:
        """What has run so far, or else what is to run."""
        names = [name for served, name in ((True, "triton"), (False, "torch reference")) if served in self._served]
        return " and ".join(names) or "triton"

    def decode(self, dtype: torch.dtype, indices: Tensor | None = None) -> Tensor | None:
        """All rows, or those at contiguous int64 `indices` [n]."""
        by_index = indices is not None
        kernel = f"{'looking up' if by_index else 'decoding'} {self._name} as {dtype}"
        with torch.cuda.device_of(self._planes["data"]):
            check = functools.partial(checks.decodes, self._weight, dtype=dtype, by_index=by_index)
            served = self._trusted(kernel, check)
            self._served.add(served)
            return decode(self._weight, dtype, indices) if served else None

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        """x: [tokens, cols], not empty."""
        x, bias = _aligned(x), None if bias is None else _aligned(bias)
        tokens = min(1 << (len(x) - 1).bit_length(), _MOST_TUNED_TOKENS)
        case = tokens, x.dtype, None if bias is None else bias.dtype
        with torch.cuda.device_of(x):
            product = self._products.get(case) or self._choose(x, bias, tokens)
            if product is None:
                return None
            self._products[case] = product
            return product(self._weight, x, bias)

    def _choose(self, x: Tensor, bias: Tensor | None, tokens: int) -> Product | None:
        weight, offered = self._weight, variants(self._weight, tokens, x.dtype)
        case = f"{self._name} times {tokens} tokens of {x.dtype}{'' if bias is None else f' plus {bias.dtype}'}"

        def trusted(name: str) -> bool:
            check = functools.partial(checks.multiplies, offered[name], weight, x=x, bias=bias)
            return self._trusted(f"{case} by {name}", check)

        # If Triton cannot compile here at all, the check finds that out and warns, where timing would raise.
        first = next(iter(offered))
        if not trusted(first):
            self._served.add(False)
            return None
        self._served.add(True)
        calls = {name: functools.partial(product, weight, x, bias) for name, product in offered.items()}
        fastest = tuning.best(case, x.device, calls)
        return offered[fastest if trusted(fastest) else first]

    def _trusted(self, kernel: str, check: Callable[[Sample], bool | None]) -> bool:
        weight = self._weight
        return trust.trusted(kernel, weight.device, lambda: check(Sample(weight.layout, self._planes, weight.cols)))


def _aligned(tensor: Tensor) -> Tensor:
    """The kernels read 16 bytes at a time."""
    if tensor.is_contiguous() and tensor.data_ptr() % 16 == 0:
        return tensor
    return tensor.clone(memory_format=torch.contiguous_format)
