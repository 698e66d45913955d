"""Applies gates to cells, stored results and timings. What is missing, not finite or incomparable never passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import ValidationError

from qbench.gates.changes import has_other_replies, with_changes
from qbench.gates.needed import add_advice
from qbench.gates.targets import applies, is_for
from qbench.gates.wording import figure, number, why
from qbench.stats import metrics, scores
from qbench.stats.intervals import transform
from qbench.stats.pairs import on_shared_windows
from qbench.stats.series import Series, change_between, higher_is_better, series
from qbench.stats.table import is_speedup, measurement_of
from qbench.store.results import BASELINE, Cell, GateOutcome, Metric, Results, load_results, results_file
from qbench.store.samples import Samples, SpeedSamples
from qbench.store.suite_schema import Document, Gate, Speed, explain
from qbench_kernels.errors import QbenchError

_OF_THE_RUNTIME = ("speed", "forward", "warm-up", "memory")  # measurements whose figures depend on it
_ON_CUDA = (metrics.RESERVED_METRIC, metrics.ENERGY_METRIC)

Verdict = Literal["passed", "failed", "inconclusive"]
# A later run cannot add rounds to its baseline, so a run that may become one takes this many times `rounds`.
_BASELINE_FACTOR = 4


def judge_cell(
    cell: Cell, baseline: Cell | None, gates: Sequence[Gate], earlier: Results | None, machine: str | None
) -> Cell:
    """A copy of the cell with its gates' outcomes and its status. `baseline` is the float cell of the same run."""
    judging = _JudgedCell(cell, cell if cell.scheme == BASELINE else baseline, machine)
    outcomes = [one for gate in gates if applies(gate, cell.model, cell.scheme) for one in judging.judge(gate, earlier)]
    judged = cell.model_copy(update={"gates": outcomes})
    if cell.status in ("error", "skipped"):
        return judged
    failures = [*filter(None, [cell.failure]), *(one.message for one in outcomes if one.status == "failed")]
    doubts = [one.message for one in outcomes if one.status == "inconclusive"]
    judged.status = "failed" if failures else "inconclusive" if doubts else "passed"
    judged.reason = " ".join(text if text.endswith(".") else f"{text}." for text in failures or doubts) or None
    return judged


