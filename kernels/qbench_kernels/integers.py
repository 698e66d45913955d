"""Integers of 2 to 8 bits on an even grid: a weight is (code - zero point) * scale.

Besides `int8` and `int4`, their layouts are called int3_group, uint5_channel, int2_tensor, uint8_128x64 and so on.
Those that start with "u" have zero points. All have these planes:

data    A row is one stream of bits, lowest first, filled up to a whole byte. So 32 columns take `bits` 32-bit words.
        A symmetric code is stored plus 2^(bits - 1).
scales  A float16 for each group. Otherwise a float32 for each row, matrix or tile, each followed by its zero point as
        another float32, if it has one.
zeros   The zero points of groups, as a stream of bits like the data.
"""

import functools
import re
from dataclasses import dataclass

_KIND = re.compile(r"(u?)int([2-8])_(?:(group|channel|tensor)|([2-9]|[1-9][0-9]{1,8})x([1-9][0-9]{0,8}))")


@dataclass(frozen=True)
class Integers:
    """`rows` by `cols` weights share a scale. None stands for the whole axis."""

    bits: int
    symmetric: bool
    rows: int | None
    cols: int | None

    @property
    def grouped(self) -> bool:
        """Whether a part of one row shares a scale, which is then a float16."""
        return self.rows == 1 and self.cols is not None

    @property
    def lowest(self) -> int:
        if not self.symmetric:
            return 0
        return -127 if self.bits == 8 else -(1 << self.bits - 1)

    @property
    def highest(self) -> int:
        return (1 << self.bits - self.symmetric) - 1

    @property
    def steps(self) -> float:
        """What a range is divided by for its scale. A symmetric range is the largest magnitude."""
        return (self.highest - self.lowest) / (2 if self.symmetric else 1)

    @property
    def kind(self) -> str:
        """The name of its layout."""
        if self == Integers(8, True, 1, None):
            return "int8"
        if self.grouped and (self.bits, self.symmetric) == (4, False):
            return "int4"
        if self.cols is None:
            sharing = "channel" if self.rows == 1 else "tensor"
        else:
            sharing = "group" if self.grouped else f"{self.rows}x{self.cols}"
        return f"{'' if self.symmetric else 'u'}int{self.bits}_{sharing}"

    @property
    def arguments(self) -> tuple[int, bool, int, int]:
        """How the compiled core takes it."""
        return self.bits, self.symmetric, self.rows or 0, self.cols or 0

    def stream_bytes(self, count: int) -> int:
        return -(-count * self.bits // 8)

    def plane_bytes(self, cols: int) -> dict[str, int]:
        data, groups = self.stream_bytes(cols), 1 if self.cols is None else -(-cols // self.cols)
        if not self.grouped:
            return {"data": data, "scales": (4 if self.symmetric else 8) * groups}
        return {"data": data, "scales": 2 * groups} | ({} if self.symmetric else {"zeros": self.stream_bytes(groups)})


@functools.cache
def integers_of(kind: str, block: int) -> Integers | None:
    """What the layout `kind` holds, or None if it is not one of integers."""
    if kind in ("int8", "int4"):
        return Integers(8, True, 1, None) if kind == "int8" else Integers(4, False, 1, block)
    if not (parts := _KIND.fullmatch(kind)):
        return None
    named = {"group": (1, block), "channel": (1, None), "tensor": (None, None)}
    rows, cols = named[parts[3]] if parts[3] else (int(parts[4]), int(parts[5]))
    return Integers(int(parts[2]), not parts[1], rows, cols)
