"""The samples behind any one metric, and the change in it between two runs, whose samples are paired unit by unit."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qbench.stats import intervals, metrics, scores, served
from qbench.stats.choices import ANSWER_KL
from qbench.stats.intervals import transform
from qbench.stats.parts import part_of
from qbench.stats.spec import MetricSpec, Timed, WindowMean
from qbench.stats.table import SPECS, measurement_of, spec_of
from qbench.store.results import Cell, Metric
from qbench.store.samples import Samples, SpeedSamples, TaskSamples, TopTokenSamples, WindowSamples


@dataclass(frozen=True)
class Series:
    """To first order, the metric's sampling error is the mean of `residuals`, which is empty for an exact metric."""

    basis: Any = None  # two series compare only when these are equal: the same data, or the same machine
    unit: str = ""  # "windows", "items" or "rounds"
    residuals: NDArray[np.float64] = field(default_factory=lambda: np.empty(0))
    # For a metric that is `step` times a share of 0-or-1 outcomes, plus something that depends only on `anchor`.
    outcomes: list[float] | None = None
    step: float = 1.0
    anchor: list[float] | None = None
    confidence: float = intervals.CONFIDENCE
    weights: list[int] | list[float] | None = None  # of the windows, which the residuals already reflect
    setting: str | None = None  # the key that gives more of them, where it is not the usual one for the unit
    form: str = ""  # of a `WindowMean`


def higher_is_better(cell: Cell, metric: str) -> bool | None:
    if spec := spec_of(metric):
        return spec.better == "higher"
    if choice_samples(cell, metric):
        return False
    found = _split_task_metric(cell, metric)
    if found is None:
        return None
    task, score, form = found
    return {"flips": False, "recovery": True}.get(form, cell.samples.tasks[task].scores[score].higher_is_better)


def choice_samples(cell: Cell, metric: str) -> WindowSamples | None:
    """The items behind `<task>.answer_kl`. None for any other metric."""
    name, _, last = metric.rpartition(".")
    return cell.samples.tasks[name].choices if last == ANSWER_KL and name in cell.samples.tasks else None


def series(cell: Cell, baseline: Cell | None, metric: str, machine: str | None) -> Series | None:
    """`baseline` is the float cell of the same run. None when the samples that the metric needs are not stored."""
    found = _series(cell, baseline, metric, machine)
    if found is None or cell.generates or found.unit not in ("windows", "items"):
        return found
    return replace(found, unit="items", setting=found.setting or "data.limit")


def _series(cell: Cell, baseline: Cell | None, metric: str, machine: str | None) -> Series | None:
    value, batch, own = cell.value(metric), metric.partition("@")[2], cell.samples
    if value is None:
        return None
    floats = Samples() if baseline is None else baseline.samples
    if items := _windows(SPECS["kl"], choice_samples(cell, metric), None, value, of_items=True):
        return replace(items, unit="items")
    if (spec := spec_of(metric)) is None:
        if (found := _split_task_metric(cell, metric)) is None:
            return None
        task, score, form = found
        return _as_declared(_task(own.tasks[task], floats.tasks.get(task), score, form, value), own.tasks[task], score)
    if own.top_tokens is not None and metric in served.TOP_TOKEN_METRICS:
        return _top_tokens(spec, own.top_tokens, floats.fidelity, value)
    if own.replies is not None and metric in served.REPLY_METRICS:
        outcomes = served.outcomes(metric, own.replies)
        if metric == served.TEMPLATE_AGREEMENT:
            return Series(own.replies.fingerprint)
        return Series(own.replies.fingerprint, "items", _residuals(outcomes), outcomes, setting="fidelity.tokens")
    if (name := part_of(metric)) is not None:
        part = own.fidelity and (own.fidelity.by_category | own.fidelity.by_position).get(name)
        if own.fidelity is None or part is None:
            return None
        residuals = _residuals(part.kl, part.positions)
        return Series(own.fidelity.fingerprint, "windows", residuals, weights=part.positions, form="divergence")
    match measurement_of(metric):
        case "weights" | "file":
            return Series() if spec.unit != "s" else Series(machine) if machine else None
        case "fidelity" | "percentiles":
            return _windows(spec, own.fidelity, floats.fidelity, value, of_items=not cell.generates)
        case "runtime":
            return _windows(spec, own.runtime, None, value, of_items=False)
        case "noise floor":
            return _windows(spec, own.noise_floor, None, value, of_items=False)
        case "memory":
            shape = map(cell.protocol.get("speed", {}).get, ("prompt", "generate"))
            return Series((own.memory.machine, batch or str(own.memory.batch[0]), *shape)) if own.memory else None
        case "top tokens" | "replies":
            return None
    speed = next((one for one in own.speed if not batch or str(one.batch) == batch), None)
    return _rounds(spec, speed, value) if speed else None


