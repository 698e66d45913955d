"""Crashes, kills and bad input."""

import json
import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import BertConfig, BertForMaskedLM

import qbench
from qbench.store.results import load_results
from qbench.workers.client import ForkServer, WorkerDiedError
from suite_files import (
    FIDELITY,
    SPEED,
    retrain_before,
    running,
    save_checkpoint,
    start_cli,
    stored_cells,
    wait_until,
    write_suite,
)
from worker_requests import before_request


def statuses():
    return [cell["status"] for cell in stored_cells().values()]


@pytest.mark.slow
@pytest.mark.parametrize(("number", "cause"), [(signal.SIGKILL, "memory ran out"), (signal.SIGSEGV, "Segmentation")])
def test_a_killed_cell_is_an_error_and_the_others_go_on(project, cli, measured, monkeypatch, number, cause):
    victims = []

    def kill_at_the_first_comparison(request):
        if request.name == "compare_with_reference" and not victims:
            victims.append(request.worker.pid)
            os.kill(request.worker.pid, number)

    before_request(monkeypatch, kill_at_the_first_comparison)
    suite = write_suite(project, FIDELITY, schemes=["int8", "fp8"])
    result = cli("run", suite)
    assert (result.code, statuses()) == (1, ["passed", "error", "passed"])
    assert cause in result.output
    assert stored_cells()["tiny::int8"]["metrics"]["kl"]["value"] is None
    measured.clear()
    assert cli("run", suite).code == 0
    assert measured == [("tiny::int8", "fidelity")]


def test_a_baseline_that_dies_between_cells_is_loaded_again(project, monkeypatch):
    victims = []

    def kill_the_baseline(request):
        if request.name == "has_room" and not victims:
            victims.append(request.worker.pid)
            os.kill(request.worker.pid, signal.SIGKILL)

    before_request(monkeypatch, kill_the_baseline)
    results = qbench.run(write_suite(project, SPEED))
    assert (results.passed, len(victims)) == (True, 1)
    assert results.cells[1].value("decode_speedup") > 0


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


@pytest.mark.slow
def test_broken_checkpoints_fail_their_own_cells_only(project, cli):
    name = "model.layers.0.mlp.up_proj.weight"
    for folder in ("cut", "nan", "gap"):
        save_checkpoint(project / folder)
    (project / "cut/model.safetensors").write_bytes((project / "tiny/model.safetensors").read_bytes()[:5000])
    edit_weights(project / "nan", lambda weights: weights[name][0].fill_(torch.nan))
    edit_weights(project / "gap", lambda weights: weights.pop(name))
    result = cli("run", write_suite(project, FIDELITY, models=["./cut", "./nan", "./gap", "./tiny"]))
    assert (result.code, statuses()) == (1, ["error", "error", "failed", "error", "error", "error", "passed", "passed"])
    cells = stored_cells()
    assert "cannot be loaded" in cells["cut::int8"]["reason"]
    assert "not finite" in cells["nan::baseline"]["metrics"]["perplexity"]["reason"]
    assert name in cells["nan::int8"]["reason"]
    assert name in cells["gap::baseline"]["reason"]
    assert "Traceback" not in result.output


def test_weights_that_change_during_a_run_are_not_stored_under_the_old_content(project, monkeypatch):
    retrain_before("load", project / "tiny", monkeypatch)
    assert "changed during the run" in qbench.run(write_suite(project)).cells[1].reason


@pytest.mark.parametrize(
    ("sections", "arguments", "expected"),
    [
        (['[scheme.int8]\nrules = [{match = "*.mpl.*", weights = "fp8"}]'], [], "matches no"),
        (["[fidelity]"], [], "fidelity.context is 512, but the model holds 128"),
        (["[speed]"], [], "speed.prompt + speed.generate is 160"),
        ([FIDELITY + 'text = { dataset = "no/where" }'], [], "--data-dir"),
        ([], ["--device", "cuda:99"], "--device cuda:99"),
        ([], ["--device", "gpu"], "unknown device"),
        ([], ["--data-dir", "nowhere"], "--data-dir: no such folder"),
        ([], ["--out", "suite.toml"], "--out suite.toml"),
        ([], ["--baseline", "nowhere"], "--baseline: nowhere: no such file"),
        ([], ["--junit-xml", "suite.toml"], "--junit-xml"),
        ([], ["--junit-xml", "results/suite/results.json"], "--junit-xml"),
        ([], ["--junit-xml", "suite.toml/junit.xml"], "cannot write under"),
        ([], ["--executor", "slurm"], "unknown executor"),
        ([], ["--no-such-flag"], "--no-such-flag"),
    ],
)
def test_a_mistake_stops_the_run_before_any_work(project, cli, measured, sections, arguments, expected):
    result = cli("run", write_suite(project, *sections), *arguments)
    assert (result.code, measured) == (4, [])
    assert expected in result.output
    assert "Traceback" not in result.output


