"""Brings a graph to one form, and to the opset that its packed weights need, without changing what it computes."""

from onnx import GraphProto, ModelProto, helper, inliner, version_converter

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.onnx.graph.graphs import all_graphs, operator, opset_of

# From this version on, an initializer need not be an input.
_PLAIN_INITIALIZERS = 4


def normalize(model: ModelProto) -> None:
    """Afterwards every stored tensor is an initializer, and the operators that read it are in sight."""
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


def raise_opset(model: ModelProto, least: int) -> None:
    """Operators change meaning between opsets, as Softmax does at 13, so the number alone cannot be changed."""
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
