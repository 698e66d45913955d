"""The intervals of a classifier's KL, alone and paired, by simulation."""

import numpy as np
import pytest
from scipy import special

from qbench.stats.intervals import classifier_kl, classifier_kl_ratio, positive_mean, ratio_of_means

SIZE, DRAWS = 100_000, 600


def confident(rng):
    """As DistilBERT on SST-2: 4% of the items are close calls, and rounding moves their logits ten times as far."""
    margins = 9.3 - rng.gamma(0.8, 2.8, SIZE)
    return np.c_[margins, 0 * margins], np.c_[0.012 + 0.2 * special.expit(2.5 - np.abs(margins)), 0 * margins]


# Each gives the float logits, and how far rounding moves each.
CLASSIFIERS = {
    "confident": confident,
    "badly damaged": lambda rng: (confident(rng)[0], 1.0),
    "evenly noisy": lambda rng: (rng.normal([12, 0], 3, (SIZE, 2)), 0.05),
    "unsure": lambda rng: (rng.normal(0, 0.5, (SIZE, 2)), 0.05),
    "many classes": lambda rng: (rng.normal(0, 2, (SIZE // 10, 100)), 0.05),
}


def items_of(name, seed=0):
    """Each item's KL and loss. The seed changes only the rounding."""
    logits, noise = CLASSIFIERS[name](np.random.default_rng(0))
    moved = logits + noise * np.random.default_rng([1, seed]).laplace(size=logits.shape)
    floats, own = special.softmax(logits, 1), special.softmax(moved, 1)
    return special.rel_entr(floats, own).sum(1).clip(0), -np.log(own[np.arange(len(own)), logits.argmax(1)])


def ends(interval, first, second, count):
    draws = np.random.default_rng(2).integers(len(first), size=(DRAWS, count))
    return np.array([[one.low, one.high] for one in (interval(first[draw], second[draw]) for draw in draws)]).T


def coverage(interval, first, second, count, truth):
    low, high = ends(interval, first, second, count)
    return np.mean((low <= truth) & (truth <= high))


@pytest.mark.parametrize("count", [50, 300])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_it_covers_the_true_mean(name, count):
    kl, nll = items_of(name)
    assert coverage(classifier_kl, kl, nll, count, kl.mean()) >= 0.93


@pytest.mark.parametrize(
    ("name", "count", "most"),
    [("many classes", 50, 1.6), ("unsure", 50, 2.2), ("confident", 50, 10), ("confident", 5000, 1.6)],
)
def test_it_is_no_wider_than_its_tail_needs(name, count, most):
    kl, nll = items_of(name)
    assert np.median(ends(classifier_kl, kl, nll, count)[1]) < most * kl.mean()


def test_no_difference_at_all_has_no_width():
    found = classifier_kl([0.0] * 50, [0.0] * 25 + [0.5] * 25)
    assert (found.low, found.value, found.high) == (0, 0, 0)


@pytest.mark.parametrize("count", [50, 300])
@pytest.mark.parametrize("name", CLASSIFIERS)
def test_two_equally_good_roundings_are_seldom_told_apart(name, count):
    first, second = items_of(name, 0)[0], items_of(name, 1)[0]
    assert coverage(classifier_kl_ratio, first, second, count, first.mean() / second.mean()) >= 0.9


def test_a_tenfold_kl_is_told_apart_and_an_unchanged_one_has_no_width():
    first, second = items_of("confident", 0)[0], items_of("confident", 1)[0]
    assert np.mean(ends(classifier_kl_ratio, 10 * first, second, 300)[0] > 1) > 0.7
    assert ends(classifier_kl_ratio, first, first, 50) == pytest.approx(1)


def test_the_confident_classifier_is_too_much_for_the_intervals_of_windows():
    first, second = items_of("confident", 0)[0], items_of("confident", 1)[0]
    assert coverage(lambda kl, _: positive_mean(kl), first, second, 50, first.mean()) < 0.85
    assert coverage(ratio_of_means, first, second, 50, first.mean() / second.mean()) < 0.85
