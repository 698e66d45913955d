"""The KL over a server's likeliest tokens and one bucket for all the others.

Merging outcomes never raises a divergence, so at each position this is at most the KL over the whole vocabulary.
"""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qbench.backends.torch.scoring import reference
from qbench.measurements.precision import checkpoints, is_enough
from qbench.protocols.inputs import Prediction, Windows
from qbench.store.cache import digest
from qbench.store.measurement_result import MeasurementResult
from qbench.store.samples import Samples, TopTokenSamples
from qbench.system.errors import NotFiniteError, UnavailableError
from qbench.workers.calls import Progress

_LEAST_REST = 1e-6  # below this, what the top tokens leave of 1 is the server's rounding
_LEAST_LOGPROB = -9999.0  # as servers write minus infinity
_MOST_UNANSWERED = 0.1

_Figures = tuple[float, bool, float | None]  # at one position: KL, top-1 agreement, the text's log-probability


@torch.inference_mode()
def compare_with_reference(
    model: Any, windows: Windows, path: Path, precision: float | None, progress: Progress
) -> MeasurementResult:
    """Compares a model that has `TopTokens` with the stored logits.

    A `precision` stops only a server that takes a request for each token. Perplexity needs the baseline's windows.
    """
    stops = checkpoints(len(windows.ids)) if precision and not model.scores_prompts else ()
    total, done, unasked = sum(map(len, windows.scored)), 0, list[int]()
    rows: list[list[_Figures]] = []  # by window
    with path.open("rb") as file:
        slices = reference.replayed(file, None, None, model.options, windows.ids[0][0])
        logits = (row for part in slices for row in part)
        for ids, scored in zip(windows.ids, windows.scored, strict=True):
            rows.append([])
            pairs = zip(model.top_tokens(ids, scored), _scored(logits, scored, len(ids)), scored, strict=True)
            for found, expected, at in pairs:
                if found is not None:
                    rows[-1].append((kl_over_top(expected, found), found.best == int(expected.argmax()), found.logprob))
                elif not model.can_be_asked(ids[: at + 1]):
                    unasked.append(done)
                progress((done := done + 1) / total)
            if precision and len(rows) in stops and all(rows) and is_enough(_kl(rows), list(map(len, rows)), precision):
                break
    is_whole = sum(map(len, rows)) == total
    windows, total, answered, rows = windows.head(len(rows)), done, sum(map(len, rows)), [one for one in rows if one]
    if not answered or answered < (1 - _MOST_UNANSWERED) * (total - len(unasked)):
        raise UnavailableError(f"the server gave log-probabilities at only {answered:,} of {total:,} positions")
    samples = TopTokenSamples(
        fingerprint=windows.fingerprint if is_whole else digest(windows.fingerprint, unasked, len(rows)),
        top_k=model.top_k,
        positions=list(map(len, rows)),
        kl=_kl(rows),
        top1=[float(np.mean([agrees for _, agrees, _ in one])) for one in rows],
        nll=[_loss([logprob for _, _, logprob in one]) for one in rows] if model.scores_prompts else None,
    )
    left_out = (
        f"kl_topk leaves out {total - answered:,} of {total:,} positions, at which the server cannot be given the "
        "reference's tokens as text, or cannot send its answer."
    )
    notices = [*windows.notices, *[left_out] * (answered < total)]
    return MeasurementResult(samples=Samples(top_tokens=samples), protocol=windows.described(), notices=notices)


def _kl(rows: list[list[_Figures]]) -> list[float]:
    return [float(np.mean([kl for kl, _, _ in one])) for one in rows]


def _scored(logits: Iterator[torch.Tensor], scored: Sequence[int], length: int) -> Iterator[torch.Tensor]:
    """Takes one window's rows, which are stored from its first scored position to its end."""
    wanted = set(scored)
    for at in range(scored[0], length):
        row = next(logits)
        if at in wanted:
            yield row


def kl_over_top(logits: torch.Tensor, found: Prediction) -> float:
    """KL(reference || server), from the reference's [vocabulary] logits."""
    known = {token: logprob for token, logprob in found.top.items() if 0 <= token < len(logits)}
    log_p = logits.cpu().double().log_softmax(0)[list(known)]
    log_q = torch.tensor(list(known.values()), dtype=torch.float64).clamp(min=_LEAST_LOGPROB)
    rest_p, rest_q = 1 - float(log_p.exp().sum()), max(1 - float(log_q.exp().sum()), _LEAST_REST)
    terms = (log_p.exp() * (log_p - log_q))[log_p != -math.inf]
    if not math.isfinite(kl := float(terms.sum()) + (rest_p * math.log(rest_p / rest_q) if rest_p > 0 else 0.0)):
        raise NotFiniteError("a log-probability is not finite")
    return max(kl, 0.0)


def _loss(logprobs: list[Any]) -> float:
    if min(logprobs) <= _LEAST_LOGPROB:
        raise NotFiniteError("the server gives a token of the text no probability at all")
    return -float(np.mean(logprobs))
