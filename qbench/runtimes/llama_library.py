"""The installed llama.cpp: its libraries, its error log and its GPUs. Run as a program, it lists the GPUs."""

import ctypes
import importlib.metadata
import importlib.util
import json
import os
import re
import subprocess
import sys
from collections import deque
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from qbench.system.errors import OutOfMemoryError
from qbench_kernels.errors import QbenchError

PACKAGE = "llama-cpp-python"
_LOG_ERROR = 4  # ggml's level
_DEDICATED, _INTEGRATED = 1, 2  # ggml's kinds of device that are GPUs
# ggml builds a library for each kind of device. Any but these may drive a GPU.
_HOST_LIBRARY = re.compile(r"(lib)?ggml(-(base|blas|rpc|zendnn|cpu[\w-]*))?\.")
_NO_MEMORY = re.compile(r"(failed|unable) to alloc|out of memory", re.IGNORECASE)
_LISTING_SECONDS = 120

_POINTER, _SIZE = ctypes.c_void_p, ctypes.c_size_t
# llama-cpp-python binds none of ggml's own functions. Each has its result's type, and then its arguments'.
_GGML: dict[str, tuple[Any, ...]] = {
    "ggml_backend_dev_count": (_SIZE,),
    "ggml_backend_dev_get": (_POINTER, _SIZE),
    "ggml_backend_dev_type": (ctypes.c_int, _POINTER),
    "ggml_backend_dev_name": (ctypes.c_char_p, _POINTER),
    "ggml_backend_dev_description": (ctypes.c_char_p, _POINTER),
    "ggml_backend_dev_memory": (None, _POINTER, _POINTER, _POINTER),
    "ggml_backend_tensor_get": (None, _POINTER, _POINTER, _SIZE, _SIZE),
    "ggml_get_name": (_POINTER, _POINTER),
    "ggml_nbytes": (_SIZE, _POINTER),
    "ggml_op_name": (ctypes.c_char_p, ctypes.c_int),
}

_errors: deque[str] = deque(maxlen=8)
_loggers: list[Any] = []  # llama.cpp may call one for as long as the process lives


class Gpu(NamedTuple):
    name: str  # llama.cpp's, such as "CUDA0"
    description: str
    handle: int = 0  # valid in the process that listed it


def installed() -> tuple[str, list[Path]]:
    """The package's version and its libraries. It loads none of them."""
    spec = importlib.util.find_spec("llama_cpp")
    try:
        version = importlib.metadata.version(PACKAGE)
    except importlib.metadata.PackageNotFoundError:
        spec = None
    if spec is None or spec.origin is None:
        raise QbenchError(
            f"llama.cpp runs through {PACKAGE}, which is not installed. Run `pip install '{PACKAGE}>=0.3.36,<0.4'`."
        )
    folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(spec.origin).with_name("lib"))
    return version, [path for stem in ("*llama*", "*ggml*") for path in sorted(folder.glob(stem)) if path.is_file()]


def api() -> Any:
    """llama.cpp's C interface, started, with its log kept off the terminal."""
    installed()
    os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or a failed assertion starts a debugger
    try:
        import llama_cpp
    except (ImportError, OSError, RuntimeError, AttributeError) as error:  # the last three, from its libraries
        raise QbenchError(f"{PACKAGE} cannot be loaded: {error}. Install it again.") from None
    if not _loggers:
        _loggers.append(llama_cpp.llama_log_callback(_log))
    llama_cpp.llama_log_set(_loggers[0], ctypes.c_void_p())
    llama_cpp.llama_backend_init()
    return llama_cpp


@cache
def ggml(name: str) -> Any:
    """One of ggml's functions."""
    api()
    for path in installed()[1]:
        is_core = re.fullmatch(r"(lib)?ggml(-base)?\.(so|dylib|dll)", path.name)
        if is_core and (function := getattr(ctypes.CDLL(str(path)), name, None)):
            function.restype, *function.argtypes = _GGML[name]
            return function
    raise QbenchError(f"the libraries of {PACKAGE} lack {name}. Install it again.")


def _log(level: int, text: bytes, _: object) -> None:
    if level == _LOG_ERROR:
        _errors.append(text.decode(errors="replace").strip())


def forget_errors() -> None:
    _errors.clear()


def failure(what: str, *, on_gpu: bool = False) -> QbenchError:
    """The error for a call that failed, with the first cause that llama.cpp logged."""
    cause, is_full = _errors[0].rstrip(".") if _errors else "it gave no reason", any(map(_NO_MEMORY.search, _errors))
    _errors.clear()
    if is_full:
        remedy = "Free some of the GPU's memory, or pass --device cpu." if on_gpu else "Free some memory."
        return OutOfMemoryError(f"llama.cpp {what}: {cause}. {remedy}")
    return QbenchError(f"llama.cpp {what}: {cause}.")


def gpus() -> list[Gpu]:
    """The GPUs that this build can use. As in llama.cpp, integrated ones count only where there is no other."""
    found: dict[int, list[Gpu]] = {}
    for handle in map(ggml("ggml_backend_dev_get"), range(ggml("ggml_backend_dev_count")())):
        names = (ggml(f"ggml_backend_dev_{part}")(handle).decode(errors="replace") for part in ("name", "description"))
        found.setdefault(ggml("ggml_backend_dev_type")(handle), []).append(Gpu(next(names), next(names), handle))
    return found.get(_DEDICATED) or found.get(_INTEGRATED, [])


def gpus_from_outside() -> list[Gpu]:
    """The same, for a process that must not start a GPU's driver. A build for the CPU alone is not even loaded."""
    if all(_HOST_LIBRARY.match(path.name) for path in installed()[1] if "ggml" in path.name):
        return []
    try:
        command = [sys.executable, "-P", "-m", __name__]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_LISTING_SECONDS)
    except subprocess.TimeoutExpired:
        cause = "it did not answer in time"
    else:
        if done.returncode == 0:
            return [Gpu(*names) for names in json.loads(done.stdout.splitlines()[-1])]
        cause = (done.stderr.strip().splitlines() or ["it crashed"])[-1].rstrip(".")
    raise QbenchError(f"llama.cpp cannot list its GPUs: {cause}. Mend the driver, or pass --device cpu.")


def chosen(found: list[Gpu], device: str) -> list[Gpu]:
    """Those of the GPUs that a run's device stands for: the one that `cuda:N` names, or else all."""
    number = device.partition(":")[2]
    return [gpu for gpu in found if gpu.name in (f"CUDA{number}", f"ROCm{number}")] or found


def free_bytes(gpu: Gpu) -> int:
    free, total = _SIZE(), _SIZE()
    ggml("ggml_backend_dev_memory")(gpu.handle, ctypes.byref(free), ctypes.byref(total))
    return free.value


if __name__ == "__main__":
    print(json.dumps([gpu[:2] for gpu in gpus()]))
