"""IQ1_S and IQ1_M in plain torch: the twin of one_bit_grids.h in the core.

As in encode_search, dimension 0 runs over the elements of a sub-block, and the others are independent lanes.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from qbench_kernels.ggml.codebook_types import CODEBOOK_TYPES, Fields
from qbench_kernels.ggml.codebooks import IQ1_SHIFT
from qbench_kernels.reference.encode_ggml import _emphasis, _sub_blocks
from qbench_kernels.reference.encode_search import divide, positive_peak, total
from qbench_kernels.reference.lattices import FLOAT_MAX, Points, index_of, is_stand_in, odd_level

# kind: (the peak under which a sub-block is not searched, the factor on the unit)
_CONSTANTS = {"iq1_s": (1e-12, 1.125), "iq1_m": (1e-7, 1.1125)}

# The sorted values before `low` take the level -1, and those from `high` take 1. Bits 0 and 1 of `minuses` are the
# shifts' signs, for the even and the odd points. A cut is (low, high, minuses, Σ weight x level, Σ weight level²).
_Cuts = Iterator[tuple[int, int, int, Tensor, Tensor]]


def _shift(minus: Tensor) -> Tensor:
    return torch.where(minus != 0, -IQ1_SHIFT, IQ1_SHIFT)


def _cuts_under_one_shift(x: Tensor, weights: Tensor, sources: Tensor) -> _Cuts:
    sums = [x.new_zeros(2, *x.shape[1:])]
    for terms in torch.stack([weights * x, weights], 1):
        sums.append(sums[-1] + terms)
    running = torch.stack(sums)
    for low in range(len(running)):
        parts = torch.stack(
            torch.broadcast_tensors(running[low], running[low:] - running[low], sums[-1] - running[low:])
        )
        by_sign = []
        for shift in (IQ1_SHIFT, -IQ1_SHIFT):
            levels = x.new_tensor([shift - 1, shift, shift + 1]).view(3, 1, 1, 1)
            by_sign.append((total(parts[:, :, 0] * levels), total(parts[:, :, 1] * levels * levels)))
        for high in range(low, len(running)):
            for minus, (cross, square) in enumerate(by_sign):
                yield low, high, 3 * minus, cross[high - low], square[high - low]


def _cuts_under_two_shifts(x: Tensor, weights: Tensor, sources: Tensor) -> _Cuts:
    choices, places = (0, 2, 1, 3), torch.arange(len(x) + 1, device=x.device)
    shifts = torch.stack([_shift(minuses >> sources // 8 & 1) for minuses in choices], 1)
    levels = torch.stack([shifts - 1, shifts, shifts + 1], 1)  # [element, part, choice, lane...]
    weighted = weights[:, None, None] * levels
    terms = torch.stack([weighted * x[:, None, None], weighted * levels], 2)
    for low in range(len(x) + 1):
        sums = total(terms[:low, 0]) if low else torch.zeros_like(terms[0, 0])
        sums = sums.expand(len(x) + 1 - low, *sums.shape)
        for i in range(low, len(x)):
            sums = sums + terms[i, 1 + (i >= places[low:]).long()]
        for high, (cross, square) in enumerate(sums, low):
            for k, minuses in enumerate(choices):
                yield low, high, minuses, cross[k], square[k]


def _fit_sub_blocks(x: Tensor, weights: Tensor, points: Points, negligible: float) -> tuple[Tensor, Tensor, Tensor]:
    """The scales, and for each point its candidate and its shift's sign."""
    ordered, sources = x.sort(dim=0, stable=True)
    cuts = _cuts_under_one_shift if len(x) == 32 else _cuts_under_two_shifts
    scale, merit = torch.zeros_like(x[0]), torch.full_like(x[0], -FLOAT_MAX)
    choice = torch.full_like(sources[0], -1)
    for low, high, minuses, cross, square in cuts(ordered, weights.gather(0, sources), sources):
        better = (square > 0) & (cross * cross > merit * square)
        scale = torch.where(better, cross / square, scale)
        merit, choice = (
            torch.where(better, scale * cross, merit),
            choice.masked_fill(better, low << 16 | high << 8 | minuses),
        )
    blank = (x.abs().amax(0) < negligible) | (choice < 0)

    # Scales are stored without a sign, so a negative one mirrors the levels and the shifts.
    mirrored, ranks = scale < 0, sources.argsort(0)
    levels = (ranks >= (choice >> 8 & 255)).int() - (ranks < choice >> 16).int()
    digits, scale = torch.where(mirrored, 1 - levels, 1 + levels), torch.where(mirrored, -scale, scale)
    minus = torch.stack([(choice >> k % 2 & 1) ^ mirrored for k in range(len(x) // 8)]).masked_fill(blank, 0)
    values = scale[..., None] * (x.new_tensor([-1, 0, 1]) + _shift(minus)[..., None])
    found = points.nearest(x, weights, digits, values).masked_fill(blank, 0)

    cross, square = _project(x, weights, _levels(points, found, minus))
    refits = is_stand_in(found).any(0) & (cross > 0) & (square > 0)
    return torch.where(refits, cross / square, scale).masked_fill(blank, 0), found, minus


def _levels(points: Points, found: Tensor, minus: Tensor) -> Tensor:
    return (points.magnitudes(found) - 3) / 2 + _shift(minus).repeat_interleave(8, 0)


def _project(x: Tensor, weights: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    return total(weights * levels * x), total(weights * levels * levels)


def encode_blocks(kind: str, points: Points, x: Tensor, importance: Tensor | None) -> tuple[Tensor, bool]:
    """[256, block] to uint8 [block, byte], and whether every scale is finite."""
    type, (negligible, factor) = CODEBOOK_TYPES[kind], _CONSTANTS[kind]
    weights = x * x if importance is None else _emphasis(x, importance, divide(2 * total(x * x), 256))
    steps, found, minus = _fit_sub_blocks(
        _sub_blocks(x, type.size), _sub_blocks(weights, type.size), points, negligible
    )
    found, minus = (field.transpose(0, 1).flatten(0, 1) for field in (found, minus))

    peak = positive_peak(steps)
    unit, empty = divide(peak, 15), peak == 0
    scales, minus = odd_level(divide(1, unit) * steps, 8).masked_fill(empty, 0), minus.masked_fill(empty, 0)
    if kind == "iq1_m":
        factors = (2 * scales + 1).repeat_interleave(type.size, 0)
        cross, square = _project(x, weights, _levels(points, found, minus) * factors)
        unit = torch.where(~empty & (square > 0), cross / square, unit)
    unit = (unit * factor).half()
    fields = Fields(
        unit.float().cpu().numpy(), *(one.T.int().cpu().numpy() for one in (scales, index_of(found), minus))
    )
    return torch.from_numpy(type.write(fields)).to(x.device), bool(unit.isfinite().all() & steps.isfinite().all())
