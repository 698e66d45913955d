"""What a graph takes and returns, and random inputs that fit."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, TensorProto, ValueInfoProto, helper

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.onnx.graph.files import type_name
from qbench_quantizers.onnx.graph.graphs import all_nodes
from qbench_quantizers.onnx.running.sessions import Feed

IMAGE_SIDE = 224

_TOKENS, _AUDIO_SAMPLES = 16, 16000
_KEEPS_VALUES = ("Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze")


@dataclass(frozen=True)
class Port:
    """An input or output of a graph."""

    name: str
    type: str
    shape: tuple[int | str | None, ...] | None  # a free size is its name or None. None: not even the rank is known
    data_type: int  # 0 for a sequence, map or optional

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.data_type in (TensorProto.UNDEFINED, TensorProto.BFLOAT16):
            raise QbenchError(f'the input "{self.name}" is a {self.type}, which qbench cannot feed.')
        return helper.tensor_dtype_to_np_dtype(self.data_type)

    def fits(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(one == size or not isinstance(one, int) for one, size in pairs)

    def __str__(self) -> str:
        sizes = ["..."] if self.shape is None else ["?" if size is None else str(size) for size in self.shape]
        return f"{self.type} [{', '.join(sizes)}]"


def inputs_of(graph: GraphProto) -> list[Port]:
    """Return the inputs that must be fed, which are those without an initializer."""
    stored = {tensor.name for tensor in graph.initializer}
    return [port(value) for value in graph.input if value.name not in stored]


def port(value: ValueInfoProto) -> Port:
    kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
    if kind != "tensor_type":
        return Port(value.name, str(kind or "unknown").removesuffix("_type"), None, 0)
    sizes = tuple(
        one.dim_value if one.HasField("dim_value") and one.dim_value >= 0 else one.dim_param or None
        for one in tensor.shape.dim
    )
    return Port(value.name, type_name(tensor.elem_type), sizes if tensor.HasField("shape") else None, tensor.elem_type)


def random_feeds(graph: GraphProto, count: int, batch: int = 1, tokens: int = _TOKENS) -> list[Feed]:
    """Return seeded inputs. Floats are standard normal, masks are ones, and ids lie within the table they index."""
    rng, ports = np.random.default_rng(0), inputs_of(graph)
    tops = {one.name: table_rows(graph, one.name) for one in ports}
    return [
        {one.name: _values(one, _shape(one, batch, tokens), tops[one.name], rng) for one in ports} for _ in range(count)
    ]


def _shape(port: Port, batch: int, tokens: int) -> tuple[int, ...]:
    if port.shape is None:
        raise QbenchError(f'the model does not say what shape its input "{port.name}" has.')
    rank, name = len(port.shape), port.name.lower()
    if "past" in name:
        guesses = [batch, *[0] * rank]
    elif rank == 4 and port.type.startswith(("float", "uint8")) and "mask" not in name:
        guesses = [batch, IMAGE_SIDE if port.shape[3] in (1, 3) else 3, IMAGE_SIDE, IMAGE_SIDE]
    else:
        guesses = [batch, *[_AUDIO_SAMPLES if name == "input_values" else tokens] * rank]
    return tuple(size if isinstance(size, int) else guess for size, guess in zip(port.shape, guesses, strict=False))


def _values(port: Port, shape: tuple[int, ...], top: int | None, rng: np.random.Generator) -> NDArray[Any]:
    name, kind = port.name.lower(), port.dtype.kind
    if kind == "O":
        raise QbenchError(f'the input "{port.name}" takes text, which cannot be made up.')
    values: Any
    if "mask" in name:
        values = np.ones(shape)
    elif kind == "f":
        values = rng.standard_normal(shape)
    elif kind == "b" or "type_ids" in name or "segment" in name:
        values = np.zeros(shape)
    elif "position" in name and shape:
        values = np.broadcast_to(np.arange(shape[-1]), shape)
    elif top or port.type == "uint8":
        values = rng.integers(0, top or 256, shape)
    else:
        values = rng.integers(0, 2, shape) if math.prod(shape) > 1 else np.ones(shape)
    return np.array(values, port.dtype, order="C")


def table_rows(graph: GraphProto, name: str) -> int | None:
    """The rows of the smallest stored table that an input indexes."""
    same, rows = {name}, []
    heights = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    for node in all_nodes(graph):
        if node.op_type in _KEEPS_VALUES and node.input[0] in same:
            same.add(node.output[0])
        elif node.op_type in ("Identity", "DequantizeLinear") and node.input[0] in heights:
            heights[node.output[0]] = heights[node.input[0]]
        elif node.op_type == "Gather" and node.input[1] in same and node.input[0] in heights:
            rows.append(heights[node.input[0]])
    return min(rows, default=None)
