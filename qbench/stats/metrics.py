"""A cell's metrics, derived from its samples and the baseline's."""

import math
from functools import partial
from operator import mul

import numpy as np
from numpy.typing import NDArray

from qbench.stats import intervals, scores
from qbench.stats.intervals import exact, transform
from qbench.store.results import Metric
from qbench.store.samples import (
    KL_PERCENTILES,
    LossSamples,
    MemorySamples,
    PlanRow,
    SpeedSamples,
    TaskSamples,
    Timings,
    WindowSamples,
)
from qbench.store.suite_schema import LLAMA_PERPLEXITY

WEIGHT_METRICS = ("weight_bytes", "bits_per_weight", "coverage", "weight_mse", "weight_sqnr_db", "quantize_seconds")
FIDELITY_METRICS = ("kl", "kl_p99", "top1_agreement", "perplexity", "perplexity_ratio")
SPEED_METRICS = ("prefill_tps", "decode_tps", "ttft_ms", "prefill_speedup", "decode_speedup", "decode_bandwidth")
# Those of a model that answers in one forward pass, which is stored as a single decode step.
FORWARD_METRICS = {"items_per_second": "decode_tps", "latency_ms": "ttft_ms", "forward_speedup": "decode_speedup"}
TIMED_METRICS = (*SPEED_METRICS, *FORWARD_METRICS)
SPEEDUPS = ("prefill_speedup", "decode_speedup", "forward_speedup")
COMPILE_METRIC = "compile_seconds"
ENERGY_METRIC = "joules_per_token"
READ_ONCE = (COMPILE_METRIC, ENERGY_METRIC)  # before the timing rounds, so they have no interval
FILE_METRIC = "file_bytes"
NO_FILE = "the cell is quantized in memory, and has no file"
MEMORY_METRIC, MODEL_MEMORY_METRIC = "peak_memory_bytes", "model_memory_bytes"
RESERVED_METRIC = "peak_reserved_bytes"
MEMORY_METRICS = (MEMORY_METRIC, MODEL_MEMORY_METRIC, RESERVED_METRIC)
ON_CUDA = (RESERVED_METRIC, ENERGY_METRIC)
RUNTIME_METRIC = "runtime_kl"

_NO_BASELINE = Metric(value=None, reason="the baseline has no result on the same data to compare with")
# The baseline beside itself: no sampling is involved.
_ZERO, _ONE = Metric(value=0.0, low=0.0, high=0.0), Metric(value=1.0, low=1.0, high=1.0)


def batch_suffix(batch: int, batches: list[int]) -> str:
    return "" if batch == batches[0] else f"@{batch}"


def weight_metrics(
    plan: list[PlanRow], quantize_seconds: float | None, unknown: str | None = None
) -> dict[str, Metric]:
    """`unknown` says why some packed rows have no error."""
    packed = [row for row in plan if row.format is not None]
    total, nbytes = sum(row.numel for row in plan), sum(row.nbytes for row in plan)
    packed_total = sum(row.numel for row in packed)
    error = sum(row.squared_error or 0.0 for row in packed)
    signal = sum(row.squared_weight or 0.0 for row in packed)
    sqnr = 10 * math.log10(signal / error) if error > 0 and signal > 0 else None
    metrics = {
        "weight_bytes": exact(nbytes),
        "bits_per_weight": exact(8 * nbytes / total),
        "coverage": exact(packed_total / total),
        "weight_mse": exact(error / packed_total if packed_total else 0.0),
        "weight_sqnr_db": exact(sqnr, "the weights have no error" if packed else "nothing is packed"),
        "quantize_seconds": exact(quantize_seconds, "the file came quantized"),
    }
    if any(row.squared_error is None for row in packed):
        missing = Metric(value=None, reason=unknown or "the values of some packed weights could not be read")
        metrics |= {"weight_mse": missing, "weight_sqnr_db": missing}
    return metrics


def fidelity_metric_names(protocol: str) -> list[str]:
    return [*FIDELITY_METRICS, *(KL_PERCENTILES if protocol == LLAMA_PERPLEXITY else ())]