def _split_task_metric(cell: Cell, metric: str) -> tuple[str, str, str] | None:
    """(task, score, form). Names may hold dots themselves, so the stored ones are tried rather than the text cut."""
    for name, task in cell.samples.tasks.items():
        if metric == f"{name}.flips" and (right := scores.headline(task)):
            return name, right, "flips"
        for score in task.scores:
            for form in ("", "delta", "recovery"):
                if metric == ".".join(part for part in (name, score, form) if part):
                    return name, score, form
    return None


def _residuals(values: ArrayLike, weights: ArrayLike | None = None) -> NDArray[np.float64]:
    return intervals.linearize(values, weights)[1]


def _windows(
    spec: MetricSpec, own: WindowSamples | None, baseline: WindowSamples | None, value: float, *, of_items: bool
) -> Series | None:
    if own is None:
        return None
    if not isinstance(how := spec.samples, WindowMean):
        return Series(own.fingerprint)
    if (values := metrics.window_values(how, own, baseline)) is None:
        return None
    if how.form == "exp" and baseline is not None and baseline.outlasts(own):
        values, own = metrics.over_all_windows(own, baseline), baseline
    residuals = _residuals(values, own.positions) * (value if how.form in ("exp", "ratio") else 1.0)
    outcomes = values.tolist() if of_items and how.form == "share" else None
    return Series(own.fingerprint, "windows", residuals, outcomes, weights=own.positions, form=how.form)


def _top_tokens(spec: MetricSpec, own: TopTokenSamples, baseline: WindowSamples | None, value: float) -> Series | None:
    if (values := served.window_values(spec.name, own, baseline)) is None or not isinstance(spec.samples, WindowMean):
        return None
    residuals = _residuals(values, own.positions) * (value if spec.samples.form in ("exp", "ratio") else 1.0)
    basis = (own.fingerprint, own.top_k) if spec.name == served.KL_TOPK else own.fingerprint
    return Series(basis, "windows", residuals, weights=own.positions, form=spec.samples.form)


def _rounds(spec: MetricSpec, speed: SpeedSamples, value: float) -> Series:
    shape = (speed.batch, speed.prompt, speed.generate, speed.loop)
    basis = shape if spec.is_speedup else (*shape, speed.machine)
    if not isinstance(spec.samples, Timed) or (spec.is_speedup and speed.baseline is None):
        return Series(basis)
    logs = _residuals(metrics.log_rates(speed, speed.cell, spec.samples.stage))
    if spec.is_speedup and speed.baseline:
        logs = logs - _residuals(metrics.log_rates(speed, speed.baseline, spec.samples.stage))
    return Series(basis, "rounds", value * logs, confidence=metrics.confidence(speed))


def _as_declared(found: Series | None, task: TaskSamples, name: str) -> Series | None:
    """A plug-in's series, in the unit that it declared. No key of a suite is known to give it more samples."""
    score = task.scores[name]
    if found is None or not found.unit or score.declared is None:
        return found
    unit = f"{score.declared.per}s"
    return replace(found, unit=unit, weights=score.weights, setting=f"the measurement's number of {unit}")


