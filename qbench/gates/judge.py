"""Applies gates to a cell. What is missing, not finite or incomparable never passes."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from qbench.compare import metrics, runs, scores
from qbench.compare.intervals import MIN_UNITS, transform
from qbench.compare.series import Series, higher_is_better, series
from qbench.gates.targets import applies
from qbench.store.results import BASELINE, TORCH, Cell, GateOutcome, Metric, Results
from qbench.suite.schema import Gate

# A 95% interval, and four chances in five that it then clears the limit: 1.96 + 0.84 standard errors.
_ERRORS_TO_DECIDE = 2.8
_FLIPLESS_WIDTH = 3.84  # with no flips in n items, an interval still reaches about this over n
_REMEDIES = {
    "windows": "raise fidelity.tokens",
    "items": "raise tasks.limit",
    "rounds": "raise speed.rounds or speed.max_seconds, or use a quieter machine",
}
_OF_THE_RUNTIME = (*metrics.SPEED_METRICS, metrics.MEMORY_METRIC)

Verdict = Literal["passed", "failed", "inconclusive"]


def judge_cell(
    cell: Cell, baseline: Cell | None, gates: Sequence[Gate], earlier: Results | None, machine: str | None
) -> Cell:
    """A copy of the cell with its gates' outcomes and its status. `baseline` is the float cell of the same run."""
    subject = _Subject(cell, cell if cell.scheme == BASELINE else baseline, machine)
    outcomes = [one for gate in gates if applies(gate, cell.model, cell.scheme) for one in subject.judge(gate, earlier)]
    judged = cell.model_copy(update={"gates": outcomes})
    if cell.status in ("error", "skipped"):
        return judged
    failures = [*filter(None, [cell.failure]), *(one.message for one in outcomes if one.status == "failed")]
    doubts = [one.message for one in outcomes if one.status == "inconclusive"]
    judged.status = "failed" if failures else "inconclusive" if doubts else "passed"
    judged.reason = " ".join(text if text.endswith(".") else f"{text}." for text in failures or doubts) or None
    return judged


@dataclass(frozen=True)
class _Subject:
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
        if found is None:
            skipped = self.cell.metrics.get(f"{name.partition('.')[0]}.flips")
            unscored = skipped is not None and name.partition(".")[0] not in self.cell.samples.tasks
            return Metric(value=None, reason=skipped.reason if skipped and unscored else "it was not measured")
        return found

    def _other_yardstick(self, metric: str) -> str | None:
        is_speedup = metric.partition("@")[0] in ("prefill_speedup", "decode_speedup")
        return self.cell.timed_against if is_speedup and self.cell.runtime != TORCH else None

    def _bound(self, gate: Gate, kind: Literal["max", "min"], limit: float) -> GateOutcome:
        observed, level = self.metric(gate.metric), self.baseline.value(gate.metric) if self.baseline else None
        outcome = _outcome(gate, kind, limit, observed, level)
        rule = f"the limit is {kind} {_number(limit)}"
        if against := self._other_yardstick(gate.metric):
            outcome.baseline, rule = None, f"{rule}, against {against}"
        elif level is not None:
            rule += f", the float baseline {'' if self.cell.runtime == TORCH else 'in torch '}{_number(level)}"
        if observed.value is None:
            outcome.message = f"{gate.metric} has no value, so it cannot pass {kind} {_number(limit)}: {_why(observed)}"
            return outcome
        outcome.status = _verdict(observed, limit, 1 if kind == "max" else -1)
        outcome.message = f"{gate.metric} is {_figure(observed)}; {rule}."
        if outcome.status == "inconclusive":
            neutral = 1.0 if gate.metric.partition("@")[0].endswith((".recovery", "_ratio", "_speedup")) else 0.0
            own = self.series(gate.metric) or Series()
            _add_advice(outcome, own, _variance(own), abs(limit - neutral))
        return outcome

    def _regression(self, gate: Gate, earlier: Results | None) -> GateOutcome:
        limit, relative = gate.regression_limit
        name, shown = gate.metric, _number(limit, relative)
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
            before = _earlier_subject(earlier, self.cell)
            if before.cell.runtime != self.cell.runtime and name.partition("@")[0] in _OF_THE_RUNTIME:
                raise _NoComparisonError(
                    f"it ran in {self.cell.runtime} here, and in {before.cell.runtime} in the baseline run. "
                    "Rerun the baseline"
                )
            (value, now), (level, then) = self._evidence(name, "this run"), before._evidence(name, "the baseline run")
            outcome.baseline = level
            worse = self._worsening(name, value, now, level, then, relative)
            scale = abs(level) if relative else 1.0
            if scale == 0 and (worse.value or 0) > 0:
                raise _NoComparisonError(f"it went from 0 to {_number(value)}, which is no percentage. Give a number")
        except _NoComparisonError as error:
            outcome.observed.reason = str(error)
            outcome.message = f"{name} cannot pass max_regression {shown}: {_why(outcome.observed)}"
            return outcome
        outcome.observed = transform(worse, lambda amount: amount / (scale or 1.0))
        outcome.status = _verdict(worse, limit * scale, 1)
        outcome.message = (
            f"{name}{f' over {over}' if (over := self._other_yardstick(name)) else ''} is {_figure(self.metric(name))} "
            f"against the baseline run's {_number(level)}: "
            f"a regression of {_figure(outcome.observed, relative and scale > 0)}; the limit is {shown}."
        )
        if outcome.status == "inconclusive":
            paired = now.unit != "rounds" and len(now.residuals) == len(then.residuals)
            variance = _variance(Series(residuals=now.residuals - then.residuals)) if paired else _variance(now, then)
            _add_advice(outcome, now, variance / (scale or 1.0) ** 2, limit, scale or 1.0)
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
            if name.partition("@")[0].endswith(("_tps", "_ms", "_seconds", "_bytes")):
                raise _NoComparisonError(
                    "the runs are not comparable: they differ in hardware, thread count or [speed] settings. "
                    "Speed-ups can be gated across machines"
                )
            raise _NoComparisonError("the runs are not comparable: they differ in data or protocol. Rerun the baseline")
        higher = higher_is_better(self.cell, name)
        if higher is None:
            raise _NoComparisonError("its task does not say which direction is better. Use max or min")
        change = runs.change(name, value, now, level, then, relative=relative)
        if change.value is None:
            raise _NoComparisonError(change.reason or "the runs are not comparable")
        return transform(change, lambda amount: 0.0 - amount if higher else amount)


