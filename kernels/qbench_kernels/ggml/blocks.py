"""The GGML types whose codes are independent, as fields that can be chosen anew.

A block is `count` sub-blocks, and weight = unit * scale * level - depth_unit * depth. The units are float16, and each
sub-block has a whole scale and depth. A block that is one sub-block has a scale and a depth of 1.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qbench_kernels.ggml.codebooks import IQ4_KINDS, iq4_values
from qbench_kernels.layouts import GGML_BLOCKS

Bytes = NDArray[np.uint8]
Floats = NDArray[np.float32]


class Reach(NamedTuple):
    """How many steps each way the search of effort=high goes from the reference's scale and depth."""

    scale: int
    depth: int = 0
    fineness: float = 0  # where a block is one sub-block, the share of its unit that is a step


class _Bits(NamedTuple):
    """Some bits of each of a run of values. Values that share a byte lie `stride` apart."""

    at: int  # the first byte
    shift: int
    bits: int
    stride: int


@dataclass(frozen=True)
class BlockType:
    kind: str
    size: int  # weights in a sub-block
    levels: tuple[int, int]  # the least and the greatest; a code counts from the least
    codes: Sequence[_Bits]
    unit_at: int
    depth_unit_at: int | None = None
    scales: tuple[int, int] = (1, 1)  # the least and the greatest. Depths, where there are any, have the same range
    scale_bits: Sequence[_Bits] = ()

    @property
    def count(self) -> int:
        return GGML_BLOCKS[self.kind][0] // self.size

    @property
    def is_affine(self) -> bool:
        return self.depth_unit_at is not None

    @property
    def halves_at(self) -> tuple[int, ...]:
        """The first byte of each float16 unit."""
        return (self.unit_at,) if self.depth_unit_at is None else (self.unit_at, self.depth_unit_at)

    @property
    def table(self) -> NDArray[np.int8] | None:
        """The levels, where they are not evenly spaced."""
        return iq4_values() if self.kind in IQ4_KINDS else None

    def read_scales(self, data: Bytes) -> Floats:
        """For blocks end to end, [blocks, 2 + 2 * count]: the unit, the depth unit, the scales, then the depths."""
        blocks = data.reshape(-1, GGML_BLOCKS[self.kind][1])
        fields = np.ones((len(blocks), 2 + 2 * self.count), np.float32)
        fields[:, 0] = _half(blocks, self.unit_at)
        fields[:, 1] = 0 if self.depth_unit_at is None else self._depth_sign * _half(blocks, self.depth_unit_at)
        if self.kind in ("q4_k", "q5_k"):
            heads = blocks[:, 4:12].reshape(-1, 2, 4)
            tails = blocks[:, None, 12:16] >> np.array([[0], [4]], np.uint8) & 15
            fields[:, 2:] = np.concatenate([heads & 63, tails | heads >> 6 << 4], 2).reshape(-1, 16)
        elif self.count > 1:
            stored = sum(_read_bits(blocks, part, self._stored_scales) for part in self.scale_bits)
            signed = np.asarray(stored).view(np.int8) if self.kind == "q6_k" else np.float32(self.scales[0]) + stored
            fields[:, 2 : 2 + self._stored_scales] = signed
        return fields

    def write(self, fields: Floats, codes: Bytes) -> Bytes:
        """Blocks [blocks, bytes], from `read_scales`' fields and a code for each weight."""
        blocks = np.zeros((len(fields), GGML_BLOCKS[self.kind][1]), np.uint8)
        for at, values in zip(self.halves_at, (fields[:, 0], self._depth_sign * fields[:, 1]), strict=False):
            blocks[:, at : at + 2] = values.astype("<f2")[:, None].view(np.uint8)
        whole = fields[:, 2 : 2 + self._stored_scales].astype(np.int16)
        stored = (whole if self.kind == "q6_k" else whole - self.scales[0]).astype(np.uint8)
        if self.kind in ("q4_k", "q5_k"):
            early, late = np.moveaxis(stored.reshape(-1, 2, 2, 4), 2, 0)
            blocks[:, 4:12] = (early | late >> 4 << 6).reshape(-1, 8)
            blocks[:, 12:16] = late[:, 0] & 15 | late[:, 1] << 4
        for part in self.scale_bits:
            _write_bits(blocks, part, stored)
        codes = codes.reshape(len(blocks), self.count * self.size)
        codes = codes ^ np.uint8(128) if self.kind == "q8_0" else codes  # two's complement
        for part in self.codes:
            _write_bits(blocks, part, codes)
        return blocks

    @property
    def _stored_scales(self) -> int:
        return self.count * (1 + self.is_affine)

    @property
    def _depth_sign(self) -> int:
        """Q4_1 and Q5_1 store a minimum, which is added."""
        return 1 if self.count > 1 else -1


