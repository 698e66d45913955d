"""The CUDA kernel for few tokens, built for the host, behind the interface of `cuda_program.Program`."""

import ctypes
import functools
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from qbench_kernels.gpu.cuda import cubins


@functools.cache
def _library(flags):
    if not shutil.which("c++"):
        pytest.skip("needs a C++ compiler")
    command = ["c++", "-std=c++17", "-O1", "-fno-strict-aliasing", "-shared", "-fPIC", "-fvisibility-inlines-hidden"]
    command += [*flags, "-I", cubins.sources() / "cuda" / "few_tokens", Path(__file__).with_suffix(".cpp")]
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run([*command, "-o", f"{folder}/host.so"], capture_output=True, text=True, check=False)
        assert done.returncode == 0, done.stderr
        library = ctypes.CDLL(f"{folder}/host.so")
    library.run.restype = ctypes.c_char_p
    return library


class HostProgram:
    """It may read nothing of a weight but `planes`."""

    def __init__(self, macros, planes):
        self._library = _library(tuple(f"-D{name}={value}" for name, value in macros.items()))
        ends = [(0, 0) if one is None else (one.data_ptr(), one.data_ptr() + one.nbytes) for one in planes]
        self._extents = (ctypes.c_uint64 * 6)(*sum(ends, ()))

    def resident_clusters(self, kernel, sizes):
        return 2

    def bind(self, kernel, sizes, *, overlap):
        def launch(argument, stream):
            fault = self._library.run(argument, sizes.programs, sizes.shared_bytes, self._extents)
            assert fault is None, fault

        return launch
