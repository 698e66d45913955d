"""llama.cpp b9222 as the judge of GGML bytes. $QBENCH_LLAMA_CPP names a prefix that holds its lib/ and bin/."""

import ctypes
import functools
import os
from pathlib import Path

import numpy as np
import pytest

# The numbers of `enum ggml_type`.
GGML_TYPES = {
    "f16": 1,
    "q4_0": 2,
    "q4_1": 3,
    "q5_0": 6,
    "q5_1": 7,
    "q8_0": 8,
    "q2_k": 10,
    "q3_k": 11,
    "q4_k": 12,
    "q5_k": 13,
    "q6_k": 14,
}


def _installed(*candidates: str) -> Path:
    prefix = os.environ.get("QBENCH_LLAMA_CPP")
    for candidate in candidates:
        if prefix and (path := Path(prefix, candidate)).exists():
            return path
    reason = f"needs {candidates[0]} of llama.cpp b9222: install conda-forge's llama.cpp=9222 and set QBENCH_LLAMA_CPP"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def llama_program(name: str) -> Path:
    """One of llama.cpp's programs. Without it the calling test skips, or fails in CI."""
    return _installed(f"bin/{name}")


def llama_quantize_path() -> Path:
    return llama_program("llama-quantize")


@functools.cache
def libggml() -> ctypes.CDLL:
    """libggml-base. Without it the calling test skips, or fails in CI."""
    library = ctypes.CDLL(str(_installed("lib/libggml-base.so", "lib/libggml-base.dylib")))
    pointer, count = ctypes.c_void_p, ctypes.c_int64
    library.ggml_row_size.argtypes = [ctypes.c_int, count]
    library.ggml_row_size.restype = ctypes.c_size_t
    library.ggml_quantize_chunk.argtypes = [ctypes.c_int, pointer, pointer, count, count, count, pointer]
    library.ggml_quantize_chunk.restype = ctypes.c_size_t
    return library


def ggml_quantize(kind: str, weight, importance=None) -> np.ndarray:
    """ggml's blocks, uint8 [rows, row bytes], for a weight [rows, cols] and an importance [cols]. One thread."""
    library = libggml()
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
