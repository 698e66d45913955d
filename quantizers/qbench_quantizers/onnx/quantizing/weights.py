"""Finds a graph's weights, and each one's channel axis from the operators that read it."""

import math
import re
from collections import ChainMap, Counter
from dataclasses import dataclass, field
from typing import NamedTuple, cast

from onnx import GraphProto, NodeProto, TensorProto

from qbench_quantizers.forms import Form, Kind
from qbench_quantizers.onnx.graph.files import nbytes, type_name
from qbench_quantizers.onnx.graph.graphs import attribute, bodies, integer, operator
from qbench_quantizers.planning.matching import Location
from qbench_quantizers.planning.roles import ParameterInfo, Role

FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16, TensorProto.DOUBLE)
CONVOLUTIONS = ("Conv", "ConvTranspose")
QUANTIZED = "already quantized"

_CODES = re.compile(r"u?int[248]|float[48]e.*")
_READS_NO_VALUES = ("Shape", "Size")
_POSITIONS = re.compile(r"position|pos_emb|wpe|rotary|rope|(^|[^a-z])(cos|sin)([^a-z]|$)", re.IGNORECASE)
_TOKENS = re.compile(r"word_emb|embed_tokens|tok(en)?_emb|wte|shared", re.IGNORECASE)


class Use(NamedTuple):
    """One node's reading of a weight."""

    node: NodeProto | None  # None: a graph returns it
    operand: int
    axis: int | None  # of the stored tensor's output channels. None: the node does not take it as a weight


@dataclass(eq=False)
class Weight:
    """An initializer. Branches may each have one of the same name, which `label` tells apart."""

    label: str
    tensor: TensorProto
    graph: GraphProto
    number: int  # its place among the model's weights
    uses: list[Use] = field(default_factory=list)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.dims)

    @property
    def operators(self) -> list[str]:
        return list(dict.fromkeys(operator(use.node) for use in self.uses if use.node))

    @property
    def axis(self) -> int:
        """The axis of the output channels. If a product and a lookup disagree, the product's."""
        uses = sorted(self.uses, key=lambda use: use.node is None or use.node.op_type == "Gather")
        return next((use.axis for use in uses if use.axis is not None), 0)

    @property
    def form(self) -> Form:
        """Its shape as a matrix with a row for each output channel."""
        if len(self.shape) < 2:
            return Form(self.shape, (1, math.prod(self.shape)))
        others = math.prod(size for axis, size in enumerate(self.shape) if axis != self.axis)
        return Form(self.shape, (self.shape[self.axis], others), (0, self.axis))


# By name, the weight that a value is, with the stored axis that each of its axes comes from.
_Scope = ChainMap[str, tuple[Weight, tuple[int, ...]] | None]


def find_weights(graph: GraphProto) -> list[Weight]:
    """The float initializers and the quantized ones, in the graph and in those inside it."""
    found: list[Weight] = []
    _visit(graph, ChainMap(), found, Counter())
    return found


def describe(weights: list[Weight], min_elements: int = 0) -> list[ParameterInfo]:
    """Describe the weights to the planner. A rule can match a weight's name, a reading node's, or `class:` its type."""
    tables = [one for one in weights if one.operators == ["Gather"] and not _POSITIONS.search(one.label)]
    largest_table = max(tables, key=lambda one: math.prod(one.shape), default=None)
    return [
        ParameterInfo(
            locations=_locations(weight),
            shape=weight.shape,
            dtype=type_name(weight.tensor.data_type),
            itemsize=nbytes(TensorProto(data_type=weight.tensor.data_type)),
            role=_role(weight, weight is largest_table),
            kind=Kind.CONVOLUTION if set(weight.operators) & set(CONVOLUTIONS) else Kind.LAYER,
            form=weight.form,
            obstacle=_obstacle(weight, min_elements),
        )
        for weight in weights
    ]


