"""Following a row's command, in a real shell."""

import json
import shutil
import tomllib
from pathlib import Path

import pytest

from chat_models import conversations, save_chat_model, write_records
from leaderboard_files import build, follow, minimal_cell, minimal_results
from qbench.data.python_docs import evaluation_text
from qbench.store.results import load_results
from qbench.suite.keyword import compile_keyword
from sample_results import AWKWARD_NAMES
from suite_files import CLOZE, SPEED, language_model, save_checkpoint, write_suite

NAMES = [*AWKWARD_NAMES, "$(touch made)", "`touch made`", "a\nSUITE\ntouch made", "it's", "a (b) or c", "\U000e0001"]


@pytest.mark.slow
def test_following_the_command_reproduces_the_cell(project, cli, tmp_path):
    (project / "my text.txt").write_text(evaluation_text()[:9000], encoding="utf-8")
    scheme = """[scheme."My $(mix) 'x'"]
        weights = "mxfp4"
        head = "int8"
        rules = [{ match = 're:.*\\.down_proj', weights = "fp8" }]"""
    fidelity = '[fidelity]\ntext = "my text.txt"\ntokens = 256\ncontext = 64'
    gate = '[[gates]]\nschemes = "int8"\nmetric = "bits_per_weight"\nmax = 32'
    models, schemes = ['{ path = "./tiny", name = "<script> a|b" }'], ["int8", "My $(mix) 'x'"]
    suite = write_suite(project, scheme, fidelity, CLOZE, SPEED, gate, models=models, schemes=schemes)
    assert cli("run", suite, "-k", "mix", "--out", "first").code == 0
    assert cli("leaderboard", "first", "--out", "site").code == 0
    first = load_results(Path("first"))
    original = first.cells[1]
    row = next(
        row for row in json.loads(Path("site/leaderboard.json").read_bytes())["rows"] if row["id"] == original.id
    )
    assert "./tiny, my text.txt" in row["command_note"]
    suite.unlink()
    shutil.rmtree(tmp_path / "cache")

    threads, arguments = follow(row["command"], project)
    assert cli(*arguments).code == 0
    (folder,) = Path("results").iterdir()
    _, again = load_results(folder).cells
    assert int(threads) == first.environment["threads"]
    assert (again.id, again.plan, again.protocol) == (original.id, original.plan, original.protocol)
    assert again.samples.fidelity == original.samples.fidelity
    assert again.samples.tasks == original.samples.tasks
    assert again.metrics.keys() == original.metrics.keys()
    assert again.metrics["kl"] == original.metrics["kl"]
    assert {entry.format for entry in again.plan} == {None, "mxfp4", "int8", "fp8"}


@pytest.mark.slow
def test_a_row_of_conversations_is_reproduced_and_names_no_category(project, cli):
    write_records("chats.jsonl", [row | {"category": f"secret {n % 2}"} for n, row in enumerate(conversations())])
    fidelity = '[fidelity]\ntext = "chats.jsonl"\ntokens = 600'
    gate = '[[gates]]\nmetric = "kl[secret 1]"\nmax = 1e-12'
    suite = write_suite(project, fidelity, gate, models=[save_chat_model()], schemes=["int4"])
    assert cli("run", suite, "--out", "first").code == 1
    first = load_results(Path("first"))
    row = build(project, first)["rows"][1]
    assert [file.name for file in Path("site").iterdir() if b"secret" in file.read_bytes()] == []
    assert cli(*follow(row["command"], project)[1], "--out", "again").code == 0
    assert load_results(Path("again")).cells[1].value("kl") == row["metrics"]["kl"]["value"] > 0


@pytest.mark.slow
def test_the_command_still_reproduces_after_the_hubs_branch_has_moved(project, cli, tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub" / "models--org--m"
    (repository / "refs").mkdir(parents=True)

    def publish(commit, seed):
        save_checkpoint(repository / "snapshots" / commit, language_model(seed=seed))
        (repository / "refs" / "main").write_text(commit)

    def error(*arguments, out):
        assert cli(*arguments, "--out", out).code == 0
        return load_results(Path(out)).cells[1].value("weight_mse")

    publish("a" * 40, seed=1)
    suite = write_suite(project, models=["org/m"])
    published = error("run", suite, out="first")
    site = build(project, load_results(Path("first")))
    publish("b" * 40, seed=2)
    assert error("run", suite, out="moved") != published
    assert error(*follow(site["rows"][1]["command"], project)[1], out="pinned") == published


def test_the_baselines_command_runs_the_baseline_alone(project, cli):
    suite = {"models": [{"path": "./tiny", "name": "m"}], "schemes": ["int8"]}
    site = build(project, minimal_results([minimal_cell("baseline")], resolved_suite=suite))
    outcome = cli(*follow(site["rows"][0]["command"], project)[1], "--collect-only")
    assert outcome.code == 0
    assert "m::baseline" in outcome.output
    assert "int8" not in outcome.output


def test_a_hub_model_is_pinned_to_the_commit_and_dtype_that_ran(tmp_path):
    models = [{"path": "org/other", "name": "other"}, {"path": "org/m", "name": "m", "revision": "main"}]
    fidelity = {"text": {"dataset": "org/data", "split": "test"}, "tokens": 64}
    cell = minimal_cell("int4:group=64", 1, dtype="bfloat16", protocol={"model": {"revision": "c0ffee"}})
    run = {"resolved_suite": {"models": models, "fidelity": fidelity}, "environment": {"device": "cuda:3"}}
    (row,) = build(tmp_path, minimal_results([cell], **run))["rows"]
    _, (_, file, *options) = follow(row["command"], tmp_path)
    assert options == ["--no-cache", "--device", "cuda"]
    assert tomllib.loads((tmp_path / file).read_text()) == {
        "models": [{"path": "org/m", "name": "m", "revision": "c0ffee", "dtype": "bfloat16"}],
        "schemes": ["int4:group=64"],
        "fidelity": fidelity,
    }


@pytest.mark.parametrize("name", NAMES, ids=ascii)
def test_names_stay_text_in_the_command(tmp_path, name):
    suite = {"models": [{"path": name, "name": name}], "schemes": [name], "scheme": {name: {"weights": name}}}
    cells, environment = [minimal_cell(name, 1, model=name)], {"device": name, "threads": name}
    (stored,) = build(tmp_path / "a", minimal_results(cells, resolved_suite=suite, environment=environment))["rows"]
    (bare,) = build(tmp_path / "b", minimal_results(cells, suite="$(touch made) x"))["rows"]
    (shell := tmp_path / "shell").mkdir()

    _, (_, file, *_) = follow(stored["command"], shell)
    assert tomllib.loads((shell / file).read_text(encoding="utf-8")) == suite
    _, (_, original, *options) = follow(bare["command"], shell)
    assert original == "./$(touch made) x.toml"
    assert compile_keyword(options[1] if "-k" in options else "")(cells[0]["id"])
    assert [path.name for path in shell.iterdir()] == [file]
    assert all(line.isprintable() for row in (stored, bare) for line in row["command"].split("\n"))


def test_results_without_their_suite_name_it(tmp_path):
    (row,) = build(tmp_path, minimal_results([minimal_cell("int8", 1, model="gpt2")]))["rows"]
    assert row["command"] == "qbench run llm -k gpt2::int8 --no-cache"
    assert "do not hold their suite" in row["command_note"]
