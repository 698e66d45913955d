"""Conversations as the data of runs and commands, against plain masked computations."""

import json
import tomllib
from pathlib import Path

import gguf
import numpy as np
import pandas as pd
import pytest
import torch

import qbench
from chat_models import CHATML, chat_model, chat_tokenizer, conversations, save_chat_model, turns, write_records
from qbench.data.held_out import read_calibration
from qbench.data.text import read_source
from qbench.store.suite_schema import Calibration, Fidelity
from qbench.workloads.text.windows import calibration_windows, fidelity_windows
from runtime_suites import require_llama_cpp_python, scheme_table
from suite_files import write_fake_suite, write_suite

ROWS = conversations()
ALL = '[fidelity]\ntext = "chats.jsonl"\ntokens = 100000\n'


@pytest.fixture
def chat(project):
    write_records("chats.jsonl", ROWS)
    return save_chat_model()


def plain_kl(rows, scheme="int4"):
    """Each scored token's KL and position, with every turn tokenized apart."""
    tokenizer, floats, model = chat_tokenizer(), chat_model(), chat_model()
    qbench.quantize(model, scheme)
    found = []
    for row in rows:
        ids, mask = [], []
        for turn in row["messages"]:
            parts = [(f"<|start|>{turn['role']}\n", False), (f"{turn['content']}<|stop|>", turn["role"] == "assistant")]
            for text, is_scored in (*parts, ("\n", False)):
                ids += (part := tokenizer.encode(text))
                mask += [is_scored] * len(part)
        with torch.no_grad():
            p, q = (one(torch.tensor([ids])).logits[0, :-1].double().log_softmax(1) for one in (floats, model))
        kl = (p.exp() * (p - q)).sum(1)
        found += [(float(kl[at - 1]), at, row.get("category")) for at in np.flatnonzero(mask)]
    return pd.DataFrame(found, columns=["kl", "position", "category"])


@pytest.mark.slow
def test_kl_is_the_mean_over_the_assistants_tokens_in_all_and_in_each_part(chat, cli):
    gate = '[[gates]]\nmetric = "KL[code]"\nmax = 1'
    result = cli("run", write_suite(".", ALL, gate, models=[chat], schemes=["int4"]))
    assert result.code == 0, result.output
    cell, expected = qbench.run("suite.toml").cells[1], plain_kl(ROWS)
    parts = {
        "kl": expected,
        "kl[0:128]": expected[expected.position < 128],
        "kl[128:512]": expected[expected.position >= 128],
    }
    parts |= {f"kl[{name}]": rows for name, rows in expected.groupby("category")}
    assert {name for name in cell.metrics if name.startswith("kl[")} == parts.keys() - {"kl"}
    for name, rows in parts.items():
        assert cell.value(name) == pytest.approx(rows.kl.mean(), rel=1e-3), name
    protocol = cell.protocol["fidelity"]
    assert (protocol["tokens"], protocol["records"], len(cell.samples.fidelity.kl)) == (len(expected), 24, 24)
    assert [(one.metric, one.status) for one in cell.gates] == [("kl[code]", "passed")]
    assert "KL by category" in Path("results/suite/report.md").read_text()


@pytest.mark.slow
def test_a_data_set_of_conversations_gives_the_files_figures(chat):
    Path("org/chats").mkdir(parents=True)
    pd.DataFrame(ROWS[::-1]).to_parquet("org/chats/test.parquet")
    texts = ('"chats.jsonl"', '{ dataset = "org/chats" }')
    runs = [qbench.run(write_suite(".", f"[fidelity]\ntext = {one}\ntokens = 300", models=[chat])) for one in texts]
    assert runs[0].cells[1].samples.fidelity == runs[1].cells[1].samples.fidelity
    assert sum(runs[0].cells[1].samples.fidelity.positions) == 300


