"""How many more samples would decide an inconclusive gate."""

import math

import numpy as np

from qbench.data.prompts import built_in_prompts, reply_limit
from qbench.gates.wording import number
from qbench.stats import intervals
from qbench.stats.series import Series
from qbench.store.results import Cell, GateOutcome
from qbench.store.suite_schema import SELF_CHAT

_POWER = 0.84  # standard errors beyond the interval's own, for four chances in five that it then clears the limit
_REMEDIES = {
    "windows": "raise fidelity.tokens",
    "records": "raise fidelity.tokens",
    "items": "raise tasks.limit",
    "rounds": "raise speed.rounds or speed.max_seconds, or use a quieter machine",
}


def add_advice(
    outcome: GateOutcome, cell: Cell, own: Series, tolerance: float, earlier: Series | None = None, scale: float = 1.0
) -> None:
    """Says how many samples would decide an inconclusive gate, four times in five, if its figure is the true one.

    `tolerance` is how far the limit is from "no change", and `scale` what the outcome's figures were divided by.
    """
    observed = outcome.observed
    assert observed.value is not None
    outcome.message += " This is inconclusive"
    if not own.unit:
        outcome.message += ": more samples would decide it."
        return
    fidelity, count = cell.protocol.get("fidelity", {}), len(own.residuals)
    is_text = own.unit == "windows" and not own.setting
    outcome.unit = unit = "records" if is_text and "records" in fidelity else own.unit
    remedy, both = f"raise {own.setting}" if own.setting else _REMEDIES[unit], ", in both runs" * (earlier is not None)
    if observed.low is None or observed.high is None:
        outcome.message += f" on {count:,} {unit}, too few to tell how many would decide it ({remedy}{both})."
        return
    # A limit that is a share of the earlier figure moves with that figure's own error.
    ratio = (cell.value(outcome.metric) or 0) / outcome.baseline if outcome.relative and outcome.baseline else 1.0
    spread = math.sqrt(max(_variance(own, earlier, weight) for weight in (1.0, ratio))) / scale
    gap = abs(observed.value - outcome.limit)
    reach = observed.high - observed.value if outcome.limit > observed.value else observed.value - observed.low
    # No count decides a value that sits on its limit, so the count is then the one that resolves the tolerance.
    if on_limit := gap <= 1e-9 + 0.02 * spread / math.sqrt(count):
        gap = tolerance or spread / math.sqrt(count) or 1.0
    needed = _count_for(gap, own, spread, reach, is_paired=earlier is not None)
    outcome.needed = _rounded_up(max(needed, 1.5 * count, intervals.MIN_UNITS))
    if is_text and isinstance(tokens := fidelity.get("tokens"), int):
        if cell.samples.fidelity and count > len(cell.samples.fidelity.kl):  # a stopped cell's perplexity is of all
            tokens = fidelity.get("max_tokens", tokens)
        outcome.needed_tokens, is_too_short = _tokens_for(cell, tokens * outcome.needed / count)
        remedy = "remove fidelity.precision, and set fidelity.tokens" if "precision" in fidelity else remedy
        remedy = "give [fidelity] more text, and " * is_too_short + f"{remedy} to {outcome.needed_tokens:,}"
    elif _has_no_more(cell, outcome.metric):
        remedy = "the task has no more, so add data to it, loosen the limit, or gate on kl"
    effect = f"would resolve a difference of {number(gap, outcome.relative)}" if on_limit else "would decide it"
    more = f"which is {outcome.needed - count:,} more"
    outcome.message += f" on {count:,} {unit}; about {outcome.needed:,} {unit} {effect}, {more} ({remedy}{both})."


def _tokens_for(cell: Cell, tokens: float) -> tuple[int, bool]:
    """The `tokens` that give as many samples as these would at today's lengths, and whether the text has too few."""
    fidelity, windows = cell.protocol["fidelity"], cell.samples.fidelity
    most, is_too_short = fidelity.get("max_tokens", fidelity["tokens"]), False
    if windows is not None and "replies_fingerprint" in fidelity:
        lengths = np.array(windows.positions)
        records, is_cut = tokens / float(lengths.mean()), lengths == (limit := reply_limit(most))
        while (longer := reply_limit(math.ceil(tokens))) > limit:  # more tokens first let the cut replies go on
            tokens, limit = records * float(np.where(is_cut, longer, lengths).mean()), longer
        is_too_short = str(fidelity.get("text")).lower() == SELF_CHAT and records > len(built_in_prompts())
    has_run_out = any(notice.startswith("The fidelity text gives only") for notice in cell.notices)
    return _rounded_up(tokens), is_too_short or (has_run_out and tokens > most)


def _count_for(gap: float, own: Series, spread: float, reach: float, *, is_paired: bool) -> float:
    """The count at which the interval, which now extends `reach` towards the limit, stays within `gap`."""
    count, quantile = len(own.residuals), intervals.normal_quantile(own.confidence)
    implied = reach * math.sqrt(count) / quantile  # the spread of a normal sample with this interval
    if is_paired and own.form == "divergence" and own.unit == "items":
        spread = implied  # the interval for the ratio of a classifier's KLs is wider than usual at any count
    elif own.outcomes is None:
        spread = min(spread, implied)  # an interval that is taken on a ratio can be far narrower
    # What skew, rare flips and a small sample add to the interval shrinks as 1 / n, and the rest as 1 / sqrt(n).
    usual = (quantile + _POWER) * spread
    extra = max(implied - spread, 0) * math.sqrt(count) * (quantile if own.outcomes else quantile + _POWER)
    return ((usual + math.sqrt(usual**2 + 4 * gap * extra)) / (2 * gap)) ** 2


def _variance(own: Series, earlier: Series | None, weight: float) -> float:
    """That of one sample of `own`, less `weight` times one of `earlier`."""
    samples = [own.residuals] if earlier is None else [own.residuals, weight * earlier.residuals]
    if earlier is not None and own.unit != "rounds" and len(own.residuals) == len(earlier.residuals):
        samples = [samples[0] - samples[1]]
    return sum(float(np.var(one, ddof=1)) for one in samples if len(one) > 1)


def _has_no_more(cell: Cell, metric: str) -> bool:
    """Whether the metric is of a task that was scored on all of its items."""
    tasks = cell.protocol.get("tasks", {})
    counts, limit = tasks.get("items"), tasks.get("limit")
    own = [n for name, n in counts.items() if metric.startswith(f"{name}.")] if isinstance(counts, dict) else []
    return any(limit is None or (isinstance(limit, int) and isinstance(n, int) and n < limit) for n in own)


def _rounded_up(count: float) -> int:
    """To two significant digits."""
    step = 10 ** max(len(str(math.ceil(count))) - 2, 0)
    return int(math.ceil(count / step) * step)
