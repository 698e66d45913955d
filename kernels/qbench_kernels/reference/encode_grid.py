"""The IQ2 and IQ3 types in plain torch: the twin of grid_search.h and grid_blocks.h in the core.

As in encode_search, dimension 0 runs over the elements of a sub-block, and the others are independent lanes.
"""

from collections.abc import Callable
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from qbench_kernels.ggml.codebooks import IQ1_KINDS, lattice
from qbench_kernels.reference import encode_iq1
from qbench_kernels.reference.encode_ggml import WEIGHT_LIMIT, _bit_field, _blocks, _emphasis, _sub_blocks
from qbench_kernels.reference.encode_search import NEGLIGIBLE, divide, fit_unsigned, positive_peak, root, total
from qbench_kernels.reference.lattices import Points, index_of, is_stand_in, odd_level

# Bounds the memory: a block has over a thousand candidates in each trial.
BLOCKS_AT_ONCE = 512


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
    indices: Tensor  # [point, lane...]
    minus: Tensor  # [element, lane...]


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

    stand_ins = is_stand_in(best)
    wanted = {
        "all": torch.ones_like(stand_ins),
        "stand-ins": stand_ins,
        "all if any stand-in": (stand_ins.any(0) | ~helped).expand_as(best),
    }[search.revisit] & (scale > 0)
    best = torch.where(wanted, points.snap(sizes, snap_weights, divide(1, scale), scale), best)
    cross, square = project(best)
    scale = torch.where(wanted.any(0) & (square > 0), cross / square, scale)

    # A value that gave up its sign can outweigh the rest. Scales are stored without one.
    minus = (minus ^ (scale < 0)) & ~blank
    return SubBlocks(scale.abs().masked_fill(blank, 0), blank, index_of(best).masked_fill(blank, 0), minus)


class Codes(NamedTuple):
    """Each is [field, block], in the order of the weights."""

    indices: Tensor
    signs: Tensor  # a byte for each eight weights
    scales: Tensor
    blanks: Tensor


class GridType(NamedTuple):
    sub_block: int
    search: Search
    pack: Callable[[Codes], list[Tensor]]  # the bytes after the unit, as whole numbers [byte, block]
    variance_factor: float = 2.0
    plain_floor: float = 0.0
    unit_factor: float = 1.0
    clears_empty_blocks: bool = True


def _signs_and_scales(codes: Codes) -> Tensor:
    """[sub-block, 4, block]: four times seven signs, under a scale."""
    signs = torch.unflatten(codes.signs & 0x7F, 0, (8, 4))
    words = signs[:, 0] | signs[:, 1] << 7 | signs[:, 2] << 14 | signs[:, 3] << 21
    return torch.stack([words, words >> 8, words >> 16, words >> 24 | codes.scales << 4], dim=1)


def _pack_iq2_xxs(codes: Codes) -> list[Tensor]:
    return [torch.cat([torch.unflatten(codes.indices, 0, (8, 4)), _signs_and_scales(codes)], dim=1).flatten(0, 1)]


def _pack_iq2_xs(codes: Codes) -> list[Tensor]:
    pairs = torch.stack([codes.indices, codes.indices >> 8 | codes.signs << 1], dim=1)
    return [pairs.flatten(0, 1), _bit_field(codes.scales, bits=4, stride=1)]


def _pack_iq2_s(codes: Codes) -> list[Tensor]:
    high_bits = _bit_field(codes.indices, shift=8, bits=2, stride=1)
    return [codes.indices, codes.signs, high_bits, _bit_field(codes.scales, bits=4, stride=1)]


def _pack_iq3_xxs(codes: Codes) -> list[Tensor]:
    return [codes.indices, _signs_and_scales(codes).flatten(0, 1)]