@pytest.mark.slow
def test_llama_cpp_scores_the_same_tokens(chat):
    require_llama_cpp_python()
    table = scheme_table("theirs", mix="q8_0", runtime="llama.cpp")
    _, ours, theirs = qbench.run(write_suite(".", table, ALL, models=[chat], schemes=["q8_0", "theirs"])).cells
    assert theirs.samples.fidelity.positions == ours.samples.fidelity.positions
    assert theirs.value("perplexity") == pytest.approx(ours.value("perplexity"), rel=0.01)
    assert theirs.value("runtime_kl") < 0.01
    replies = json.loads(Path("results/suite/results.examples.json").read_text())["cells"][theirs.id]["replies"]
    assert (len(replies), any(one["shared_tokens"] for one in replies)) == (3, True)


def windows_of(rows, **keys):
    text = read_source(write_records("rows.jsonl", rows), Path())
    return fidelity_windows(chat_tokenizer(keys.pop("template", CHATML), "added"), text, Fidelity(**keys), chat_model())


def test_a_conversation_is_whole_unless_a_context_is_set(project):
    rows = [{"messages": turns("word " * 200, "Yes.")}, {"messages": turns("Hi", "word " * 40)}]
    assert max(map(len, windows_of(rows).ids)) > 512
    cut = windows_of(rows, context=32)
    assert [len(ids) for ids in cut.ids] == [32]
    assert [notice[:30] for notice in cut.notices[:2]] == [
        "2 of the fidelity records are ",
        "1 of the fidelity records have",
    ]


def test_each_document_is_a_sequence_after_bos(project):
    found = windows_of([{"text": "The name is bound."}, {"text": ""}, {"text": "A list"}])
    assert sorted(map(chat_tokenizer().decode, map(list, found.ids))) == ["<s>A list", "<s>The name is bound."]
    assert [list(one) for one in found.scored] == [list(range(len(ids) - 1)) for ids in found.ids]


def test_template_arguments_reach_the_template(project):
    template, rows = "{{ style }}{{ '!' if enable_thinking is false }}" + CHATML, [{"messages": turns("a", "b")}]
    found = windows_of(rows, template=template, enable_thinking=False, chat_template_kwargs={"style": "terse"})
    assert chat_tokenizer().decode(list(found.ids[0])).startswith("terse!<|start|>")


def test_calibration_reads_whole_conversations_and_none_that_is_scored(project):
    rows = [{"messages": [{"role": "system", "content": "a shared rule " * 9}, *one["messages"]]} for one in ROWS]
    write_records("chats.jsonl", rows)
    sections = Calibration(text="chats.jsonl", tokens=100_000), Fidelity(text="chats.jsonl", tokens=200)
    text = read_calibration(
        *sections, lambda one: read_source(one.text, Path(), calibration=one is sections[0]), lambda _: {}
    )
    tokenizer, model = chat_tokenizer(), chat_model()
    used = {tokenizer.decode(list(ids)) for ids in calibration_windows(tokenizer, text, sections[0], model).ids}
    scored = fidelity_windows(tokenizer, text.fidelity.content, sections[1], model).records
    rendered = {tokenizer.apply_chat_template(row["messages"], tokenize=False) for row in rows}
    assert used == rendered - {tokenizer.apply_chat_template(one.messages, tokenize=False) for one in scored}
    assert 0 < len(scored) < len(rows)


@pytest.mark.slow
def test_a_method_calibrates_on_conversations_and_an_export_gets_the_same_codes(chat, cli):
    write_records("other.jsonl", conversations(8, seed=1))
    sections = scheme_table("mine", weights="int4", method="gptq"), ALL, '[calibration]\ntext = "other.jsonl"'
    _, rounded, cell = qbench.run(write_suite(".", *sections, models=[chat], schemes=["int4", "mine"])).cells
    assert (cell.protocol["calibration"]["windows"], cell.value("kl") < rounded.value("kl")) == (8, True)
    result = cli("export", chat, "suite.toml::mine", "--to", "compressed-tensors", "-o", "out")
    assert f"calibrated on {cell.protocol['calibration']['tokens']:,} tokens" in " ".join(result.output.split())


