"""`make gpu-check` reports what happened, and counts nothing unknown as met."""

import json
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from gpu_device import ON_GPU

ROOT = Path(__file__).parents[2]


def verdicts(*rows):
    judge = runpy.run_path(ROOT / "benchmarks/gpu/targets.py")["judge"]
    return {verdict["what"]: verdict for verdict in judge(rows)}


@pytest.mark.skipif(ON_GPU, reason="needs a machine without a GPU")
def test_without_a_gpu_it_says_so_and_writes_nothing(tmp_path):
    command = ["make", "gpu-check", f"PYTHON={sys.executable}", f"ARGS=--out {tmp_path / 'check.json'}"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode
    assert "needs a CUDA GPU" in done.stderr
    assert not list(tmp_path.iterdir())


def test_a_target_with_no_figure_is_not_met():
    assert [verdict["met"] for verdict in verdicts().values()] == [False] * 12


@pytest.mark.parametrize(("speeds", "met"), [([1.7] * 4, True), ([1.9, 1.9, 1.9, 1.69], False), ([1.9] * 3, False)])
def test_a_target_needs_each_of_its_formats(speeds, met):
    figures = dict(zip(("int8", "fp8", "mxfp8", "q8_0"), speeds, strict=False))
    rows = [{"kernel": "linear", "batch": 1, "format": name, "times_cublas": x} for name, x in figures.items()]
    verdict = verdicts(*rows)["batch 1, 8-bit, times cuBLAS"]
    assert (verdict["met"], verdict["found"]) == (met, figures)


def test_a_format_counts_with_its_slowest_row():
    rows = [{"kernel": "encode", "format": "q4_k", "weights_per_second": speed} for speed in (1e9, 3e9)]
    verdict = verdicts(*rows)["encoding, billion weights a second"]
    assert (verdict["met"], verdict["found"]) == (False, {"q4_k": 1})


def test_failures_errors_and_skips_are_named(tmp_path):
    (tmp_path / "report.xml").write_text(
        '<testsuite><testcase classname="a" name="good"><system-out/></testcase>'
        '<testcase classname="a" name="bad"><failure message="wrong"/></testcase>'
        '<testcase classname="a" name="broken"><error message="crashed"/></testcase>'
        '<testcase classname="a" name="idle"><skipped message="no nvcc"/></testcase></testsuite>'
    )
    found = runpy.run_path(ROOT / "benchmarks/gpu/check.py")["read_tests"](tmp_path / "report.xml")
    failed = {"a::bad": "wrong", "a::broken": "crashed"}
    assert found == {"passed": 1, "failed": failed, "skipped": {"a::idle": "no nvcc"}}


def test_a_run_that_is_cut_short_leaves_its_rows_and_has_not_passed(tmp_path, monkeypatch):
    (tmp_path / "cut_short.py").write_text(
        "def measure():\n    yield {'kernel': 'copy'}\n    raise KeyboardInterrupt\n"
    )
    (tmp_path / "needy.py").write_text("NEEDS = ['no_such_package']\n")
    monkeypatch.syspath_prepend(ROOT / "benchmarks/gpu")
    monkeypatch.syspath_prepend(tmp_path)
    check = runpy.run_path(ROOT / "benchmarks/gpu/check.py")
    report = check["Report"](tmp_path / "check.json")
    with pytest.raises(KeyboardInterrupt):
        check["run_benchmarks"](["needy", "cut_short"], report)
    found = json.loads((tmp_path / "check.json").read_text())
    assert (found["finished"], found["passed"]) == (False, False)
    assert found["benchmarks"] == {
        "rows": [{"kernel": "copy"}],
        "failed": {},
        "skipped": {"needy": "needs no_such_package"},
    }