def _task(own: TaskSamples, baseline: TaskSamples | None, name: str, form: str, value: float) -> Series | None:
    score = own.scores[name]
    if score.link is None:
        return Series(own.fingerprint)
    residuals, outcomes = scores.residuals(score), score.items if score.is_binary else None
    if not form:
        return Series(own.fingerprint, "items", residuals, outcomes)
    other = baseline.scores.get(name) if baseline is not None and baseline.fingerprint == own.fingerprint else None
    if other is None or other.link != score.link or score.value is None or other.value is None:
        return None
    if form == "flips":
        flipped = [float(one != two) for one, two in zip(score.items, other.items, strict=True)]
        return Series(own.fingerprint, "items", _residuals(flipped), flipped)
    if form == "delta":
        return Series(own.fingerprint, "items", residuals - scores.residuals(other), outcomes, anchor=other.items)
    if other.higher_is_better is False:
        return Series(own.fingerprint, "items", (scores.residuals(other) - value * residuals) / score.value)
    residuals = (residuals - value * scores.residuals(other)) / other.value
    return Series(own.fingerprint, "items", residuals, outcomes, 1 / other.value, other.items)


def change_between(value: float, now: Series, earlier_value: float, earlier: Series, *, relative: bool) -> Metric:
    """value - earlier_value, with an interval from the two series, which must have the same basis.

    With `relative`, the interval is for the change as a share of `earlier_value`, times that value.
    """
    step = value - earlier_value
    if not now.unit or not earlier.unit:
        return intervals.exact(step)
    identical = np.array_equal(now.residuals, earlier.residuals) and now.outcomes == earlier.outcomes
    if identical and (step == 0 or now.residuals.any()):
        return Metric(value=step, low=step, high=step)
    if now.unit == "rounds":
        # Rounds of different runs have no partners, and their noise is multiplicative.
        logs = np.log(value) + now.residuals / value, np.log(earlier_value) + earlier.residuals / earlier_value
        log_ratio = intervals.unpaired_difference(*logs, confidence=now.confidence)
        return transform(log_ratio, lambda log: earlier_value * np.expm1(log))
    if len(now.residuals) != len(earlier.residuals):
        return Metric(value=None, reason="the two runs have different numbers of samples")
    if (count := intervals.effective_count(len(now.residuals), now.weights)) < intervals.MIN_UNITS:
        return intervals.too_few(step, count)
    if now.outcomes is not None and earlier.outcomes is not None:
        return _change_in_outcomes(step, now, earlier)
    changes = step + now.residuals - earlier.residuals
    scales = now.form == "divergence" or (relative and now.form == "exp")
    if scales and value > 0 and earlier_value > 0:
        # A hard window raises both by about the same factor, so their ratio is far steadier than their difference.
        of_classifier = now.unit == "items" and now.form == "divergence"
        ratio_of = intervals.classifier_kl_ratio if of_classifier else intervals.ratio_of_means
        ratio = ratio_of(value + now.residuals, earlier_value + earlier.residuals)
        scaled = transform(ratio, lambda factor: earlier_value * (factor - 1))
        return scaled if relative else intervals.envelope(scaled, _skewed_mean(changes))
    if now.unit == "items":
        return intervals.mean_change(changes, float(np.ptp([now.residuals, earlier.residuals])) or 1.0)
    return intervals.mean(changes)


def _skewed_mean(changes: NDArray[np.float64]) -> Metric:
    """Changes in KL that all go one way are as skewed as KL itself."""
    sign = np.sign(changes.mean())
    if not (sign * changes > 0).all():
        return intervals.mean(changes)
    return transform(intervals.positive_mean(sign * changes), lambda size: sign * size)


def _change_in_outcomes(step: float, now: Series, earlier: Series) -> Metric:
    moves = np.subtract(now.outcomes or [], earlier.outcomes or [])
    flips = intervals.share_difference(int((moves > 0).sum()), int((moves < 0).sum()), len(moves))
    scored = transform(flips, lambda share: step + (share - float(moves.mean())) * now.step)
    if now.anchor == earlier.anchor:
        return scored
    # The float model's own answers changed too, which adds its flips to the uncertainty.
    return intervals.envelope(scored, intervals.mean(step + now.residuals - earlier.residuals))
