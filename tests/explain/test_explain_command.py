import json
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qbench
from qbench.data.python_docs import evaluation_text
from suite_files import FIDELITY, language_model, save_checkpoint, stored_cells, write_suite
from task_kinds import TASKS, tasks_section, write_data, write_tasks

QUICK = ("--tokens", 256, "-c", 64, "--tasks", "none", "-o", "out")


def explained(cli, *arguments):
    done = cli("explain", *arguments)
    assert done.code == 0, done.output
    return json.loads(Path("out/explain.json").read_text()), done.output


def tags_of(page):
    found, parser = set(), HTMLParser()
    parser.handle_starttag = lambda tag, _: found.add(tag)
    parser.feed(page)
    return found


def test_a_planted_badly_scaled_layer_comes_first(cli, project):
    """Two of its inputs are made tiny and their weights huge, so the float model computes what it did."""
    model = language_model().requires_grad_(False)
    mlp = model.model.layers[0].mlp
    mlp.up_proj.weight[[3, 40]] /= 100
    mlp.down_proj.weight[:, [3, 40]] *= 100
    save_checkpoint(project / "planted", model)
    found, output = explained(cli, "planted", "int8", *QUICK, "--ablate", "--top", 3)
    worst, second = found["parameters"][:2]
    assert (worst["name"], worst["layer"], worst["role"]) == ("model.layers.0.mlp.down_proj.weight", 0, "ffn_down")
    assert worst["kl"] > 20 * second["kl"]
    assert worst["weight_outlier"] > 3 * second["weight_outlier"]
    assert found["ablation"]["rank_correlation"] >= 0.9
    assert f"The worst is {worst['name']}" in output
    assert output.count("model.layers.") == 1 + 3
    assert Path("out/explain.html").read_text().count("<title>model.layers.") == 14


@pytest.mark.hub
def test_gpt2s_head_is_named_under_an_int8_head(cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found, output = explained(cli, "openai-community/gpt2", '{weights="int8", head="int8"}', *QUICK)
    assert "The worst is the output head, transformer.wte.weight (tied to lm_head.weight)" in output
    assert found["parameters"][0]["kl"] > 0.8 * sum(one["kl"] for one in found["parameters"])


@pytest.mark.slow
def test_the_kl_and_the_flips_are_those_that_the_suite_measures(cli, project):
    write_data(project / "data")
    write_tasks(project / "tasks", project / "data")
    # Sharper logits, or the shortest choice would always win.
    save_checkpoint(project / "tiny", language_model(initializer_range=0.5), bos="added")
    scheme = '[scheme.mine]\nweights = "int2"\nmethod = "gptq"\n[calibration]\ntokens = 256'
    write_suite(project, scheme, FIDELITY, tasks_section("pick"), schemes=["mine"])
    assert cli("run", "suite.toml").code == 0
    metrics = stored_cells()["tiny::mine"]["metrics"]
    found, _ = explained(cli, "tiny", "suite.toml::mine", "-o", "out")
    assert found["kl"] == pytest.approx(metrics["kl"], rel=1e-4)
    assert found["items_flipped"] / found["items_scored"] == metrics["pick.flips"]["value"] > 0
    flipped = [one["right"][0] != one["right"][1] for one in found["items"]]
    assert flipped == sorted(flipped, reverse=True)
    assert sum(flipped) == found["items_flipped"]


@pytest.mark.slow
def test_a_suites_protocol_decides_which_positions_are_explained(cli, project):
    save_checkpoint(project / "tiny", bos="added")
    write_suite(project, FIDELITY + 'protocol = "llama-perplexity"', schemes=["int4"])
    assert cli("run", "suite.toml").code == 0
    found, _ = explained(cli, "tiny", "suite.toml::int4", "--tasks", "none", "-o", "out")
    assert found["kl"] == pytest.approx(stored_cells()["tiny::int4"]["metrics"]["kl"], rel=1e-4)
    assert sum(one["kl"] for one in found["parameters"]) == pytest.approx(found["kl"]["value"], rel=0.3)


def test_the_token_shown_is_the_one_with_the_most_kl_and_text_stays_text(cli, project):
    text = "<script>alert(1)</script>\x1b[31m " * 6 + evaluation_text()[:40]
    Path("é x.txt").write_text(text, encoding="utf-16")
    found, output = explained(cli, "tiny", "int3", "--text", "é x.txt", "--tasks", "none", "-c", 128, "-o", "out")
    tokenizer, models = (
        AutoTokenizer.from_pretrained("tiny"),
        [AutoModelForCausalLM.from_pretrained("tiny") for _ in "ab"],
    )
    qbench.quantize(models[1], "int3")
    top = found["tokens"][0]
    with torch.no_grad():
        kls = []
        for ids in torch.tensor([tokenizer.encode(text)]).split(128, 1):
            expected, actual = (model(ids).logits[0, :-1].log_softmax(-1) for model in models)
            kls.append((expected.exp() * (expected - actual)).sum(-1))
    assert top["kl"] == pytest.approx(float(torch.cat(kls).max()), rel=1e-3)
    assert top["kl"] == pytest.approx(float(kls[top["window"]][top["position"]]), rel=1e-3)
    assert top["lost"][1] > top["lost"][2]
    assert "\x1b" not in output
    assert "script" not in tags_of(Path("out/explain.html").read_text())


@pytest.mark.slow
def test_generated_answers_and_whole_texts_are_compared_too(cli, project):
    write_data(project / "data")
    write_tasks(project / "tasks", project / "data")
    write_suite(project, tasks_section(*TASKS, extra="limit = 2"), schemes=["int2"])
    found, _ = explained(cli, "tiny", "suite.toml::int2", *QUICK[:4], "-o", "out")
    assert found["items_scored"] == 2 * len(TASKS)
    assert {one["task"] for one in found["items"]} == set(TASKS)


@pytest.mark.parametrize("scheme", ["file.gguf", "torchao:Int8WeightOnlyConfig"])
def test_files_and_other_libraries_are_explained(cli, project, scheme):
    model = language_model()
    qbench.quantize(model, "q4_0")
    qbench.save(model, "file.gguf", to="gguf", tokenizer=False)
    found, _ = explained(cli, "tiny", scheme, *QUICK)
    assert sum(one["kl"] for one in found["parameters"]) == pytest.approx(found["kl"]["value"], rel=0.3)


@pytest.mark.slow
def test_what_the_ranking_cannot_see_is_said(cli, project):
    _, output = explained(
        cli, "tiny", '{weights="int8", kv_cache="int4"}', *QUICK[:4], "--tasks", "arc_easy", "-o", "out"
    )
    assert "The ranking leaves out what the scheme does to kv_cache" in output
    assert "The task arc_easy is skipped" in output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["baseline"], "nothing in it is quantized"),
        (["in8"], 'Did you mean "int8"'),
        (["{weights=int8}"], "is not a TOML table"),
        (['{kv_cache="int8"}'], "packs no weights"),
        (["int8", "--text", "none.txt"], "--text: no such file"),
        (["int8", "--tasks", "arc_eazy"], '--tasks: unknown task "arc_eazy"'),
        (["int8", "-c", "4096"], "--context: the model holds only 128 tokens"),
        (["int8", "-o", "tiny/config.json"], "cannot write under"),
    ],
)
def test_bad_input_is_named_and_nothing_is_written(cli, project, arguments, words):
    done = cli("explain", "tiny", *arguments)
    assert (done.code, words in done.output) == (4, True), done.output
    assert not Path("results").exists()