def _half(blocks: Bytes, at: int) -> NDArray[np.float16]:
    return np.ascontiguousarray(blocks[:, at : at + 2]).view("<f2")[:, 0]


def _read_bits(blocks: Bytes, part: _Bits, count: int) -> Bytes:
    size = count * part.bits // 8
    runs = blocks[:, part.at : part.at + size].reshape(len(blocks), size // part.stride, 1, part.stride)
    values = runs >> np.arange(0, 8, part.bits, dtype=np.uint8)[:, None] & np.uint8((1 << part.bits) - 1)
    return (values << part.shift).astype(np.uint8).reshape(len(blocks), count)


def _write_bits(blocks: Bytes, part: _Bits, values: Bytes) -> None:
    size = values.shape[1] * part.bits // 8
    fields = values >> part.shift & (1 << part.bits) - 1
    runs = fields.reshape(len(blocks), size // part.stride, 8 // part.bits, part.stride)
    for place in range(runs.shape[2]):
        blocks[:, part.at : part.at + size] |= (runs[:, :, place] << place * part.bits).reshape(len(blocks), size)


_Q3_K_SCALES = [_Bits(96, 0, 4, 8), _Bits(104, 4, 2, 4)]
_Q6_K_CODES = [_Bits(0, 0, 4, 64), _Bits(128, 4, 2, 32)]
_IQ4_XS_SCALES = [_Bits(2, 4, 2, 1), _Bits(4, 0, 4, 1)]
BLOCK_TYPES = {
    one.kind: one
    for one in (
        BlockType("q2_k", 16, (0, 3), [_Bits(16, 0, 2, 32)], 80, 82, (0, 15), [_Bits(0, 0, 4, 16)]),
        BlockType("q3_k", 16, (-4, 3), [_Bits(0, 2, 1, 32), _Bits(32, 0, 2, 32)], 108, None, (-32, 31), _Q3_K_SCALES),
        BlockType("q4_k", 32, (0, 15), [_Bits(16, 0, 4, 32)], 0, 2, (0, 63)),
        BlockType("q5_k", 32, (0, 31), [_Bits(16, 4, 1, 32), _Bits(48, 0, 4, 32)], 0, 2, (0, 63)),
        BlockType("q6_k", 16, (-32, 31), _Q6_K_CODES, 208, None, (-128, 127), [_Bits(192, 0, 8, 1)]),
        BlockType("q4_0", 32, (-8, 7), [_Bits(2, 0, 4, 16)], 0),
        BlockType("q4_1", 32, (0, 15), [_Bits(4, 0, 4, 16)], 0, 2),
        BlockType("q5_0", 32, (-16, 15), [_Bits(2, 4, 1, 1), _Bits(6, 0, 4, 16)], 0),
        BlockType("q5_1", 32, (0, 31), [_Bits(4, 4, 1, 1), _Bits(8, 0, 4, 16)], 0, 2),
        BlockType("q8_0", 32, (-128, 127), [_Bits(2, 0, 8, 1)], 0),
        BlockType("iq4_nl", 32, (-127, 113), [_Bits(2, 0, 4, 16)], 0),
        BlockType("iq4_xs", 32, (-127, 113), [_Bits(8, 0, 4, 16)], 0, None, (-32, 31), _IQ4_XS_SCALES),
    )
}
