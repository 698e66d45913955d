import os
import shutil
import subprocess
from pathlib import Path

import pytest

CPU = Path(__file__).parents[2] / "kernels" / "cpu"
COMPILER = "aarch64-linux-gnu-g++"


@pytest.mark.slow
def test_the_baseline_kernels_compile_for_aarch64(tmp_path):
    if not shutil.which(COMPILER):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"no {COMPILER}: install g++-aarch64-linux-gnu")
    # The bindings need the target's Python headers, and hold no vector code.
    sources = [path for path in CPU.glob("*/*.cpp") if not path.name.endswith("bindings.cpp")]
    assert {path.parent.name for path in sources} == {"encode", "matmul"}
    flags = ["-std=c++17", "-O0", "-fopenmp", "-Wall", "-Wextra", "-Wno-psabi", "-Werror", "-DQBENCH_ISA=baseline"]
    done = subprocess.run([COMPILER, *flags, "-I", CPU, "-c", *sources], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
