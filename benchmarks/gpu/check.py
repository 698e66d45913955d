"""`make gpu-check`: the tests of tests/gpu on the device, then the benchmarks of this folder, into one JSON file.

It needs no install and no network. The exit code is 1 if a test or a benchmark fails. A missed target is only reported,
since the targets are for an H100.
"""

import argparse
import importlib
import importlib.util
import itertools
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[2]
SOURCES = [str(ROOT / folder) for folder in ("", "kernels", "quantizers")]
BENCHMARKS = "products", "w8a8", "encode_triton", "encode_ggml"
WORKERS = min(os.cpu_count() or 1, 16)
# These need no GPU, and CI runs them.
HOST_TESTS = "*test_compiles*", "*test_check_command.py", "*test_cuda_build.py", "*test_cuda_on_the_host.py"


def run_tests(scratch):
    report = scratch / "tests.xml"
    command = [sys.executable, "-m", "pytest", "tests/gpu", "--confcutdir=tests/gpu", "-q", f"--junit-xml={report}"]
    command += ["--tb=short", "--durations=10", "-p", "no:benchmark"]
    command += [f"--ignore-glob={pattern}" for pattern in HOST_TESTS]
    if importlib.util.find_spec("xdist"):
        command += ["-n", str(WORKERS), "--dist=worksteal"]
    code = subprocess.run(command, cwd=ROOT, check=False).returncode
    return {"exit_code": code, **read_tests(report)}


def read_tests(report):
    found = {"passed": 0, "failed": {}, "skipped": {}}
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        name = f"{case.get('classname')}::{case.get('name')}"
        outcome = next((child for child in case if child.tag in ("failure", "error", "skipped")), None)
        if outcome is None:
            found["passed"] += 1
        else:
            found["skipped" if outcome.tag == "skipped" else "failed"][name] = outcome.get("message")
    return found


def run_benchmarks(scratch):
    products, rows, failed = importlib.import_module("products"), [], {}
    with ProcessPoolExecutor(WORKERS, multiprocessing.get_context("fork")) as pool:
        for batch, name in itertools.product(products.BATCHES, products.FORMATS):
            pool.submit(products.compile_for, name, batch)  # A failure shows again below.
    # What was tuned while processes shared the GPU is left behind.
    (scratch / "tuning").mkdir(exist_ok=True)
    (scratch / "tuning").rename(scratch / "contended")
    for name in BENCHMARKS:
        try:
            rows += importlib.import_module(name).measure()
        except Exception:
            failed[name] = traceback.format_exc()
    return {"rows": rows, "failed": failed}


def environment():
    import torch
    import triton

    return {
        "gpu": torch.cuda.get_device_name(),
        "capability": torch.cuda.get_device_capability(),
        "cuda": torch.version.cuda,
        "torch": torch.__version__,
        "triton": triton.__version__,
        "python": platform.python_version(),
        "cpus": os.cpu_count(),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("results/gpu-check.json"))
    out, started = parser.parse_args().out, time.monotonic()
    # Asking through NVML leaves CUDA unstarted, so that this process can still fork.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    if not (
        all(map(importlib.util.find_spec, ("torch", "triton"))) and importlib.import_module("torch").cuda.is_available()
    ):
        print(f"gpu-check: {sys.executable} needs a CUDA GPU, a CUDA build of torch, and Triton.", file=sys.stderr)
        return 4
    out.parent.mkdir(parents=True, exist_ok=True)
    sys.path[1:1] = SOURCES
    os.environ["PYTHONPATH"] = os.pathsep.join([*SOURCES, *filter(None, [os.environ.get("PYTHONPATH")])])
    with tempfile.TemporaryDirectory() as folder:
        os.environ |= {"QBENCH_CACHE": folder, "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "2"}
        tests, benchmarks = run_tests(Path(folder)), run_benchmarks(Path(folder))

    from targets import judge

    passed = tests["exit_code"] == 0 and not benchmarks["failed"]
    targets = judge(benchmarks["rows"])
    result = {"passed": passed, "seconds": round(time.monotonic() - started), "environment": environment()}
    out.write_text(json.dumps(result | {"targets": targets, "tests": tests, "benchmarks": benchmarks}, indent=1) + "\n")
    print(*benchmarks["failed"].values(), sep="\n")
    for target in targets:
        figures = ", ".join(f"{name} {value:.2f}" for name, value in target["found"].items())
        print(f"{'met' if target['met'] else 'MISSED':6} {target['what']}, at least {target['least']}: {figures}")
    print(f"{'Passed' if passed else 'FAILED'} in {result['seconds']} s. Wrote {out}.")
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