def _visit(graph: GraphProto, outer: _Scope, found: list[Weight], seen: Counter[str]) -> None:
    scope = outer.new_child(dict.fromkeys(value.name for value in graph.input))
    for tensor in graph.initializer:
        scope[tensor.name] = None
        if tensor.data_type in FLOATS or _CODES.fullmatch(type_name(tensor.data_type)):
            seen[tensor.name] += 1
            label = tensor.name if seen[tensor.name] == 1 else f"{tensor.name}#{seen[tensor.name]}"
            found.append(Weight(label, tensor, graph, len(found)))
            scope[tensor.name] = found[-1], tuple(range(len(tensor.dims)))
    for node in graph.node:
        for body in bodies(node):
            _visit(body, scope, found, seen)
        operands = [scope.get(name) for name in node.input]
        scope.update(dict.fromkeys(node.output))
        for index, operand in enumerate(operands):
            if operand is None or operator(node) in _READS_NO_VALUES:
                continue
            weight, axes = operand
            if (passed := _passed_on(node, axes)) is not None:
                scope[node.output[0]] = weight, passed
            else:
                axis = _channel_axis(node, index, len(axes)) if len(axes) > 1 else None
                weight.uses.append(Use(node, index, None if axis is None else axes[axis]))
    for output in graph.output:
        if returned := scope.get(output.name):
            returned[0].uses.append(Use(None, 0, None))


def _passed_on(node: NodeProto, axes: tuple[int, ...]) -> tuple[int, ...] | None:
    """The axes of the node's output, if that is the same weight."""
    if operator(node) == "Identity" or (operator(node) == "Cast" and integer(node, "to") in FLOATS):
        return axes
    if operator(node) == "Transpose":
        order = cast("list[int]", attribute(node, "perm", [*reversed(range(len(axes)))]))
        return tuple(axes[axis] for axis in order) if sorted(order) == [*range(len(axes))] else None
    return None


def _channel_axis(node: NodeProto, index: int, rank: int) -> int | None:
    match operator(node), index:
        case ("Conv", 1):
            return 0
        case ("ConvTranspose", 1) | ("LSTM" | "GRU" | "RNN", 1 | 2):
            return 1
        case ("MatMul", _):
            return -1 if index else -2
        case ("Gemm", 0):
            return 1 if integer(node, "transA") else 0
        case ("Gemm", 1):
            return 0 if integer(node, "transB") else 1
        case ("Gather", 0) if rank == 2 and integer(node, "axis") in (0, -2):
            return 0
        case ("Einsum", _):
            return _einsum_axis(cast("bytes", attribute(node, "equation", b"")).decode(), index, rank)
    return None


def _einsum_axis(equation: str, index: int, rank: int) -> int | None:
    """The last axis that only this operand gives the result, provided that another is summed."""
    left, _, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if len(terms) != 2 or index > 1 or len(terms[index]) != rank or "." in terms[index]:
        return None
    own, other = terms[index], terms[1 - index]
    if not any(letter in other and letter not in result for letter in own):
        return None
    return next((axis for axis in reversed(range(rank)) if own[axis] in result and own[axis] not in other), None)


def _locations(weight: Weight) -> tuple[Location, ...]:
    def classes(name: str) -> tuple[str, ...]:
        return (name, "Embedding") if name == "Gather" else (name,)

    own = Location(weight.label, (tuple(one for name in weight.operators for one in classes(name)) or ("Tensor",),))
    readers = {use.node.name: operator(use.node) for use in weight.uses if use.node and use.node.name}
    return own, *(Location(name, (classes(kind),)) for name, kind in readers.items())


def _role(weight: Weight, is_largest_table: bool) -> Role:
    if len(weight.shape) < 2:
        return Role.BIAS
    if set(weight.operators) & set(CONVOLUTIONS):
        return Role.CONVOLUTION
    if weight.operators != ["Gather"]:
        return Role.MATMUL
    if _POSITIONS.search(weight.label):
        return Role.POSITION_EMBEDDING
    return Role.EMBEDDING if is_largest_table or _TOKENS.search(weight.label) else Role.LOOKUP


def _obstacle(weight: Weight, min_elements: int) -> str | None:
    if weight.tensor.data_type not in FLOATS or {"QuantizeLinear", "DequantizeLinear"} & set(weight.operators):
        return QUANTIZED
    if len(weight.shape) < 2:
        return "a bias, a norm or a constant"
    if not weight.uses or not math.prod(weight.shape):
        return "unused"
    if other := next((use for use in weight.uses if use.axis is None), None):
        return f"read by {operator(other.node)}, and not as a weight" if other.node else "an output of its graph"
    if math.prod(weight.shape) < min_elements:
        return f"fewer than {min_elements:,} elements"
    return None
