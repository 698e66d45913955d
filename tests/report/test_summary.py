"""The summary claims what the samples support, and no more."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench.report.content import fronts
from qbench.report.content.document import Report
from qbench.store.results import Cell, Metric
from qbench.store.samples import Samples
from sample_results import RECIPES, SMOL, Recipe, results_of, sample_cells, troubled_results


def findings(cells):
    return {finding.topic: finding for finding in Report(results_of(cells)).models[0].findings}


def says(cells, topic):
    return " ".join(findings(cells)[topic].sentences)


def picks(cells, topic):
    return [scheme for scheme, _ in findings(cells)[topic].picks]


def bare(scheme, status="passed", **values):
    figures = {
        key.replace("__", "."): value if isinstance(value, Metric) else Metric(value=value)
        for key, value in values.items()
    }
    return Cell(id=f"m::{scheme}", model="m", scheme=scheme, status=status, metrics=figures)


def test_the_front_is_listed_with_what_beats_the_others():
    cells = sample_cells(RECIPES, SMOL)
    assert picks(cells, "KL against size") == ["mxfp4-int8-head", "q4_k_m", "int8", "baseline"]
    assert "int8 beats fp8: the size is the same, and its KL is lower." in says(cells, "KL against size")
    assert "q4_k_m beats mxfp4: it decodes faster, and its KL is lower." in says(cells, "KL against decode speed")


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.lists(st.tuples(st.integers(1, 5), st.integers(1, 5)), min_size=1, max_size=8))
def test_the_front_equals_a_sweep_from_the_smallest(points):
    cells = [bare(f"s{i}", weight_bytes=size, kl=kl) for i, (size, kl) in enumerate(points)]
    steps, best = set(), float("inf")
    for size, kl in sorted(points):
        if kl < best:
            steps.add((size, best := kl))
    (front,) = fronts.find_fronts(cells)
    assert {cell.scheme for cell in front.members} == {f"s{i}" for i, point in enumerate(points) if point in steps}
    assert len(front.members) + len(front.beaten) == len(cells)


@pytest.mark.parametrize("status", ["failed", "inconclusive", "error", "skipped"])
def test_a_cell_that_did_not_pass_is_never_recommended(status):
    cells = sample_cells([Recipe("best", "mxfp4", kl=0.001, speedup=3), Recipe("plain", kl=0.1)])
    cells[1].status = status
    found = findings(cells)
    assert f"best ({status}) did not pass" in found.pop("Not ranked").sentences[0]
    assert "plain" in picks(cells, "KL against size")
    assert not any("best" in sentence for finding in found.values() for sentence in finding.sentences)


def test_with_no_passed_scheme_there_is_no_front():
    cells = sample_cells([Recipe("int8")])
    cells[1].status = "failed"
    assert list(findings(cells)) == ["Not ranked"]
    assert "nothing to choose from" in says(cells, "Not ranked")


def test_twins_are_within_noise_and_neither_beats_the_other():
    cells = sample_cells([Recipe("one"), Recipe("two"), Recipe("far", kl=0.5, speedup=0.5)], windows=16)
    noise = says(cells, "Noise")
    for name in ("KL", "decode speed"):
        assert any(f"{name} is within noise between {a} and {b}." in noise for a, b in [("one", "two"), ("two", "one")])
    assert "Decoding is slower than the baseline's with far." in noise
    assert "is not clearly ahead of" in says(cells, "KL against size")
    assert " beats far" in says(cells, "KL against size")


def test_a_steady_small_gap_is_clear_although_the_intervals_overlap():
    cells = sample_cells([Recipe("one", kl=0.010), Recipe("two", kl=0.011)], batches=())
    assert cells[1].metrics["kl"].high > cells[2].metrics["kl"].low
    assert says(cells, "Noise") == "Every gap in KL between two schemes is larger than the noise."


def test_a_place_on_the_front_that_rests_on_noise_is_flagged():
    cells = troubled_results().cells
    assert "mxfp4" in picks(cells, "KL against size")
    assert "mxfp4-int8-head may beat mxfp4, though both are on the front" in says(cells, "KL against size")


def test_a_missing_interval_casts_no_doubt_on_a_place_on_the_front():
    cells = [bare("small", kl=0.1, weight_bytes=1), bare("exact", kl=1e-4, weight_bytes=4)]
    assert picks(cells, "KL against size") == ["small", "exact"]
    assert "may beat" not in says(cells, "KL against size")


def test_noise_is_not_taken_to_be_transitive(monkeypatch):
    def difference(cell, other, metric):
        gap = cell.value(metric) - other.value(metric)
        return Metric(value=gap, low=gap - 1.5, high=gap + 1.5)

    monkeypatch.setattr(fronts, "difference", difference)
    cells = [bare(name, kl=kl, weight_bytes=1) for name, kl in (("a", 1), ("b", 2), ("c", 3))]
    assert "within noise between a and b; between b and c." in says(cells, "Noise")


def test_without_samples_the_gap_between_two_schemes_is_unknown():
    cells = sample_cells([Recipe("one"), Recipe("two", kl=0.5)], batches=())
    for cell in cells:
        cell.samples = Samples()
    assert says(cells, "Noise") == "The differences in KL between schemes have no interval, so their noise is unknown."


def test_no_interval_means_unknown():
    cells = sample_cells([Recipe("one"), Recipe("two")], windows=2, rounds=2, tasks=())
    everything = " ".join(itertools.chain(*(finding.sentences for finding in findings(cells).values())))
    assert "no interval" in everything
    for claim in ("within noise", " beats ", "faster than", "larger than the noise"):
        assert claim not in everything


def test_a_cell_measured_on_other_text_is_not_ranked():
    cells = sample_cells([Recipe("other", kl=0.0001), Recipe("same")])
    cells[1].samples.fidelity.fingerprint = "another text"
    assert picks(cells, "KL against size") == ["same", "baseline"]
    assert "No comparable KL and size for other." in says(cells, "Not ranked")


def test_quality_falls_back_from_kl_to_a_task_to_weight_error():
    assert "builtin_cloze acc against size" in findings(sample_cells(RECIPES, windows=0))
    cells = sample_cells(RECIPES, windows=0, tasks=())
    assert "weight MSE against size" in findings(cells)
    assert "rough guide" in says(cells, "Quality")


def test_task_changes_are_sorted_by_their_intervals():
    changes = {
        "down": Metric(value=-0.1, low=-0.15, high=-0.05),
        "up": Metric(value=0.1, low=0.05, high=0.15),
        "level": Metric(value=-0.01, low=-0.04, high=0.02),
        "open": Metric(value=-0.3),
    }
    cells = [bare(name, t__acc=0.5 + change.value, t__acc__delta=change) for name, change in changes.items()]
    assert says(cells, "Tasks") == (
        "t acc: Worse than the baseline with down (-0.100). Better than the baseline with up (+0.100). "
        "Within noise of the baseline with level, which could hide a loss of up to 0.040. "
        "No interval for the change with open."
    )


def test_a_rise_in_perplexity_is_a_loss():
    rise = Metric(value=2, low=1, high=3)
    cells = [
        bare("baseline", weight_bytes=9, wikitext__word_perplexity=20),
        bare("q", weight_bytes=3, wikitext__word_perplexity=22, wikitext__word_perplexity__delta=rise),
    ]
    assert "Worse than the baseline with q (+2.000)" in says(cells, "Tasks")
    assert picks(cells, "wikitext word_perplexity against size") == ["q", "baseline"]


def test_a_loss_that_only_a_second_score_shows_is_named():
    level, loss = Metric(value=0, low=-0.1, high=0.1), Metric(value=-0.2, low=-0.3, high=-0.1)
    cell = bare("q", t__acc=0.5, t__acc__delta=level, t__acc_norm=0.3, t__acc_norm__delta=loss)
    assert "t acc_norm: Worse than the baseline with q (-0.200)." in says([cell], "Tasks")


def test_fallbacks_explain_the_bits():
    cells = sample_cells(RECIPES[1:2], SMOL)
    cells[1].metrics["bits_per_weight"] = Metric(value=6.1692)
    cells[1].plan[0].requested = "q8_0"
    share = 30 * (2 * 576 + 2 * 192 + 2 * 1536) * 576 / sum(row.numel for row in cells[1].plan)
    assert says(cells, "Fallbacks") == (
        f"q4_k_m takes 6.17 bits per weight, because 180 tensors ({share:.1%} of the parameters) fell back: "
        "180 from q4_k to q5_0."
    )
