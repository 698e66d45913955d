"""A cell's metrics, derived from its samples and the baseline's."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from qbench.stats import choices, intervals, scores
from qbench.stats.intervals import exact, transform
from qbench.stats.parts import part_metric
from qbench.stats.spec import Exact, MetricSpec, Timed, WindowMean
from qbench.stats.table import TABLE, WeightTotals, names_of
from qbench.store.measurement_result import UNCOMPRESSED
from qbench.store.results import Metric
from qbench.store.samples import LossSamples, MemorySamples, PlanRow, SpeedSamples, TaskSamples, Timings, WindowSamples
from qbench.store.suite_schema import LLAMA_PERPLEXITY

WEIGHT_METRICS, FIDELITY_METRICS, MEMORY_METRICS = names_of("weights"), names_of("fidelity"), names_of("memory")
SPEED_METRICS, FORWARD_METRICS = names_of("speed"), names_of("forward")
COMPILE_METRIC, ENERGY_METRIC = "compile_seconds", "joules_per_token"
FILE_METRIC, RUNTIME_METRIC, NOISE_FLOOR_METRIC = "file_bytes", "runtime_kl", "kl_noise_floor"
MEMORY_METRIC, MODEL_MEMORY_METRIC, RESERVED_METRIC = "peak_memory_bytes", "model_memory_bytes", "peak_reserved_bytes"

_NO_BASELINE = Metric(value=None, reason="the baseline has no result on the same data to compare with")
# The baseline beside itself: no sampling is involved.
_ZERO, _ONE = Metric(value=0.0, low=0.0, high=0.0), Metric(value=1.0, low=1.0, high=1.0)


def batch_suffix(batch: int, batches: list[int]) -> str:
    return "" if batch == batches[0] else f"@{batch}"


def _read(specs: Iterable[MetricSpec], *samples: object) -> dict[str, Metric]:
    """The exact metrics among `specs`."""
    found = {spec.name: spec.samples.read(*samples) for spec in specs if isinstance(spec.samples, Exact)}
    return {
        name: Metric(value=None, reason=value) if isinstance(value, str) else exact(value)
        for name, value in found.items()
        if value is not None
    }


def weight_metrics(
    plan: list[PlanRow], quantize_seconds: float | None, unknown: str | None = None, file_bytes: int | None = None
) -> dict[str, Metric]:
    """`unknown` says why some packed rows have no error."""
    packed = [row for row in plan if row.format is not None]
    unread = unknown == UNCOMPRESSED or any(row.squared_error is None for row in packed)
    totals = WeightTotals(
        numel=sum(row.numel for row in plan),
        nbytes=sum(row.nbytes for row in plan),
        packed=sum(row.numel for row in packed),
        squared_error=sum(row.squared_error or 0.0 for row in packed),
        squared_weight=sum(row.squared_weight or 0.0 for row in packed),
        unknown_error=(unknown or "the values of some packed weights could not be read") if unread else None,
        seconds=quantize_seconds,
        file_bytes=file_bytes,
    )
    return _read((*TABLE["weights"], *TABLE["file"]), totals)


def fidelity_metric_names(protocol: str) -> list[str]:
    return [*FIDELITY_METRICS, *(names_of("percentiles") if protocol == LLAMA_PERPLEXITY else ())]


def fidelity_metrics(windows: WindowSamples, baseline: WindowSamples | None) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    for spec in (*TABLE["fidelity"], *TABLE["percentiles"]):
        how = spec.samples
        metrics |= {spec.name: _mean(how, windows, baseline)} if isinstance(how, WindowMean) else _read([spec], windows)
    level = intervals.STOPPED_CONFIDENCE if windows.stopped_early else intervals.CONFIDENCE
    for name, part in (windows.by_category | windows.by_position).items():
        metrics[part_metric(name)] = intervals.positive_mean(part.kl, part.positions, confidence=level)
    return metrics


def window_values(how: WindowMean, own: WindowSamples, baseline: WindowSamples | None) -> NDArray[np.float64] | None:
    """The value that each window adds to the mean. None for a ratio that has no baseline on the same data."""
    values = np.asarray(getattr(own, how.field), dtype=float)
    if how.form != "ratio":
        return values
    if baseline is None or baseline.fingerprint != own.fingerprint:
        return None
    return np.asarray(values - getattr(baseline.shared_with(own), how.field))


def _mean(how: WindowMean, own: WindowSamples, baseline: WindowSamples | None) -> Metric:
    if (values := window_values(how, own, baseline)) is None:
        return _NO_BASELINE
    if how.form == "divergence":
        return intervals.mean_kl(own, values)
    if how.form == "share":
        return _ONE if own is baseline else intervals.clustered_share(values, own.positions)
    if how.form == "exp" and baseline is not None and baseline.outlasts(own):
        return transform(intervals.mean(over_all_windows(own, baseline), baseline.positions), np.exp)
    return transform(intervals.mean(values, own.positions), np.exp)


def over_all_windows(own: WindowSamples, baseline: WindowSamples) -> NDArray[np.float64]:
    """Values whose mean is the baseline's loss on all windows, plus what the cell adds on those that it scored.

    Windows differ far more than schemes do, so a cell's own loss on fewer of them could not stand beside another's.
    """
    changes = np.subtract(own.nll, baseline.shared_with(own).nll)
    change = np.average(changes, weights=own.positions)
    values = np.add(baseline.nll, change)
    values[: len(changes)] += (changes - change) * sum(baseline.positions) / sum(own.positions)
    return np.asarray(values)


def item_agreement(items: WindowSamples) -> Metric:
    """Items are independent, where a window's tokens are not."""
    return intervals.share(sum(items.top1), len(items.top1))


