"""results.csv: one row for each cell, at full precision."""

import csv
import io
from collections.abc import Iterable, Sequence
from functools import lru_cache

from qbench.report import text
from qbench.report.content import plans
from qbench.report.content.columns import share_of_checkpoint
from qbench.store.results import Cell, Metric, Results

_FORMULA_STARTS = ("=", "+", "-", "@")
_IDENTITY = ("id", "model", "scheme", "status", "reason", "dtype", "head", "checkpoint_dtype", "checkpoint_bytes")
_DERIVED = (
    "share_of_checkpoint",
    "fallback_tensors",
    "fallback_share",
    "kernels",
    "runtime",
    "activations",
    "kv_cache",
    "float_dtype",
    "rules",
)
_ABSENT = Metric(value=None)


class MetricColumns:
    """A column for each metric that some cell stores, followed by two for its interval if any cell has one."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self._bounded: dict[str, bool] = {}
        for cell in cells:
            for key, metric in cell.metrics.items():
                self._bounded[key] = self._bounded.get(key, False) or metric.low is not None
        self.titles = [
            key + end for key, ends in self._bounded.items() for end in ("", ".low", ".high")[: 1 + 2 * ends]
        ]

    def of(self, cell: Cell) -> list[float | None]:
        figures: list[float | None] = []
        for key, ends in self._bounded.items():
            metric = cell.metrics.get(key, _ABSENT)
            figures += (metric.value, metric.low, metric.high) if ends else (metric.value,)
        return figures


def render_csv(results: Results) -> str:
    metrics = MetricColumns(results.cells)
    rows: list[Sequence[object]] = [header := [*_IDENTITY, *_DERIVED, *metrics.titles, "missing", "notices"]]
    for cell in results.cells:
        missing = "; ".join(f"{key}: {m.reason}" for key, m in cell.metrics.items() if m.value is None and m.reason)
        identity = [getattr(cell, name) for name in _IDENTITY]
        rows.append([*identity, *_derived(cell), *metrics.of(cell), missing, "; ".join(cell.notices)])
    written = {cell.id for cell in results.cells}
    for cell_id in (cell_id for cell_id in results.pending if cell_id not in written):
        model, _, scheme = cell_id.partition("::")
        rows.append([cell_id, model, scheme, "pending", *[None] * (len(header) - 4)])
    return csv_text(rows)


def csv_text(rows: Iterable[Iterable[object]]) -> str:
    output = io.StringIO()
    safe = ([_no_formula(field) if isinstance(field, str) else field for field in row] for row in rows)
    csv.writer(output, lineterminator="\n").writerows(safe)
    return output.getvalue()


def _derived(cell: Cell) -> list[object]:
    fell = [row for row in cell.plan if row.fell_back]
    kernels = "; ".join(f"{name}: {path}" for name, path in cell.kernels.items())
    return [
        share_of_checkpoint(cell),
        len(fell) if cell.plan else None,
        plans.share_of_parameters(fell, cell.plan) if cell.plan else None,
        kernels,
        cell.runtime,
        cell.activations,
        cell.kv_cache,
        cell.float_dtype or cell.dtype,
        cell.rules,
    ]


@lru_cache(maxsize=1 << 16)
def _no_formula(field: str) -> str:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads."""
    field = text.visible(field)
    return f"'{field}" if field.lstrip().startswith(_FORMULA_STARTS) else field
