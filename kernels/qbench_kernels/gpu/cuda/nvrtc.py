"""Compiles CUDA sources with NVRTC, the compiler library that comes with torch. This needs no toolkit and no GPU."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from ctypes import byref
from pathlib import Path

import torch

from qbench_kernels.gpu.cuda import cubins


@functools.cache
def library() -> ctypes.CDLL:
    return ctypes.CDLL(f"libnvrtc.so.{str(torch.version.cuda).partition('.')[0]}")


def build(source: str, architecture: str, macros: Mapping[str, object]) -> bytes:
    """The cubin of a file in cuda/, for an architecture such as sm_90."""
    path, major, minor = cubins.sources() / "cuda" / source, ctypes.c_int(), ctypes.c_int()
    library().nvrtcVersion(byref(major), byref(minor))
    flags = [f"-arch={architecture}", "-std=c++17", *(f"-D{name}={value}" for name, value in macros.items())]
    facts = major.value, minor.value, source, flags
    return cubins.cached(f"{path.parent.name}-{architecture}", facts, lambda: _compile(path, flags))


def _compile(path: Path, flags: Sequence[str]) -> bytes:
    nvrtc, program, size = library(), ctypes.c_void_p(), ctypes.c_size_t()
    options = [flag.encode() for flag in (*flags, f"-I{path.parent}")]
    nvrtc.nvrtcCreateProgram(byref(program), path.read_bytes(), path.name.encode(), 0, None, None)
    try:
        failed = nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options))
        wanted = "nvrtcGetProgramLog" if failed else "nvrtcGetCUBIN"
        getattr(nvrtc, f"{wanted}Size")(program, byref(size))
        getattr(nvrtc, wanted)(program, result := ctypes.create_string_buffer(size.value))
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
    if failed:
        raise RuntimeError(f"NVRTC cannot build {path.name}: {result.value.decode(errors='replace')}")
    return result.raw
