"""Hands a cell's stored timing rounds to pytest-benchmark, for its table and its JSON."""

from types import SimpleNamespace

import pytest

from qbench.report.text import counted, visible
from qbench.store.results import Cell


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
