"""`make gpu-check` reports what happened, and counts nothing unknown as met."""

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
    assert [verdict["met"] for verdict in verdicts().values()] == [False] * 5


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