@dataclass(frozen=True)
class _JudgedCell:
    """A cell with what its gates need: the float cell and the machine of the same run."""

    cell: Cell
    baseline: Cell | None
    machine: str | None

    def judge(self, gate: Gate, earlier: Results | None) -> Iterator[GateOutcome]:
        if gate.max is not None:
            yield self._bound(gate, "max", gate.max)
        if gate.min is not None:
            yield self._bound(gate, "min", gate.min)
        if gate.max_regression is not None:
            yield self._regression(gate, earlier)

    def series(self, metric: str) -> Series | None:
        return series(self.cell, self.baseline, metric, self.machine)

    def metric(self, name: str) -> Metric:
        found = self.cell.metrics.get(name)
        if self.cell.status in ("error", "skipped") and (found is None or found.value is None):
            return Metric(value=None, reason=self.cell.reason or f"the cell's status is {self.cell.status}")
        if found is None and name.partition("@")[0] in _ON_CUDA and self.cell.samples.memory:
            return Metric(value=None, reason="only a run on CUDA measures it")
        if found is None and name == metrics.FILE_METRIC:
            return Metric(value=None, reason="the cell is quantized in memory, and has no file")
        if found is None:
            skipped = self.cell.metrics.get(f"{name.partition('.')[0]}.flips")
            unscored = skipped is not None and name.partition(".")[0] not in self.cell.samples.tasks
            return Metric(value=None, reason=skipped.reason if skipped and unscored else "it was not measured")
        return found

    def beside(self, other: "_JudgedCell") -> "_JudgedCell":
        """The same, on only the windows that `other` has scored too."""
        return _JudgedCell(*on_shared_windows(self.cell, other.cell, self.baseline), self.machine)

    def _own_speed_baseline(self, metric: str) -> str | None:
        """What a speed-up is over, where that is not the float cell."""
        return self.cell.timed_against if is_speedup(metric) and self.cell.has_own_backend else None

    def _bound(self, gate: Gate, kind: Literal["max", "min"], limit: float) -> GateOutcome:
        observed, level = self.metric(gate.metric), self.baseline.value(gate.metric) if self.baseline else None
        outcome = _outcome(gate, kind, limit, observed, level)
        rule = f"the limit is {kind} {number(limit, unlike=observed.value)}"
        if against := self._own_speed_baseline(gate.metric):
            outcome.baseline, rule = None, f"{rule}, against {against}"
        elif level is not None:
            rule += f", the float baseline {'in torch ' if self.cell.has_own_backend else ''}{number(level)}"
        if observed.value is None:
            outcome.message = f"{gate.metric} has no value, so it cannot pass {kind} {number(limit)}: {why(observed)}"
            return outcome
        outcome.status = _verdict(observed, limit, 1 if kind == "max" else -1)
        outcome.message = f"{gate.metric} is {figure(observed, limit=limit)}; {rule}."
        if outcome.status == "inconclusive":
            is_ratio = is_speedup(gate.metric) or gate.metric.endswith((".recovery", "_ratio"))
            add_advice(outcome, self.cell, self.series(gate.metric) or Series(), abs(limit - is_ratio))
        return outcome

    def _regression(self, gate: Gate, earlier: Results | None) -> GateOutcome:
        limit, relative = gate.regression_limit
        name, shown = gate.metric, number(limit, relative)
        outcome = _outcome(gate, "max_regression", limit, Metric(value=None), None)
        outcome.relative = relative
        if earlier is None:
            # A cell kept from a run that had a baseline keeps that verdict: leaving --baseline out clears no failure.
            for stored in self.cell.gates:
                if (stored.metric, stored.kind, stored.limit, stored.relative) == (name, outcome.kind, limit, relative):
                    return stored.model_copy(update={"warn_only": outcome.warn_only})
            outcome.status, outcome.observed.reason = "skipped", "there is no --baseline"
            outcome.message = f"{name} max_regression {shown} is skipped: there is no --baseline to compare with."
            return outcome
        try:
            before = _earlier_cell(earlier, self.cell)
            _check_alike(name, self.cell, before.cell)
            after, before = self.beside(before), before.beside(self)
            (value, now), (level, then) = after._evidence(name, "this run"), before._evidence(name, "the baseline run")
            outcome.baseline = level
            if now.basis != then.basis and measurement_of(name) in ("fidelity", "top tokens", "replies"):
                _check_same_replies(self.cell, before.cell)
            worse = self._worsening(name, value, now, level, then, relative)
            scale = abs(level) if relative else 1.0
            if scale == 0 and (worse.value or 0) > 0:
                raise _NoComparisonError(f"it went from 0 to {number(value)}, which is no percentage. Give a number")
        except _NoComparisonError as error:
            outcome.observed.reason = str(error)
            outcome.message = f"{name} cannot pass max_regression {shown}: {why(outcome.observed)}"
            return outcome
        outcome.observed = transform(worse, lambda amount: amount / (scale or 1.0))
        outcome.status = _verdict(worse, limit * scale, 1)
        elsewhere = is_speedup(name) and self.cell.samples.speed[0].machine != before.cell.samples.speed[0].machine
        over = self._own_speed_baseline(name)
        outcome.message = (
            f"{name}{f' over {over}' if over else ''} is {figure(after.metric(name))} "
            f"against the baseline run's {number(level)}{', from other hardware' if elsewhere else ''}: "
            f"a regression of {figure(outcome.observed, relative and scale > 0, limit=limit)}; the limit is {shown}."
        )
        if outcome.status == "inconclusive":
            add_advice(outcome, after.cell, now, limit, then, scale or 1.0)
        return outcome

    def _evidence(self, name: str, run: str) -> tuple[float, Series]:
        found, samples = self.metric(name), self.series(name)
        if found.value is None:
            raise _NoComparisonError(f"it has no value in {run}: {found.reason or 'no reason is stored'}")
        if samples is None:
            raise _NoComparisonError(f"{run} does not store the samples behind it")
        return found.value, samples

    def _worsening(self, name: str, value: float, now: Series, level: float, then: Series, relative: bool) -> Metric:
        if now.basis != then.basis:
            if is_speedup(name):
                raise _NoComparisonError(
                    "the runs are not comparable: they differ in [speed] settings or in the loop. Rerun the baseline"
                )
            if measurement_of(name) in (*_OF_THE_RUNTIME, "weights"):
                raise _NoComparisonError(
                    "the runs are not comparable: they differ in hardware, thread count or [speed] settings. "
                    "Speed-ups can be gated across machines"
                )
            raise _NoComparisonError("the runs are not comparable: they differ in data or protocol. Rerun the baseline")
        higher = higher_is_better(self.cell, name)
        if higher is None:
            raise _NoComparisonError("its task does not say which direction is better. Use max or min")
        change = change_between(value, now, level, then, relative=relative)
        if change.value is None:
            raise _NoComparisonError(change.reason or "the runs are not comparable")
        return transform(change, lambda amount: 0.0 - amount if higher else amount)


