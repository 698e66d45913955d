"""ggml's own matrix product, from the libraries that `pip install llama-cpp-python` builds for this machine."""

import ctypes
import functools
import importlib.util
import itertools
import types
import weakref
from ctypes import POINTER, c_bool, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path

import gguf
import numpy as np

from llama_cpp_reference import GGML_TYPES

MISSING = "ggml is the peer: run `pip install llama-cpp-python`"


class _Options(ctypes.Structure):
    _fields_ = (("bytes", c_size_t), ("memory", c_void_p), ("no_alloc", c_bool))


# Each function's result, then its arguments.
_SIGNATURES = {
    "init": (c_void_p, _Options),
    "free": (None, c_void_p),
    "tensor_overhead": (c_size_t,),
    "graph_overhead_custom": (c_size_t, c_size_t, c_bool),
    "new_tensor_2d": (c_void_p, c_void_p, c_int, c_int64, c_int64),
    "mul_mat": (c_void_p, c_void_p, c_void_p, c_void_p),
    "new_graph_custom": (c_void_p, c_void_p, c_size_t, c_bool),
    "build_forward_expand": (None, c_void_p, c_void_p),
    "backend_cpu_init": (c_void_p,),
    "backend_free": (None, c_void_p),
    "backend_cpu_set_n_threads": (None, c_void_p, c_int),
    "backend_cpu_reg": (c_void_p,),
    "backend_cpu_buffer_type": (c_void_p,),
    "backend_get_device": (c_void_p, c_void_p),
    "backend_reg_get_proc_address": (c_void_p, c_void_p, c_char_p),
    "backend_dev_supports_op": (c_bool, c_void_p, c_void_p),
    "backend_buft_name": (c_char_p, c_void_p),
    "backend_alloc_ctx_tensors_from_buft": (c_void_p, c_void_p, c_void_p),
    "backend_buffer_free": (None, c_void_p),
    "backend_tensor_set": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_tensor_get": (None, c_void_p, c_void_p, c_size_t, c_size_t),
    "backend_graph_compute": (c_int, c_void_p, c_void_p),
    "log_set": (None, c_void_p, c_void_p),
}
_silence = ctypes.CFUNCTYPE(None, c_int, c_char_p, c_void_p)(lambda *_: None)


@functools.cache
def library():
    """ggml's functions without their prefix, or None where the package is absent."""
    package = importlib.util.find_spec("llama_cpp")
    found = sorted(Path(package.origin).parent.glob("lib/libggml-cpu.*")) if package else []
    if not found:
        return None
    loaded, functions = ctypes.CDLL(str(found[0])), {}
    for name, (result, *arguments) in _SIGNATURES.items():
        function = functions[name] = getattr(loaded, f"ggml_{name}")
        function.restype, function.argtypes = result, arguments
    functions["log_set"](_silence, None)
    return types.SimpleNamespace(**functions)


def _buffer_types(device):
    """In llama.cpp's order of preference: those that repack a weight for their kernel, then the plain one."""
    ggml = library()
    address = ggml.backend_reg_get_proc_address(ggml.backend_cpu_reg(), b"ggml_backend_dev_get_extra_bufts")
    extra = ctypes.CFUNCTYPE(POINTER(c_void_p), c_void_p)(address)(device)
    return [*itertools.takewhile(bool, extra), ggml.backend_cpu_buffer_type()]


class Products:
    """`copies` of one weight, each times x, as one graph: the way that llama.cpp runs a model's layers.

    `blocks` is uint8 [rows, bytes] of the GGML type `kind`, and x is float32 [tokens, cols].
    """

    def __init__(self, kind, blocks, copies, x, threads):
        ggml = library()
        self._backend = self._own(ggml.backend_cpu_init(), ggml.backend_free)
        ggml.backend_cpu_set_n_threads(self._backend, threads)
        self._shape = (len(x), len(blocks))
        device = ggml.backend_get_device(self._backend)

        for buffer_type in _buffer_types(device):
            self._build(GGML_TYPES["ggml_mxfp4" if kind == "mxfp4" else kind], copies, x, buffer_type)
            if ggml.backend_dev_supports_op(device, self._products[0]):
                break
        self.buffer = ggml.backend_buft_name(buffer_type).decode()
        for weight in self._weights:
            ggml.backend_tensor_set(weight, blocks.ctypes.data, 0, blocks.nbytes)

    def __call__(self):
        assert library().backend_graph_compute(self._backend, self._graph) == 0

    def result(self):
        self()
        out = np.empty(self._shape, np.float32)
        library().backend_tensor_get(self._products[-1], out.ctypes.data, 0, out.nbytes)
        return out

    def _own(self, pointer, free):
        assert pointer, "ggml is out of memory"
        weakref.finalize(self, free, pointer)
        return pointer

    def _build(self, weight_type, copies, x, buffer_type):
        ggml, (tokens, rows), cols = library(), self._shape, x.shape[1]
        tensors = 2 * copies + 1
        room = tensors * ggml.tensor_overhead() + ggml.graph_overhead_custom(tensors, False)
        weights, rest = (self._own(ggml.init(_Options(room, None, True)), ggml.free) for _ in range(2))

        self._weights = [ggml.new_tensor_2d(weights, weight_type, cols, rows) for _ in range(copies)]
        activations = ggml.new_tensor_2d(rest, gguf.GGMLQuantizationType.F32, cols, tokens)
        self._products = [ggml.mul_mat(rest, weight, activations) for weight in self._weights]
        self._graph = ggml.new_graph_custom(rest, tensors, False)
        for product in self._products:
            ggml.build_forward_expand(self._graph, product)

        for context, place in ((weights, buffer_type), (rest, ggml.backend_cpu_buffer_type())):
            self._own(ggml.backend_alloc_ctx_tensors_from_buft(context, place), ggml.backend_buffer_free)
        ggml.backend_tensor_set(activations, x.ctypes.data, 0, x.nbytes)
