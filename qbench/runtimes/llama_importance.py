"""Measures an importance matrix in llama.cpp, by watching the inputs of the matrix products in its graph."""

import ctypes
from collections.abc import Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbench.runtimes.llama import LlamaModel
from qbench.runtimes.llama_library import PACKAGE, ggml
from qbench_kernels.errors import QbenchError
from qbench_quantizers.gguf.container.header import GgufFile
from qbench_quantizers.gguf.container.tensors import TENSOR_TYPES

_STEP = 512  # tokens whose logits are held at once
_PLAIN, _BY_EXPERT = b"MUL_MAT", b"MUL_MAT_ID"

# For each weight: the sums of its squared inputs, [matrices, columns], and the number of inputs that each matrix saw.
Sums = dict[str, tuple[NDArray[np.float64], NDArray[np.float64]]]


class _Node(ctypes.Structure):
    """ggml's tensor in memory, as far as its name."""

    _fields_ = (
        *(("type", ctypes.c_int), ("buffer", ctypes.c_void_p)),
        *(("sizes", ctypes.c_int64 * 4), ("strides", ctypes.c_size_t * 4)),
        *(("operation", ctypes.c_int), ("parameters", ctypes.c_int32 * 16), ("flags", ctypes.c_int32)),
        *(("sources", ctypes.c_void_p * 10), ("storage", ctypes.c_void_p * 3), ("name", ctypes.c_char * 64)),
    )


def measure_importance(model: LlamaModel, file: GgufFile, windows: Sequence[Sequence[int]]) -> Sums:
    """As llama-imatrix does, it covers the layers' weights and leaves out the output head."""
    observer = _Observer(file)
    callback = model.api.ggml_backend_sched_eval_callback(observer)
    with closing(model.session(1, max(map(len, windows)), callback)) as session:
        for window in windows:
            for start in range(0, len(window), _STEP):
                ids = np.array([window[start : start + _STEP]], np.int32)
                session.run(ids, start, ids.size)  # the last layer skips the tokens whose logits are not wanted
                if observer.error is not None:
                    raise observer.error
    return observer.sums


class _Observer:
    def __init__(self, file: GgufFile) -> None:
        self._weights = {name: one for name, one in file.tensors.items() if name.startswith("blk.")}
        self.sums: Sums = {}
        self.error: Exception | None = None

    def __call__(self, address: int, is_question: bool, _: object) -> bool:
        """Says whether a node is wanted, and takes its input once it has been computed."""
        try:
            if ggml("ggml_get_name")(address) != address + _Node.name.offset:
                raise QbenchError(
                    f'this version of {PACKAGE} lays out its tensors anew, so qbench cannot measure "imatrix" in it. '
                    "Make the file with llama-imatrix and `qbench gguf quantize --imatrix`, and name it in `file`."
                )
            node = _Node.from_address(address)
            name = self._weight_of(node)
            if is_question:
                return name is not None
            if name is not None:
                self._add(name, node)
        except Exception as error:  # it cannot pass through llama.cpp's frames
            self.error = self.error or error
        return not is_question

    def _weight_of(self, node: _Node) -> str | None:
        if ggml("ggml_op_name")(node.operation) not in (_PLAIN, _BY_EXPERT):
            return None
        weight, inputs = map(_Node.from_address, node.sources[:2])
        parts = weight.name.decode(errors="replace").split("#")  # a copy on another device is DEVICE#NAME#NUMBER
        stored = self._weights.get(parts[len(parts) // 2])
        return stored.name if stored and inputs.type == TENSOR_TYPES["f32"].number else None

    def _add(self, name: str, node: _Node) -> None:
        matrices, columns = self._weights[name].matrices, self._weights[name].cols
        sums, counts = self.sums.setdefault(name, (np.zeros((matrices, columns)), np.zeros(matrices)))
        squares = np.square(_values(node.sources[1], np.float32))
        if ggml("ggml_op_name")(node.operation) == _BY_EXPERT:
            experts = _values(node.sources[2], np.int32)[0, 0]  # [tokens, chosen experts]
            squares = np.broadcast_to(squares[0], (*experts.shape, columns))  # they may share a token's input
            for expert in np.unique(experts):
                own = squares[experts == expert]
                sums[expert] += own.sum(axis=0, dtype=np.float64)
                counts[expert] += len(own)
        else:  # each matrix of a stack serves an equal run of the inputs' third axis
            squares = squares.reshape(len(squares), matrices, -1, columns)
            sums += squares.sum(axis=(0, 2), dtype=np.float64)
            counts += squares.shape[0] * squares.shape[2]


def _values(address: int, dtype: type) -> NDArray[Any]:
    """A copy of a node's values from whichever device holds them, with four axes in numpy's order."""
    node, data = _Node.from_address(address), np.empty(ggml("ggml_nbytes")(address), np.uint8)
    ggml("ggml_backend_tensor_get")(address, data.ctypes.data, 0, data.nbytes)
    return np.ndarray(tuple(node.sizes)[::-1], dtype, data, strides=tuple(node.strides)[::-1])
