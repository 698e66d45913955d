"""The choices that an MX encoder has, and the noise behind the stochastic ones. Every back end takes this object."""

from dataclasses import dataclass, replace
from typing import Any

from qbench_kernels.errors import QbenchError
from qbench_kernels.layouts import Layout

# In the order of `ScaleRule` in kernels/cpu/encode/encode.h.
SCALE_RULES = ("nearest", "floor", "even", "ceil", "stochastic", "rceil")
# The rules of FBGEMM and of torchao, each with its default first. They share names, but not arithmetic.
MX4_RULES = ("even", "nearest", "floor", "ceil", "stochastic")
OCP_RULES = ("floor", "ceil", "even", "rceil")

_WORD = 0xFFFFFFFF


def scramble(word: Any) -> Any:
    """MurmurHash3's 32-bit finalizer, on an int or on int64 arrays. On uint32 the masks are not needed."""
    word = word & _WORD
    # The multipliers are 0x85EBCA6B and 0xC2B2AE35 less 2^32, so that no product overflows 64 bits.
    word = (word ^ word >> 16) * -0x7A143595 & _WORD
    word = (word ^ word >> 13) * -0x3D4D51CB & _WORD
    return word ^ word >> 16


def noise(key: int, row: Any, place: Any) -> Any:
    """32 random bits for a place in a row of the whole tensor: a column, or a group's number in that row."""
    return scramble(scramble(row ^ key) + place)


@dataclass(frozen=True)
class Rounding:
    """How the MX layouts round. The others ignore it."""

    # How a group's peak becomes its exponent. None is the layout's default.
    scale: str | None = None
    # In mx4: an element rounds up with the probability that makes it right on average.
    stochastic_casting: bool = False
    seed: int = 0
    # Where the rows to encode start in the whole tensor, all of whose leading axes count as rows.
    first_row: int = 0

    def __post_init__(self) -> None:
        if self.scale is not None and self.scale not in SCALE_RULES:
            raise QbenchError(f'unknown rounding "{self.scale}". Use one of: {", ".join(SCALE_RULES)}.')
        if not 0 <= self.seed < 1 << 64:
            raise QbenchError(f"the seed is {self.seed}. Give a whole number from 0 to 2^64 - 1.")

    @property
    def is_stochastic(self) -> bool:
        return self.stochastic_casting or self.scale == "stochastic"

    @property
    def scale_key(self) -> int:
        """The key of the `noise` for each group's exponent."""
        return self._key(1)

    @property
    def element_key(self) -> int:
        """The key of the `noise` for each element."""
        return self._key(2)

    def _key(self, stream: int) -> int:
        return int(scramble(scramble(scramble(stream) + (self.seed >> 32)) + self.seed))


def resolve(layout: Layout, rounding: "Rounding | str | None") -> Rounding:
    """A `Rounding` whose `scale` is one of the layout's rules. Text stands for that rule alone."""
    if not isinstance(rounding, Rounding):
        rounding = Rounding(rounding)
    rules = {"mx4": MX4_RULES, "ocp": OCP_RULES}.get(layout.family, SCALE_RULES)
    if rounding.stochastic_casting and layout.family != "mx4":
        raise QbenchError(f"{layout.kind} has no stochastic casting. Use mx4, or leave it out.")
    if rounding.scale is None:
        return replace(rounding, scale=rules[0])
    if rounding.scale not in rules:
        raise QbenchError(f'{layout.kind} has no rounding "{rounding.scale}". Use one of: {", ".join(rules)}.')
    return rounding
