"""95% intervals for means over independent units: windows, task items or timing rounds.

Tokens in one window are correlated, so the window is the sampling unit and its token count is its weight.
"""

import math
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike, NDArray
from scipy import special

from qbench.store.results import Metric
from qbench.store.samples import WindowSamples

CONFIDENCE = 0.95
# The level that a KL's interval is worked out at where scoring stopped early, so that it still holds about 95% of the
# time: stopping favours the samples whose interval is too narrow by chance.
STOPPED_CONFIDENCE = 0.98
MIN_UNITS = 4
_ROUNDING = 1e-12

Floats = NDArray[np.float64]


def exact(value: float | None, reason: str = "the value is not finite") -> Metric:
    """A figure with no sampling error; null, with the reason, when there is none to give."""
    return Metric(value=value) if value is not None and math.isfinite(value) else Metric(value=None, reason=reason)


def transform(metric: Metric, function: Callable[[float], float]) -> Metric:
    """The image of a figure and its interval under a monotone function."""
    if metric.value is None:
        return metric
    with np.errstate(over="ignore"):
        result = exact(float(function(metric.value)))
        if result.value is None:
            return result
        if metric.low is None or metric.high is None:
            return Metric(value=result.value, reason=metric.reason)
        low, high = sorted((float(function(metric.low)), float(function(metric.high))))
    return _bounded(result.value, low, high)


def mean(values: ArrayLike, weights: ArrayLike | None = None, *, confidence: float = CONFIDENCE) -> Metric:
    """A mean of any sign: Student's interval, extended on the side to which the sample is skewed."""
    centre, residuals = linearize(values, weights)
    count, effective = len(residuals), effective_count(len(residuals), weights)
    if effective < MIN_UNITS:
        return too_few(centre, effective)
    error, quantile = _standard_error(residuals), _t(effective - 1, confidence)
    if error == 0:
        return _bounded(centre, centre, centre)
    skewness = float(np.sum((residuals / (error * math.sqrt(count))) ** 3)) * count / ((count - 1) * (count - 2))
    shift = skewness * (2 * quantile**2 + 1) / (6 * math.sqrt(count))  # the first Cornish-Fisher term
    return _bounded(centre, centre - (quantile + max(-shift, 0)) * error, centre + (quantile + max(shift, 0)) * error)


def positive_mean(values: ArrayLike, weights: ArrayLike | None = None, *, confidence: float = CONFIDENCE) -> Metric:
    """A mean of non-negative, right-skewed values such as KL.

    The interval is taken on the log scale. A small sample usually misses the tail and so understates both the mean
    and its error; the upper half is stretched by the relative error to make up for that.
    """
    values = np.asarray(values, dtype=float)
    if (effective := effective_count(len(values), weights)) < MIN_UNITS:
        return too_few(linearize(values, weights)[0], effective)
    weights = np.ones_like(values) if weights is None else np.asarray(weights, dtype=float)
    return _bounded(*map(float, positive_bounds(values, weights, confidence)))


def positive_bounds(values: Floats, weights: Floats, confidence: float) -> tuple[Floats, Floats, Floats]:
    """The mean, low end and high end that `positive_mean` gives, for many samples at once: each is a last axis."""
    centre = (values * weights).sum(axis=-1) / weights.sum(axis=-1)
    residuals = (values - centre[..., None]) * weights / weights.mean(axis=-1, keepdims=True)
    relative = residuals.std(axis=-1, ddof=1) / math.sqrt(values.shape[-1]) / np.where(centre > 0, centre, np.inf)
    half = special.stdtrit(effective_counts(weights) - 1, (1 + confidence) / 2) * relative
    return centre, centre * np.exp(-half), centre * np.exp(half * (1 + relative))


def are_items(samples: WindowSamples) -> bool:
    """Whether they are a classifier's, whose item is a window of one position."""
    return max(samples.positions) == 1


def mean_kl(samples: WindowSamples, values: ArrayLike | None = None) -> Metric:
    """The mean KL, or that of another divergence's `values`. An item's is far more skewed than a window's mean."""
    values = samples.kl if values is None else values
    if are_items(samples):
        return classifier_kl(values, samples.nll)
    confidence = STOPPED_CONFIDENCE if samples.stopped_early else CONFIDENCE
    return positive_mean(values, samples.positions, confidence=confidence)


