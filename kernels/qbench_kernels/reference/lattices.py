"""Snaps values to a codebook's points in plain torch: the twin of grid_points.h in the core."""

import torch
from torch import Tensor

from qbench_kernels.ggml.codebooks import INDEX_SHIFT, SHELL_SHIFT, Lattice
from qbench_kernels.reference.encode_search import nearest

FLOAT_MAX = torch.finfo(torch.float32).max


def index_of(candidates: Tensor) -> Tensor:
    return (candidates & (1 << SHELL_SHIFT) - 1) >> INDEX_SHIFT


def is_stand_in(candidates: Tensor) -> Tensor:
    return candidates >> SHELL_SHIFT > 0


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
        odd_numbers = torch.arange(1, 2 * self.levels, 2, dtype=torch.float32, device=x.device)
        return self.nearest(x, weights, odd_level(gain * x, self.levels), scale[..., None] * odd_numbers)

    def nearest(self, x: Tensor, weights: Tensor, digits: Tensor, values: Tensor) -> Tensor:
        """The candidate of the lattice point `digits` that is nearest to x. `values` [..., level] decodes a level."""
        x, weights, digits = (torch.unflatten(one, 0, (-1, self.size)).transpose(0, 1) for one in (x, weights, digits))
        numbers = torch.stack([digit * self.levels**i for i, digit in enumerate(digits.flatten(1))]).sum(0)

        # Lists differ in length, so all are laid end to end, and `owners` says whose each candidate is.
        counts = self.counts[numbers]
        owners = torch.repeat_interleave(counts)
        shifts = self.starts[numbers] - (counts.cumsum(0) - counts)
        candidates = self.candidates[shifts[owners] + torch.arange(len(owners), device=x.device)]

        misses = values - x[..., None]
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
