"""Turns a judged cell into a test's outcome, its properties and its timings."""

import warnings
from collections.abc import Sequence
from types import SimpleNamespace
from typing import NoReturn

import pytest

from qbench.pytest_plugin.options import with_pytest_flags
from qbench.report.content.runtimes import runtime_notices
from qbench.report.gates import explain_cell, unconfirmed
from qbench.report.text import counted, visible
from qbench.store.results import Cell


def conclude(item: pytest.Item, cells: list[Cell], advice: Sequence[str] = ()) -> None:
    """Fails unless every cell is accepted. A gate that is inconclusive, and asks for a warning, gives one."""
    lines = [f"{gate.status}: {gate.message}" for cell in cells for gate in cell.gates]
    item.add_report_section("call", "qbench gates", printable("\n".join(lines)))
    if failures := [line for cell in cells if not cell.accepted for line in _causes(cell)]:
        fail("\n".join([*failures, *map(visible, advice)]))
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


def record_timings(item: pytest.Item, cell: Cell, *, cached: bool, label: str = "") -> None:
    """Hands the cell's timing rounds to pytest-benchmark. `label` tells apart the cells of one test."""
    session = item.config.pluginmanager.get_plugin("pytest-benchmark")
    if session is None or session.disabled or session.skip:
        return
    # The `benchmark` fixture can only time a call that it makes itself, and these rounds ran earlier or elsewhere.
    from pytest_benchmark.stats import Metadata

    for samples in cell.samples.speed:
        phases = {"prefill": (samples.cell.prefill, samples.prompt), "decode": (samples.cell.decode, samples.generate)}
        if samples.unit:
            phases = {"forward": (samples.cell.decode, 1)}
        for phase, (rounds, tokens) in phases.items():
            work = phase if samples.unit else f"{phase} of {counted(tokens, 'token')}"
            case = f"{label}{phase}@{samples.batch}"
            source = SimpleNamespace(
                name=visible(f"{item.name if label else cell.id}[{case}]"),
                fullname=visible(f"{item.nodeid}[{case}]"),
                group=visible(f"{cell.model}: {work} at batch {samples.batch}"),
                param=case,
                params={"model": cell.model, "scheme": cell.scheme, "phase": phase, "batch": samples.batch},
                extra_info={
                    samples.unit or "tokens": tokens * samples.batch,
                    "cached": cached,
                    "machine": samples.machine,
                },
                cprofile_stats=None,
                has_error=False,
            )
            entry = Metadata(source, iterations=1, options={"timer": "perf_counter"})  # type: ignore[no-untyped-call]
            for seconds in rounds:
                entry.update(seconds)  # type: ignore[no-untyped-call]
            session.benchmarks.append(entry)
