"""The names of the metrics that give the KL of one part of the data: a category, or a range of positions."""

import math
from itertools import pairwise

# As slices of a sequence's tokens.
POSITION_RANGES = {
    f"{low}:{'' if high == math.inf else high}": (low, high)
    for low, high in pairwise((0, 128, 512, 2048, 8192, 32768, math.inf))
}


def part_metric(part: str) -> str:
    return f"kl[{part}]"


def part_of(metric: str) -> str | None:
    """The category or the range that a metric such as "kl[code]" or "kl[0:128]" names."""
    return metric[3:-1] if metric.startswith("kl[") and metric.endswith("]") else None
