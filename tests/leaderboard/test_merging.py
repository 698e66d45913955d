"""Which rows there are, and which of them are ranked against each other."""

import copy
import functools

import pytest

from leaderboard_files import build, minimal_cell, minimal_results
from sample_results import Recipe, results_of, sample_cells, troubled_results

QUALITY, TASK, SPEED, SIZE = {"kl"}, {"t.acc"}, {"decode_speedup", "decode_tps"}, {"weight_bytes", "weight_mse"}
EVERYTHING = QUALITY | TASK | SPEED | SIZE


@functools.cache
def _run(scheme):
    run = results_of(sample_cells([Recipe(scheme)], tasks=("t",))[1:]).model_dump(mode="json")
    run["cells"][0]["protocol"]["model"]["fingerprint"] = "content"
    run["cells"][0]["protocol"]["fidelity"]["name"] = "consecutive-windows"
    return run


def run_of(scheme, **changes):
    """A run of one cell. A change's key is a path, from the cell or from the environment."""
    run = copy.deepcopy(_run(scheme))
    for path, value in changes.items():
        *parents, last = path.split(".")
        node = run if parents[:1] == ["environment"] else run["cells"][0]
        for part in parents:
            node = node[int(part) if part.isdigit() else part]
        node[last] = value
    return run


def split_measures(site):
    first, second = (row["ranks"] for row in site["rows"])
    return {key for key in first if first[key]["group"] != second[key]["group"]}


@pytest.mark.parametrize(
    ("path", "value", "split"),
    [
        ("model", "the same weights, renamed", set()),
        ("status", "failed", set()),
        ("protocol.fidelity.text", "the same tokens.txt", set()),
        ("protocol.speed.rounds", 20, set()),
        ("protocol.model.fingerprint", "other content", EVERYTHING),
        ("dtype", "bfloat16", EVERYTHING),
        ("samples.fidelity.fingerprint", "other tokens", QUALITY),
        ("protocol.fidelity.name", "second-halves", QUALITY),
        ("protocol.fidelity.context", 128, QUALITY),
        ("samples.tasks.t.fingerprint", "other items", TASK),
        ("protocol.tasks.bos", "one BOS", TASK),
        ("samples.speed.0.machine", "another machine", SPEED),
        ("environment.cpu", "Another CPU", SPEED),
        ("environment.device_name", "A GPU", SPEED),
        ("environment.threads", 8, SPEED),
        ("samples.speed.0.batch", 8, SPEED),
        ("samples.speed.0.prompt", 8, SPEED),
        ("samples.speed.0.generate", 8, SPEED),
    ],
)
def test_a_difference_splits_just_the_measures_that_depend_on_it(tmp_path, path, value, split):
    site = build(tmp_path, run_of("a"), run_of("b", **{path: value}))
    assert {measure["key"] for measure in site["measures"]} == EVERYTHING
    assert split_measures(site) == split


@pytest.mark.parametrize(
    ("run", "cell", "split"),
    [
        ({}, {}, set()),
        ({}, {"model": "other"}, {"kl", "t.acc", "decode_tps"}),
        ({"suite": "other"}, {}, {"kl", "t.acc", "decode_tps"}),
        ({"resolved_suite": {"fidelity": {"tokens": 64}}}, {}, {"kl"}),
        ({}, {"protocol": {"fidelity": {"name": "x"}}}, {"kl"}),
        ({}, {"protocol": {"tasks": {"limit": 5}}}, {"t.acc"}),
        ({"environment": {"cpu": "A", "threads": 4}}, {}, {"decode_tps"}),
    ],
)
def test_without_a_protocol_the_suite_stands_for_it(tmp_path, run, cell, split):
    figures, machine = {"kl": 1, "t.acc": 0.5, "decode_tps": 9}, {"environment": {"cpu": "A", "threads": 2}}
    first = minimal_results([minimal_cell("a", metrics=figures)], **machine)
    second = minimal_results([minimal_cell("b", metrics=figures, **cell)], **machine | run)
    assert split_measures(build(tmp_path, first, second)) == split


def test_unrecorded_hardware_is_never_taken_for_the_same(tmp_path):
    runs = [minimal_results([minimal_cell(name, 1, metrics={"decode_tps": 9})]) for name in "ab"]
    site = build(tmp_path, *runs)
    assert split_measures(site) == {"decode_tps"}
    assert {row["hardware"] for row in site["rows"]} == {"not recorded"}


def test_two_machines_of_one_name_can_be_told_apart(tmp_path):
    site = build(tmp_path, run_of("a", **{"environment.cores": 2}), run_of("b", **{"environment.cores": 64}))
    assert len({row["hardware"] for row in site["rows"]}) == 2


def test_the_runtime_is_the_schemes_or_torch(tmp_path):
    site = build(tmp_path, run_of("a"), run_of("b", **{"protocol.scheme.runtime": "llama.cpp"}))
    assert {row["scheme"]: row["runtime"] for row in site["rows"]} == {"a": "torch", "b": "llama.cpp"}


