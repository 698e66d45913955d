"""Rounds a strip of columns with error feedback, under several candidate scales, and keeps the best for each row.

A value is level * step - drop. The loss of a candidate is the sum of pivot * (moved target - value)², where a target
is moved by shares of the errors of the columns before it, and of the rows before it in its band of rows.
"""

from typing import NamedTuple

import torch
from torch import Tensor

WIDEST_STRIP = 256


class Levels(NamedTuple):
    """Whole numbers from `lowest` to `highest`; or a small float's values; or the 16 of a table."""

    lowest: float
    highest: float
    least_gap: float = 1.0
    relative_gap: float = 0.0  # of a small float: the gap between its values from 1 to 2
    table: Tensor | None = None

    def nearest(self, x: Tensor) -> Tensor:
        if self.table is not None:
            table = self.table.to(x)
            return table[torch.bucketize(x, (table[1:] + table[:-1]) / 2)]
        x = x.nan_to_num(self.lowest).clamp(self.lowest, self.highest)
        powers = (x.view(torch.int32) & 0x7F800000).view(torch.float32)
        gaps = (powers * self.relative_gap).clamp(min=self.least_gap)
        return (x / gaps).round() * gaps + 0.0


def round_strip(
    levels: Levels, targets: Tensor, steps: Tensor, drops: Tensor, across: Tensor, pivots: Tensor, down: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The levels [rows, size] of `targets`, and each row's choice among `steps` and `drops` [rows, 1, candidates].

    Those may instead be [rows, size, 1], where they are settled and differ by column.
    `across[column, earlier]` and `down[row, earlier row's place in the band]` are the shares.
    """
    if down is None:
        return _round_rows(levels, targets, steps, drops, across, pivots)
    band = down.shape[1]
    found, chosen = torch.empty_like(targets), targets.new_empty(len(targets), dtype=torch.int64)
    errors = targets.new_zeros(-(-len(targets) // band), band, targets.shape[1])
    for place in range(min(band, len(targets))):
        rows = slice(place, None, band)
        count = len(targets[rows])
        moved = targets[rows] + (down[rows, None, :place] @ errors[:count, :place])[:, 0]
        found[rows], chosen[rows] = _round_rows(levels, moved, steps[rows], drops[rows], across, pivots)
        step, drop = (picked(part[rows], chosen[rows]) for part in (steps, drops))
        errors[:count, place] = targets[rows] - (found[rows] * step - drop)
    return found, chosen


def picked(candidates: Tensor, chosen: Tensor) -> Tensor:
    """Each row's chosen step or drop, [rows, 1] or [rows, size]."""
    return candidates.take_along_dim(chosen[:, None, None], 2)[..., 0]


def _round_rows(
    levels: Levels, targets: Tensor, steps: Tensor, drops: Tensor, across: Tensor, pivots: Tensor
) -> tuple[Tensor, Tensor]:
    gains, losses = torch.where(steps.abs() > 2.0**-126, steps.reciprocal(), 0), torch.zeros_like(steps[:, 0])
    moved = targets.T[:, :, None].repeat(1, 1, steps.shape[2])  # [size, rows, candidates]; levels, once rounded
    for column, pivot in enumerate(pivots):
        step, drop, gain = (part[:, column % steps.shape[1]] for part in (steps, drops, gains))
        level = levels.nearest((moved[column] + drop) * gain)
        value = level * step - drop
        losses += (moved[column] - value).square() * pivot
        moved[column + 1 :] += (targets[:, column, None] - value) * across[column + 1 :, column, None, None]
        moved[column] = level
    chosen = losses.argmin(1)
    return moved[:, torch.arange(len(targets), device=targets.device), chosen].T.contiguous(), chosen
