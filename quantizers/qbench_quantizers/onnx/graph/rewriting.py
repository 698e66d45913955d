"""Rewrites of a graph that do not change what it computes: a normal form, a later opset, and folding.

A runtime folds a transpose or a norm into a float weight by itself, but cannot once that is behind a DequantizeLinear.
"""

from collections import Counter
from collections.abc import Collection, Mapping
from typing import cast

import numpy as np
from numpy.typing import NDArray
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, inliner, version_converter

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.onnx.graph.files import Model
from qbench_quantizers.onnx.graph.graphs import Names, all_graphs, all_nodes, attribute, integer, operator, opset_of

# From this version on, an initializer need not be an input.
_PLAIN_INITIALIZERS = 4


def normalize(model: ModelProto) -> None:
    """Inline local functions and turn constants into initializers, so that all weights and their readers show."""
    if model.functions:
        try:
            model.CopyFrom(inliner.inline_local_functions(model, convert_version=True))
        except RuntimeError as error:
            raise QbenchError(f"its local functions cannot be inlined: {error}. Export it without them.") from None
    for graph in all_graphs(model.graph):
        _hoist_constants(graph)
    if model.ir_version < _PLAIN_INITIALIZERS:
        drop_inputs(model.graph, {tensor.name for tensor in model.graph.initializer})
        model.ir_version = _PLAIN_INITIALIZERS


def drop_inputs(graph: GraphProto, names: set[str]) -> None:
    for index in reversed(range(len(graph.input))):
        if graph.input[index].name in names:
            del graph.input[index]


def raise_opset(model: ModelProto, least: int, *, shapes: bool = True) -> None:
    """Convert to opset `least` or later. Operators change meaning, as Softmax does at 13, so relabelling is wrong.

    The converter notes the shape of every value, which a runtime does not need. They are kept only with `shapes`.
    """
    current = opset_of(model)
    if current is None:
        model.opset_import.add(domain="", version=least)
    elif current < least:
        try:
            converted = version_converter.convert_version(model, least)
        except Exception as error:  # its C++ assertions arrive as several types
            cause = str(error).rpartition("failed: ")[2].strip().rstrip(".")
            raise QbenchError(
                f"these formats need opset {least}, and the model's opset {current} cannot be converted: {cause}. "
                f"Export the model at opset {least}."
            ) from None
        model.graph.CopyFrom(converted.graph)
        for graph in () if shapes else all_graphs(model.graph):
            del graph.value_info[:]
        del model.opset_import[:]
        model.opset_import.extend(converted.opset_import)
    needed = helper.find_min_ir_version_for(list(model.opset_import), ignore_unknown=True)
    model.ir_version = max(model.ir_version, needed)


def _hoist_constants(graph: GraphProto) -> None:
    outputs = {output.name for output in graph.output}
    for index in reversed(range(len(graph.node))):
        node = graph.node[index]
        if operator(node) != "Constant" or [one.name for one in node.attribute] != ["value"]:
            continue
        if node.attribute[0].t.dims and node.output[0] not in outputs:
            graph.initializer.append(node.attribute[0].t)
            graph.initializer[-1].name = node.output[0]
            del graph.node[index]


def rename(model: Model, names: Mapping[str, str]) -> None:
    """Rename initializers. One whose new name is taken keeps its old one."""
    graph = model.proto.graph
    taken = {name for node in all_nodes(graph) for name in node.output} | {value.name for value in graph.input}
    names = {old: new for old, new in names.items() if new not in taken}
    for tensor in graph.initializer:
        tensor.name = names.get(tensor.name, tensor.name)
    for node in all_nodes(graph):
        node.input[:] = [names.get(name, name) for name in node.input]


def fold_transposes(model: Model) -> None:
    stored, reads = _stored(model), _reads(model)
    for node in model.proto.graph.node:
        name = node.input[0] if operator(node) == "Transpose" else ""
        if name in stored and reads[name] == 1 and attribute(node, "perm") == [1, 0]:
            stored[name].CopyFrom(model.tensor_of(name, model.array(stored[name]).T))
            _make_identity(node)
    _drop_identities(model)


def fold_norms(model: Model, keep: Collection[str] = ()) -> dict[str, NDArray[np.float64]]:
    """Fold each BatchNormalization into the Conv before it, unless that one's weight is in `keep`.

    Returns the changed weights, with what each output channel was multiplied by.
    """
    graph, stored, reads, changed = model.proto.graph, _stored(model), _reads(model), {}
    names, convolutions = Names(graph), {node.output[0]: node for node in graph.node if operator(node) == "Conv"}
    for node in graph.node:
        is_norm = operator(node) == "BatchNormalization" and not integer(node, "training_mode")
        convolution = convolutions.get(node.input[0]) if is_norm and reads[node.input[0]] == 1 else None
        if convolution is None or not all(name in stored for name in (*convolution.input[1:], *node.input[1:])):
            continue
        if (name := convolution.input[1]) in keep or reads[name] > 1:
            continue
        gain, shift, mean, variance = (model.array(stored[one]).astype(np.float64) for one in node.input[1:])
        factors = gain / np.sqrt(variance + cast("float", attribute(node, "epsilon", 1e-5)))
        weight = model.array(stored[name])
        bias = model.array(stored[convolution.input[2]]) if len(convolution.input) > 2 else 0
        stored[name].CopyFrom(model.tensor_of(name, (weight.T * factors).T.astype(weight.dtype)))
        folded = ((bias - mean) * factors + shift).astype(weight.dtype)
        graph.initializer.append(model.tensor_of(names.new(folded_bias(name)), folded))
        changed[name] = factors
        convolution.input[2:] = [graph.initializer[-1].name]
        _make_identity(node)
    _drop_identities(model)
    reads = _reads(model)
    for index in reversed(range(len(graph.initializer))):
        if not reads[graph.initializer[index].name]:
            del graph.initializer[index]
    return changed


def folded_bias(weight: str) -> str:
    """The name of the bias that a convolution gets as its batch norm is folded in."""
    return f"{weight.removesuffix('weight')}folded_bias"


def _make_identity(node: NodeProto) -> None:
    node.op_type = "Identity"
    del node.input[1:], node.attribute[:]


def _drop_identities(model: Model) -> None:
    graph, sources = model.proto.graph, dict[str, str]()
    returned = {output.name for one in all_graphs(graph) for output in one.output}
    for node in graph.node:
        if operator(node) == "Identity" and node.output[0] not in returned:
            sources[node.output[0]] = sources.get(node.input[0], node.input[0])
    for node in all_nodes(graph):
        node.input[:] = [sources.get(name, name) for name in node.input]
    for index in reversed(range(len(graph.node))):
        if graph.node[index].output[0] in sources:
            del graph.node[index]


def _stored(model: Model) -> dict[str, TensorProto]:
    return {tensor.name: tensor for tensor in model.proto.graph.initializer}


def _reads(model: Model) -> Counter[str]:
    graph = model.proto.graph
    returned = (output.name for one in all_graphs(graph) for output in one.output)
    return Counter([*returned, *(name for node in all_nodes(graph) for name in node.input)])
