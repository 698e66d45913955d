"""An estimate of the KL that rounding will add, which is quick to compute and has gradients.

Rounding adds noise whose variance goes with the square of the largest magnitude in each block. A weight's noise counts
by its row's cost, and by what the rounder leaves of its column's input. An activation's counts by its column's weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.methods.packing import tidy_scales
from qbench_quantizers.methods.rotating.changes import by_head

BLOCK = 32  # of most formats. What suits it suits the others
_DAMP = 0.01


@dataclass(frozen=True)
class Rounding:
    """What the estimate needs to know of a scheme."""

    feeds_back: bool  # whether later columns make up for a column's error, as in GPTQ
    activations: float  # an activation's noise beside a weight's, in blocks of equal size. 0 if they stay float
    activation_block: int | None  # None: one scale for a token


@dataclass(frozen=True)
class Product:
    """An input, and the rows that multiply it."""

    rounding: Rounding
    weight: Tensor  # [rows, in], each row times the root of its cost
    hessian: Sequence[Tensor]  # the blocks on its diagonal
    samples: Tensor | None  # [tokens, in]

    def scaled(self, scales: Tensor) -> "Product":
        """With the weight's columns multiplied by `scales`, and the input's divided."""
        parts = scales.split([len(band) for band in self.hessian])
        hessian = [band / part.outer(part) for band, part in zip(self.hessian, parts, strict=True)]
        samples = None if self.samples is None else self.samples / scales
        return replace(self, weight=self.weight * scales, hessian=hessian, samples=samples)

    def mapped(self, maps: Tensor) -> "Product":
        """With each head of the input multiplied by its matrix, as `by_head` does."""
        [hessian], inverse = self.hessian, torch.linalg.inv(maps).mT
        samples = None if self.samples is None else by_head(maps, self.samples)
        hessian = by_head(maps, by_head(maps, hessian).T)
        return replace(self, weight=by_head(inverse, self.weight), hessian=[hessian], samples=samples)

    def remaining(self) -> Tensor:
        """For each column, the mean square of what the columns that are rounded later cannot predict of its input."""
        if not self.rounding.feeds_back:
            return torch.cat([band.diagonal() for band in self.hessian])
        damp = _DAMP * float(torch.cat([band.diagonal() for band in self.hessian]).mean())
        return torch.cat([_pivots(band, damp) for band in self.hessian])

    def cost(self) -> float:
        return float(product_cost(self.rounding, self.weight, self.remaining(), self.samples))

    def best_scales(self) -> tuple[Tensor, float]:
        """Column scales, and the cost under them. Each candidate evens out the noise that a column makes and feels."""
        remaining, sizes = self.remaining(), self.weight.square().sum(0)
        candidates = [tidy_scales((remaining / sizes) ** 0.25)]
        if self.samples is not None:
            smooth = tidy_scales((self.samples.square().amax(0) / sizes) ** 0.25)
            candidates += [smooth, (smooth * candidates[0]).sqrt()]
        plain = torch.ones_like(sizes), float(product_cost(self.rounding, self.weight, remaining, self.samples))
        return min([plain, *((one, self.scaled(one).cost()) for one in candidates)], key=lambda pair: pair[1])


@dataclass(frozen=True)
class Source:
    """The rows that make a space's values, head by head."""

    weight: Tensor  # [heads * size, in]
    remaining: Tensor  # [in], as `Product.remaining` gives it
    curvature: Tensor  # [heads, size, size]

    def mapped(self, maps: Tensor, inverse: Tensor) -> "Source":
        return Source(by_head(maps, self.weight.T).T, self.remaining, inverse @ self.curvature @ inverse.mT)

    def cost(self) -> Tensor:
        costs = self.curvature.diagonal(dim1=1, dim2=2).flatten()
        return costs @ (squared_peaks(self.weight, BLOCK) @ _blocks(self.remaining, BLOCK).sum(-1))


def product_cost(rounding: Rounding, weight: Tensor, remaining: Tensor, samples: Tensor | None) -> Tensor:
    cost = squared_peaks(weight, BLOCK).sum(0) @ _blocks(remaining, BLOCK).sum(-1)
    if samples is None:
        return cost
    block = rounding.activation_block or samples.shape[1]
    felt = _blocks(weight.square().sum(0), block).sum(-1)
    return cost + rounding.activations * (squared_peaks(samples, block).mean(0) @ felt)


class _SquaredPeaks(torch.autograd.Function):
    """The largest square in each block. Its gradient is spread over the values near that, as an 8-norm's is."""

    @staticmethod
    def forward(context: Any, blocks: Tensor) -> Tensor:
        peaks = blocks.abs().amax(-1)
        context.save_for_backward(blocks, peaks)
        return peaks.square()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        blocks, peaks = context.saved_tensors
        shares = (blocks / peaks.clamp(min=1e-30)[..., None]).square_()
        cubes = shares * shares
        cubes *= shares
        totals = (cubes * shares).sum(-1).clamp_(min=1)
        spread: Tensor = cubes.mul_(blocks).mul_((2 * gradient / totals)[..., None])
        return spread


def squared_peaks(values: Tensor, block: int) -> Tensor:
    peaks: Tensor = _SquaredPeaks.apply(_blocks(values, block))  # type: ignore[no-untyped-call]
    return peaks


def _blocks(values: Tensor, block: int) -> Tensor:
    missing = -values.shape[-1] % block
    return torch.unflatten(nn.functional.pad(values, (0, missing)) if missing else values.contiguous(), -1, (-1, block))


def _pivots(hessian: Tensor, damp: float) -> Tensor:
    order = hessian.diagonal().argsort(stable=True)  # the reverse of GPTQ's
    matrix = hessian.index_select(0, order).index_select(1, order)
    matrix.diagonal().add_(damp)
    lower, failed = torch.linalg.cholesky_ex(matrix)
    pivots = matrix.diagonal() if failed else lower.diagonal().square()
    return torch.empty_like(pivots).index_copy_(0, order, pivots)
