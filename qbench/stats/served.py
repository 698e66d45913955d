"""The metrics of a model behind a server, and the samples behind each."""

import numpy as np
from numpy.typing import NDArray

from qbench.stats import intervals
from qbench.stats.intervals import transform
from qbench.stats.spec import Share
from qbench.stats.table import SPECS, names_of
from qbench.store.results import Metric
from qbench.store.samples import ReplySamples, TopTokenSamples, WindowSamples

KL_TOPK, REPLY_AGREEMENT = "kl_topk", "reply_agreement"
UNFINISHED, TEMPLATE_AGREEMENT = "unfinished_replies", "template_agreement"
TOP_TOKEN_METRICS = (KL_TOPK, "top1_agreement", "perplexity", "perplexity_ratio")
REPLY_METRICS = names_of("replies")

_WHY_NONE = {
    UNFINISHED: "the reference ended none of its own replies within the limit. Raise fidelity.tokens",
    TEMPLATE_AGREEMENT: "the reference has no chat template, or the server shows nothing of its own",
}


def window_values(metric: str, own: TopTokenSamples, baseline: WindowSamples | None) -> NDArray[np.float64] | None:
    """What each window adds to the mean behind one of TOP_TOKEN_METRICS. None where that is not known."""
    values = {KL_TOPK: own.kl, "top1_agreement": own.top1}.get(metric, own.nll)
    if values is None or metric != "perplexity_ratio":
        return None if values is None else np.asarray(values, dtype=float)
    return np.subtract(values, baseline.nll) if baseline and baseline.fingerprint == own.fingerprint else None


def top_token_metrics(own: TopTokenSamples, baseline: WindowSamples | None) -> dict[str, Metric]:
    found = {
        KL_TOPK: intervals.positive_mean(own.kl, own.positions),
        "top1_agreement": intervals.clustered_share(own.top1, own.positions),
    }
    for name in ("perplexity", "perplexity_ratio"):
        if (values := window_values(name, own, baseline)) is not None:
            found[name] = transform(intervals.mean(values, own.positions), np.exp)
    return found


def outcomes(metric: str, replies: ReplySamples) -> list[float]:
    """For one of REPLY_METRICS, a 0 or a 1 for each prompt that it counts."""
    how = SPECS[metric].samples
    assert isinstance(how, Share)
    return list(map(float, getattr(replies, how.field)))


def reply_metrics(replies: ReplySamples) -> dict[str, Metric]:
    found = {}
    for name in REPLY_METRICS:
        if not (values := outcomes(name, replies)):
            found[name] = Metric(value=None, reason=_WHY_NONE.get(name, "there are no prompts"))
        elif name == TEMPLATE_AGREEMENT:  # a check of these prompts, so that a gate can ask for all of them
            found[name] = intervals.exact(sum(values) / len(values))
        else:
            found[name] = intervals.share(sum(values), len(values))
    return found
