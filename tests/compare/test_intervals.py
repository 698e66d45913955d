import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from qbench.stats import intervals, metrics, scores
from qbench.stats.series import Series, change_between
from qbench.store.samples import SpeedSamples, TaskScore, Timings, WindowSamples
from qbench.store.suite_schema import Fidelity

DEFAULT_WINDOWS = Fidelity().tokens // Fidelity().context


def coverage(estimates, truth):
    return np.mean([estimate.low <= truth <= estimate.high for estimate in estimates])


def kl_metric(means):
    count = len(means)
    windows = WindowSamples(
        fingerprint="", positions=[511] * count, kl=list(means), nll=[1.0] * count, top1=[1.0] * count, kl_p99=0
    )
    return metrics.fidelity_metrics(windows, None)["kl"]


def test_kl_intervals_cover_skewed_window_means_where_a_t_interval_does_not():
    draws = np.random.default_rng(0).lognormal(0, 0.6, (3000, DEFAULT_WINDOWS))
    truth = np.exp(0.6**2 / 2)
    low, high = stats.t.interval(0.95, DEFAULT_WINDOWS - 1, draws.mean(axis=1), stats.sem(draws, axis=1))
    assert np.mean((low <= truth) & (truth <= high)) < 0.92
    assert 0.93 <= coverage(map(kl_metric, draws), truth) <= 0.97


@pytest.mark.parametrize("count", [intervals.MIN_UNITS, 32])
def test_kl_intervals_cover_at_other_window_counts(count):
    draws = np.random.default_rng(1).lognormal(0, 0.6, (3000, count))
    assert coverage(map(intervals.positive_mean, draws), np.exp(0.18)) >= 0.93


def test_a_paired_ratio_covers_and_is_far_narrower_than_either_mean():
    random = np.random.default_rng(2)
    hardness = random.lognormal(0, 0.6, (3000, DEFAULT_WINDOWS))
    worse = 1.2 * hardness * random.lognormal(-(0.1**2) / 2, 0.1, hardness.shape)
    ratios = [intervals.ratio_of_means(top, bottom) for top, bottom in zip(worse, hardness, strict=True)]
    assert coverage(ratios, 1.2) >= 0.93
    assert np.median([ratio.high / ratio.low for ratio in ratios]) < 1.3


@pytest.mark.parametrize(("draw", "truth"), [("normal", 0.0), ("lognormal", np.exp(0.18))])
def test_signed_means_cover(draw, truth):
    draws = getattr(np.random.default_rng(3), draw)(0, 0.6, (6000, DEFAULT_WINDOWS))
    assert coverage(map(intervals.mean, draws), truth) >= 0.93


def test_top1_intervals_cluster_by_window():
    random = np.random.default_rng(4)
    rates = 0.03 * random.lognormal(0, 0.6, (3000, DEFAULT_WINDOWS))
    agreement = 1 - random.binomial(511, np.minimum(rates, 1)) / 511
    estimates = [intervals.clustered_share(row, [511] * DEFAULT_WINDOWS) for row in agreement]
    assert coverage(estimates, 1 - 0.03 * np.exp(0.18)) >= 0.93
    assert intervals.clustered_share([1.0] * 8, [511] * 8).low < 1


@pytest.mark.parametrize(("gain", "loss"), [(0.0, 0.01), (0.005, 0.005), (0.01, 0.04), (0.1, 0.2)])
def test_accuracy_changes_cover_with_few_flips(gain, loss):
    outcomes = [(gained, lost) for gained in range(40) for lost in range(50)]
    chances = stats.multinomial.pmf([(*pair, 100 - sum(pair)) for pair in outcomes], 100, [gain, loss, 1 - gain - loss])
    likely = [(pair, chance) for pair, chance in zip(outcomes, chances, strict=True) if chance > 1e-5]
    estimates = [(intervals.share_difference(*pair, 100), chance) for pair, chance in likely]
    assert sum(chance for one, chance in estimates if one.low <= gain - loss <= one.high) >= 0.93


def test_no_flips_is_not_certainty():
    estimate = intervals.share_difference(0, 0, 100)
    # 3% of items could be lost, and a sample of 100 would still miss them all once in twenty.
    assert estimate.low < -0.03
    assert estimate.high > 0.03


@pytest.mark.parametrize(("hits", "count"), [(0, 50), (3, 50), (102, 250), (50, 50)])
def test_shares_equal_scipys_wilson_interval(hits, count):
    estimate = intervals.share(hits, count)
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(hits, count).proportion_ci(method="wilson"))


def test_unpaired_differences_equal_scipys_welch_interval():
    first, second = np.random.default_rng(5).normal(size=6), 3 * np.random.default_rng(6).normal(size=11)
    estimate = intervals.unpaired_difference(first, second)
    expected = stats.ttest_ind(first, second, equal_var=False).confidence_interval()
    assert (estimate.low, estimate.high) == pytest.approx(tuple(expected))


