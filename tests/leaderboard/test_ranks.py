"""Which rows share a rank."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from leaderboard_files import build, minimal_cell, minimal_results
from qbench.leaderboard import ranks
from qbench.report.content.fronts import KL, task_measure
from qbench.report.content.tasks import find_tasks
from qbench.stats import metrics
from qbench.stats.pairs import difference
from qbench.store.results import Cell
from qbench.store.samples import Samples, TaskSamples, TaskScore, WindowSamples
from sample_results import Recipe, results_of, sample_cells

DIFFICULTY = np.random.default_rng(0).lognormal(0, 0.6, 16)


def places(site, measure="kl"):
    return {row["scheme"]: row["ranks"][measure]["rank"] for row in site["rows"]}


def with_windows(scheme, kl):
    count = len(kl)
    windows = WindowSamples(fingerprint="f", positions=[9] * count, kl=kl, nll=[1] * count, top1=[1] * count, kl_p99=1)
    figures = {"kl": metrics.fidelity_metrics(windows, None)["kl"]}
    return Cell(**minimal_cell(scheme) | {"metrics": figures}, samples=Samples(fidelity=windows))


def with_answers(scheme, items):
    score = TaskScore(value=np.mean(items), higher_is_better=True, link="identity", items=items)
    task = TaskSamples(fingerprint="f", scores={"acc": score})
    figures = metrics.task_metrics("t", task, None)
    return Cell(**minimal_cell(scheme) | {"metrics": figures}, samples=Samples(tasks={"t": task}))


@pytest.mark.parametrize(
    ("figures", "expected"),
    [
        pytest.param([(1, 0.9, 1.1), (1.05, 1, 1.2), (2, 1.9, 2.1)], [1, 1, 3], id="overlap ties"),
        pytest.param([(1, 0.9, 1.1), (2, 1.9, 2.1), (3, 2.9, 3.1)], [1, 2, 3], id="apart"),
        pytest.param([(1, 0.4, 1.6), (2, 1.4, 2.6), (3, 2.4, 3.6), (4, 3.4, 4.6)], [1, 1, 3, 3], id="a chain is cut"),
        pytest.param([(1, 0, 99), (2, 1.9, 2.1), (3, 2.9, 3.1)], [1, 1, 3], id="a vague leader"),
        pytest.param([1, 50], [1, 2], id="no intervals"),
        pytest.param([1, (2, 1.9, 2.1), 2.05, (3, 2.9, 3.1)], [1, 2, 2, 4], id="some intervals"),
        pytest.param([(1, 0.9, 1.1), (2, 5, 1.5)], [1, 2], id="an interval upside down"),
    ],
)
def test_ranks_by_stored_intervals(tmp_path, figures, expected):
    cells = [minimal_cell(f"s{9 - index}", figure) for index, figure in enumerate(figures)]
    site = build(tmp_path, minimal_results(cells[::-1]))
    assert [(row["scheme"], row["rank"]) for row in site["rows"]] == [
        (cell["scheme"], place) for cell, place in zip(cells, expected, strict=True)
    ]
    assert [row["ranks"]["kl"]["tied"] for row in site["rows"]] == [expected.count(place) > 1 for place in expected]


def test_each_measure_runs_in_its_own_direction(tmp_path):
    low, high = (1, 0.9, 1.1), (2, 1.9, 2.1)
    names = ("t.acc", "u.perplexity", "decode_tps", "perplexity")
    cells = [minimal_cell(name, metrics=dict.fromkeys(names, figure)) for name, figure in (("lo", low), ("hi", high))]
    site = build(tmp_path, minimal_results(cells))
    assert [places(site, name)["hi"] for name in names] == [1, 2, 1, 2]
    assert [places(site, name)["lo"] for name in names] == [2, 1, 2, 1]


def test_exact_figures_need_no_interval(tmp_path):
    sizes = {"baseline": (0, 40), "a": ((1, 0.9, 1.1), 10), "b": ((1, 0.9, 1.1), 10), "c": ((1, 0.9, 1.1), 11)}
    cells = [minimal_cell(name, kl, metrics={"weight_bytes": size}) for name, (kl, size) in sizes.items()]
    site = build(tmp_path, minimal_results(cells))
    assert places(site, "weight_bytes") == {"a": 1, "b": 1, "c": 3, "baseline": 4}
    assert places(site) == {"baseline": 1, "a": 2, "b": 2, "c": 2}


def test_pairing_separates_what_overlapping_intervals_cannot(tmp_path):
    noise = np.random.default_rng(1).lognormal(0, 0.02, (2, 16))
    a, b, c = DIFFICULTY, DIFFICULTY * noise[0], DIFFICULTY * noise[1] * 1.15
    assert stats.ttest_rel(np.log(a), np.log(b)).pvalue > 0.2
    assert stats.ttest_rel(np.log(a), np.log(c)).pvalue < 1e-6
    cells = [with_windows(name, kl) for name, kl in zip("abc", (a, b, c), strict=True)]
    assert cells[2].metrics["kl"].low < cells[0].metrics["kl"].high
    # Each is in a file of its own: samples pair across runs.
    assert places(build(tmp_path, *(results_of([cell]) for cell in cells))) == {"a": 1, "b": 1, "c": 3}


def test_task_items_are_paired(tmp_path):
    right = [1.0] * 100 + [0.0] * 100
    cells = [
        with_answers("a", right),
        with_answers("b", [0.0] * 2 + right[2:]),  # McNemar's exact p is 0.5
        with_answers("c", [0.0] * 12 + right[12:]),  # and here 0.0005
    ]
    assert cells[2].metrics["t.acc"].high > cells[0].metrics["t.acc"].low
    assert places(build(tmp_path, results_of(cells)), "t.acc") == {"a": 1, "b": 1, "c": 3}


@pytest.mark.parametrize("order", list(itertools.permutations("bc")))
def test_equal_scores_share_a_rank_though_only_one_is_clearly_behind(order):
    right = [1.0] * 100 + [0.0] * 100
    answers = {"b": [0.0] * 8 + right[8:], "c": [0.0] * 48 + [1.0] * 92 + [0.0] * 60}  # 8 flips against 88
    cells = [with_answers("a", right), *(with_answers(name, answers[name]) for name in order)]
    measure = task_measure(*find_tasks(cells), "acc")
    alone = {cell.scheme: ranks.rank([cells[0], cell], measure)[1][1] for cell in cells[1:]}
    assert alone == {"b": 2, "c": 1}
    assert [place for _, place in ranks.rank(cells, measure)] == [1, 2, 2]


def test_too_few_windows_decide_nothing_and_the_table_says_so(tmp_path):
    site = build(tmp_path, results_of([with_windows("a", [1, 1.1]), with_windows("b", [50, 51])]))
    assert places(site) == {"a": None, "b": None}
    assert "it takes at least 4 samples" in (tmp_path / "site" / "leaderboard.md").read_text()


def test_a_row_shares_no_rank_with_any_row_that_clearly_beats_it():
    other_pattern = DIFFICULTY[::-1]
    cells = [
        with_windows("a", DIFFICULTY),
        with_windows("b", 1.06 * other_pattern),
        with_windows("c", 1.16 * other_pattern),
    ]
    assert ranks.rank(cells, KL) == [(0, 1), (1, 1), (2, 3)]


def test_speeds_on_the_torch_reference_are_named_and_ranked_apart(tmp_path):
    fused, plain = (results_of(sample_cells([Recipe(name, speedup=2)])) for name in ("fused", "plain"))
    plain.environment["kernels"] = "torch reference (no compiled core)"
    rows = {row["scheme"]: row for row in build(tmp_path, fused, plain)["rows"]}
    assert rows["fused"]["ranks"]["decode_speedup"]["group"] != rows["plain"]["ranks"]["decode_speedup"]["group"]
    assert "torch reference" in (tmp_path / "site" / "leaderboard.md").read_text()


def test_speeds_within_noise_tie(tmp_path):
    recipes = [Recipe("a", speedup=3), Recipe("b", speedup=3), Recipe("c", speedup=2)]
    site = build(tmp_path, results_of(sample_cells(recipes)))
    for measure in ("decode_speedup", "decode_tps"):
        assert places(site, measure) == {"a": 1, "b": 1, "c": 3, "baseline": 4}


def test_samples_that_do_not_line_up_leave_it_to_the_intervals():
    cells = [with_windows("a", DIFFICULTY), with_windows("b", 9 * DIFFICULTY[:12])]
    assert ranks.rank(cells, KL) == [(0, 1), (1, 2)]


def test_comparisons_grow_with_the_rows_and_not_with_their_pairs(monkeypatch):
    random, calls = np.random.default_rng(2), []
    cells = [with_windows(f"s{n}", DIFFICULTY * random.lognormal(0, 0.3, 16)) for n in range(200)]
    monkeypatch.setattr(ranks, "difference", lambda *pair: calls.append(pair) or difference(*pair))
    ranks.rank(cells, KL)
    assert 199 <= len(calls) <= 400


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.tuples(st.booleans(), st.booleans(), st.integers(1, 6)), min_size=4, max_size=8))
def test_right_or_wrong_scores_tie_exactly_when_the_reports_say_so(outcomes):
    first, second = ([float(item[side]) for item in outcomes for _ in range(item[2])] for side in (0, 1))
    cells = [with_answers("a", first), with_answers("b", second)]
    change = difference(*cells, "t.acc")
    tied = change.low <= 0 <= change.high
    assert [place for _, place in ranks.rank(cells, task_measure(*find_tasks(cells), "acc"))] == [1, 1 if tied else 2]


@settings(derandomize=True, max_examples=200, deadline=None)
@given(st.lists(st.tuples(st.integers(1, 40), st.none() | st.integers(0, 8)), min_size=1, max_size=12))
def test_a_rank_holds_no_clear_difference_and_ends_only_at_one(figures):
    spans = [value if half is None else (value, value - half, value + half) for value, half in figures]
    cells = [Cell(**minimal_cell("s", span)) for span in spans]
    ranked = [(cells[index].metrics["kl"], place) for index, place in ranks.rank(cells, KL)]
    tiers = [(place, [kl for kl, _ in tier]) for place, tier in itertools.groupby(ranked, lambda pair: pair[1])]

    def apart(better, worse):
        return (better.value if better.high is None else better.high) < (
            worse.value if worse.low is None else worse.low
        )

    assert [kl.value for kl, _ in ranked] == sorted(value for value, _ in figures)
    assert tiers[0][0] == 1
    assert not any(apart(*pair) for _, tier in tiers for pair in itertools.permutations(tier, 2))
    for (place, tier), (next_place, next_tier) in itertools.pairwise(tiers):
        assert next_place == place + len(tier)
        assert tier[-1].value != next_tier[0].value
        assert any(apart(kl, first) for kl in tier for first in next_tier if first.value == next_tier[0].value)


def test_compiled_and_eager_speeds_are_ranked_apart(tmp_path):
    cells = sample_cells([Recipe("eager", speedup=2), Recipe("compiled", speedup=2)])
    cells[2].samples.speed[0].loop = "compiled"
    rows = {row["scheme"]: row["ranks"]["decode_tps"] for row in build(tmp_path, results_of(cells))["rows"]}
    assert rows["baseline"]["group"] == rows["eager"]["group"] != rows["compiled"]["group"]
