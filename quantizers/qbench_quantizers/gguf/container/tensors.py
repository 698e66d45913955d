"""GGML's tensor types, and a tensor as a file's header describes it."""

import math
from dataclasses import dataclass
from typing import NamedTuple


class TensorType(NamedTuple):
    number: int  # in the file
    block: int  # weights in a block
    block_bytes: int


# By the name of qbench's format, which is GGML's in lower case. "mxfp4" and "nvfp4" name other layouts.
TENSOR_TYPES = {
    "f32": TensorType(0, 1, 4),
    "f16": TensorType(1, 1, 2),
    "q4_0": TensorType(2, 32, 18),
    "q4_1": TensorType(3, 32, 20),
    "q5_0": TensorType(6, 32, 22),
    "q5_1": TensorType(7, 32, 24),
    "q8_0": TensorType(8, 32, 34),
    "q8_1": TensorType(9, 32, 36),
    "q2_k": TensorType(10, 256, 84),
    "q3_k": TensorType(11, 256, 110),
    "q4_k": TensorType(12, 256, 144),
    "q5_k": TensorType(13, 256, 176),
    "q6_k": TensorType(14, 256, 210),
    "q8_k": TensorType(15, 256, 292),
    "iq2_xxs": TensorType(16, 256, 66),
    "iq2_xs": TensorType(17, 256, 74),
    "iq3_xxs": TensorType(18, 256, 98),
    "iq1_s": TensorType(19, 256, 50),
    "iq4_nl": TensorType(20, 32, 18),
    "iq3_s": TensorType(21, 256, 110),
    "iq2_s": TensorType(22, 256, 82),
    "iq4_xs": TensorType(23, 256, 136),
    "i8": TensorType(24, 1, 1),
    "i16": TensorType(25, 1, 2),
    "i32": TensorType(26, 1, 4),
    "i64": TensorType(27, 1, 8),
    "f64": TensorType(28, 1, 8),
    "iq1_m": TensorType(29, 256, 56),
    "bf16": TensorType(30, 1, 2),
    "tq1_0": TensorType(34, 256, 54),
    "tq2_0": TensorType(35, 256, 66),
    "ggml_mxfp4": TensorType(39, 32, 17),
    "ggml_nvfp4": TensorType(40, 64, 36),
    "q1_0": TensorType(41, 128, 18),
    "q2_0": TensorType(42, 64, 18),
    "f8_e4m3": TensorType(43, 1, 1),
}
FLOAT_TYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16"}  # with their dtypes' names in torch
PLAIN_TYPES = ("f32", "f64", "i8", "i16", "i32", "i64")  # which are no quantization of anything


def ggml_name(type: str) -> str:
    """A type as llama.cpp's users write it: Q4_K, MXFP4."""
    return type.removeprefix("ggml_").upper()


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...]  # in numpy's order, the reverse of the file's: a row's width comes last
    type: str  # a key of TENSOR_TYPES, or a name such as "type_99" for a type that is not known here

    @property
    def cols(self) -> int:
        return self.shape[-1]

    @property
    def rows(self) -> int:
        """The number of rows in all its matrices together."""
        return math.prod(self.shape[:-1])

    @property
    def matrices(self) -> int:
        """The number of matrices: one for each expert, or else one."""
        return math.prod(self.shape[:-2])

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def row_bytes(self) -> int:
        _, block, block_bytes = TENSOR_TYPES[self.type]
        return self.cols // block * block_bytes

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes
