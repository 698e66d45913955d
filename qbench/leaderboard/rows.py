"""The rows of a leaderboard: each distinct cell of the merged results, once."""

import hashlib
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from qbench.leaderboard.reading import Source
from qbench.report import text
from qbench.report.content.runtimes import large_gap, ran_decoded, ran_on_reference
from qbench.store.results import Cell, Results

SECTIONS = ("fidelity", "tasks", "speed")
UNTRAINED = "the weights are random"

_HARDWARE = ("cpu", "cores", "threads", "device", "device_name", "kernels")
_WITHOUT_FIGURES = ("error", "skipped")


@dataclass(frozen=True)
class Standing:
    """A rank within a group, or the reason for having none."""

    rank: int | None = None
    group: int | None = None
    tied: bool = False
    reason: str | None = None


@dataclass(eq=False)
class Row:
    cell: Cell
    source: Source
    run: int  # the source's index
    plan: int | None
    digest: str  # of what was measured, and where
    hardware: str
    machine: bytes | None  # equal where speeds compare; None when the results do not say
    rules: str | None = None  # named where they are not this release's
    tag: str = ""  # tells apart the rows that share a cell id, and flags what limits its figures
    standings: dict[str, Standing] = field(default_factory=dict)  # for each measure that the cell stores

    @property
    def kernels(self) -> str:
        return str(self.source.results.environment.get("kernels") or "")

    @property
    def problem(self) -> str | None:
        """Why none of its figures is ranked. A failed gate is no reason: it leaves the figures sound."""
        cell = self.cell
        if cell.status in _WITHOUT_FIGURES:
            return cell.reason or f"its status is {cell.status}"
        return cell.failure

    def why_unranked(self, key: str) -> str:
        standing = self.standings.get(key)
        absent = UNTRAINED if self.cell.random_weights and not key.startswith("decode_") else "not measured"
        return (standing and standing.reason) or self.problem or absent


def merge(sources: list[Source]) -> list[Row]:
    """A cell that several files hold, as after a cached rerun, is credited to the latest."""
    distinct: dict[str, Row] = {}
    reached = {cell.id for source in sources for cell in source.results.cells}
    for run, source in enumerate(sources):
        pending = [(_pending(cell_id), None) for cell_id in source.results.pending if cell_id not in reached]
        timed = (speed.machine for cell in source.results.cells for speed in cell.samples.speed)
        environment = {"machine": next(timed, None)} | source.results.environment
        for cell, plan in [*zip(source.results.cells, source.plans, strict=True), *pending]:
            hardware, machine = _hardware(cell, environment)
            digest = _digest(cell, source.results, machine)
            distinct[digest] = Row(cell, source, run, plan, digest, hardware, machine)
    rows = list(distinct.values())
    _tell_runs_apart(rows)
    _tell_machines_apart(rows)
    mixed = len({row.cell.rules for row in rows if row.cell.metrics}) > 1
    for row in rows:
        # A file that another program wrote has no keys, and nothing is known of its rules.
        row.rules = row.cell.other_rules if row.cell.metrics and (mixed or row.cell.key) else None
        flags = {
            str(row.rules): mixed and row.rules,
            f"activations {row.cell.activations}": row.cell.activations,
            f"KV cache {row.cell.kv_cache}": row.cell.kv_cache,
            "runs as floats": ran_decoded(row.cell),
            "large runtime gap": large_gap(row.cell),
            "random weights": row.cell.random_weights,
            "reference kernel": ran_on_reference(row.cell) and "reference" not in row.kernels,
        }
        row.tag = ", ".join(filter(None, (row.tag, *(flag for flag, holds in flags.items() if holds))))
    return rows


def _pending(cell_id: str) -> Cell:
    model, _, scheme = cell_id.partition("::")
    return Cell(id=cell_id, model=model, scheme=scheme, status="skipped", reason="the run did not reach it")


def _digest(cell: Cell, results: Results, machine: bytes | None) -> str:
    """Gates are left out: judging a cell again does not make it another."""
    samples, suite = cell.samples, [results.suite, *map(results.resolved_suite.get, SECTIONS)]
    parts: list[object] = [
        [cell.id, cell.model, cell.scheme, cell.dtypes, cell.head, cell.failure, cell.rules],
        cell.status in _WITHOUT_FIGURES and [cell.status, cell.reason],
        sorted(cell.metrics.items()),
        json.dumps(cell.protocol or suite, sort_keys=True),
        samples.fidelity and samples.fidelity.fingerprint,
        sorted((name, task.fingerprint) for name, task in samples.tasks.items()),
        [(speed.batch, speed.prompt, speed.generate) for speed in samples.speed],
        machine or json.dumps(results.environment, sort_keys=True),
    ]
    return hashlib.sha256(to_json(parts)).hexdigest()[:16]


def _tell_runs_apart(rows: list[Row]) -> None:
    ids, seen = Counter(row.cell.id for row in rows), Counter[tuple[str, int]]()
    for row in rows:
        if ids[row.cell.id] > 1:
            seen[row.cell.id, row.run] += 1
            repeat = seen[row.cell.id, row.run]
            row.tag = f"run {row.run + 1}" + (f".{repeat}" if repeat > 1 else "")


def _tell_machines_apart(rows: list[Row]) -> None:
    """One processor at one thread count can still differ: in the kernels that it may use, or in its number of cores."""
    kernels: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        kernels[row.hardware].add(row.kernels)
    for row in rows:
        if row.machine and row.kernels and len(kernels[row.hardware]) > 1:
            row.hardware += f", {row.kernels}"
    machines: dict[str, dict[bytes | None, int]] = defaultdict(dict)
    for row in rows:
        machines[row.hardware].setdefault(row.machine, len(machines[row.hardware]) + 1)
    for row in rows:
        if len(alike := machines[row.hardware]) > 1:
            row.hardware += f", machine {alike[row.machine]}"


def _hardware(cell: Cell, environment: dict[str, Any]) -> tuple[str, bytes | None]:
    stated = environment.get("machine")
    timed = cell.samples.speed[0].machine if cell.samples.speed else stated
    on_gpu = not cell.other_runtime and environment.get("device_name")  # other runtimes use the CPU
    name = on_gpu or environment.get("cpu")
    if timed and (not name or stated != timed):
        name, threads = f"machine {str(timed)[:8]}", None  # the environment describes another one, or none
    else:
        threads = environment.get("threads")
    if not name:
        return "not recorded", None
    label = f"{name}, {text.counted(threads, 'thread')}" if isinstance(threads, int) else str(name)
    reference = "reference" in str(environment.get("kernels", ""))
    label += ", torch reference kernels" if reference else ""
    return label, to_json([timed, *map(environment.get, _HARDWARE)])
