"""How often a KL's interval holds the true mean at the point where `precision` stops. Run with -s for the figures."""

import json
from pathlib import Path

import numpy as np
import pytest

from qbench.measurements.precision import checkpoints, is_enough
from qbench.stats import intervals
from qbench.store.samples import WindowSamples

TRIALS, WINDOWS = 2000, 600
SHAPE = TRIALS, WINDOWS


def published(rng):
    """Real windows: each published cell's, over that cell's mean."""
    cells = json.loads((Path(__file__).parents[2] / "results/published/results.json").read_text())["cells"]
    found = [np.array(cell["samples"]["fidelity"]["kl"]) for cell in cells if cell["scheme"] != "baseline"]
    return rng.choice(np.concatenate([kl / kl.mean() for kl in found]), SHAPE)


def lognormal(rng, sigma):
    return np.exp(sigma * rng.standard_normal(SHAPE) - sigma**2 / 2)


def with_hard_windows(rng, share, factor):
    return published(rng) * np.where(rng.random(SHAPE) < share, factor, 1) / (1 + share * (factor - 1))


# Each has a mean of 1.
KINDS = {
    "published": published,
    "published, 1 in 10 three times as hard": lambda rng: with_hard_windows(rng, 0.1, 3),
    "published, 1 in 20 five times as hard": lambda rng: with_hard_windows(rng, 0.05, 5),
    "lognormal 0.6": lambda rng: lognormal(rng, 0.6),
    "lognormal 1": lambda rng: lognormal(rng, 1),
    "lognormal 0.7 in records of unequal length": lambda rng: lognormal(rng, 0.7),
    "Pareto 4": lambda rng: (1 + rng.pareto(4, SHAPE)) * 3 / 4,
}


def stop(kl, positions, precision):
    """Each trial's count of windows, and the mean, low end and high end there."""
    counts, found, going = np.empty(len(kl), int), np.empty((3, len(kl))), np.arange(len(kl))
    for count in [*checkpoints(WINDOWS), WINDOWS]:
        is_last, seen = count == WINDOWS, (kl[going, :count], positions[going, :count])
        ends = is_enough(*seen, precision) | is_last
        level = intervals.CONFIDENCE if is_last else intervals.STOPPED_CONFIDENCE
        found[:, going[ends]] = intervals.positive_bounds(seen[0][ends], seen[1][ends], level)
        counts[going[ends]], going = count, going[~ends]
    return counts, *found


@pytest.mark.parametrize("kind", KINDS)
def test_the_interval_at_the_stop_holds_the_true_mean(kind):
    rng = np.random.default_rng(0)
    kl = KINDS[kind](rng)
    positions = np.ceil(100 * lognormal(rng, 0.8)) if "records" in kind else np.ones(SHAPE) * 511
    for precision in (0.05, 0.2):
        counts, mean, low, high = stop(kl, positions, precision)
        covered = np.mean((low <= 1) & (high >= 1))
        print(f"{kind}, {precision:.0%}: {covered:.1%}, {np.median(counts):.0f} windows, bias {mean.mean() - 1:+.2%}")
        assert covered >= 0.93
        assert mean.mean() == pytest.approx(1, abs=0.1 * precision)
        assert (high <= mean * (1 + precision))[counts < WINDOWS].all()
    assert (counts < WINDOWS).mean() > 0.3
    for trial, count in enumerate(counts[:5]):  # the simulated interval is the one that a cell is given
        own = kl[trial, :count].tolist()
        lists = {"positions": positions[trial, :count].tolist(), "kl": own, "nll": own, "top1": own}
        shown = intervals.mean_kl(WindowSamples(fingerprint="", kl_p99=0, stopped_early=count < WINDOWS, **lists))
        assert (shown.low, shown.high) == pytest.approx((low[trial], high[trial]))


def test_steady_windows_stop_at_the_least_count_and_one_far_out_prevents_it():
    assert [bool(is_enough([0.0] * count, [9] * count, 0.05)) for count in (79, 80)] == [False, True]
    assert not is_enough([1.0] * 79 + [1.2], [9] * 80, 0.05)