@pytest.mark.parametrize("estimator", [intervals.mean, intervals.positive_mean])
def test_too_few_samples_give_no_interval_and_say_so(estimator):
    estimate = estimator([1.0, 2.0, 6.0], [1, 1, 2])
    assert (estimate.value, estimate.low, estimate.high) == (3.75, None, None)
    assert "at least 4" in estimate.reason


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.tuples(st.floats(0, 1e4), st.integers(400, 512)), min_size=4, max_size=20))
def test_an_interval_holds_its_weighted_mean(pairs):
    values, weights = zip(*pairs, strict=True)
    for estimate in (intervals.mean(values, weights), intervals.positive_mean(values, weights)):
        assert estimate.value == pytest.approx(np.dot(values, weights) / sum(weights))
        assert estimate.low <= estimate.value <= estimate.high


def test_a_figure_that_overflows_is_null_with_a_reason():
    estimate = intervals.transform(intervals.mean([1e4] * 4), np.exp)
    assert estimate.value is None
    assert "not finite" in estimate.reason


def test_alternated_rounds_cancel_a_drift_that_unpaired_rounds_cannot():
    load = np.array([1.0, 1.1, 3.0, 2.5, 1.2, 4.0])

    def timings(seconds):
        return Timings(first_token=list(seconds), prefill=list(seconds), decode=list(seconds))

    speed = SpeedSamples(batch=2, prompt=8, generate=4, machine="", cell=timings(load / 2), baseline=timings(load))
    paired = metrics.speed_metrics([speed], is_baseline=False)
    assert (paired["decode_speedup"].low, paired["decode_speedup"].high) == pytest.approx((2, 2))
    assert paired["decode_tps"].value == pytest.approx(stats.gmean(2 * 4 / (load / 2)))
    assert paired["prefill_tps"].value == pytest.approx(stats.gmean(2 * 8 / (load / 2)))
    speed.alternated = False
    assert metrics.speed_metrics([speed], is_baseline=False)["decode_speedup"].low < 1


def test_a_window_of_a_few_tokens_is_not_a_fourth_window():
    assert intervals.positive_mean([1.0, 2.0, 3.0, 4.0], [511, 511, 511, 3]).low is None
    assert intervals.positive_mean([1.0, 2.0, 3.0, 4.0], [511, 511, 511, 460]).low is not None


@pytest.mark.parametrize(("factor", "relative"), [(2.0, False), (1.3, False), (1.0, False), (2.0, True)])
def test_the_change_in_kl_between_runs_covers(factor, relative):
    random, hits = np.random.default_rng(7), []
    for _ in range(2000):
        before = random.lognormal(0, 0.6, DEFAULT_WINDOWS)
        after = factor * before * random.lognormal(-(0.05**2) / 2, 0.05, DEFAULT_WINDOWS)
        now, earlier = (Series("", "windows", kls - kls.mean(), form="divergence") for kls in (after, before))
        change = change_between(after.mean(), now, before.mean(), earlier, relative=relative)
        hits.append(change.low <= (factor - 1) * (before.mean() if relative else np.exp(0.18)) <= change.high)
    assert np.mean(hits) >= 0.93


def score(items, link="identity"):
    return TaskScore(value=np.exp(np.mean(items)) if link == "exp" else np.mean(items), link=link, items=list(items))


def test_a_graded_score_that_rarely_changes_covers():
    random = np.random.default_rng(8)
    before = random.choice([0.5, 1.0], (1500, 50))
    after = before - 0.5 * (random.random(before.shape) < 0.03)
    changes = [scores.delta(score(new), score(old)) for new, old in zip(after, before, strict=True)]
    assert coverage(changes, -0.015) >= 0.93


def test_the_change_in_a_tasks_perplexity_covers():
    random = np.random.default_rng(9)
    before = random.gamma(4, 0.75, (1500, 50))
    after = before + random.normal(0.2, 0.05, before.shape)
    changes = [scores.delta(score(new, "exp"), score(old, "exp")) for new, old in zip(after, before, strict=True)]
    assert coverage(changes, np.exp(3.2) - np.exp(3)) >= 0.93


def test_a_group_with_every_answer_right_is_not_certain():
    weights = [1 / 10] * 10 + [1 / 30] * 30  # two tasks that count equally
    estimate = scores.estimate(TaskScore(value=1.0, link="identity", items=weights, weights=weights))
    # The mean of the two has the variance of 4 / (1/10 + 1/30) = 30 items.
    assert (estimate.low, estimate.high) == pytest.approx(stats.binomtest(30, 30).proportion_ci(method="wilson"))
