"""Compares a kernel with the torch reference, on a few rows of the very weight that it is about to serve."""

from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from qbench_kernels.gpu.decoding.operands import Operands
from qbench_kernels.gpu.launch import Bound
from qbench_kernels.gpu.products.decode import decode
from qbench_kernels.layouts import Layout
from qbench_kernels.reference import decode as reference

# It prepares the product of a weight and inputs of one shape.
Product = Callable[[Operands, torch.Size], Bound]

# Primes, so that evenly spread picks fall on every place in a tile.
_ROWS, _TOKENS = 37, 13
_MOST_TOKENS = 300


class Sample:
    """Evenly spread rows of a weight, with the first and the last, and their float32 values on the CPU."""

    def __init__(self, layout: Layout, planes: Mapping[str, Tensor], cols: int) -> None:
        self.indices = _spread(len(planes["data"]), _ROWS)
        self.planes = layout.take_rows(planes, self.indices.to(planes["data"].device))
        self.values = reference.decode(layout, {name: plane.cpu() for name, plane in self.planes.items()}, cols)


def decodes(weight: Operands, sample: Sample, dtype: torch.dtype, *, by_index: bool) -> bool | None:
    """Here and below, None means that these rows could not show a fault: zeros would pass any kernel."""
    if not sample.values.nan_to_num(0, 0, 0).any():
        return None
    if by_index:
        found = decode(weight, dtype, sample.indices.to(weight.device))
    else:
        found = decode(Operands(weight.layout, sample.planes, weight.cols), dtype)
    return torch.allclose(found.cpu(), sample.values.to(dtype), rtol=0, atol=0, equal_nan=True)


def multiplies(product: Product, weight: Operands, sample: Sample, x: Tensor, bias: Tensor | None) -> bool | None:
    """Random tokens and a random bias stand in for the caller's, whose values may show nothing."""
    generator, limits = torch.Generator("cpu").manual_seed(0), torch.finfo(x.dtype)
    norms = sample.values.double().norm(dim=1)
    rows = (norms > 0) & (norms < limits.max / 16)
    if not rows.any():
        return None
    indices, size, tokens = sample.indices[rows], norms[rows], _spread(min(len(x), _MOST_TOKENS), _TOKENS)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")

    inputs = normal(min(len(x), _MOST_TOKENS), weight.cols).to(x.dtype)
    expected = inputs[tokens].double() @ sample.values[rows].double().T
    if bias is not None:
        offsets = (normal(weight.rows) * min(float(size.min()), 1.0)).to(bias.dtype)
        expected, bias = expected + offsets[indices], offsets.to(bias.device)
    found = product(weight, inputs.shape)(inputs.to(x.device), bias)[tokens.to(x.device)].cpu()[:, indices]
    # A row's norm is the standard deviation of its results. Subnormal weights are rounded to a fixed step.
    allowed = max(1e-3, 5 * limits.eps) * size + 4 * limits.smallest_normal * limits.eps * weight.cols**0.5
    # A token that points along a row gives a result far above that, which is rounded by its own size.
    return bool(((found - expected).abs() <= allowed + limits.eps * expected.abs()).all())


def _spread(count: int, most: int) -> Tensor:
    picks = min(count, most)
    return torch.arange(picks, device="cpu") * (count - 1) // max(picks - 1, 1)
