"""Conversations and a model's own replies, beside precision, gates, reports and the other commands."""

import json
import tomllib
from pathlib import Path

import pytest

import qbench
from chat_models import conversations, save_chat_model, turns, write_records
from leaderboard_files import build
from mock_hub import serving
from qbench.data.conversations import TextRecord
from qbench.data.held_out import without_scored
from qbench.data.python_docs import evaluation_text
from qbench.gates.judge import judge_cell
from qbench.report.content.answer import find_answer
from qbench.report.content.tasks import find_tasks
from qbench.store.suite_schema import Gate
from suite_files import write_fake_suite


def run(*lines):
    return qbench.run(write_fake_suite(".", "\n".join(["[fidelity]", "noise_floor = false", *lines])), show=0)


def undecided(results, metric="kl", share=0.5):
    """The outcome of a limit that lies inside the figure's interval."""
    baseline, cell = results.cells
    found = cell.metrics[metric]
    gate = Gate(metric=metric, max=found.value + share * (found.high - found.value))
    return judge_cell(cell, baseline, [gate], None, None).gates[0]


def test_a_category_is_no_task_and_a_stopped_cell_gives_it_the_interval_of_its_kl(project):
    write_records("chats.jsonl", [row | {"category": "v1.2"} for row in conversations(400)])
    cell = run('text = "chats.jsonl"', 'precision = "20%"').cells[1]
    assert (cell.samples.fidelity.stopped_early, find_tasks([cell])) == (True, [])
    assert cell.metrics["kl[v1.2]"] == cell.metrics["kl"]


def test_a_leaderboard_holds_no_text_of_a_template_argument(project):
    write_records("chats.jsonl", conversations())
    results = run('text = "chats.jsonl"', 'chat_template_kwargs = { rules = "secret", effort = "low", on = true }')
    results.cells[1].protocol["fidelity"]["chat_template_kwargs"] = {"documents": [{"text": "secret"}]}
    row = build(project, results)["rows"][1]
    assert [file.name for file in Path("site").iterdir() if b"secret" in file.read_bytes()] == []
    assert '{ rules = "(not published)", effort = "low", on = true }' in row["command"]
    assert "(not published)" in row["command_note"]


def test_with_examples_off_no_file_holds_the_users_prompts(project):
    write_records("asked.jsonl", [{"messages": turns(f"secret {number}")} for number in range(8)])
    Path("results/suite/replies").mkdir(parents=True)
    Path("results/suite/replies/tiny.jsonl").write_text("an earlier run's secret")
    assert run('text = "asked.jsonl"', "tokens = 256").passed
    assert [file for file in Path("results").rglob("*.*") if b"secret" in file.read_bytes()] == []


def test_kept_replies_that_a_suite_reads_are_never_rewritten(project):
    Path("results/suite/replies").mkdir(parents=True)
    write_records(name := "results/suite/replies/tiny.jsonl", [{"messages": turns(f"new {n}")} for n in range(8)])
    mine = Path(name).read_text()
    assert (run(f'text = "{name}"', "tokens = 256").passed, Path(name).read_text()) == (True, mine)


def test_the_tokens_that_a_gate_asks_for_give_that_many_replies(project):
    gate = undecided(run('text = "self:chat"', "tokens = 1024"), share=0.9)
    again = run('text = "self:chat"', f"tokens = {gate.needed_tokens}").cells[1]
    assert 32 < gate.needed <= again.protocol["fidelity"]["records"] < 1.2 * gate.needed


@pytest.mark.parametrize(
    ("text", "tokens", "short"), [("a.jsonl", 9000, 1), ("a.jsonl", 600, 0), ("self:chat", 600, 1)]
)
def test_a_gate_says_when_the_text_has_too_few_records(project, text, tokens, short):
    write_records("a.jsonl", conversations())
    results = run(f'text = "{text}"', f"tokens = {tokens}")
    if tokens == 9000:  # the fake backend gives no such notice
        results.cells[1].notices.append("The fidelity text gives only 1900 of the 9000 tokens asked for.")
    assert ("more text" in undecided(results, share=0.2).message) == short


def test_an_undecided_perplexity_needs_more_tokens_than_the_baseline_scored(project):
    results = run("tokens = 8000", "context = 16", 'precision = "20%"')
    assert results.cells[1].protocol["fidelity"]["tokens"] < 2000
    results.cells[1].gates = [gate := undecided(results, "perplexity", 0.9)]
    assert 8 * 8000 > gate.needed_tokens > 2 * 8000
    assert f"{gate.needed_tokens:,} tokens in all, without `precision`" in " ".join(find_answer(results.cells).details)


def test_an_example_names_its_windows_place_in_the_text_though_precision_shuffles(project):
    places = []
    for precision in ("", 'precision = "5%"'):
        qbench.run(write_fake_suite(".", f"[fidelity]\ntokens = 640\ncontext = 32\n{precision}"), show=3)
        (stored,) = json.loads(Path("results/suite/results.examples.json").read_text())["cells"].values()
        places.append([(one["place"], one["question"]) for one in stored["replies"]])
    assert places[0] == places[1] != []


def test_a_long_document_whose_start_is_scored_does_not_calibrate():
    text = evaluation_text()
    long, other = TextRecord([], text[:20_000]), TextRecord([], text[20_000:22_000])
    assert without_scored([long, other], text[:4000]) == [other]


@pytest.mark.parametrize("status", [None, 503])
def test_init_asks_the_hub_for_the_template_and_does_without_an_answer(project, cli, monkeypatch, tmp_path, status):
    with serving(monkeypatch, tmp_path / "hub") as hub:
        hub.push("org/chat", Path(save_chat_model()))
        hub.status = status
        result = cli("init", "new.toml", "--model", "org/chat")
    text = tomllib.loads(Path("new.toml").read_text())["fidelity"]["text"]
    assert (result.code, text == "self:chat", "If it is a chat model" in result.output) == (0, not status, bool(status))
    assert "model.safetensors" not in hub.downloaded
