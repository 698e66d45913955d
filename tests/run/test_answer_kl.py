"""`<task>.answer_kl`, against a plain computation from the models' own log-likelihoods."""

import csv
import json
import math

import numpy as np
import pytest
import torch
from scipy.stats import entropy

import qbench
from qbench.leaderboard.board import build_board
from qbench.stats import metrics
from qbench.stats.pairs import difference
from suite_files import language_model, tiny_tokenizer, write_suite
from task_kinds import CHOICE, COMMON, tasks_section, write_data, write_tasks

ITEMS = 20


@pytest.fixture
def tasks(project):
    write_data(project / "data/org/set")
    write_tasks(project / "tasks", "org/set")
    # It asks each choice twice, and logs each item twice.
    filters = (
        "filter_list: [{name: a, filter: [{function: take_first}]}, {name: b, filter: [{function: take_first}]}]\n"
    )
    informed = f"task: informed\n{COMMON.format(path='org/set')}{filters}{CHOICE}  - {{metric: acc_mutual_info}}\n"
    (project / "tasks/informed.yaml").write_text(informed)
    (project / "tasks/mixed.yaml").write_text(
        "group: mixed\ntask: [pick, guess]\naggregate_metric_list: [{metric: acc}]"
    )
    (project / "tasks/bare.yaml").write_text("group: bare\ntask: [informed]")
    return project


@torch.no_grad()
def choice_probabilities(model, question, choices):
    tokenizer, totals = tiny_tokenizer(), []
    for choice in choices:
        given, ids = len(tokenizer.encode(question)), tokenizer.encode(f"{question} {choice}")
        rows = model(torch.tensor([ids])).logits[0].double().log_softmax(1)
        totals.append(sum(rows[at - 1, ids[at]] for at in range(given, len(ids))))
    return torch.stack(totals).softmax(0).numpy()


def plain_kl(project, scheme, start=""):
    floats, packed = language_model(), language_model()
    qbench.quantize(packed, scheme)
    items = map(json.loads, (project / "data/org/set/test.jsonl").read_text().splitlines()[:ITEMS])
    return [
        entropy(*(choice_probabilities(model, start + one["question"], one["choices"]) for model in (floats, packed)))
        for one in items
    ]


@pytest.mark.slow
def test_it_is_the_mean_kl_over_choices_and_is_gated_reported_and_ranked(tasks):
    gates = (
        '[[gates]]\nmetric = "both.answer_kl"\nmax = 0.005\n[[gates]]\nmetric = "pick.answer_kl"\nmax_regression = "5%"'
    )
    section = tasks_section("both", "mixed", "bare", extra=f"limit = {ITEMS}")
    suite = write_suite(tasks, section, gates, schemes=["int8", "int2"])
    baseline, fine, coarse = qbench.run(suite, data_dir="data", out="first", first_baseline=True).cells
    plain, again = plain_kl(tasks, "int2"), plain_kl(tasks, "int2", "Choose. ")
    assert coarse.samples.tasks["pick"].choices.kl == pytest.approx(plain, rel=1e-3, abs=1e-7)
    for name, expected in {"pick": plain, "informed": plain, "bare": plain, "both": plain + again}.items():
        found, own = coarse.metrics[f"{name}.answer_kl"], baseline.metrics[f"{name}.answer_kl"]
        assert 0 < found.low < found.value == pytest.approx(np.mean(expected), rel=1e-3)
        assert (own.value, own.low, own.high) == (0, 0, 0)
    for name in ("guess", "mixed"):
        assert coarse.value(f"{name}.answer_kl") is None
        assert "not multiple choice" in coarse.metrics[f"{name}.answer_kl"].reason
    assert (fine.gates[0].status, coarse.gates[0].status) == ("passed", "failed")
    assert difference(coarse, fine, "pick.answer_kl").low > 0

    assert "answer KL" in (tasks / "first/report.md").read_text()
    rows = list(csv.DictReader((tasks / "first/results.csv").read_text().splitlines()))
    assert float(rows[2]["pick.answer_kl"]) == pytest.approx(coarse.value("pick.answer_kl"))
    [group] = (one for one in build_board([tasks / "first"]).groups if one.measure.key == "pick.answer_kl")
    ranks = [(row.cell.scheme, row.standings["pick.answer_kl"].rank) for row in group.rows]
    assert ranks == [("baseline", 1), ("int8", 2), ("int2", 3)]

    # The two schemes trade names, so one gets far worse and the other far better.
    swapped = '[scheme.a]\nweights = "int2"\n[scheme.b]\nweights = "int8"'
    earlier = tasks / "first/results.json"
    earlier.write_text(
        earlier.read_text().replace('"scheme": "int8"', '"scheme": "a"').replace('"scheme": "int2"', '"scheme": "b"')
    )
    suite = write_suite(tasks, tasks_section("both", extra=f"limit = {ITEMS}"), gates, swapped, schemes=["a", "b"])
    _, worse, better = qbench.run(suite, data_dir="data", baseline=earlier).cells
    assert (worse.gates[1].status, better.gates[1].status) == ("failed", "passed")
    assert worse.gates[1].observed.low > 1


@pytest.mark.parametrize("task", ["write", "builtin_cloze"])
def test_a_gate_on_a_task_with_no_choices_is_refused_before_the_run(tasks, task):
    suite = write_suite(tasks, tasks_section(task), f'[[gates]]\nmetric = "{task}.answer_kl"\nmax = 1')
    with pytest.raises(qbench.QbenchError, match=f"{task} is not a multiple-choice task"):
        qbench.run(suite, data_dir="data")


def test_items_may_differ_in_their_number_of_choices_and_a_choice_may_be_impossible():
    half, quarter = math.log(0.5), math.log(0.25)
    floats, own = [[-900.0, -900.0], [half, half, None], [-3.0]], [[-1.0, -1.0], [half, quarter, quarter], [-7.0]]
    assert metrics.answer_kl("", own, floats)[1].kl == pytest.approx([0, math.log(2) / 2, 0])
    for cell, baseline, reason in ((floats, own, "not finite"), (own, None, "the baseline has no result")):
        found, items = metrics.answer_kl("", cell, baseline)
        assert (found.value, items) == (None, None)
        assert reason in found.reason
