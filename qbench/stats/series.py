"""The samples behind any one metric, in a form that lets two runs be paired unit by unit."""

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qbench.stats import intervals, metrics, scores
from qbench.store.results import Cell
from qbench.store.samples import KL_PERCENTILES, Samples, SpeedSamples, TaskSamples, WindowSamples

_LOWER_IS_BETTER = {
    *("weight_bytes", metrics.FILE_METRIC, "bits_per_weight", "weight_mse", "quantize_seconds"),
    *("kl", "kl_p99", *KL_PERCENTILES, "perplexity", "perplexity_ratio", metrics.RUNTIME_METRIC),
    *("ttft_ms", "latency_ms", *metrics.MEMORY_METRICS, *metrics.READ_ONCE),
}
_HIGHER_IS_BETTER = {"coverage", "weight_sqnr_db", "top1_agreement", *metrics.TIMED_METRICS} - _LOWER_IS_BETTER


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
    weights: list[int] | None = None  # of the windows, which the residuals already reflect
    setting: str | None = None  # the key that gives more of them, where it is not the usual one for the unit


def higher_is_better(cell: Cell, metric: str) -> bool | None:
    name = metric.partition("@")[0]
    if name in _LOWER_IS_BETTER | _HIGHER_IS_BETTER:
        return name in _HIGHER_IS_BETTER
    found = _split_task_metric(cell, metric)
    if found is None:
        return None
    task, score, form = found
    return {"flips": False, "recovery": True}.get(form, cell.samples.tasks[task].scores[score].higher_is_better)


def series(cell: Cell, baseline: Cell | None, metric: str, machine: str | None) -> Series | None:
    """`baseline` is the float cell of the same run. None when the samples that the metric needs are not stored."""
    found = _series(cell, baseline, metric, machine)
    if found is None or cell.generates or found.unit not in ("windows", "items"):
        return found
    if metric == "top1_agreement" and cell.samples.fidelity:
        found = replace(found, outcomes=cell.samples.fidelity.top1)
    return replace(found, unit="items", setting="data.limit")


def _series(cell: Cell, baseline: Cell | None, metric: str, machine: str | None) -> Series | None:
    value, (name, _, batch) = cell.value(metric), metric.partition("@")
    if value is None:
        return None
    floats = Samples() if baseline is None else baseline.samples
    if metric in (*metrics.WEIGHT_METRICS, metrics.FILE_METRIC):
        return Series() if metric != "quantize_seconds" else Series(machine) if machine else None
    if metric in metrics.FIDELITY_METRICS or metric in KL_PERCENTILES:
        return _fidelity(cell.samples.fidelity, floats.fidelity, metric, value)
    if metric == metrics.RUNTIME_METRIC:
        return _fidelity(cell.samples.runtime, None, "kl", value)
    if name in metrics.MEMORY_METRICS:
        memory, shape = cell.samples.memory, cell.protocol.get("speed", {})
        if memory is None:
            return None
        return Series((memory.machine, batch or str(memory.batch[0]), shape.get("prompt"), shape.get("generate")))
    if name in (*metrics.TIMED_METRICS, *metrics.READ_ONCE):
        speed = next((one for one in cell.samples.speed if not batch or str(one.batch) == batch), None)
        return None if speed is None else _speed(speed, metrics.FORWARD_METRICS.get(name, name), value)
    if found := _split_task_metric(cell, metric):
        task, score, form = found
        return _task(cell.samples.tasks[task], floats.tasks.get(task), score, form, value)
    return None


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


def _fidelity(own: WindowSamples | None, baseline: WindowSamples | None, metric: str, value: float) -> Series | None:
    if own is None:
        return None
    if metric == "kl_p99" or metric in KL_PERCENTILES:
        return Series(own.fingerprint)
    if metric in ("kl", "top1_agreement"):
        residuals = _residuals(own.kl if metric == "kl" else own.top1, own.positions)
        return Series(own.fingerprint, "windows", residuals, weights=own.positions)
    nll = np.asarray(own.nll)
    if metric == "perplexity_ratio":
        if baseline is None or baseline.fingerprint != own.fingerprint:
            return None
        nll = nll - baseline.nll
    return Series(own.fingerprint, "windows", value * _residuals(nll, own.positions), weights=own.positions)


def _speed(speed: SpeedSamples, name: str, value: float) -> Series:
    shape = (speed.batch, speed.prompt, speed.generate, speed.loop)
    if name in metrics.READ_ONCE:
        return Series((*shape, speed.machine))
    rate = name.replace("speedup", "tps").replace("bandwidth", "tps")
    logs = _residuals(metrics.log_rates(speed, speed.cell, rate))
    if not name.endswith("speedup"):
        return Series((*shape, speed.machine), "rounds", value * logs, confidence=metrics.confidence(speed))
    if speed.baseline is None:
        return Series(shape)
    logs = logs - _residuals(metrics.log_rates(speed, speed.baseline, rate))
    return Series(shape, "rounds", value * logs, confidence=metrics.confidence(speed))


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