def test_models_that_cannot_be_a_baseline_are_refused(project, cli, measured):
    BertForMaskedLM(BertConfig(hidden_size=8, num_hidden_layers=1, num_attention_heads=1)).save_pretrained("bert")
    config = save_checkpoint(project / "packed") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"quantization_config": {"quant_method": "gptq"}}))
    for model, cause in [("./bert", "not a causal"), ("./packed", "already quantized"), ("a/b", "HF_HUB_OFFLINE")]:
        result = cli("run", write_suite(project, models=["./tiny", model]))
        assert (result.code, measured) == (4, [])
        assert "models[1]" in result.output
        assert cause in result.output


def test_a_checkpoints_own_code_runs_only_when_trusted(project, cli):
    marker, config = project / "ran", project / "tiny/config.json"
    (project / "tiny/own.py").write_text(
        f"from transformers import LlamaConfig, LlamaForCausalLM\nopen({str(marker)!r}, 'w').close()\n"
        "class Config(LlamaConfig):\n    model_type = 'own'\n"
        "class Model(LlamaForCausalLM):\n    config_class = Config\n"
    )
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    config.write_text(json.dumps(json.loads(config.read_text()) | own))
    refused = cli("run", write_suite(project))
    assert (refused.code, marker.exists()) == (4, False)
    assert "--trust-remote-code" in refused.output
    assert (cli("run", "suite.toml", "--trust-remote-code").code, marker.exists()) == (0, True)


@pytest.mark.parametrize(("number", "code"), [(signal.SIGINT, 2), (signal.SIGKILL, -9)])
@pytest.mark.slow
def test_an_interrupted_run_leaves_no_process_and_a_rerun_does_only_the_rest(project, measured, number, code):
    suite = write_suite(project, FIDELITY, SPEED, schemes=["int8", "fp8", "int4", "mx4", "q8_0"])
    with start_cli("run", suite) as process:
        wait_until(lambda: (project / "results/suite/results.json").exists() and len(stored_cells()) >= 2)
        children = psutil.Process(process.pid).children(recursive=True)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[0]
    assert (process.returncode, bool(children)) == (code, True)
    wait_until(lambda: not running(children))
    partial = load_results(project / "results/suite")
    assert partial.pending
    assert not partial.passed
    whole = qbench.run(suite)
    assert whole.passed
    assert whole.cells[: len(partial.cells)] == partial.cells
    assert {cell for cell, _ in measured} <= set(partial.pending)


def test_a_killed_fork_server_is_started_again(tmp_path, monkeypatch):
    for library in ("torch", "transformers"):  # a server that cannot import them starts seconds sooner
        (tmp_path / f"{library}.py").write_text("raise ImportError")
    monkeypatch.syspath_prepend(tmp_path)
    with ForkServer() as server:
        worker = server.fork()
        psutil.Process(worker.request("os:getppid")).kill()
        with pytest.raises(WorkerDiedError):
            worker.request("time:sleep", 60)
        assert server.fork().request("math:sqrt", 9) == 3


@pytest.mark.slow
def test_a_cached_run_and_the_commands_on_stored_results_import_nothing_heavy(project):
    suite = write_suite(project, FIDELITY, SPEED, '[tasks]\nlimit = 4\n[[gates]]\nmetric = "kl"\nmax = 1')
    qbench.run(suite)
    script = """
import subprocess, sys
import qbench.cli.app
assert not {"numpy", "pydantic"} & set(sys.modules)
class Refusing(subprocess.Popen):
    def __init__(self, command, **options):
        assert "qbench.workers.server" not in command
        super().__init__(command, **options)
subprocess.Popen = Refusing
for command in ("run suite.toml", "report results/suite", "gate results/suite", "formats"):
    assert qbench.cli.app.invoke(command.split()) == 0
assert not {"torch", "transformers", "datasets", "lm_eval", "pandas"} & set(sys.modules)
"""
    finished = subprocess.run(
        [sys.executable, "-c", script], env=os.environ, capture_output=True, text=True, check=False
    )
    assert finished.returncode == 0, finished.stdout + finished.stderr


def test_a_parent_sleeps_while_its_worker_runs(_shared_server):  # noqa: PT019 - its value is used
    with _shared_server.fork() as worker:
        before = time.thread_time()
        worker.request("time:sleep", 0.25)
        assert time.thread_time() - before < 0.05
