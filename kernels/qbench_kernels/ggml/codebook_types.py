"""The GGML types whose codes are points of a codebook, as fields that can be chosen anew.

A block of 256 weights is `count` sub-blocks, and weight = unit * (2 * scale + 1) * value. The unit is a float16, and
each sub-block has a whole scale. Four or eight values are one point, with signs in IQ2 and IQ3, and a shift in IQ1.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qbench_kernels.ggml import codebooks
from qbench_kernels.ggml.blocks import Bytes, Floats
from qbench_kernels.layouts import GGML_BLOCKS

Whole = NDArray[np.int32]
BLOCK = 256


class Signs(IntEnum):
    """What a type stores beside its points."""

    EACH = 0  # a sign for each weight
    EVEN = 1  # likewise, but an even number of each eight are minus
    SHIFT_OF_GROUP = 2  # the sign of IQ1's shift, for each point
    SHIFT_OF_SUB_BLOCK = 3  # that, for each sub-block


class Fields(NamedTuple):
    units: Floats  # [blocks]
    scales: Whole  # [blocks, count]
    points: Whole  # [blocks, 256 / width]: indices into the codebook
    signs: Whole  # [blocks, 32], for each eight weights: a set bit is a minus. IQ1 has one bit, for the shift


class _Bits(NamedTuple):
    """Where some bits of a field's numbers lie. A block is one little-endian string of bits."""

    first: int  # the first number's place in that string
    bits: int
    shift: int = 0  # within a number
    run: int = BLOCK  # numbers that follow each other with no gap
    stride: int = 0  # from one run to the next

    def places(self, count: int) -> NDArray[np.intp]:
        runs, within = np.divmod(np.arange(count), self.run)
        return np.asarray(self.first + runs * self.stride + within * self.bits)


@dataclass(frozen=True)
class CodebookType:
    kind: str
    size: int  # weights in a sub-block
    signs: Signs
    gain: float  # a value is this many of the codebook's levels
    places: Mapping[str, Sequence[_Bits]]

    @property
    def count(self) -> int:
        return BLOCK // self.size

    @property
    def width(self) -> int:
        """The weights in a point."""
        return codebooks.GRID_SHAPES[self.kind][1]

    @property
    def top_scale(self) -> int:
        return (1 << self.places["scales"][0].bits) - 1

    @property
    def shifts(self) -> bool:
        return self.signs in (Signs.SHIFT_OF_GROUP, Signs.SHIFT_OF_SUB_BLOCK)

    def read(self, data: Bytes) -> Fields:
        """The fields of blocks that lie end to end."""
        blocks = data.reshape(-1, GGML_BLOCKS[self.kind][1])
        padded = np.pad(blocks, ((0, 0), (0, 1))).astype(np.uint16)
        pairs = padded[:, :-1] | padded[:, 1:] << 8  # no run of bits spans more than two bytes
        found = {name: np.zeros((len(blocks), count), np.int32) for name, count in self._counts.items()}
        for name, numbers in found.items():
            for part in self.places[name]:
                byte, bit = np.divmod(part.places(numbers.shape[1]), 8)
                numbers |= (pairs[:, byte] >> bit.astype(np.uint16) & (1 << part.bits) - 1) << part.shift
        signs = found["signs"].repeat(32 // self._counts["signs"], 1)
        if self.signs == Signs.EVEN:
            signs = codebooks.signs()[signs].astype(np.int32)
        units = found["units"][:, 0].astype(np.uint16).view(np.float16).astype(np.float32)
        return Fields(units, found["scales"], found["points"], signs)

    def write(self, fields: Fields) -> Bytes:
        """Blocks [blocks, bytes]. The units are rounded to float16."""
        stored: dict[str, NDArray[Any]] = fields._asdict() | {
            "units": fields.units.astype(np.float16).view(np.uint16)[:, None],
            "signs": fields.signs[:, :: 32 // self._counts["signs"]],
        }
        pairs = np.zeros((GGML_BLOCKS[self.kind][1], len(fields.units)), np.uint16)
        for name, numbers in stored.items():
            numbers = np.ascontiguousarray(numbers.T, np.uint16)
            for part in self.places[name]:
                bits = numbers >> part.shift & (1 << part.bits) - 1
                for place, values in zip(part.places(len(bits)).tolist(), bits, strict=True):
                    pairs[place // 8] |= values << place % 8
        pairs[1:] |= pairs[:-1] >> 8
        return np.ascontiguousarray(pairs.T.astype(np.uint8))

    def values(self, fields: Fields) -> Floats:
        """[blocks, count, size]: the weights, before their units and scales."""
        levels = codebooks.grid(self.kind).astype(np.float32)[fields.points].reshape(-1, 32, 8)
        if self.shifts:
            levels += np.where(fields.signs, -codebooks.IQ1_SHIFT, codebooks.IQ1_SHIFT)[..., None]
        else:
            levels *= _sign_factors()[fields.signs] * np.float32(self.gain)
        return levels.reshape(-1, self.count, self.size)

    @property
    def _counts(self) -> dict[str, int]:
        signs = self.count if self.signs == Signs.SHIFT_OF_SUB_BLOCK else 32
        return {"units": 1, "scales": self.count, "points": BLOCK // self.width, "signs": signs}


@functools.cache
def _sign_factors() -> Floats:
    return (1 - 2 * (np.arange(256)[:, None] >> np.arange(8) & 1)).astype(np.float32)


def _type(kind: str, size: int, how: Signs, gain: float, **places: Sequence[_Bits]) -> tuple[str, CodebookType]:
    return kind, CodebookType(kind, size, how, gain, {"units": [_Bits(0, 16)], **places})


# fmt: off
CODEBOOK_TYPES = dict([
    _type("iq1_s", 32, Signs.SHIFT_OF_SUB_BLOCK, 1, points=[_Bits(16, 8), _Bits(272, 3, 8, 4, 16)],
          scales=[_Bits(284, 3, 0, 1, 16)], signs=[_Bits(287, 1, 0, 1, 16)]),
    _type("iq1_m", 16, Signs.SHIFT_OF_GROUP, 1, points=[_Bits(0, 8), _Bits(256, 3, 8, 1, 4)],
          scales=[_Bits(384, 3, 0, 4, 16)], signs=[_Bits(259, 1, 0, 1, 4)],
          units=[_Bits(396 + 16 * nibble, 4, 4 * nibble) for nibble in range(4)]),
    _type("iq2_xxs", 32, Signs.EVEN, 1 / 8, points=[_Bits(16, 8, 0, 4, 64)],
          scales=[_Bits(76, 4, 0, 1, 64)], signs=[_Bits(48, 7, 0, 4, 64)]),
    _type("iq2_xs", 16, Signs.EVEN, 1 / 8, points=[_Bits(16, 9, 0, 1, 16)],
          scales=[_Bits(528, 4)], signs=[_Bits(25, 7, 0, 1, 16)]),
    _type("iq2_s", 16, Signs.EACH, 1 / 8, points=[_Bits(16, 8), _Bits(528, 2, 8)],
          scales=[_Bits(592, 4)], signs=[_Bits(272, 8)]),
    _type("iq3_xxs", 32, Signs.EVEN, 1 / 4, points=[_Bits(16, 8)],
          scales=[_Bits(556, 4, 0, 1, 32)], signs=[_Bits(528, 7, 0, 4, 32)]),
    _type("iq3_s", 32, Signs.EACH, 1, points=[_Bits(16, 8), _Bits(528, 1, 8)],
          scales=[_Bits(848, 4)], signs=[_Bits(592, 8)]),
])
# fmt: on
