"""Schemes that name a GGUF file."""

import shutil
from pathlib import Path

import pytest

import qbench
from gguf_models import run_llama
from qbench.execute.runner import Runner
from qbench.store.cache import Cache
from qbench.suite.load import load_suite
from runtime_suites import gguf_of, scheme_table
from suite_files import CLOZE, FIDELITY, SPEED, language_model, save_checkpoint, write_suite


@pytest.mark.slow
def test_llama_quantizes_file_scores_as_the_same_mix_does(project, monkeypatch):
    file = gguf_of(project / "tiny", "Q4_0")
    suite = write_suite(project, scheme_table("file", file=file.name), FIDELITY, CLOZE, SPEED, schemes=["file", "q4_0"])
    monkeypatch.chdir(project.parent)
    _, loaded, packed = qbench.run(suite).cells
    assert loaded.metrics.keys() == packed.metrics.keys() | {"file_bytes"}
    for name in ("weight_bytes", "weight_mse", "kl", "perplexity", "builtin_cloze.perplexity"):
        assert loaded.value(name) == pytest.approx(packed.value(name), rel=1e-6), name
    assert loaded.kernels == packed.kernels
    assert min(loaded.value("decode_speedup"), loaded.value("peak_memory_bytes")) > 0
    assert loaded.metrics["quantize_seconds"].reason == "the file came quantized"
    assert str(project) not in Path("results/suite/results.json").read_text()


@pytest.mark.parametrize("mix", ["f32", "Q8_0", "Q4_0"])
def test_a_fine_tune_that_left_the_norms_alone_is_noticed(tmp_path, mix):
    tuned = language_model().requires_grad_(False)
    weight = tuned.model.layers[1].self_attn.v_proj.weight
    weight += (0.3 if mix == "Q4_0" else 0.04) * weight.roll(1, 1)
    file = gguf_of(save_checkpoint(tmp_path / "tuned", tuned), mix)
    with pytest.warns(UserWarning, match="1 of the file's tensors, such as blk.1.attn_v.weight, differ"):
        qbench.quantize(language_model(), {"file": file})
    assert qbench.quantize(tuned, {"file": file}).notices == ()


@pytest.mark.slow
def test_the_key_is_the_content_of_every_shard(project, measured):
    def run(folder):
        measured.clear()
        first = next((project / folder).glob("*-00001-of-*")).relative_to(project)
        cell = qbench.run(write_suite(project, scheme_table("file", file=str(first)), schemes=["file"])).cells[1]
        return cell.value("weight_mse"), {cell for cell, _ in measured}

    (project / "parts").mkdir()
    run_llama("llama-gguf-split", "--split-max-tensors", 8, gguf_of(project / "tiny", "Q8_0"), project / "parts/m")
    error, _ = run("parts")
    (project / "parts").rename("moved")
    assert run("moved") == (error, set())
    last = max((project / "moved").iterdir())
    last.write_bytes(last.read_bytes()[:-200] + bytes(200))
    changed, repeated = run("moved")
    assert (changed > error, repeated) == (True, {"tiny::file"})


def test_a_file_that_changes_during_the_run_is_not_stored_under_its_old_content(project, monkeypatch):
    file, other, run = gguf_of(project / "tiny", "Q4_0"), gguf_of(project / "tiny", "Q8_0"), Runner.run
    monkeypatch.setattr(Runner, "run", lambda *arguments: shutil.copy(other, file) and run(*arguments))
    cell = qbench.run(write_suite(project, scheme_table("file", file=file.name), schemes=["file"])).cells[1]
    assert (cell.status, "changed during the run" in cell.reason) == ("error", True)


def test_among_several_models_a_file_says_whose_it_is(project, cli):
    def suite(*sections, **keys):
        table = scheme_table("file", file="f32.gguf", **keys)
        return write_suite(project, table, *sections, models=["./tiny", "./twin"], schemes=["int8", "file"])

    gguf_of(project / "tiny", "f32")
    shutil.copytree("tiny", "twin")
    assert 'Say which it was made from, as in models = "tiny"' in cli("run", suite()).output
    assert 'models: "twim" matches no cell. Did you mean "twin"?' in cli("run", suite(models="twim")).output
    assert 'Did you mean "models"?' in cli("run", suite(model="twin")).output
    assert "models: expected a model's name" in cli("run", suite(models=[])).output
    gate = '[[gates]]\nmodels = "tiny"\nschemes = "file"\nmetric = "coverage"\nmin = 0'
    assert "none of its schemes is for any of its models" in cli("run", suite(gate, models="twin")).output
    cells = load_suite(suite(models="TWIN"), Cache()).cells
    assert [cell.id for cell in cells] == ["tiny::baseline", "tiny::int8", "twin::baseline", "twin::int8", "twin::file"]
    assert cli("run", suite('[[gates]]\nmetric = "coverage"\nmin = 0', models="twin"), "-k", "not file").code == 0
    judged = cli("gate", "results/suite").output
    assert ("twin::file" in judged, "tiny::file" in judged) == (True, False)  # only one of them is missing


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("f23.gguf", 'Did you mean "f32.gguf"?'),
        ("cut.gguf", "truncated or corrupt"),
        ("suite.toml", "not a GGUF file"),
        ("tiny", "it is not quantized"),
        ("x" * 300, "cannot be a path"),
        ("deeper/f32.gguf", "scheme file: "),
    ],
)
def test_a_wrong_file_is_refused_before_any_work(project, cli, measured, name, words):
    (project / "cut.gguf").write_bytes(gguf_of(project / "tiny", "f32").read_bytes()[:-100])
    if name.startswith("deeper"):
        gguf_of(save_checkpoint(project / "deeper/model", language_model(num_hidden_layers=3)), "f32")
    refused = cli("run", write_suite(project, scheme_table("file", file=name), schemes=["file"]))
    assert (refused.code, words in refused.output, measured) == (4, True, []), refused.output
