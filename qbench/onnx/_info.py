"""`qbench.onnx.info`."""

import math
from collections import Counter
from typing import Any

from qbench.onnx._arguments import PathLike, as_path
from qbench_quantizers.common.errors import at
from qbench_quantizers.onnx.graph.files import Model, nbytes, read_model, type_name
from qbench_quantizers.onnx.graph.graphs import all_nodes, all_tensors, operator, opset_of
from qbench_quantizers.onnx.running.signature import Port, inputs_of, port


def info(model: PathLike) -> dict[str, Any]:
    """A file's opset, inputs, outputs, operators, and stored values by type. Side files are not read."""
    path = as_path(model, "model")
    read = read_model(path)
    with at(path):
        return describe(read)


def describe(model: Model) -> dict[str, Any]:
    proto = model.proto
    nodes = [*all_nodes(proto.graph), *(node for function in proto.functions for node in function.node)]
    types: dict[str, Counter[str]] = {}
    for tensor in all_tensors(proto):
        counts = types.setdefault(type_name(tensor.data_type), Counter())
        counts.update(tensors=1, elements=math.prod(tensor.dims), bytes=nbytes(tensor))
    return {
        "path": str(model.files[0]),
        "side_files": [str(file) for file in model.files[1:]],
        "bytes": model.file_bytes,
        "producer": f"{proto.producer_name} {proto.producer_version}".strip(),
        "ir_version": proto.ir_version,
        "opset": opset_of(proto),
        "opsets": {one.domain or "ai.onnx": one.version for one in proto.opset_import},
        "inputs": [_port(one) for one in inputs_of(proto.graph)],
        "outputs": [_port(port(one)) for one in proto.graph.output],
        "nodes": len(nodes),
        "operators": dict(Counter(map(operator, nodes)).most_common()),
        "parameters": {name: dict(one) for name, one in sorted(types.items(), key=lambda item: -item[1]["bytes"])},
    }


def _port(one: Port) -> dict[str, Any]:
    return {"name": one.name, "type": one.type, "shape": None if one.shape is None else list(one.shape)}
