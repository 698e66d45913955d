"""Runs on the fake backend, which costs so little that the harness's own work shows."""

import cProfile
import itertools
import json
import pstats
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import qbench
from qbench.execute.folder import ResultsFolder
from suite_files import FIDELITY, SPEED, stored_cells, write_fake_suite, write_suite
from worker_requests import record_requests

_IN_A_NEW_PROCESS = """
import subprocess, sys
import qbench
class Refusing(subprocess.Popen):
    def __init__(self, command, **options):
        assert "qbench.workers.server" not in command
        super().__init__(command, **options)
subprocess.Popen = Refusing
assert qbench.run("suite.toml").passed
assert "transformers" not in sys.modules
"""


def many_models(project, count):
    for number in range(count):
        Path(f"m{number}.fake").write_text("{}")
    models = [f"./m{number}.fake" for number in range(count)]
    return write_suite(project, FIDELITY, '[[gates]]\nmetric = "kl"\nmax = 1', models=models, name=f"of{count}")


@pytest.mark.slow
def test_it_needs_neither_transformers_nor_a_fork_server(project):
    write_fake_suite(project, FIDELITY, SPEED)
    done = subprocess.run([sys.executable, "-c", _IN_A_NEW_PROCESS], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_its_figures_and_crashes_follow_the_script(project):
    script = {"noise": {"int8": 0.1}, "seconds": {"baseline": 0.03, "int8": 0.01}, "crashes": ["fp8"]}
    Path("tiny.fake").write_text(json.dumps(script))
    _, cell, crashed = qbench.run(write_fake_suite(project, FIDELITY, SPEED, schemes=["int8", "fp8"])).cells
    assert cell.value("kl") == pytest.approx(0.1**2 / 2, rel=0.1)  # for small noise, half its variance
    assert (cell.value("decode_speedup"), cell.value("decode_tps")) == pytest.approx((3, 100), rel=0.01)
    assert (crashed.status, crashed.reason) == ("error", "the script crashes fp8")
    assert "every figure is scripted" in Path("results/suite/report.md").read_text()


@pytest.mark.parametrize(("script", "named"), [("", "JSON"), ('{"sead": 1}', "sead"), ('{"seed": -1}', "seed")])
def test_a_file_that_is_no_script_stops_the_run(project, cli, script, named):
    Path("tiny.fake").write_text(script)
    done = cli("run", write_fake_suite(project))
    assert (done.code, "it is no fake model" in done.output, named in done.output) == (4, True, True), done.output


@pytest.mark.slow
def test_beside_a_real_model_it_runs_in_workers_to_the_same_figures(project, monkeypatch):
    requests = record_requests(monkeypatch)
    alone = qbench.run(write_fake_suite(project, FIDELITY)).cells[1]
    assert requests == []
    suite = write_suite(project, FIDELITY, models=["./tiny.fake", '{ path = "./tiny", name = "real" }'])
    mixed = qbench.run(suite, cache=False).cells[1]
    assert [one.artifact.kind for one in requests if one.artifact] == ["fake"] * 2 + ["transformers"] * 2
    assert mixed.value("kl") == pytest.approx(alone.value("kl"))


def test_the_callers_own_thread_count_is_not_recorded_for_later_workers(project, monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 999)
    assert qbench.run(write_fake_suite(project)).environment["threads"] == 999
    assert qbench.run(write_suite(project), keyword="baseline").environment["threads"] != 999


@pytest.mark.slow
def test_a_cached_runs_work_is_in_proportion_to_its_cells(project, cli):
    """Calls are counted, since a clock would follow the machine's load."""
    calls = []
    for count in (30, 20, 10):
        suite = many_models(project, count)
        assert cli("run", suite).code == 0
        with cProfile.Profile() as profile:
            cli("run", suite)
        calls.append(pstats.Stats(profile).total_calls)
    assert calls[0] - calls[1] == pytest.approx(calls[1] - calls[2], rel=0.03)


def test_only_a_small_suite_is_written_again_after_every_cell(project, monkeypatch):
    sizes, update = [], ResultsFolder.update

    def counted(folder, merge, **options):
        sizes.append(len((results := update(folder, merge, **options)).cells))
        return results

    monkeypatch.setattr(ResultsFolder, "update", counted)
    monkeypatch.setattr("qbench.execute.engine.time", SimpleNamespace(monotonic=itertools.count().__next__))
    monkeypatch.setattr("qbench.execute.engine._FEW_CELLS", 3)
    for seed in range(8):
        Path(f"m{seed}.fake").write_text(json.dumps({"seed": seed}))
    qbench.run(write_suite(project, models=[f"./m{seed}.fake" for seed in range(8)]))
    # On this clock a save takes as long as a cell.
    assert (sizes, len(stored_cells())) == ([1, 2, 3, 4, 13, 16], 16)