@pytest.mark.slow
def test_explain_gives_the_runs_kl(chat, cli):
    result = cli("explain", chat, "int4", "--text", "chats.jsonl", "--tokens", "100000", "--out", "why")
    assert result.code == 0, result.output
    found = json.loads(next(Path("why").glob("*.json")).read_text())
    assert found["kl"]["value"] == pytest.approx(plain_kl(ROWS).kl.mean(), rel=1e-3)
    assert sum(one["kl"] for one in found["parameters"]) == pytest.approx(found["kl"]["value"], rel=0.35)


@pytest.mark.slow
@pytest.mark.parametrize("budget", [("--bits", "6"), pytest.param(("--max-kl", "0.05"), marks=pytest.mark.slow)])
def test_search_holds_conversations_out_and_its_recipe_runs(chat, cli, budget):
    write_records("chats.jsonl", conversations(90))
    result = cli("search", chat, *budget, "--formats", "int4,int8", "--text", "chats.jsonl", "-o", "recipe.toml")
    assert result.code == 0, result.output
    assert tomllib.loads(Path("recipe.toml").read_text())["fidelity"]["text"].endswith("held-out.jsonl")
    results = qbench.run("recipe.toml")
    assert (results.passed, results.cells[1].protocol["fidelity"]["records"] >= 8) == (True, True)


@pytest.mark.parametrize(
    ("text", "flags", "is_seen"),
    [("a.txt", [], False), ("a.txt", ["--parse-special"], True), ("chats.jsonl", [], True)],
)
def test_an_imatrix_sees_chat_markers_as_tokens(chat, cli, text, flags, is_seen):
    model, tokenizer = chat_model().requires_grad_(False), chat_tokenizer()
    model.model.embed_tokens.weight[:, 0] = 0
    model.model.embed_tokens.weight[tokenizer.convert_tokens_to_ids("<|start|>"), 0] = 1
    model.save_pretrained(chat)
    Path("a.txt").write_text("".join(tokenizer.apply_chat_template(one["messages"], tokenize=False) for one in ROWS))
    result = cli("gguf", "imatrix", chat, "--text", text, "-c", "64", "--chunks", "4", "-o", "i.gguf", *flags)
    sums = next(one for one in gguf.GGUFReader("i.gguf").tensors if one.name == "blk.0.attn_q.weight.in_sum2")
    assert (bool(sums.data.reshape(-1)[0] > 0), "was read as letters" in " ".join(result.output.split())) == (
        is_seen,
        not is_seen,
    )


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        ('[[gates]]\nmetric = "kl[cod]"\nmax = 1', 'Did you mean "kl[code]"'),
        ("chat_template_kwargs = { tokenize = true }", "qbench sets `tokenize` itself"),
    ],
)
def test_a_mistake_stops_the_run(chat, cli, lines, expected):
    result = cli("run", write_suite(".", ALL, lines, models=[chat]))
    assert (result.code, expected in " ".join(result.output.split())) == (4, True), result.output


def test_a_categorys_regression_is_gated_and_its_name_stays_text(project):
    write_records("chats.jsonl", [row | {"category": "<b>a|b@2"} for row in ROWS])
    gate = "[[gates]]\nmetric = 'kl[<b>a|b@2]'\nmax_regression = '10%'"
    suite = write_fake_suite(project, ALL, gate)
    qbench.run(suite, out="before", first_baseline=True)
    assert qbench.run(suite, baseline="before").passed
    next(Path().glob("*.fake")).write_text('{"noise": {"int8": 0.5}}')
    assert [one.status for one in qbench.run(suite, baseline="before").cells[1].gates] == ["failed"]
    assert "<b>a" not in Path("results/suite/report.html").read_text()
