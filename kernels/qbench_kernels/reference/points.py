"""Rounding to a codebook with error feedback, in plain torch: the twin of point_rounding.cpp in the core.

It measures the distance to every point. The core sums in another order, so the two can part at a near tie.
"""

import torch
from torch import Tensor

from qbench_kernels.ggml import codebooks
from qbench_kernels.ggml.codebook_types import CodebookType, Signs


def round_to_points(
    type: CodebookType, weights: Tensor, targets: Tensor, feedback: Tensor, pivots: Tensor, units: Tensor
) -> tuple[Tensor, ...]:
    """The fields of `points.Rounded`."""
    book = torch.tensor(codebooks.grid(type.kind), dtype=torch.float32, device=weights.device) * type.gain
    group = 8 if type.signs == Signs.EVEN else type.width
    groups = torch.arange(type.size, device=weights.device) // group
    errors, chosen = weights.clone(), []
    for first, unit in zip(range(0, len(weights), type.size), units, strict=True):
        own = slice(first, first + type.size)
        aims, within = targets[own] + feedback[own, :first] @ errors[:first], feedback[own, own]
        costs = pivots[own] @ (within.square() * (groups[:, None] == groups))
        trials = []
        for scale in (torch.full_like(unit, trial) for trial in range(type.top_scale + 1)):
            for minus in range(1 + (type.signs == Signs.SHIFT_OF_SUB_BLOCK)):
                misses, codes = weights[own].clone(), []
                for at in range(0, type.size, group):
                    part = slice(at, at + group)
                    carried = aims[part] - misses[part] + within[part, :at] @ misses[:at]
                    ideal = misses[part] + torch.linalg.solve_triangular(within[part, part], carried, upper=False)
                    values, *found = _nearest(type, book, ideal.T, costs[part], unit * (2 * scale + 1), minus)
                    misses[part] -= values.T
                    codes.append(found)
                loss = pivots[own] @ (aims - weights[own] + within @ misses).square()
                points, signs = (torch.cat(field, 1).T for field in zip(*codes, strict=True))
                trials.append((loss[None], misses, scale[None], points, signs))
        losses, *fields = map(torch.stack, zip(*trials, strict=True))
        errors[own], *kept = (field.take_along_dim(losses.argmin(0)[None], 0)[0] for field in fields)
        chosen.append(kept)
    return errors, *(torch.cat(field).int() for field in zip(*chosen, strict=True))


def _nearest(type: CodebookType, book: Tensor, x: Tensor, costs: Tensor, step: Tensor, minus: int) -> list[Tensor]:
    """For a group [rows, n]: its values, and the points and signs [rows, n / width]."""
    if type.shifts:
        both = torch.cat([book + codebooks.IQ1_SHIFT, book - codebooks.IQ1_SHIFT])
        first, stop = (0, 2) if type.signs == Signs.SHIFT_OF_GROUP else (minus, minus + 1)
        offered = both[first * len(book) : stop * len(book)]
        distances = step[:, None] * (offered.square() @ costs) - 2 * (x * costs) @ offered.T
        best = distances.argmin(1, keepdim=True) + first * len(book)
        return [both[best[:, 0]] * step[:, None], best % len(book), best // len(book)]

    x, costs = x.reshape(len(x), -1, type.width), costs.view(-1, type.width)
    pulls, minuses = x.abs() * costs, x < 0
    distances = step[:, None, None] * (costs @ book.square().T) - 2 * pulls @ book.T
    least, best = distances.min(2)
    if type.signs == Signs.EVEN:  # where the minuses are odd, the weight that loses least takes the wrong sign
        penalties, places = (4 * pulls[:, :, None] * book).min(3)
        least_flipped, flipped = (distances + penalties).min(2)
        halves = torch.arange(x.shape[1], device=x.device)
        flips = (halves == (least_flipped - least).argmin(1, keepdim=True)) & (minuses.sum((1, 2))[:, None] % 2 == 1)
        best = torch.where(flips, flipped, best)
        minuses ^= flips[..., None] & (places.gather(2, best[..., None]) == torch.arange(type.width, device=x.device))
    values = torch.where(minuses, -book[best], book[best]).flatten(1) * step[:, None]
    return [values, best, (minuses.int() << torch.arange(type.width, device=x.device)).sum(2)]
