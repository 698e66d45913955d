"""The small floats that the FP8 and MX layouts hold: a sign, then exponent bits, then mantissa bits."""

import math
from dataclasses import dataclass


@dataclass(frozen=True)
class Element:
    name: str
    exponent_bits: int
    mantissa_bits: int
    largest: float

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.mantissa_bits

    @property
    def bias(self) -> int:
        return (1 << (self.exponent_bits - 1)) - 1

    @property
    def top_power(self) -> int:
        """The exponent of the largest power of two that it holds."""
        return math.frexp(self.largest)[1] - 1


E2M1 = Element("e2m1", 2, 1, 6.0)
E3M0 = Element("e3m0", 3, 0, 16.0)
E2M3 = Element("e2m3", 2, 3, 7.5)
E3M2 = Element("e3m2", 3, 2, 28.0)
# The codes above these two's largest are NaN, and in E5M2 the first of them is Inf.
E4M3 = Element("e4m3", 4, 3, 448.0)
E5M2 = Element("e5m2", 5, 2, 57344.0)
