"""Stores the values of a plug-in measurement as a task's scores, which statistics, gates and reports already read."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import ArrayLike

from qbench.stats.spec import MetricSpec
from qbench.store.cache import digest
from qbench.store.samples import Declaration, TaskSamples, TaskScore
from qbench_kernels.errors import QbenchError


def metric_names(measurement: str, specs: Sequence[MetricSpec]) -> list[str]:
    """The names that results and gates use for a plug-in's metrics."""
    return [f"{measurement}.{spec.name}{form}" for spec in specs for form in ("", ".delta", ".recovery")]


def as_samples(
    specs: Sequence[MetricSpec], values: Mapping[str, ArrayLike], fingerprint: str, positions: Sequence[int] = ()
) -> TaskSamples:
    """The values with their declarations, so that a machine without the plug-in can read them.

    `fingerprint` identifies the inputs: two cells are paired only if theirs are equal. `positions` weighs the windows.
    """
    if values.keys() != {spec.name for spec in specs}:
        declared = ", ".join(spec.name for spec in specs)
        raise QbenchError(f"it declares the metrics {declared}, and returned {', '.join(values) or 'none'}.")
    scores = {spec.name: _score(spec, values[spec.name], positions) for spec in specs}
    shapes = [(name, len(score.items), score.weights) for name, score in scores.items()]
    return TaskSamples(fingerprint=digest(fingerprint, shapes), scores=scores)


def _score(spec: MetricSpec, given: ArrayLike, positions: Sequence[int]) -> TaskScore:
    values = np.asarray(given, dtype=float)
    weights = list(map(float, positions)) if spec.samples == "window" and len(positions) else None
    if values.ndim != (spec.samples != "single") or not values.size or (weights and len(weights) != values.size):
        wanted = "one number" if spec.samples == "single" else f"one number for each {spec.samples}"
        raise QbenchError(f'its metric "{spec.name}" must be {wanted}, and has the shape {list(values.shape)}.')
    declared = Declaration(
        per=str(spec.samples), heading=spec.heading, number_format=spec.number_format, unit=spec.unit
    )
    score = TaskScore(value=None, higher_is_better=spec.better == "higher", declared=declared)
    if np.isfinite(values).all():
        score.value = float(np.average(values, weights=weights))
        if values.ndim:
            score.link, score.items, score.weights = "identity", (values * (weights or 1)).tolist(), weights
    return score
