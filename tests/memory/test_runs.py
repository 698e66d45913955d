"""Whole runs under `--memory`."""

import subprocess
import sys

import psutil
import pytest
from transformers import AutoConfig, AutoModel

import qbench
from qbench.protocols.inputs import FLOAT, LoadOptions
from qbench.system import memory
from qbench.system.errors import TooLargeError, ran_out, shortage
from qbench_kernels.errors import QbenchError
from split_models import NOTHING_FITS
from suite_files import (
    CLOZE,
    FIDELITY,
    SPEED,
    language_model,
    save_checkpoint,
    stored_cells,
    write_fake_suite,
    write_suite,
)
from worker_requests import before_request

GPTQ = '[scheme.gptq]\nweights = "int4"\nmethod = "gptq"\n[calibration]\ntokens = 128\ncontext = 64'


def cramp(monkeypatch):
    before_request(
        monkeypatch, lambda one: one.ask("builtins:exec", NOTHING_FITS, {}) if one.name == "occupy" else None
    )


@pytest.mark.slow
def test_a_split_run_has_the_whole_ones_figures_and_says_why_it_has_no_speed(project, monkeypatch, measured, tmp_path):
    save_checkpoint("tiny", language_model().bfloat16())
    gate = '[[gates]]\nschemes = "int4"\nmetric = "decode_tps"\nmin = 0'
    suite = write_suite(project, GPTQ, FIDELITY, CLOZE, SPEED, gate, schemes=["int4", "gptq"])
    with monkeypatch.context() as patch:
        cramp(patch)
        split = qbench.run(suite, memory="1TB")
    assert [cell.status for cell in split.cells] == ["passed", "failed", "passed"]
    for cell in split.cells:
        assert "block by block" in " ".join(cell.notices)
        for name in ("decode_tps", "peak_memory_bytes"):
            assert (cell.value(name), "does not fit in memory" in cell.metrics[name].reason) == (None, True)

    measured.clear()
    assert qbench.run(suite, keyword="int4").cells[1].value("decode_speedup") > 0
    assert {step for _, step in measured} == {"memory", "speed"}
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "other cache"))
    whole = qbench.run(write_suite(project, GPTQ, FIDELITY, CLOZE, schemes=["int4", "gptq"]))
    for own, other in zip(split.cells, whole.cells, strict=True):
        assert (own.plan, own.samples.fidelity) == (other.plan, other.samples.fidelity)
        assert own.samples.tasks == other.samples.tasks


def test_a_bound_that_holds_no_block_says_how_far_to_raise_it(project, cli):
    result = cli("run", write_suite(project, FIDELITY), "--memory", "50MB")
    assert result.code == 1
    for cell in stored_cells().values():
        assert (cell["status"], "Raise --memory by" in cell["reason"]) == ("error", True), cell["reason"]


@pytest.mark.parametrize("size", ["lots", "4", "-1GB"])
def test_a_size_that_makes_no_sense_stops_the_run(project, cli, size):
    result = cli("run", write_suite(project), f"--memory={size}")
    assert (result.code, f'--memory: "{size}" is' in result.output) == (4, True), result.output


@pytest.mark.skipif(sys.platform != "linux", reason="it is read from Linux's /proc")
def test_shared_pages_count_once_and_mapped_files_not_at_all(tmp_path):
    (tmp_path / "file").write_bytes(bytes(60_000_000))
    code = (
        "import mmap, os, sys; held = b'x' * 60_000_000; file = open(sys.argv[1], 'rb')\n"
        "mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ); mapped.find(b'x')\n"
        "os.fork() and print(flush=True); sys.stdin.read()"
    )
    command = [sys.executable, "-S", "-c", code, tmp_path / "file"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        child.stdout.readline()
        processes = [parent := psutil.Process(child.pid), *parent.children()]
        assert (len(processes), 60e6 < memory.private_bytes(processes) < 80e6) == (2, True)


@pytest.mark.slow
def test_a_cell_that_runs_out_of_memory_is_packed_block_by_block_and_timed_without_its_baseline(project, monkeypatch):
    only_packed = NOTHING_FITS.replace("*_: False", "self, nbytes: nbytes < 2 * self.parameters")

    def cramped(request):
        if request.name == "occupy":
            request.ask("builtins:exec", only_packed, {})
        elif request.artifact and request.artifact.scheme and request.artifact.kind == FLOAT:
            raise shortage("GPU memory", "")  # as no estimate foresaw

    before_request(monkeypatch, cramped)
    suite = write_suite(project, '[scheme.own]\nweights = "int4"\nhead = "int8"', FIDELITY, SPEED, schemes=["own"])
    baseline, cell = qbench.run(suite, memory="1TB").cells
    assert (baseline.value("decode_tps"), cell.value("decode_speedup")) == (None, None)
    assert "baseline does not fit" in cell.metrics["decode_speedup"].reason
    assert min(cell.value(name) for name in ("kl", "decode_tps", "peak_memory_bytes")) > 0


def test_a_figure_that_is_given_up_for_lack_of_memory_is_no_error():
    given_up, other = TooLargeError("a second copy does not fit"), QbenchError("it failed")
    given_up.__context__ = other.__context__ = shortage("memory", "")
    assert (ran_out(given_up), str(ran_out(other))) == (None, str(other.__context__))


def test_an_encoder_over_the_bound_is_refused_since_it_cannot_be_split(project):
    config = AutoConfig.for_model("bert", vocab_size=96, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
    save_checkpoint("encoder", AutoModel.from_config(config))
    suite = write_suite(project, models=['{ path = "./encoder", workload = "embeddings" }'])
    for cell in qbench.run(suite, memory=50_000_000).cells:
        assert (cell.status, "Only a causal language model can go block by block" in cell.reason) == ("error", True)


def test_room_is_left_for_a_tasks_tokens_beside_short_windows(project, monkeypatch):
    seen = []
    monkeypatch.setattr("qbench.protocols.pool.LoadOptions", lambda *all: seen.append(LoadOptions(*all)) or seen[-1])
    tasks = '[tasks]\nnames = ["builtin_cloze"]\nlimit = 2'
    qbench.run(write_fake_suite(project, "[fidelity]\ntokens = 64\ncontext = 32", tasks))
    assert seen[-1].longest == 1024
