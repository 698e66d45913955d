"""Totals over a plan's rows."""

import math
from collections import Counter, defaultdict

from qbench.report import text
from qbench.store.samples import PlanRow


def stored_as(row: PlanRow) -> str:
    return row.format or row.dtype


def by_format(rows: list[PlanRow]) -> dict[str, list[PlanRow]]:
    """The rows of each format or float dtype, the one that takes the most bytes first."""
    groups = defaultdict(list)
    for row in rows:
        groups[stored_as(row)].append(row)
    return dict(sorted(groups.items(), key=lambda group: -sum(row.nbytes for row in group[1])))


def share_of_parameters(part: list[PlanRow], rows: list[PlanRow]) -> float:
    return sum(row.numel for row in part) / max(sum(row.numel for row in rows), 1)


def fell_back(rows: list[PlanRow]) -> list[PlanRow]:
    return [row for row in rows if row.fell_back]


def fallbacks(rows: list[PlanRow]) -> str | None:
    """For example "180 tensors (59.2% of the parameters) fell back: 166 from q4_k to q5_0 and ..."."""
    if not (fell := fell_back(rows)):
        return None
    moves = Counter(f"from {row.requested} to {stored_as(row)}" for row in fell)
    return (
        f"{text.counted(len(fell), 'tensor')} ({text.percent(share_of_parameters(fell, rows))} of the parameters) "
        f"fell back: {text.listed(f'{count} {move}' for move, count in moves.most_common())}"
    )


def error_by_layer(rows: list[PlanRow]) -> dict[int | None, float]:
    """The norm of the error over the norm of the weights, for the packed tensors of each layer.

    The key None holds those outside the layers, such as the head.
    """
    errors: dict[int | None, float] = defaultdict(float)
    signals: dict[int | None, float] = defaultdict(float)
    for row in rows:
        if row.format is not None and row.squared_error is not None and row.squared_weight is not None:
            errors[row.layer] += row.squared_error
            signals[row.layer] += row.squared_weight
    return {layer: math.sqrt(errors[layer] / signal) for layer, signal in signals.items() if signal > 0}
