"""results.csv: one row for each cell, at full precision."""

import csv
import io

from qbench.report import text
from qbench.report.content import plans
from qbench.report.content.columns import share_of_checkpoint
from qbench.store.results import Cell, Results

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
_REMARKS = ("missing", "notices")


def render_csv(results: Results) -> str:
    bounded: dict[str, bool] = {}
    for cell in results.cells:
        for key, metric in cell.metrics.items():
            bounded[key] = bounded.get(key, False) or metric.low is not None
    figures = [(key, part) for key in bounded for part in (("value", "low", "high") if bounded[key] else ("value",))]
    header = [*_IDENTITY, *_DERIVED, *(key if part == "value" else f"{key}.{part}" for key, part in figures), *_REMARKS]

    rows: list[list[object]] = [list(header)]
    for cell in results.cells:
        missing = (f"{key}: {m.reason}" for key, m in cell.metrics.items() if m.value is None and m.reason)
        rows.append(
            [
                *(getattr(cell, name) for name in _IDENTITY),
                *_derived(cell),
                *(getattr(cell.metrics.get(key), part, None) for key, part in figures),
                "; ".join(missing),
                "; ".join(cell.notices),
            ]
        )
    written = {cell.id for cell in results.cells}
    for cell_id in (cell_id for cell_id in results.pending if cell_id not in written):
        model, _, scheme = cell_id.partition("::")
        rows.append([cell_id, model, scheme, "pending", *[None] * (len(header) - 4)])

    output = io.StringIO()
    csv.writer(output, lineterminator="\n").writerows([inert(field) for field in row] for row in rows)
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


def inert(field: object) -> object:
    """A spreadsheet runs text that starts like a formula, unless an apostrophe leads. Numbers are left alone."""
    if not isinstance(field, str):
        return field
    field = text.visible(field)
    return f"'{field}" if field.lstrip().startswith(_FORMULA_STARTS) else field
