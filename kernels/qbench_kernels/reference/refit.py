"""The search of effort=high in plain numpy, with the bytes of encode/refit.cpp. The last axis is the blocks'."""

import numpy as np
from numpy.typing import NDArray

from qbench_kernels.ggml.blocks import BlockType, Bytes, Floats, Reach

_ROUNDS = 3
_DEPTHS_IN_STEP = np.float32(6)
_MARGIN = np.float32(1 - 2**-10)
_CHUNK_WEIGHTS = 1 << 17  # small enough to stay in the cache


def refit_blocks(
    type: BlockType, reach: Reach, weight: Floats, importance: Floats | None, earlier: Floats, fields: Floats
) -> tuple[Floats, Bytes, Bytes]:
    """The new fields, the codes, and whether each block is better than `earlier`."""
    width = type.size * type.count
    shares = np.ones(weight.shape[1], np.float32) if importance is None else importance
    shares = shares.reshape(-1, width)
    parts, x, old = [], weight.reshape(-1, width), earlier.reshape(-1, width)
    with np.errstate(all="ignore"):
        peaks = shares.max(1, keepdims=True)
        shares = np.where(peaks > 0, shares / peaks, np.float32(1))
        for start in range(0, len(x), _CHUNK_WEIGHTS // width):
            chosen = np.arange(start, min(start + _CHUNK_WEIGHTS // width, len(x)))
            values, weights, before = (
                np.ascontiguousarray(rows.T).reshape(type.count, type.size, -1)
                for rows in (x[chosen], shares[chosen % len(shares)], old[chosen])
            )
            search = _Search(type, reach, values, weights, fields[chosen].T.copy())
            parts.append(search.run(before))
    new_fields, codes, better = (np.concatenate(each) for each in zip(*parts, strict=True))
    return new_fields, codes, better


class _Search:
    """Sub-blocks are independent but for the units, so they are swept together."""

    def __init__(self, type: BlockType, reach: Reach, x: Floats, shares: Floats, fields: Floats) -> None:
        self._type, self._reach, self._x, self._shares, self._fields = type, reach, x, shares, fields
        self._weights = shares * np.sqrt(2 * _total(x * x) / (type.count * type.size) + x * x)
        self._unit, self._depth_unit = fields[:1], fields[1:2]
        self._scales, self._depths = fields[2 : 2 + type.count], fields[2 + type.count :]

    def run(self, earlier: Floats) -> tuple[Floats, Bytes, Bytes]:
        for round in range(_ROUNDS):
            self._sweep(wide=round == 0)
            self._solve_units()
        step, drop = (part[:, None] for part in self._grid())
        positions = (self._x + drop) * _reciprocal(step)
        levels, table = self._levels(positions), self._type.table
        codes = levels - self._type.levels[0] if table is None else np.searchsorted(table, levels)
        after, before = (
            _total(self._shares * miss * miss) for miss in (step * levels - drop - self._x, earlier - self._x)
        )
        better = (after < _MARGIN * before).astype(np.uint8)
        return self._fields.T, codes.astype(np.uint8).reshape(-1, len(better)).T, better

    def _grid(self) -> tuple[Floats, Floats]:
        return self._unit * self._scales, self._depth_unit * self._depths

    def _levels(self, positions: Floats) -> Floats:
        if (table := self._type.table) is None:
            return _whole_within(positions, *self._type.levels)
        levels = table.astype(np.float32)
        return levels[np.searchsorted((levels[1:] + levels[:-1]) / 2, positions, side="right")]

    def _errors(self, step: Floats, drop: Floats) -> Floats:
        raised = self._x + drop[:, None]
        miss = step[:, None] * self._levels(raised * _reciprocal(step)[:, None]) - raised
        terms = self._weights * miss * miss
        return _total(terms.swapaxes(0, 1), axes=1)

    def _sweep(self, wide: bool) -> None:
        type, alone, one = self._type, self._type.count == 1, np.ones(1, np.float32)
        size, offset = (self._unit, self._depth_unit) if alone else (self._scales, self._depths)
        size_unit, offset_unit = (one, one) if alone else (self._unit, self._depth_unit)
        first_size, first_offset, (first_step, drop) = size.copy(), offset.copy(), self._grid()
        reach, depth_reach = self._reach[:2] if wide else (1, int(type.is_affine))
        least = self._errors(first_step, drop)
        starts: list[Floats] = [first_size, -first_size] if wide and not type.is_affine else [first_size]
        for start in starts:
            for k in range(-reach, reach + 1):
                if alone:
                    new_size = _storable(
                        start * (np.float32(1) + np.float32(self._reach.fineness) * np.float32(k)), first_size
                    )
                else:
                    new_size = _whole_within(start + np.float32(k), *type.scales)
                new_step = size_unit * new_size
                growth = (new_step - first_step) * np.float32(0.5 * type.levels[1])
                centred = first_offset + growth * _reciprocal(offset_unit)
                for j in range(-depth_reach, depth_reach + 1):
                    if not type.is_affine:
                        new_offset = first_offset
                    elif alone:
                        new_offset = _storable(centred + new_step * (np.float32(j) / _DEPTHS_IN_STEP), first_offset)
                    else:
                        new_offset = _whole_within(centred + np.float32(j), 0, type.scales[1])
                    trial = self._errors(new_step, offset_unit * new_offset)
                    better = trial < least
                    for kept, new in ((least, trial), (size, new_size), (offset, new_offset)):
                        np.copyto(kept, new, where=better)

    def _solve_units(self) -> None:
        (step, drop), x, weights, b = self._grid(), self._x, self._weights, self._depths[:, None]
        a = self._scales[:, None] * self._levels((x + drop[:, None]) * _reciprocal(step)[:, None])
        wa, wb = weights * a, weights * b
        aa, ab, bb, ax, bx = (_total(terms) for terms in (wa * a, wa * b, wb * b, wa * x, wb * x))
        units, before = self._fields[:2].copy(), _total(self._errors(step, drop), axes=1)
        if self._type.is_affine:
            solved = np.stack([ax * bb - bx * ab, ax * ab - bx * aa]) / (aa * bb - ab * ab)
            self._fields[:2] = _storable(solved, units)
        else:
            self._unit[:] = _storable(ax / aa, units[0])
        np.copyto(self._fields[:2], units, where=~(_total(self._errors(*self._grid()), axes=1) < before))


def _total(terms: Floats, axes: int = 2) -> Floats:
    """Over the first axes, one term after another. numpy's own sums go by pairs."""
    total = np.zeros(terms.shape[axes:], np.float32)
    for index in np.ndindex(terms.shape[:axes]):
        total += terms[index]
    return total


def _reciprocal(values: Floats) -> Floats:
    return np.where(values != 0, 1 / values, np.float32(0))


def _storable(values: Floats, otherwise: Floats) -> Floats:
    return np.where(np.abs(values) <= 65504, values.astype(np.float16).astype(np.float32), otherwise)


def _whole_within(values: Floats, low: int, high: int) -> Floats:
    """As in the core, NaN becomes `low` and no zero has a sign."""
    rounded: NDArray[np.float32] = np.rint(np.fmin(np.fmax(values, low), high)) + 0
    return rounded
