"""Walking and editing ONNX graphs."""

import itertools
from collections.abc import Iterable, Iterator

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper

_STANDARD_DOMAINS = ("", "ai.onnx")


def operator(node: NodeProto) -> str:
    """Return a node's type, after its domain if that is not the standard one."""
    return str(node.op_type) if node.domain in _STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def attribute(node: NodeProto, name: str, default: object = None) -> object:
    return next((helper.get_attribute_value(one) for one in node.attribute if one.name == name), default)


def integer(node: NodeProto, name: str, default: int = 0) -> int:
    return next((int(one.i) for one in node.attribute if one.name == name), default)


def opset_of(model: ModelProto) -> int | None:
    return next((int(one.version) for one in model.opset_import if one.domain in _STANDARD_DOMAINS), None)


def bodies(node: NodeProto) -> Iterator[GraphProto]:
    """The branches of an If, or the body of a Loop or Scan."""
    for one in node.attribute:
        if one.HasField("g"):
            yield one.g
        yield from one.graphs


def all_graphs(graph: GraphProto) -> Iterator[GraphProto]:
    yield graph
    for node in graph.node:
        for body in bodies(node):
            yield from all_graphs(body)


def all_nodes(graph: GraphProto) -> Iterator[NodeProto]:
    return (node for one in all_graphs(graph) for node in one.node)


def all_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yield every stored tensor: initializers and attributes, in subgraphs, functions and training graphs too."""
    yield from _tensors_of_graph(model.graph)
    for function in model.functions:
        yield from _tensors_of_nodes(function.node)
    for training in model.training_info:
        yield from _tensors_of_graph(training.initialization)
        yield from _tensors_of_graph(training.algorithm)


def _tensors_of_graph(graph: GraphProto) -> Iterator[TensorProto]:
    yield from graph.initializer
    for sparse in graph.sparse_initializer:
        yield from (sparse.values, sparse.indices)
    yield from _tensors_of_nodes(graph.node)


def _tensors_of_nodes(nodes: Iterable[NodeProto]) -> Iterator[TensorProto]:
    for node in nodes:
        for one in node.attribute:
            yield from [one.t] if one.HasField("t") else one.tensors
            for sparse in [one.sparse_tensor] if one.HasField("sparse_tensor") else one.sparse_tensors:
                yield from (sparse.values, sparse.indices)
        for body in bodies(node):
            yield from _tensors_of_graph(body)


class Names:
    """Gives out names that nothing in a model has yet."""

    def __init__(self, graph: GraphProto) -> None:
        self._taken: set[str] = set()
        for one in all_graphs(graph):
            for values in (one.input, one.output, one.initializer, one.value_info):
                self._taken.update(value.name for value in values)
            self._taken.update(name for node in one.node for name in (node.name, *node.input, *node.output))

    def new(self, wanted: str) -> str:
        numbered = (f"{wanted}_{count}" for count in itertools.count(2))
        name = next(name for name in itertools.chain([wanted], numbered) if name not in self._taken)
        self._taken.add(name)
        return name
