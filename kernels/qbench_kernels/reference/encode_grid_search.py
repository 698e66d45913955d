"""The search of the IQ2 and IQ3 types in plain torch: the twin of grid_search.h and grid_points.h in the core.

As in encode_search, dimension 0 runs over the elements of a sub-block, and the others are independent lanes.
"""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qbench_kernels.ggml.grid_lattice import INDEX_SHIFT, SHELL_SHIFT, Lattice
from qbench_kernels.reference.encode_search import divide, fit_unsigned, nearest, positive_peak, root, total

FLOAT_MAX = torch.finfo(torch.float32).max


class Search(NamedTuple):
    """How a type fits one sub-block. `GridBlock` in grid_blocks.h explains the fields."""

    reach: int
    stride: float
    negligible: float
    even_signs: bool
    revisit: Literal["all", "stand-ins", "all if any stand-in"] = "stand-ins"
    fits_span: bool = False


class SubBlocks(NamedTuple):
    scale: Tensor
    blank: Tensor
    indices: Tensor
    """[point, lane...]"""
    minus: Tensor
    """[element, lane...]"""


def odd_level(x: Tensor, levels: int) -> Tensor:
    """Which of the first `levels` odd numbers is nearest. Devices differ in a NaN's bits, which x86 rounds to 0."""
    return nearest(0.5 * (x.nan_to_num(0, 0, 0) - 1)).clamp(0, levels - 1).int()


class Points:
    """A lattice's tables on a device. Its points are held as their candidates, [point, lane...]."""

    def __init__(self, lattice: Lattice, device: torch.device) -> None:
        self.size, self.levels, self.bits = lattice.size, lattice.levels, lattice.bits
        self.starts, self.counts = torch.tensor(lattice.lists, device=device).long().T
        self.candidates = torch.tensor(lattice.candidates, device=device)

    def magnitudes(self, points: Tensor) -> Tensor:
        levels = torch.stack([self._level(points, i) for i in range(self.size)], dim=1)
        return (2 * levels + 1).flatten(0, 1).float()

    def snap(self, x: Tensor, weights: Tensor, gain: Tensor, scale: Tensor) -> Tensor:
        """Rounds gain * x to the lattice, then takes the candidate that lies nearest to x once it is scaled."""
        x, weights = (torch.unflatten(values, 0, (-1, self.size)).transpose(0, 1) for values in (x, weights))
        digits = odd_level(gain * x, self.levels).flatten(1)
        numbers = torch.stack([digit * self.levels**i for i, digit in enumerate(digits)]).sum(0)

        # Lists differ in length, so all are laid end to end, and `owners` says whose each candidate is.
        counts = self.counts[numbers]
        owners = torch.repeat_interleave(counts)
        shifts = self.starts[numbers] - (counts.cumsum(0) - counts)
        candidates = self.candidates[shifts[owners] + torch.arange(len(owners), device=x.device)]

        odd_numbers = torch.arange(1, 2 * self.levels, 2, dtype=torch.float32, device=x.device)
        misses = scale[..., None] * odd_numbers - x[..., None]
        tables = (weights[..., None] * misses * misses).flatten(1)
        errors, rows = torch.zeros_like(owners, dtype=torch.float32), (owners * self.levels).int()
        for i, table in enumerate(tables):
            errors += table.index_select(0, rows + self._level(candidates, i))
        errors = errors.nan_to_num(FLOAT_MAX)

        def least(values: Tensor) -> Tensor:
            return values.new_zeros(len(counts)).scatter_reduce(0, owners, values, "amin", include_self=False)

        return least(candidates.masked_fill(errors > least(errors)[owners], 2**31 - 1)).view(x.shape[1:])

    def _level(self, candidates: Tensor, coordinate: int) -> Tensor:
        return (candidates >> self.bits * coordinate) & ((1 << self.bits) - 1)


def _even_minuses(x: Tensor, weights: Tensor) -> Tensor:
    """Where only an even number of eight signs can be minus, the value that matters least takes the wrong one."""
    minus, costs = (torch.unflatten(values, 0, (-1, 8)) for values in (x < 0, weights * x * x))
    is_least = costs == costs.amin(1, keepdim=True)
    cheapest = is_least & (is_least.cumsum(1) == 1)
    return (minus ^ (cheapest & (minus.sum(1, keepdim=True) % 2 == 1))).flatten(0, 1)


def fit_sub_blocks(x: Tensor, weights: Tensor, points: Points, search: Search) -> SubBlocks:
    """x ~ scale * sign * magnitude, with the magnitudes from the codebook."""
    minus = _even_minuses(x, weights) if search.even_signs else x < 0
    sizes, snap_weights, top = torch.where(minus, -x, x), root(weights), 2 * points.levels - 1

    def project(found: Tensor) -> tuple[Tensor, Tensor]:
        magnitudes = points.magnitudes(found)
        return total(weights * sizes * magnitudes), total(weights * magnitudes * magnitudes)

    span = positive_peak(sizes)
    blank, scale = (span < search.negligible) | (span == 0), divide(span, top)
    if search.fits_span:
        scale = fit_unsigned(sizes, weights, points.levels + 1).scale
        span = scale * points.levels
        blank |= span <= 0

    best = torch.zeros_like(x[:: points.size], dtype=torch.int32)
    merit, helped = torch.zeros_like(scale), torch.zeros_like(blank)
    trials = torch.arange(-search.reach, search.reach + 1, dtype=torch.float32, device="cpu")
    for stretch in (top + trials * search.stride).tolist():
        gain = divide(stretch, span)
        found = points.snap(sizes, snap_weights, gain, divide(1, gain))
        cross, square = project(found)
        better = (square > 0) & (cross * cross > merit * square)
        best, scale = torch.where(better, found, best), torch.where(better, cross / square, scale)
        merit, helped = torch.where(better, scale * cross, merit), helped | better

    stand_ins = best >> SHELL_SHIFT > 0
    wanted = {
        "all": torch.ones_like(stand_ins),
        "stand-ins": stand_ins,
        "all if any stand-in": (stand_ins.any(0) | ~helped).expand_as(best),
    }[search.revisit] & (scale > 0)
    best = torch.where(wanted, points.snap(sizes, snap_weights, divide(1, scale), scale), best)
    cross, square = project(best)
    scale = torch.where(wanted.any(0) & (square > 0), cross / square, scale)

    # A value that gave up its sign can outweigh the rest. Scales are stored without one.
    indices = (best >> INDEX_SHIFT) & (2 ** (SHELL_SHIFT - INDEX_SHIFT) - 1)
    minus = (minus ^ (scale < 0)) & ~blank
    return SubBlocks(scale.abs().masked_fill(blank, 0), blank, indices.masked_fill(blank, 0), minus)
