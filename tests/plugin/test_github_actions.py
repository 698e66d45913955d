"""The example workflow: linted, and its scripts run as a runner would run them."""

import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import yaml

from suite_files import write_fake_suite

WORKFLOW = Path(__file__).parents[2] / "examples" / "github-actions" / "qbench.yml"
STEPS = {step.get("id"): step for step in yaml.safe_load(WORKFLOW.read_text())["jobs"]["gates"]["steps"]}
GATE = '[[gates]]\nmetric = "weight_mse"\nmax_regression = "5%"\n'


def test_actionlint_accepts_it():
    prefix = os.environ.get("QBENCH_LLAMA_CPP")
    program = shutil.which("actionlint") or (prefix and shutil.which("actionlint", path=Path(prefix, "bin")))
    if not program:
        reason = "needs actionlint on PATH or in $QBENCH_LLAMA_CPP/bin; conda-forge has it"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    linted = subprocess.run([program, WORKFLOW], capture_output=True, text=True)
    assert linted.returncode == 0, linted.stdout + linted.stderr


@pytest.fixture
def job(project, tmp_path):
    """Runs steps in a checkout where, of an earlier job's files, only the caches remain."""
    command = tmp_path / "bin" / "qbench"
    command.parent.mkdir()
    command.write_text(f'#!/bin/sh\nexec {shlex.quote(sys.executable)} -m qbench "$@"\n')
    command.chmod(0o755)
    files = {name: tmp_path / name for name in ("GITHUB_STEP_SUMMARY", "GITHUB_OUTPUT")}
    settings = {"PATH": f"{command.parent}:{os.environ['PATH']}", "SUITE": "suite.toml", "QBENCH_GIT_URL": "", **files}

    def run(*names, ref="refs/heads/main"):
        settings.update(CI="true", GITHUB_REF=ref)
        shutil.rmtree(project / "qbench-results", ignore_errors=True)
        for file in files.values():
            file.write_text("")
        steps = [
            subprocess.run(["bash", "-e", "-c", STEPS[name]["run"]], env=os.environ | settings, stdout=subprocess.PIPE)
            for name in names
        ]
        summary, output = (file.read_text() for file in files.values())
        log = "".join(step.stdout.decode() for step in steps)
        return SimpleNamespace(codes=[step.returncode for step in steps], log=log, summary=summary, output=output)

    return run


@pytest.mark.slow
def test_the_first_run_warns_and_a_later_regression_fails_with_a_summary(project, job, cli):
    def run_with(weights, ref="refs/heads/main"):
        write_fake_suite(project, f'[scheme.ours]\nweights = "{weights}"', GATE, schemes=["ours"])
        cli("run", "suite.toml", "--first-baseline")  # fills the cache, so that the job need not import torch
        return job("suite", "summary", ref=ref)

    assert run_with("int8", "refs/pull/1/merge").codes == [4, 0]
    first = run_with("int8")
    assert (first.codes, first.output) == ([0, 0], "finished=true\n"), first.log
    assert "::warning::There are no results from main yet" in first.log
    assert first.summary.startswith("> [!WARNING]")
    assert "\n# qbench report: suite" in first.summary
    worse = run_with("mxfp4", "refs/pull/2/merge")
    assert (worse.codes, worse.output) == ([1, 0], "finished=true\n"), worse.log
    assert worse.summary.startswith("# qbench report: suite")
    assert "a regression of" in worse.summary
    assert STEPS["summary"]["if"] == "${{ !cancelled() }}"


def test_a_run_that_cannot_start_fails_and_is_no_baseline(project, job):
    broken = job("suite", "summary")
    assert (broken.codes, broken.output) == ([4, 0], "")
    assert "qbench wrote no report" in broken.summary
    assert not (project / "main-results").exists()


def test_a_missing_variable_is_named(job):
    install = job("install")
    assert install.codes == [1]
    assert "::error::Set the repository variable QBENCH_GIT_URL" in install.log