class _NoComparisonError(Exception):
    pass


def _earlier_subject(earlier: Results, cell: Cell) -> _Subject:
    by_scheme = {other.scheme: other for other in earlier.cells if other.model == cell.model}
    if cell.scheme not in by_scheme:
        raise _NoComparisonError(f"the baseline run has no cell {cell.id}")
    return _Subject(by_scheme[cell.scheme], by_scheme.get(BASELINE), earlier.environment.get("machine"))


def _outcome(
    gate: Gate, kind: Literal["max", "min", "max_regression"], limit: float, observed: Metric, level: float | None
) -> GateOutcome:
    """A failure, until there is evidence otherwise."""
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
    inside = [sign * point <= sign * limit for point in (observed.value, *bounds)]
    return "passed" if all(inside) else "inconclusive" if any(inside) else "failed"


def _variance(*all_series: Series) -> float:
    return sum(float(np.var(one.residuals, ddof=1)) for one in all_series if len(one.residuals) > 1)


def _add_advice(outcome: GateOutcome, own: Series, variance: float, tolerance: float, scale: float = 1.0) -> None:
    """Says about how many samples would decide. `tolerance` is how far the limit is from "no change"."""
    assert outcome.observed.value is not None
    count, gap = len(own.residuals), abs(outcome.observed.value - outcome.limit)
    outcome.message += " This is inconclusive"
    if not own.unit:
        outcome.message += ": more samples would decide it."
        return
    # No count decides a value that sits on its limit, so the count is then the one that resolves the tolerance.
    on_limit = gap <= 1e-9 + 0.02 * math.sqrt(variance / count)
    gap = (tolerance or math.sqrt(variance / count) or 1.0) if on_limit else gap
    needed = _ERRORS_TO_DECIDE**2 * variance / gap**2
    if own.outcomes is not None:
        needed = max(needed, _FLIPLESS_WIDTH * own.step / scale / gap)
    outcome.needed = math.ceil(float(f"{max(needed, 1.5 * count, MIN_UNITS):.2g}"))
    effect = f"would resolve a difference of {_number(gap, outcome.relative)}" if on_limit else "would decide it"
    outcome.message += (
        f" on {count:,} {own.unit}; about {outcome.needed:,} {own.unit} {effect} ({_REMEDIES[own.unit]})."
    )


def _number(value: float, relative: bool = False) -> str:
    if relative:
        return f"{100 * value:.3g}%" if abs(value) < 10 else f"{100 * value:,.0f}%"
    return f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:.4g}"


def _figure(metric: Metric, relative: bool = False) -> str:
    assert metric.value is not None
    if metric.low is None or metric.high is None:
        return _number(metric.value, relative) + (f" ({metric.reason})" if metric.reason else "")
    low, high = _number(metric.low, relative), _number(metric.high, relative)
    return f"{_number(metric.value, relative)} (95% interval {low} to {high})"


def _why(metric: Metric) -> str:
    return (metric.reason or "no reason is stored").rstrip(".") + "."