def test_a_cell_given_twice_is_one_row_from_the_later_run(tmp_path):
    rejudged = run_of("a", status="failed") | {"created": "2027-01-01T00:00:00Z"}
    site = build(tmp_path, rejudged, run_of("a"), run_of("a"))
    assert [(row["status"], row["run"]) for row in site["rows"]] == [("failed", 3)]
    assert site["runs"][2]["created"] == rejudged["created"]


@pytest.mark.parametrize(
    "change",
    [{"metrics.decode_tps.value": 1.0}, {"environment.cpu": "Another"}, {"samples.fidelity.fingerprint": "other"}],
)
def test_other_runs_of_one_id_are_both_shown_and_named(tmp_path, change):
    site = build(tmp_path, run_of("a"), run_of("a", **change))
    assert sorted((row["id"], row["run"]) for row in site["rows"]) == [("tiny::a", 1), ("tiny::a", 2)]
    markdown = (tmp_path / "site" / "leaderboard.md").read_text()
    assert "| a (run 1) |" in markdown
    assert "| a (run 2) |" in markdown


def test_rows_without_sound_figures_are_listed_with_the_reason(tmp_path):
    cells = [
        minimal_cell("sound", (2, 1.9, 2.1)),
        minimal_cell("crashed", (1, 0.9, 1.1), status="error", reason="killed for memory"),
        minimal_cell("diverged", (1, 0.9, 1.1), status="failed", failure="a score is NaN"),
        minimal_cell("null", {"value": None, "reason": "the text is empty"}),
        minimal_cell("bare"),
        minimal_cell("overflowed", float("-inf")),
    ]
    site = build(tmp_path, minimal_results(cells, pending=["m::later"]))
    assert [row["rank"] for row in site["rows"]] == [1] + [None] * 6
    assert (tmp_path / "site" / "leaderboard.md").read_text().split("### Not ranked")[1].splitlines()[4:10] == [
        "| m | bare | not measured |",
        "| m | crashed (error) | killed for memory |",
        "| m | diverged (failed) | a score is NaN |",
        "| m | later (skipped) | the run did not reach it |",
        "| m | null | the text is empty |",
        "| m | overflowed | the stored figure is not finite |",
    ]


def test_a_cell_that_a_later_run_reached_is_not_also_pending(tmp_path):
    site = build(tmp_path, minimal_results([], pending=["m::a"]), minimal_results([minimal_cell("a", 1)]))
    assert [(row["id"], row["status"]) for row in site["rows"]] == [("m::a", "passed")]


def test_a_skipped_task_is_no_measure(tmp_path):
    site = build(tmp_path, troubled_results())
    assert [measure["key"] for measure in site["measures"]][:3] == ["kl", "builtin_cloze.acc", "decode_speedup"]


def test_plans_are_stored_once_and_account_for_every_byte(tmp_path):
    cells = sample_cells([Recipe("a"), Recipe("b"), Recipe("c", "mxfp4")])
    cells[2].plan[1].squared_error = 123.0
    site = build(tmp_path, results_of(cells))
    plans = {row["scheme"]: row["plan"] for row in site["rows"]}
    assert len(site["plans"]) == 3
    assert plans["a"] == plans["b"]
    for cell in cells:
        plan = site["plans"][plans[cell.scheme]]
        assert sum(line["nbytes"] for line in plan) == cell.value("weight_bytes")
        assert sum(line["tensors"] for line in plan) == len(cell.plan)
    lines = {line["name"]: line["stored_as"] for line in site["plans"][plans["c"]]}
    assert lines["model.layers.{0-1}.mlp.up_proj.weight"] == "mxfp4"
    assert lines["model.embed_tokens.weight (also lm_head.weight)"] == "float32"


def test_layers_that_were_treated_differently_stay_apart(tmp_path):
    def row(layer):
        packed = {"format": "q5_0", "requested": "q4_k"} if layer == 3 else {"format": "q4_k"}
        return dict(name=f"h.{layer}.w", shape=[2], numel=2, role="matmul", dtype="f", nbytes=1, reason="}]", **packed)

    site = build(tmp_path, minimal_results([minimal_cell("a", 1, plan=[row(layer) for layer in (0, 1, 2, 3, 5)])]))
    assert [(line["name"], line["stored_as"], line["fell_back_from"]) for line in site["plans"][0]] == [
        ("h.{0-2,5}.w", "q4_k", None),
        ("h.3.w", "q5_0", "q4_k"),
    ]


def test_speeds_under_another_instruction_set_are_ranked_apart(tmp_path):
    runs = [
        minimal_results(
            [minimal_cell(isa, metrics={"decode_tps": (9, 8, 10)})], environment={"cpu": "Zen", "kernels": isa}
        )
        for isa in ("avx2", "baseline")
    ]
    rows = build(tmp_path, *runs)["rows"]
    assert {row["hardware"] for row in rows} == {"Zen, avx2", "Zen, baseline"}
    assert len({row["ranks"]["decode_tps"]["group"] for row in rows}) == 2


def test_a_copy_with_its_keys_in_another_order_adds_no_row(tmp_path):
    copies = [
        minimal_results([minimal_cell("int8", 0.1, protocol={"fidelity": dict(settings)})])
        for settings in ([("tokens", 8), ("context", 4)], [("context", 4), ("tokens", 8)])
    ]
    assert len(build(tmp_path, *copies)["rows"]) == 1
