"""The interval of a classifier's KL, by simulation."""

import numpy as np
import pytest
from scipy import special

from qbench.compare.intervals import kl_mean, positive_mean

SIZE = 200_000


def confident_classifier(rng):
    """As DistilBERT on SST-2: 4% of the items are close calls, and rounding moves their logits ten times as far."""
    margins = 9.3 - rng.gamma(0.8, 2.8, SIZE)
    moved = margins + rng.laplace(0, 0.012 + 0.2 * special.expit(2.5 - np.abs(margins)))
    return sum(special.rel_entr(special.expit(side * margins), special.expit(side * moved)) for side in (1, -1)).clip(0)


POPULATIONS = {
    "confident classifier": confident_classifier,
    "unsure classifier": lambda rng: rng.chisquare(1, SIZE),
    "many classes": lambda rng: rng.lognormal(0, 1, SIZE),
    "lognormal": lambda rng: rng.lognormal(0, 2.5, SIZE),
    "mostly zero": lambda rng: rng.gamma(0.03, size=SIZE),
}


def intervals_of(interval, name, count):
    population = POPULATIONS[name](rng := np.random.default_rng(0))
    found = [interval(draw, [1] * count) for draw in rng.choice(population, (600, count))]
    return np.array([[one.low, one.high] for one in found]).T / population.mean()


@pytest.mark.parametrize("count", [50, 300])
@pytest.mark.parametrize("name", POPULATIONS)
def test_it_covers_the_true_mean(name, count):
    low, high = intervals_of(kl_mean, name, count)
    assert np.mean((low <= 1) & (high >= 1)) >= 0.93


def test_the_simulated_classifier_is_too_much_for_the_interval_of_windows():
    assert np.mean(intervals_of(positive_mean, "confident classifier", 50)[1] >= 1) < 0.85


@pytest.mark.parametrize(("name", "count", "most"), [("many classes", 50, 2.2), ("confident classifier", 5000, 1.8)])
def test_it_is_narrow_with_a_light_tail_or_many_items(name, count, most):
    assert np.median(intervals_of(kl_mean, name, count)[1]) < most


def test_no_difference_at_all_has_no_width():
    found = kl_mean([0.0] * 50, [1] * 50)
    assert (found.low, found.value, found.high) == (0, 0, 0)