def perplexity(windows: WindowSamples | LossSamples) -> Metric:
    return transform(intervals.mean(windows.nll, windows.positions), np.exp)


def runtime_metrics(windows: WindowSamples) -> dict[str, Metric]:
    return {RUNTIME_METRIC: intervals.positive_mean(windows.kl, windows.positions)}


def task_metric_names(task: str, declared: list[str]) -> list[str]:
    return [*(f"{task}.{name}{form}" for name in declared for form in ("", ".delta", ".recovery")), f"{task}.flips"]


def task_metrics(name: str, task: TaskSamples, baseline: TaskSamples | None) -> dict[str, Metric]:
    others = baseline.scores if baseline is not None and baseline.fingerprint == task.fingerprint else {}
    metrics: dict[str, Metric] = {}
    for metric, score in task.scores.items():
        other = others.get(metric)
        if other is None:
            delta = recovery = _NO_BASELINE
        elif task is baseline and score.value is not None:
            delta, recovery = _ZERO, _ONE if score.value > 0 else scores.recovery(score, other)
        else:
            delta, recovery = scores.delta(score, other), scores.recovery(score, other)
        prefix = f"{name}.{metric}"
        metrics |= {prefix: scores.estimate(score), f"{prefix}.delta": delta, f"{prefix}.recovery": recovery}
    if task.is_plug_in:
        return metrics
    # Chosen on the baseline too: a graded metric can happen to be all 0 or 1 in one cell alone.
    right = scores.headline(task)
    if right is None or (right in others and not others[right].is_binary):
        flips = Metric(value=None, reason="the task has no right-or-wrong metric")
    elif right not in others:
        flips = _NO_BASELINE
    else:
        flips = _ZERO if task is baseline else scores.flips(task.scores[right], others[right])
    return metrics | {f"{name}.flips": flips}


def answer_kl(
    fingerprint: str, own: choices.LogLikelihoods | None, baseline: choices.LogLikelihoods | None
) -> tuple[Metric, WindowSamples | None]:
    """The metric and its samples. `baseline` is of the same items, if the baseline has them."""
    if own is None:
        return Metric(value=None, reason=choices.NO_CHOICES), None
    if baseline is None:
        return _NO_BASELINE, None
    if (items := choices.compare_choices(fingerprint, own, baseline)) is None:
        return Metric(value=None, reason="it is not finite: some choice has no probability at all"), None
    return _ZERO if own is baseline else intervals.mean_kl(items), items


def log_rates(speed: SpeedSamples, timings: Timings, stage: str) -> NDArray[np.float64]:
    """The logarithm of each round's tokens a second, or milliseconds to the first token: timing noise multiplies."""
    if stage == "first_token":
        return np.asarray(np.log(1000) + np.log(timings.first_token))
    tokens, seconds = (speed.prompt, timings.prefill) if stage == "prefill" else (speed.generate, timings.decode)
    return np.asarray(np.log(speed.batch * tokens) - np.log(seconds))


def speed_metrics(batches: list[SpeedSamples], is_baseline: bool) -> dict[str, Metric]:
    metrics: dict[str, Metric] = {}
    for speed in batches:
        specs = TABLE["forward"] if speed.unit else (*TABLE["speed"], *TABLE["warm-up"])
        timed = {one.name: _timed(one.samples, speed, is_baseline) for one in specs if isinstance(one.samples, Timed)}
        suffix = batch_suffix(speed.batch, [one.batch for one in batches])
        metrics |= {name + suffix: metric for name, metric in (timed | _read(specs, speed)).items() if metric}
    return metrics


def _timed(how: Timed, speed: SpeedSamples, is_baseline: bool) -> Metric | None:
    if how.form == "speedup":
        return _ONE if is_baseline else _speedup(speed, how.stage)
    rate = transform(intervals.mean(log_rates(speed, speed.cell, how.stage), confidence=confidence(speed)), np.exp)
    if how.form == "rate":
        return rate
    if speed.step_bytes is None:
        return None
    bytes_per_token = speed.step_bytes / speed.batch  # one reading of the weights serves the whole batch
    return transform(rate, lambda tokens: bytes_per_token * tokens)


def confidence(speed: SpeedSamples) -> float:
    """Each planned look spends an equal part of the error rate, so the interval holds wherever the rounds stopped."""
    return 1 - (1 - intervals.CONFIDENCE) / speed.looks


def _speedup(speed: SpeedSamples, stage: str) -> Metric:
    if speed.baseline is None:
        return _NO_BASELINE
    own, other = log_rates(speed, speed.cell, stage), log_rates(speed, speed.baseline, stage)
    if speed.alternated:
        return transform(intervals.mean(own - other, confidence=confidence(speed)), np.exp)
    return transform(intervals.unpaired_difference(own, other), np.exp)


def memory_metrics(memory: MemorySamples) -> dict[str, Metric]:
    return {
        name + batch_suffix(batch, memory.batch): metric
        for spec in TABLE["memory"]
        for at, batch in enumerate(memory.batch)
        for name, metric in _read([spec], memory, at).items()
    }
