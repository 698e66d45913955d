"""llama.cpp b9222 as the judge of GGML bytes. $QBENCH_LLAMA_CPP names a prefix that holds its lib/ and bin/."""

import ctypes
import functools
import importlib.util
import os
from pathlib import Path
from typing import NoReturn

import numpy as np
import pytest

# The numbers of `enum ggml_type`.
GGML_TYPES = {
    **{"f16": 1, "bf16": 30, "q4_0": 2, "q4_1": 3, "q5_0": 6, "q5_1": 7, "q8_0": 8, "tq1_0": 34, "tq2_0": 35},
    **{"q2_k": 10, "q3_k": 11, "q4_k": 12, "q5_k": 13, "q6_k": 14, "iq4_nl": 20, "iq4_xs": 23},
    **{"iq1_s": 19, "iq1_m": 29, "iq2_xxs": 16, "iq2_xs": 17, "iq2_s": 22, "iq3_xxs": 18, "iq3_s": 21},
    **{"ggml_mxfp4": 39, "ggml_nvfp4": 40, "q1_0": 41, "q2_0": 42, "f8_e4m3": 43},
}
# b9222 lacks these, so llama-cpp-python's ggml judges them. Neither has a sum that a fused multiply could change.
LATER_TYPES = ("q2_0", "f8_e4m3")


def _installed(*candidates: str) -> Path:
    prefix = os.environ.get("QBENCH_LLAMA_CPP")
    for candidate in candidates:
        if prefix and (path := Path(prefix, candidate)).exists():
            return path
    return _lack(
        f"needs {candidates[0]} of llama.cpp b9222: install conda-forge's llama.cpp=9222 and set QBENCH_LLAMA_CPP"
    )


def _later_library() -> Path:
    package = importlib.util.find_spec("llama_cpp")
    found = package and next(Path(package.origin).parent.glob("lib/libggml-base.*"), None)
    return found or _lack("needs the ggml of llama-cpp-python: run `make llama`")


def _lack(reason: str) -> NoReturn:
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def llama_program(name: str) -> Path:
    """One of llama.cpp's programs. Without it the calling test skips, or fails in CI."""
    return _installed(f"bin/{name}")


def llama_quantize_path() -> Path:
    return llama_program("llama-quantize")


@functools.cache
def libggml(later: bool = False) -> ctypes.CDLL:
    """libggml-base. Without it the calling test skips, or fails in CI."""
    library = ctypes.CDLL(
        str(_later_library() if later else _installed("lib/libggml-base.so", "lib/libggml-base.dylib"))
    )
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.ggml_row_size.argtypes = [ctypes.c_int, count]
    library.ggml_row_size.restype = ctypes.c_size_t
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    library.ggml_quantize_chunk.restype = ctypes.c_size_t
    return library


def ggml_quantize(kind: str, weight, importance=None) -> np.ndarray:
    """ggml's blocks, uint8 [rows, row bytes], for a weight [rows, cols] and an importance [cols]. One thread."""
    library = libggml(kind in LATER_TYPES)
    weight = np.ascontiguousarray(weight, dtype=np.float32)
    rows, cols = weight.shape
    if importance is not None:
        importance = np.ascontiguousarray(importance, dtype=np.float32)
        assert importance.shape == (cols,)
    blocks = np.zeros((rows, library.ggml_row_size(GGML_TYPES[kind], cols)), dtype=np.uint8)
    importance_address = None if importance is None else importance.ctypes.data
    written = library.ggml_quantize_chunk(
        GGML_TYPES[kind], weight.ctypes.data, blocks.ctypes.data, 0, rows, cols, importance_address
    )
    assert written == blocks.nbytes
    return blocks
