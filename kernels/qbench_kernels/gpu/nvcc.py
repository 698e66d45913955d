"""Compiles the CUDA sources at first use, and keeps the machine code in qbench's cache. This needs no GPU."""

import contextlib
import functools
import hashlib
import os
import re
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from qbench_kernels.errors import QbenchError
from qbench_kernels.folders import cache_folder

# The encoders must round as the CPU's do: no fused multiply-add, exact division and roots, and subnormals kept.
_FLAGS = ("-cubin", "-std=c++17", "-fmad=false", "-prec-div=true", "-prec-sqrt=true", "-ftz=false")
# nvcc itself reads these.
_SETTINGS = ("NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "NVCC_CCBIN")
_DIGEST_BYTES = hashlib.sha256().digest_size


def find() -> Path | None:
    """The nvcc in CUDA_HOME or CUDA_PATH, or else on PATH, or else in the toolkit's usual place."""
    homes = [home for name in ("CUDA_HOME", "CUDA_PATH") if (home := os.environ.get(name))]
    folders = [*(f"{home}/bin" for home in homes), *os.get_exec_path(), "/usr/local/cuda/bin"]
    found = shutil.which("nvcc", path=os.pathsep.join(folders))
    return None if found is None else Path(found).absolute()


def sources() -> Path:
    """The folder that holds cuda/ and cpu/: in the package where a wheel put them, and beside it in a checkout."""
    package = Path(__file__).parents[1]
    return package / "sources" if (package / "sources").is_dir() else package.parent


def build(source: str, kind: str, architecture: str) -> bytes:
    """The cubin of a file in cuda/, with QBENCH_KIND defined as `kind`, for an architecture such as sm_90."""
    compiler = find()
    if compiler is None:
        raise QbenchError("nvcc was not found. Install the CUDA toolkit, and put nvcc on PATH or set CUDA_HOME.")
    flags = [*_FLAGS, f"-arch={architecture}", f"-DQBENCH_KIND={kind}"]
    key = _key(compiler, [source, *flags])
    path = cache_folder() / "cuda" / f"{kind}-{architecture}-{key}"
    cubin = _read(path)
    if cubin is None:
        cubin = _compile(compiler, flags, source)
        _keep(path, cubin)
    return cubin


def _key(compiler: Path, words: Sequence[str]) -> str:
    root = sources()
    files = sorted(path for pattern in ("cuda/*", "cpu/*.h", "cpu/encode/*.h") for path in root.glob(pattern))
    contents = [(path.name, path.read_bytes()) for path in files if path.suffix in (".h", ".cu")]
    settings = [os.environ.get(name) for name in _SETTINGS]
    return hashlib.sha256(repr((_version(compiler), words, settings, contents)).encode()).hexdigest()[:32]


@functools.cache
def _version(compiler: Path) -> str:
    return _run([compiler, "--version"])


def _compile(compiler: Path, flags: Sequence[str], source: str) -> bytes:
    root = sources()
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


def _read(path: Path) -> bytes | None:
    """None for an entry that is absent or damaged. The driver would take a cubin's own sizes on trust."""
    try:
        stored = path.read_bytes()
    except OSError:
        return None
    digest, cubin = stored[:_DIGEST_BYTES], stored[_DIGEST_BYTES:]
    return cubin if hashlib.sha256(cubin).digest() == digest else None


def _keep(path: Path, cubin: bytes) -> None:
    """Processes that race here each rename a whole file. A cache that cannot be written costs only the next build."""
    draft = path.with_name(f".{os.urandom(16).hex()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(hashlib.sha256(cubin).digest() + cubin)
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()