class _NoComparisonError(Exception):
    pass


def _check_alike(metric: str, cell: Cell, earlier: Cell) -> None:
    """The default dtype depends on the device, and moves every figure: float32 would hide a regression from bf16."""
    if cell.rules != earlier.rules:
        older = "baseline" if earlier.rules < cell.rules else "suite"
        raise _NoComparisonError(
            f"the runs are not comparable: this one was measured under version {cell.rules} of qbench's rules, and the "
            f"baseline run under version {earlier.rules}. Rerun the {older}"
        )
    if cell.random_weights != earlier.random_weights:
        raise _NoComparisonError("the weights are random in only one of the two runs. Rerun the baseline")
    pairs = [(cell.dtypes, earlier.dtypes)]
    if measurement_of(metric) in _OF_THE_RUNTIME:
        pairs.append((cell.runtime, earlier.runtime))
    for here, there in pairs:
        if here and there and here != there:
            raise _NoComparisonError(f"it ran in {here} here, and in {there} in the baseline run. Rerun the baseline")


def _check_same_replies(cell: Cell, earlier: Cell) -> None:
    """Says so where the two runs scored a model's own replies, and it wrote different ones."""
    if has_other_replies(cell, earlier):
        raise _NoComparisonError(
            "the runs are not comparable: the float model wrote other replies than in the baseline run, as it may with "
            "another checkpoint, machine or [fidelity] section. To score the same ones in every run, copy the baseline "
            "run's file in replies/, and name the copy as fidelity.text. Or rerun the baseline"
        )


def _earlier_cell(earlier: Results, cell: Cell) -> _JudgedCell:
    by_scheme = {other.scheme: other for other in earlier.cells if other.model == cell.model}
    if cell.scheme not in by_scheme:
        raise _NoComparisonError(f"the baseline run has no cell {cell.id}")
    return _JudgedCell(by_scheme[cell.scheme], by_scheme.get(BASELINE), earlier.environment.get("machine"))


def _outcome(
    gate: Gate, kind: Literal["max", "min", "max_regression"], limit: float, observed: Metric, level: float | None
) -> GateOutcome:
    """An outcome that starts as a failure, so that only evidence makes a gate pass."""
    return GateOutcome(
        metric=gate.metric,
        kind=kind,
        limit=limit,
        status="failed",
        observed=observed,
        baseline=level,
        warn_only=gate.inconclusive == "warn",
        message="",
    )


def _verdict(observed: Metric, limit: float, sign: int) -> Verdict:
    """`sign` is 1 where the limit is an upper one."""
    assert observed.value is not None
    bounds = [bound for bound in (observed.low, observed.high) if bound is not None]
    if len(bounds) < 2 and observed.reason not in (None, scores.NOT_A_MEAN):
        return "inconclusive"  # the figure is an estimate, and how good a one is unknown
    points = (observed.value, *bounds)
    # A value on the limit is inside it, though in binary 0.6 - 0.59 is above 0.01.
    inside = [sign * point <= sign * limit or math.isclose(point, limit, rel_tol=1e-13) for point in points]
    return "passed" if all(inside) else "inconclusive" if any(inside) else "failed"