def _pack_iq3_s(codes: Codes) -> list[Tensor]:
    # ggml leaves no room for a sub-block of zeros in two of the fields, so the later ones decode wrongly.
    order = (8 * codes.blanks + torch.arange(8, device=codes.blanks.device)[:, None]).argsort(0)

    def close_gaps(field: Tensor) -> Tensor:
        return torch.unflatten(field, 0, (8, -1)).take_along_dim(order[:, None], 0).flatten(0, 1)

    high_bits = _bit_field(codes.indices, shift=8, bits=1, stride=1)
    return [close_gaps(codes.indices), high_bits, close_gaps(codes.signs), _bit_field(codes.scales, bits=4, stride=1)]


TYPES = {
    "iq2_xxs": GridType(
        32, Search(6, 0.1, NEGLIGIBLE, even_signs=True, revisit="all", fits_span=True), _pack_iq2_xxs, variance_factor=1
    ),
    "iq2_xs": GridType(16, Search(9, 0.1, NEGLIGIBLE, even_signs=True), _pack_iq2_xs, variance_factor=1),
    "iq2_s": GridType(
        16,
        Search(9, 0.1, 1e-8, even_signs=False),
        _pack_iq2_s,
        plain_floor=0.25,
        unit_factor=0.9875,
        clears_empty_blocks=False,
    ),
    "iq3_xxs": GridType(32, Search(15, 0.2, 1e-8, even_signs=True), _pack_iq3_xxs, unit_factor=1.0125),
    "iq3_s": GridType(
        32,
        Search(9, 0.2, 0, even_signs=False, revisit="all if any stand-in"),
        _pack_iq3_s,
        unit_factor=1.033,
        clears_empty_blocks=False,
    ),
}


def encode_grid(kind: str, weight: Tensor, importance: Tensor | None) -> tuple[Tensor, bool]:
    """The blocks, uint8 [rows, row bytes], and whether the weights were in range and every scale is finite."""
    points, blocks = Points(lattice(kind), weight.device), weight.reshape(-1, 256)
    encode_blocks = encode_iq1.encode_blocks if kind in IQ1_KINDS else _encode_blocks
    parts, finite = [], bool(weight.abs().max() < WEIGHT_LIMIT)
    for start in range(0, len(blocks), BLOCKS_AT_ONCE):
        x, emphasis = _blocks(blocks[start : start + BLOCKS_AT_ONCE], 256), None
        if importance is not None:
            places = torch.arange(start, start + x.shape[1], device=weight.device) % (len(importance) // 256)
            emphasis = _blocks(importance, 256)[:, places]
        part, part_finite = encode_blocks(kind, points, x, emphasis)
        parts.append(part)
        finite &= part_finite
    return torch.cat(parts).view(len(weight), -1), finite


def _encode_blocks(kind: str, points: Points, x: Tensor, importance: Tensor | None) -> tuple[Tensor, bool]:
    """[256, block] to uint8 [block, byte]."""
    type = TYPES[kind]
    variance = divide(type.variance_factor * total(x * x), 256)
    weights = type.plain_floor * variance + x * x if importance is None else _emphasis(x, importance, variance)
    fit = fit_sub_blocks(_sub_blocks(x, type.sub_block), _sub_blocks(weights, type.sub_block), points, type.search)

    peak = positive_peak(fit.scale)
    step = divide(peak, 31)
    unit = (step * type.unit_factor).half()
    indices, minus = (field.transpose(0, 1).flatten(0, 1) for field in (fit.indices, fit.minus))
    scales = odd_level(divide(1, step) * fit.scale, 16)
    fields = torch.cat(type.pack(Codes(indices, _bit_field(minus, bits=1, stride=1), scales, fit.blank)))
    if type.clears_empty_blocks:
        fields = fields.masked_fill(peak == 0, 0)
    blocks = torch.cat([unit.view(torch.uint8).view(-1, 2), (fields & 0xFF).byte().T], dim=1)
    return blocks, bool(unit.isfinite().all() & fit.scale.isfinite().all())