def classifier_kl(kl: ArrayLike, nll: ArrayLike) -> Metric:
    """A classifier's mean KL. `nll` is each item's loss on the float model's answer.

    A confident classifier has nearly all of its KL in a few close calls, which a small sample may miss. So the interval
    allows for one more item: of no KL at its lower end, and a badly hit close call at its upper end. This is Gaffke's
    bound, with Fay and Feuer's gamma approximation to its quantiles.
    """
    kl = np.asarray(kl, dtype=float)
    if len(kl) < MIN_UNITS:
        return too_few(float(kl.mean()), len(kl))
    # A shift in the logits costs an item 4p(1 - p) times what it costs a tie. One that moved far counts as a tie.
    doubt = (-np.expm1(-np.asarray(nll, dtype=float))).clip(0, 0.5)
    closeness = np.minimum(4 * doubt * (1 - doubt) + kl + _ROUNDING, 1)
    # The fewer close calls the sample has, the further its largest shift falls short of the largest that there is.
    unseen = (kl / closeness).max() * (1 + 2 / max(closeness.sum(), 0.5)) ** 2

    def end(extra: float, level: float) -> float:
        values = np.append(kl, extra)
        centre, variance = values.mean(), values.var() / (len(values) + 1)  # of a mean with Dirichlet weights
        return float(special.gammaincinv(centre**2 / variance, level) * variance / centre if variance else centre)

    return _bounded(float(kl.mean()), end(0, (1 - CONFIDENCE) / 2), end(unseen, (1 + CONFIDENCE) / 2))


def mean_change(changes: ArrayLike, span: float, weights: ArrayLike | None = None) -> Metric:
    """The mean of paired changes in a graded score, of which one item can move by about `span`.

    When most items do not move, those that did say little about those that might, so the interval is at least as wide
    as that of a right-or-wrong score with no flips.
    """
    estimate, moved = mean(changes, weights), np.abs(changes) > 1e-9 * span
    if estimate.value is None or moved.mean() >= 0.5:
        return estimate
    half = span * normal_quantile() ** 2 / (effective_count(moved.size, weights) + normal_quantile() ** 2)
    return envelope(estimate, _bounded(estimate.value, estimate.value - half, estimate.value + half))


def envelope(estimate: Metric, other: Metric) -> Metric:
    """`estimate`, widened to hold the other's interval too."""
    if estimate.low is None or estimate.high is None or other.low is None or other.high is None:
        return estimate
    return Metric(value=estimate.value, low=min(estimate.low, other.low), high=max(estimate.high, other.high))


def share(hits: float, count: int) -> Metric:
    """A share of independent items, with Wilson's interval, which keeps its width at zero hits."""
    observed = hits / count
    if count < MIN_UNITS:
        return too_few(observed, count)
    pull = normal_quantile() ** 2 / count
    centre = (observed + pull / 2) / (1 + pull)
    half = math.sqrt(pull * observed * (1 - observed) + pull**2 / 4) / (1 + pull)
    return _bounded(observed, max(0.0, min(observed, centre - half)), min(1.0, max(observed, centre + half)))


def clustered_share(shares: ArrayLike, sizes: ArrayLike) -> Metric:
    """A share of tokens, observed window by window. Never narrower than if the tokens were independent."""
    shares, sizes = np.asarray(shares, dtype=float), np.asarray(sizes, dtype=float)
    pooled = share(float(shares @ sizes), int(sizes.sum()))
    assert pooled.value is not None
    # The rarer outcome is the one with the long tail.
    rare = positive_mean(shares if pooled.value < 0.5 else 1 - shares, sizes)
    clustered = rare if pooled.value < 0.5 else transform(rare, lambda value: 1 - value)
    if clustered.low is None or clustered.high is None or pooled.low is None or pooled.high is None:
        return Metric(value=pooled.value, reason=clustered.reason)
    return _bounded(pooled.value, max(0.0, min(clustered.low, pooled.low)), min(1.0, max(clustered.high, pooled.high)))


def share_difference(gained: int, lost: int, count: int) -> Metric:
    """The change in a share between two scorings of the same items: Tango's score interval, sound with no flips."""
    observed = (gained - lost) / count
    if count < MIN_UNITS:
        return too_few(observed, count)

    def rejected(change: float) -> bool:
        # The most likely share of lost items, given the change, is the positive root of a quadratic.
        linear = change * (2 * count - gained + lost) - gained - lost
        constant = -lost * change * (1 - change)
        losses = (math.sqrt(max(linear**2 - 8 * count * constant, 0.0)) - linear) / (4 * count)
        variance = count * (2 * losses + change * (1 - change))
        return (gained - lost - count * change) ** 2 > normal_quantile() ** 2 * variance

    def edge(outside: float) -> float:
        inside = observed
        for _ in range(50):
            middle = (inside + outside) / 2
            inside, outside = (inside, middle) if rejected(middle) else (middle, outside)
        return inside

    return _bounded(observed, edge(-1.0), edge(1.0))


