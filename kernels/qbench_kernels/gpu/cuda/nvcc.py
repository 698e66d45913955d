"""Compiles the CUDA encoders with nvcc, at first use. This needs no GPU."""

import functools
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from qbench_kernels.errors import QbenchError
from qbench_kernels.gpu.cuda import cubins

# The encoders must round as the CPU's do: no fused multiply-add, exact division and roots, and subnormals kept.
_FLAGS = ("-cubin", "-std=c++17", "-fmad=false", "-prec-div=true", "-prec-sqrt=true", "-ftz=false")
# nvcc itself reads these.
_SETTINGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")


def find() -> Path | None:
    """The nvcc in CUDA_HOME or CUDA_PATH, or else on PATH, or else in the toolkit's usual place."""
    homes = [home for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    folders = [*(f"{home}/bin" for home in homes), *os.get_exec_path(), "/usr/local/cuda/bin"]
    found = shutil.which("nvcc", path=os.pathsep.join(folders))
    return None if found is None else Path(found).absolute()


def build(source: str, kind: str, architecture: str) -> bytes:
    """The cubin of a file in cuda/, with QBENCH_KIND defined as `kind`, for an architecture such as sm_90."""
    compiler = find()
    if compiler is None:
        raise QbenchError("nvcc was not found. Install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME.")
    flags = [*_FLAGS, f"-arch={architecture}", f"-DQBENCH_KIND={kind}"]
    facts = _version(compiler), source, flags, [os.environ.get(name) for name in _SETTINGS]
    return cubins.cached(f"{kind}-{architecture}", facts, lambda: _compile(compiler, flags, source))


@functools.cache
def _version(compiler: Path) -> str:
    return _run([compiler, "--version"])


def _compile(compiler: Path, flags: Sequence[str], source: str) -> bytes:
    root = cubins.sources()
    with tempfile.TemporaryDirectory(prefix="qbench-nvcc-") as folder:
        # Relative paths, since nvcc hands them to a shell, and splits those of -I at commas.
        cubin = Path(folder) / "kernels.cubin"
        _run([compiler, *flags, "-Icuda", "-Icpu", f"cuda/{source}", "-o", cubin], root)
        return cubin.read_bytes()


def _run(command: Sequence[str | Path], folder: Path | None = None) -> str:
    remedy = "Set CUDA_HOME to a CUDA toolkit that supports this GPU and this machine's C++ compiler."
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace", check=False)
    except OSError as error:
        raise QbenchError(f"{command[0]} cannot run: {error.strerror}. {remedy}") from None
    if done.returncode:
        lines = (done.stderr + done.stdout).strip().splitlines() or [f"exit code {done.returncode}"]
        cause = next((line for line in lines if re.search(r"\b(error|fatal) *:", line)), lines[-1])
        raise QbenchError(f"{command[0]} failed: {cause.strip().rstrip('.')}. {remedy}")
    return done.stdout
