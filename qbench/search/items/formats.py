"""The formats and the stock schemes of a search for an ONNX file, and what its worker finds out."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from qbench_quantizers.formats import get_format
from qbench_quantizers.planning.scheme import KEEP

HELD_OUT, SEARCHED_ON = 1, 2  # the parts of the data. Any further ones are held out too

# ONNX Runtime has a kernel for matrices in groups of these sizes.
_SHARINGS = ("group=32", "group=64", "group=128", "scale=channel")
_NARROW = (f"int{bits}:{sharing}" for bits in range(2, 8) for sharing in _SHARINGS)
FORMATS = (*(get_format(name).name for name in (*_NARROW, "int8", "int8:group=32")), KEEP)

STOCK: dict[str, dict[str, Any]] = {
    "all-int8": {"weights": "int8", "head": "int8"},
    "all-int4": {"weights": "int4", "head": "int4"},
    "int4-with-int8-table": {"weights": "int4", "head": "int8"},
}


class Dealt(NamedTuple):
    """A data set, cut into items that calibrate and equal parts."""

    table: dict[str, Any]  # a suite's `data`, but for its `part`
    parts: int
    searched: list[str]  # the fingerprints of the items that a search reads
    scored: list[str]  # and of each part, with its labels
    parameters: int  # of the model
    notices: list[str]


class Speed(NamedTuple):
    """The seconds that kinds of work on one model take on this machine."""

    forward: float  # one item through the model
    squares: float  # adding its inputs to every Hessian
    rounding: float  # GPTQ's pass over every weight
    input_bytes: int  # not a time: of one item's inputs to all layers


class Weight(NamedTuple):
    """A weight whose format is to be chosen."""

    name: str
    role: str
    numel: int
    by_method: bool  # whether the method has a say in its codes
    formats: list[str]  # among which it is chosen
    # The bytes that it takes of the file, in those formats and the stock ones: with no method, and with one.
    sizes: dict[str, tuple[int, int]]

    def nbytes(self, format: str, method: str | None) -> int:
        return self.sizes[format][method is not None]


class Contents(NamedTuple):
    """What a model's ONNX file is made of."""

    weights: list[Weight]
    other_bytes: int  # the graph, and all that stays float
    parameters: int
    stock: dict[str, dict[str, str]]  # by the scheme's name, each weight's format
    notices: list[str]

    def nbytes(self, formats: Mapping[str, str], method: str | None) -> int:
        return self.other_bytes + sum(one.nbytes(formats[one.name], method) for one in self.weights)