def ratio_of_means(numerators: ArrayLike, denominators: ArrayLike, weights: ArrayLike | None = None) -> Metric:
    """mean(numerators) / mean(denominators), for positive means over the same units."""
    top, top_residuals = linearize(numerators, weights)
    bottom, bottom_residuals = linearize(denominators, weights)
    if bottom <= 0:
        return Metric(value=None, reason="the figure to divide by is not positive")
    if top <= 0:
        return Metric(value=top / bottom, reason="no interval: the figure is not positive")
    log_ratio = mean(math.log(top / bottom) + top_residuals / top - bottom_residuals / bottom)
    return transform(log_ratio, np.exp)


def classifier_kl_ratio(numerators: ArrayLike, denominators: ArrayLike) -> Metric:
    """The ratio of two classifiers' mean KLs on the same items.

    Both sums may rest on the same one or two close calls, which then agree with the ratio by construction. So the
    spread is also taken from all of the items alike, and Student's quantile counts only the items that carry the sums.
    """
    if (usual := ratio_of_means(numerators, denominators)).low is None or usual.value is None:
        return usual
    top, bottom = (np.divide(values, np.sum(values)) for values in (numerators, denominators))
    shares = (top + bottom) / 2
    carrying = 1 / np.sum(shares**2)
    variance = max(np.sum((top - bottom) ** 2), np.mean(((top - bottom) / (shares + _ROUNDING)) ** 2) / carrying)
    factor = math.exp(_t(carrying) * math.sqrt(variance))
    return _bounded(usual.value, usual.value / factor, usual.value * factor)


def unpaired_difference(first: ArrayLike, second: ArrayLike, *, confidence: float = CONFIDENCE) -> Metric:
    """mean(first) - mean(second) for samples taken apart: Welch's interval."""
    samples = [np.asarray(values, dtype=float) for values in (first, second)]
    centre = float(samples[0].mean() - samples[1].mean())
    if (count := min(map(len, samples))) < MIN_UNITS:
        return too_few(centre, count)
    variances = [float(values.var(ddof=1)) / len(values) for values in samples]
    total = sum(variances)
    if total == 0:
        return _bounded(centre, centre, centre)
    freedom = 1 / sum((part / total) ** 2 / (len(values) - 1) for part, values in zip(variances, samples, strict=True))
    half = _t(freedom, confidence) * math.sqrt(total)
    return _bounded(centre, centre - half, centre + half)


def linearize(values: ArrayLike, weights: ArrayLike | None) -> tuple[float, NDArray[np.float64]]:
    """The weighted mean, and residuals whose plain mean has the same sampling error."""
    values = np.asarray(values, dtype=float)
    weights = np.ones_like(values) if weights is None else np.asarray(weights, dtype=float)
    centre = float(np.average(values, weights=weights))
    return centre, (values - centre) * weights / weights.mean()


def effective_count(count: int, weights: ArrayLike | None) -> int:
    """Kish's: a window of a few tokens is not worth a whole one."""
    return count if weights is None else int(effective_counts(np.asarray(weights, dtype=float)))


def effective_counts(weights: Floats) -> Floats:
    """`effective_count` along the last axis."""
    return np.asarray(np.round(weights.sum(axis=-1) ** 2 / np.square(weights).sum(axis=-1)))


def _standard_error(residuals: NDArray[np.float64]) -> float:
    return float(residuals.std(ddof=1)) / math.sqrt(len(residuals))


def _t(freedom: float, confidence: float = CONFIDENCE) -> float:
    return float(special.stdtrit(freedom, (1 + confidence) / 2))


def normal_quantile(confidence: float = CONFIDENCE) -> float:
    return float(special.ndtri((1 + confidence) / 2))


def _bounded(value: float, low: float, high: float) -> Metric:
    if not (math.isfinite(low) and math.isfinite(high)):
        return Metric(value=value, reason="no interval: it is too wide to be finite")
    return Metric(value=value, low=low, high=high)


def too_few(value: float, count: int) -> Metric:
    return Metric(value=value, reason=f"no interval: it takes at least {MIN_UNITS} samples, and there are {count}")