def fidelity_metrics(windows: WindowSamples, baseline: WindowSamples | None) -> dict[str, Metric]:
    ratio = _NO_BASELINE
    if baseline is not None and baseline.fingerprint == windows.fingerprint:
        ratio = transform(intervals.mean(np.subtract(windows.nll, baseline.nll), windows.positions), np.exp)
    return {
        "kl": intervals.mean_kl(windows),
        "kl_p99": exact(windows.kl_p99),
        "top1_agreement": _ONE if windows is baseline else intervals.clustered_share(windows.top1, windows.positions),
        "perplexity": perplexity(windows),
        "perplexity_ratio": ratio,
        **{name: exact(value) for name, value in windows.kl_percentiles.items()},
    }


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
    # Chosen on the baseline too: a graded metric can happen to be all 0 or 1 in one cell alone.
    right = scores.headline(task)
    if right is None or (right in others and not others[right].is_binary):
        flips = Metric(value=None, reason="the task has no right-or-wrong metric")
    elif right not in others:
        flips = _NO_BASELINE
    else:
        flips = _ZERO if task is baseline else scores.flips(task.scores[right], others[right])
    return metrics | {f"{name}.flips": flips}


def log_rates(speed: SpeedSamples, timings: Timings, metric: str) -> NDArray[np.float64]:
    """The logarithm of `ttft_ms`, `prefill_tps` or `decode_tps` in each round. Timing noise is multiplicative."""
    if metric == "ttft_ms":
        return np.asarray(np.log(1000) + np.log(timings.first_token))
    tokens, seconds = (speed.prompt, timings.prefill) if metric == "prefill_tps" else (speed.generate, timings.decode)
    return np.asarray(np.log(speed.batch * tokens) - np.log(seconds))


def speed_metrics(batches: list[SpeedSamples], is_baseline: bool) -> dict[str, Metric]:
    sizes = [one.batch for one in batches]
    return {
        name + batch_suffix(speed.batch, sizes): metric
        for speed in batches
        for name, metric in _at_one_batch(speed, is_baseline).items()
    }


def _at_one_batch(speed: SpeedSamples, is_baseline: bool) -> dict[str, Metric]:
    metrics = {}
    for name in ("prefill_tps", "decode_tps", "ttft_ms"):
        mean = intervals.mean(log_rates(speed, speed.cell, name), confidence=confidence(speed))
        metrics[name] = transform(mean, np.exp)
    if speed.step_bytes is not None:
        # One reading of the weights serves the whole batch.
        metrics["decode_bandwidth"] = transform(metrics["decode_tps"], partial(mul, speed.step_bytes / speed.batch))
    if speed.compile_seconds is not None:
        metrics[COMPILE_METRIC] = exact(speed.compile_seconds)
    if speed.joules_per_token is not None:
        metrics[ENERGY_METRIC] = exact(speed.joules_per_token)
    for stage in ("prefill", "decode"):
        metrics[f"{stage}_speedup"] = _ONE if is_baseline else _speedup(speed, f"{stage}_tps")
    return {name: metrics[stored] for name, stored in FORWARD_METRICS.items()} if speed.unit else metrics


def confidence(speed: SpeedSamples) -> float:
    """Each planned look spends an equal part of the error rate, so the interval holds wherever the rounds stopped."""
    return 1 - (1 - intervals.CONFIDENCE) / speed.looks


def _speedup(speed: SpeedSamples, rate: str) -> Metric:
    if speed.baseline is None:
        return _NO_BASELINE
    own, other = log_rates(speed, speed.cell, rate), log_rates(speed, speed.baseline, rate)
    if speed.alternated:
        return transform(intervals.mean(own - other, confidence=confidence(speed)), np.exp)
    return transform(intervals.unpaired_difference(own, other), np.exp)


def memory_metrics(memory: MemorySamples) -> dict[str, Metric]:
    above_idle = [peak - memory.idle_bytes if peak > memory.idle_bytes else None for peak in memory.peak_bytes]
    return {
        name + batch_suffix(batch, memory.batch): exact(peak, "the peak is no higher than the idle worker's memory")
        for name, peaks in zip(MEMORY_METRICS, (memory.peak_bytes, above_idle, memory.reserved_bytes), strict=True)
        if peaks is not None
        for batch, peak in zip(memory.batch, peaks, strict=True)
    }
