"""results.csv: one row for each cell, at full precision."""

import csv
import io
from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from operator import attrgetter

from qbench.report import text
from qbench.report.content import plans
from qbench.report.content.tables import share_of_checkpoint
from qbench.store.results import Cell, Metric, Results

_FORMULA_STARTS = ("=", "+", "-", "@")
_IDENTITY = ("id", "model", "scheme", "status", "reason", "dtype", "head", "checkpoint_dtype", "checkpoint_bytes")
_ABSENT = Metric(value=None)
_DERIVED: dict[str, Callable[[Cell], object]] = {
    "share_of_checkpoint": lambda cell: (share_of_checkpoint(cell) or _ABSENT).value,
    "fallback_tensors": lambda cell: len(plans.fell_back(cell.plan)) if cell.plan else None,
    "fallback_share": lambda cell: (
        plans.share_of_parameters(plans.fell_back(cell.plan), cell.plan) if cell.plan else None
    ),
    "kernels": lambda cell: "; ".join(f"{name}: {path}" for name, path in cell.kernels.items()),
    **{name: attrgetter(name) for name in ("runtime", "activations", "kv_cache")},
    "float_dtype": lambda cell: cell.float_dtype or cell.dtype,
    "rules": attrgetter("rules"),
    "checkpoint_format": attrgetter("checkpoint_format"),
}


class MetricColumns:
    """A column for each metric that some cell stores, followed by two for its interval if any cell has one."""

    def __init__(self, cells: Iterable[Cell]) -> None:
        self._bounded: dict[str, bool] = {}
        for cell in cells:
            for key, metric in cell.metrics.items():
                self._bounded[key] = self._bounded.get(key, False) or metric.low is not None
        endings = {True: ("", ".low", ".high"), False: ("",)}
        self.titles = [key + end for key, bounded in self._bounded.items() for end in endings[bounded]]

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
        words = [*(getattr(cell, name) for name in _IDENTITY), *(read(cell) for read in _DERIVED.values())]
        rows.append([*words, *metrics.of(cell), missing, "; ".join(cell.notices)])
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


@lru_cache(maxsize=1 << 16)
def _no_formula(field: str) -> str:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads."""
    field = text.visible(field)
    return f"'{field}" if field.lstrip().startswith(_FORMULA_STARTS) else field
