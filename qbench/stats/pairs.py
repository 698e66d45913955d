"""Differences between any two cells, on their stored samples."""

import numpy as np

from qbench.stats import intervals, scores
from qbench.stats.intervals import transform
from qbench.stats.metrics import fidelity_metrics, log_rates
from qbench.stats.series import change_between, choice_samples, series
from qbench.stats.spec import Timed
from qbench.stats.table import SPECS, measurement_of
from qbench.store.results import Cell, Metric
from qbench.store.samples import SpeedSamples, WindowSamples

_INCOMPARABLE = Metric(value=None, reason="the two were not measured on the same data, or on the same machine")


def on_shared_windows(cell: Cell, other: Cell, baseline: Cell | None) -> tuple[Cell, Cell | None]:
    """`cell` and its float `baseline`, with the fidelity metrics of just the windows that `other` has scored too."""
    own, others = cell.samples.fidelity, other.samples.fidelity
    if own is None or others is None or not (own.stopped_early or own.outlasts(others)):
        return cell, baseline
    protocol, scored, own = dict(cell.protocol.get("fidelity", {})), sum(own.positions), own.shared_with(others)
    if isinstance(tokens := protocol.get("tokens"), int):
        protocol["tokens"] = round(tokens * sum(own.positions) / scored)
    floats = baseline.samples.fidelity if baseline else None
    floats = floats and floats.shared_with(others).shared_with(own)
    unknown = Metric(value=None, reason=f"it is not known for the {len(own.kl):,} windows that both have scored")
    figures = {name: unknown for name in cell.metrics if measurement_of(name) in ("fidelity", "percentiles")}
    figures |= {name: one for name, one in fidelity_metrics(own, floats).items() if one.value is not None}

    def having(one: Cell, windows: WindowSamples | None) -> Cell:
        return one.model_copy(update={"samples": one.samples.model_copy(update={"fidelity": windows})})

    cut = having(cell, own).model_copy(update={"metrics": cell.metrics | figures})
    cut.protocol = cell.protocol | {"fidelity": protocol}
    return cut, baseline and having(baseline, floats)


def shared_kl_gap(cell: Cell, other: Cell) -> float | None:
    """cell's KL - other's on the windows that both have scored. None unless one stopped before the other."""
    own, others = cell.samples.fidelity, other.samples.fidelity
    if own is None or others is None or not (own.outlasts(others) or others.outlasts(own)):
        return None
    count = min(len(own.kl), len(others.kl))
    return float(np.average(np.subtract(own.kl[:count], others.kl[:count]), weights=own.positions[:count]))


def is_within_floor(cell: Cell, baseline: Cell) -> bool:
    """Whether the cell's KL is at most the noise floor, on the first windows, which are all that the floor has."""
    own, floor = cell.samples.fidelity, baseline.samples.noise_floor
    if own is None or floor is None:
        return False
    count = min(len(own.kl), len(floor.kl))
    sizes = floor.positions[:count]
    return own.positions[:count] == sizes and bool(np.dot(own.kl[:count], sizes) <= np.dot(floor.kl[:count], sizes))


def difference(cell: Cell, other: Cell, metric: str) -> Metric:
    """cell - other, for `kl`, `<task>.<metric>` or a speed-up.

    The two are within noise of each other when the interval holds 0. With no interval, nothing is known.
    For `kl` and speed-ups the interval is that of the ratio, scaled: it settles the sign, and understates the spread.
    """
    level = other.value(metric)
    if cell.value(metric) is None or level is None:
        return Metric(value=None, reason=f"{metric} is missing")
    if cell.rules != other.rules:
        return Metric(value=None, reason="the two were measured under different versions of qbench's rules")
    if metric == "kl":
        return _kl_difference(cell.samples.fidelity, other.samples.fidelity, level)
    if measurement_of(metric) in ("top tokens", "replies"):
        own, others = (series(one, None, metric, None) for one in (cell, other))
        if own is None or others is None or own.basis != others.basis:
            return _INCOMPARABLE
        return change_between(cell.value(metric) or 0.0, own, level, others, relative=True)
    if items := choice_samples(cell, metric):
        return _kl_difference(items, choice_samples(other, metric), level)
    how = SPECS[metric].samples if metric in SPECS else None
    if isinstance(how, Timed) and how.form == "speedup" and cell.samples.speed and other.samples.speed:
        if cell.runtime != other.runtime:
            return Metric(value=None, reason="each speed-up is over its own runtime's float model")
        if other.scheme == "baseline":
            return transform(cell.metrics[metric], lambda speedup: speedup - 1)
        if cell.scheme == "baseline":
            return transform(other.metrics[metric], lambda speedup: 1 - speedup)
        return _speedup_difference(cell.samples.speed[0], other.samples.speed[0], how.stage, level)
    for name, task in cell.samples.tasks.items():
        key, twin = metric.removeprefix(f"{name}."), other.samples.tasks.get(name)
        if key != metric and key in task.scores and twin is not None and twin.fingerprint == task.fingerprint:
            return scores.delta(task.scores[key], twin.scores[key])
    return _INCOMPARABLE


def _kl_difference(own: WindowSamples | None, other: WindowSamples | None, level: float) -> Metric:
    if own is None or other is None or own.fingerprint != other.fingerprint:
        return _INCOMPARABLE
    if other.outlasts(own):
        other = other.shared_with(own)
        level = float(np.average(other.kl, weights=other.positions))
    own = own.shared_with(other)
    if not any(other.kl):
        return intervals.mean_kl(own)
    if not any(own.kl):
        return transform(intervals.mean_kl(other), lambda kl: -kl)
    # A hard window raises both KLs by about the same factor, so their ratio is the steady quantity.
    if intervals.are_items(own):
        ratio = intervals.classifier_kl_ratio(own.kl, other.kl)
    else:
        ratio = intervals.ratio_of_means(own.kl, other.kl, own.positions)
    return transform(ratio, lambda factor: level * (factor - 1))


def _speedup_difference(own: SpeedSamples, other: SpeedSamples, stage: str, level: float) -> Metric:
    if own.loop != other.loop:
        return Metric(value=None, reason="the two were timed in different loops")
    if own.machine != other.machine or own.baseline is None or other.baseline is None:
        return _INCOMPARABLE
    first, second = log_rates(own, own.cell, stage), log_rates(other, other.cell, stage)
    if own.alternated and other.alternated:
        first, second = first - log_rates(own, own.baseline, stage), second - log_rates(other, other.baseline, stage)
    return transform(intervals.unpaired_difference(first, second), lambda log_ratio: level * np.expm1(log_ratio))
