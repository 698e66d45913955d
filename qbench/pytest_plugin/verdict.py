"""Turns a judged cell into a test's outcome, its properties and its timings."""

import warnings
from typing import NoReturn

import pytest

from qbench.pytest_plugin.options import with_pytest_flags
from qbench.report.content.runtimes import runtime_notices
from qbench.report.gates import explain_cell, unconfirmed
from qbench.report.text import visible
from qbench.store.results import Cell


def conclude(item: pytest.Item, cells: list[Cell]) -> None:
    """Fails unless every cell is accepted. A gate that is inconclusive, and asks for a warning, gives one."""
    lines = [f"{gate.status}: {gate.message}" for cell in cells for gate in cell.gates]
    item.add_report_section("call", "qbench gates", printable("\n".join(lines)))
    if failures := [line for cell in cells if not cell.accepted for line in _causes(cell)]:
        fail("\n".join(failures))
    for cell in cells:
        if cell.status == "inconclusive":
            warn(item, "\n".join(_causes(cell)))
        for notice in (*runtime_notices(cell), *filter(None, [unconfirmed([cell])])):
            warn(item, f"{cell.id}: {notice}")


def record_metrics(item: pytest.Item, cell: Cell) -> None:
    """Adds the cell's metrics to the test's properties, which --junitxml writes."""
    item.user_properties += [(name, metric.value) for name, metric in cell.metrics.items() if metric.value is not None]


def fail(message: str) -> NoReturn:
    raise pytest.fail.Exception(printable(message), pytrace=False) from None


def warn(item: pytest.Item, message: str) -> None:
    # At line 0, so that no unrelated line of the file is quoted beneath it.
    warnings.warn_explicit(printable(message), UserWarning, str(item.path), 0)


def printable(message: str) -> str:
    return "\n".join(map(visible, with_pytest_flags(message).split("\n")))


def _causes(cell: Cell) -> list[str]:
    return [f"{visible(cell.id)}: {cause}" for cause in explain_cell(cell) or [cell.status]]