def judge_stored(path: Path, baseline: Path | None) -> Results:
    """Judges results by the gates stored with them. A cell that a gate needs and the file lacks is a failure."""
    results, path = load_results(path), results_file(path)
    if not results.resolved_suite.get("gates"):
        raise QbenchError(f"{path}: its suite declares no gates. Add [[gates]] to the suite, and run it again.")
    try:
        stored = {key: results.resolved_suite.get(key) for key in ("models", "schemes", "gates")}
        document = Document.model_validate(stored | {"scheme": results.resolved_suite.get("scheme", {})})
    except ValidationError as error:
        raise QbenchError(f"{path}: resolved_suite: {explain(error)}") from None
    for position, gate in enumerate(document.gates):
        if gate.max_regression is not None and baseline is None:
            raise QbenchError(f"{path}: gates[{position}] has max_regression, so it needs --baseline RESULTS.")
    earlier = None if baseline is None else load_results(baseline)
    cells = {(cell.model, cell.scheme): cell for cell in results.cells}
    if len(cells) < len(results.cells):
        twice = next(cell for cell in results.cells if cells[cell.model, cell.scheme] is not cell)
        raise QbenchError(f"{path}: it holds the cell {twice.id} twice. Judge each run's own results.")
    tables, pending = {name.casefold(): table for name, table in document.scheme.items()}, results.pending
    for model in (entry.name or entry.path or "" for entry in document.models):
        own = (name for name in document.schemes if is_for(tables.get(name.casefold(), {}), model))
        for scheme in (BASELINE, *own):
            if (model, scheme) not in cells and any(applies(gate, model, scheme) for gate in document.gates):
                cell_id, missing = f"{model}::{scheme}", "the cell is missing from the results"
                cells[model, scheme] = Cell(id=cell_id, model=model, scheme=scheme, status="failed", failure=missing)
                pending = [other for other in pending if other != cell_id]
    for position, gate in enumerate(document.gates):
        if not any(applies(gate, model, scheme) for model, scheme in cells):
            raise QbenchError(f"{path}: gates[{position}] matches no cell, so it checks nothing. Run the suite again.")
    gates, machine = document.gates, results.environment.get("machine")
    judged = [judge_cell(cell, cells.get((cell.model, BASELINE)), gates, earlier, machine) for cell in cells.values()]
    judged = [with_changes(cell, results.environment, earlier) for cell in judged]
    return results.model_copy(update={"cells": judged, "pending": pending})


@dataclass(frozen=True)
class SpeedJudge:
    """Tells the timing loop whether the gates on speed have enough rounds."""

    cell: Cell
    gates: tuple[Gate, ...]
    earlier: Results | None
    speed: Speed

    def __call__(self, speed: list[SpeedSamples]) -> bool:
        figures = metrics.speed_metrics(speed, self.cell.scheme == BASELINE)
        cell = self.cell.model_copy(update={"metrics": figures, "samples": Samples(speed=speed)})
        statuses = {outcome.status for outcome in judge_cell(cell, None, self.gates, self.earlier, None).gates}
        if "skipped" in statuses and len(speed[0].cell.decode) < _BASELINE_FACTOR * self.speed.rounds:
            return False
        return "inconclusive" not in statuses


def enough_rounds(cell: Cell, document: Document, earlier: Results | None) -> SpeedJudge | None:
    """None when no gate waits on this cell's timings."""
    timed = [gate for gate in document.gates if measurement_of(gate.metric) in ("speed", "forward")]
    gates = tuple(gate for gate in timed if applies(gate, cell.model, cell.scheme))
    if not gates or document.speed is None:
        return None
    if earlier is not None:
        twins = [other for other in earlier.cells if other.id == cell.id]
        earlier = earlier.model_copy(update={"cells": twins})
        # The cell has no protocol yet, so it would pass for torch's. The timings' own loop still tells runtimes apart.
        cell = cell.model_copy(update={"protocol": twins[0].protocol if twins else {}})
    return SpeedJudge(cell, gates, earlier, document.speed)
