"""`<task>.answer_kl`: how far a cell's distribution over an item's choices is from the baseline's."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from scipy import special

from qbench.store.samples import WindowSamples

ANSWER_KL = "answer_kl"
NO_CHOICES = "the task is not multiple choice, or is a group with a member that is not"

LogLikelihoods = Sequence[Sequence[float | None]]  # for each item, of each choice. None stands for minus infinity


def is_answer_kl(metric: str) -> bool:
    return metric.endswith(f".{ANSWER_KL}")


def compare_choices(fingerprint: str, own: LogLikelihoods, baseline: LogLikelihoods) -> WindowSamples | None:
    """Each item's KL from the baseline. None if one is not finite."""
    with np.errstate(invalid="ignore"):
        cell, floats = _log_probabilities(own), _log_probabilities(baseline)
        kl = np.where(floats == -np.inf, 0.0, np.exp(floats) * (floats - cell)).sum(1).clip(min=0)
    if not np.isfinite(kl).all():
        return None
    chosen = floats.argmax(1)
    return WindowSamples(
        fingerprint=fingerprint,
        positions=[1] * len(kl),
        kl=kl.tolist(),
        nll=(0.0 - cell[range(len(kl)), chosen]).tolist(),
        top1=(cell.argmax(1) == chosen).astype(float).tolist(),
        kl_p99=float(np.percentile(kl, 99)),
    )


def _log_probabilities(items: LogLikelihoods) -> NDArray[np.float64]:
    """[items, most choices]. A choice that an item lacks has no probability."""
    table = np.full((len(items), max(map(len, items))), -np.inf)
    for row, item in zip(table, items, strict=True):
        row[: len(item)] = [-np.inf if score is None else score for score in item]
    return np.asarray(special.log_softmax(table, axis=1))
