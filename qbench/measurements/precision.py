"""When a cell has scored enough windows for `[fidelity] precision`.

A sample that has missed the hardest windows looks both better and steadier than the text is, so stopping at the first
narrow interval would stop on just those samples. The further conditions here guard against that.
"""

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qbench.stats import intervals
from qbench.store.results import Metric

# A kind of window that makes up a twentieth of the text is then missed by fewer than 2 samples in 100.
LEAST_WINDOWS = 80


def checkpoints(windows: int) -> list[int]:
    """The counts below `windows` at which a cell may stop. They are the same for every cell, so that cells pair up."""
    counts = [LEAST_WINDOWS]
    while counts[-1] < windows:
        counts.append(counts[-1] + counts[-1] // 4)
    return counts[:-1]


def is_enough(kl: ArrayLike, positions: ArrayLike, precision: float) -> NDArray[np.bool_]:
    """Whether scoring may stop after these windows, which lie along the last axis."""
    kl, weights = np.asarray(kl, dtype=float), np.asarray(positions, dtype=float)
    centre, _, high = intervals.positive_bounds(kl, weights, intervals.STOPPED_CONFIDENCE)
    residuals = (kl - centre[..., None]) * weights
    squares = residuals * residuals
    variance = squares.mean(axis=-1)
    skewness = (squares * residuals).mean(axis=-1) / np.where(variance > 0, variance, 1) ** 1.5
    # Cochran's rule for trusting a mean's interval, as Sugden, Smith and Jones mended it.
    least = np.maximum(LEAST_WINDOWS, 28 + 25 * skewness**2)
    return np.asarray((intervals.effective_counts(weights) >= least) & (high <= centre * (1 + precision)))


def shortfall(kl: Metric, precision: float, tokens: int, is_whole_text: bool) -> list[str]:
    """A notice if a cell has scored all of its `tokens`, and its interval is still too wide."""
    if kl.value is None or (kl.high is not None and kl.high <= kl.value * (1 + precision)):
        return []
    asked = f"The {tokens:,} fidelity tokens ran out before the precision of {100 * precision:g}%"
    remedy = "Give [fidelity] more text" if is_whole_text else "Raise fidelity.tokens"
    if kl.high is None:
        return [f"{asked}: KL has no interval yet. {remedy}."]
    reached = kl.high / kl.value - 1
    needed = float(f"{1.1 * tokens * (reached / precision) ** 2:.2g}")
    return [f"{asked}: KL is known to within {100 * reached:.3g}%. {remedy}: it takes about {needed:,.0f} tokens."]
