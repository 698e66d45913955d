"""What a search must stay within."""

import math
from dataclasses import dataclass
from decimal import ROUND_CEILING, Context, Decimal

from qbench.report import text
from qbench.stats.intervals import MIN_UNITS
from qbench.suite.messages import at
from qbench_kernels.errors import QbenchError
from qbench_quantizers.gguf.quantizing.request import parse_size


@dataclass(frozen=True)
class Budget:
    """It has exactly one of the three."""

    bits: float | None = None
    size: int | None = None
    max_kl: float | None = None

    def __str__(self) -> str:
        if self.size is not None:
            return f"--size {self.size}"
        return f"--max-kl {self.max_kl}" if self.bits is None else f"--bits {self.bits}"

    def nbytes(self, parameters: int) -> int | None:
        return self.size if self.bits is None else int(Decimal(str(self.bits)) * parameters / 8)

    def check_windows(self, count: int) -> None:
        if self.max_kl is not None and count < MIN_UNITS:
            raise QbenchError(
                f"--max-kl is held to an interval, which takes {MIN_UNITS} windows of each text, not {count}. "
                "Give more tokens, or lower --context."
            )

    def check_reachable(self, smallest: int, parameters: int) -> None:
        if (nbytes := self.nbytes(parameters)) is None or smallest <= nbytes:
            return
        bits = rounded_up(Decimal(8 * smallest) / parameters)
        nearest = f"--size {rounded_up(Decimal(smallest) / (1 << 20))}MiB" if self.bits is None else f"--bits {bits}"
        raise QbenchError(
            f"{self} cannot be met: the smallest mix of these formats takes {smallest:,} bytes ({text.size(smallest)}, "
            f"{bits} bits per weight). The nearest budget that can is {nearest}, or add smaller --formats."
        )


def rounded_up(value: Decimal | float) -> str:
    return f"{Context(prec=4, rounding=ROUND_CEILING).plus(Decimal(value)).normalize():f}"


def parse_budget(bits: float | None, size: str | None, max_kl: float | None) -> Budget:
    if sum(one is not None for one in (bits, size, max_kl)) != 1:
        raise QbenchError("give exactly one budget: --bits 4.5, --size 80MiB or --max-kl 0.02.")
    for option, value, example in (("--bits", bits, 4.5), ("--max-kl", max_kl, 0.02)):
        if value is not None and not 0 < value < math.inf:
            raise QbenchError(f"{option} is {value}. Give a number above 0, such as {example}.")
    with at("--size"):
        return Budget(bits, None if size is None else parse_size(size, least=1000), max_kl)
