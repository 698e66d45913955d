"""Replaces a float initializer by its codes and a DequantizeLinear, whose result keeps the initializer's name."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from qbench_quantizers.forms import Form, swapped
from qbench_quantizers.onnx.graph.files import Model, nbytes
from qbench_quantizers.onnx.graph.graphs import Names
from qbench_quantizers.onnx.graph.rewriting import drop_inputs
from qbench_quantizers.onnx.quantizing.codes import Codes
from qbench_quantizers.onnx.quantizing.weights import Weight


def matrix_of(values: NDArray[Any], form: Form) -> NDArray[np.float32]:
    turned = values.swapaxes(*form.swap) if form.swap else values
    return np.ascontiguousarray(turned, np.float32).reshape(form.packed_shape)


def store(model: Model, packed: Iterable[tuple[Weight, Form, Codes]]) -> dict[str, int]:
    """Returns the bytes that each weight now takes, by its label."""
    names, sizes = Names(model.proto.graph), {}
    for weight, form, codes in packed:
        name, graph = weight.tensor.name, weight.graph
        tensors, nodes = _replacement(model, names, weight, form, codes)
        sizes[weight.label] = sum(nbytes(tensor) for tensor in tensors if tensor.data_type != TensorProto.INT64)
        weight.tensor.CopyFrom(tensors[0])
        graph.initializer.extend(tensors[1:])
        drop_inputs(graph, {name})
        for index, node in enumerate(nodes):
            graph.node.insert(index, node)
    return sizes


def _replacement(
    model: Model, names: Names, weight: Weight, form: Form, codes: Codes
) -> tuple[list[TensorProto], list[NodeProto]]:
    name, swap = weight.tensor.name, form.swap or (0, 0)
    axis, rank = max(one % len(form.shape) for one in swap), len(form.shape)
    values, scales, zeros = codes.values, codes.scales, codes.zeros
    after: list[tuple[str, list[TensorProto], dict[str, Any]]] = []
    if codes.block and rank > 2:
        # A block runs across the other axes, which DequantizeLinear can follow only in a matrix.
        attributes = {"axis": 1, "block_size": codes.block}
        shape = np.array(swapped(form.shape, swap), np.int64)
        after.append(("Reshape", [model.tensor_of(names.new(f"{name}_shape"), shape)], {}))
        after += [("Transpose", [], {"perm": swapped(tuple(range(rank)), swap)})] * (axis > 0)
    else:
        values = values.reshape(swapped(form.shape, swap)).swapaxes(*swap)
        attributes = {"axis": axis} if scales.ndim else {}
        if codes.block:
            scales, zeros = scales.swapaxes(*swap), zeros.swapaxes(*swap)
            attributes = {"axis": 1 - axis, "block_size": codes.block}
    if weight.tensor.data_type != TensorProto.FLOAT:
        after.append(("Cast", [], {"to": weight.tensor.data_type}))  # the scales stay float32, and so exact

    operands = [
        model.tensor(names.new(f"{name}_quantized"), codes.data_type, values.shape, codes.raw(values)),
        model.tensor_of(names.new(f"{name}_scale"), scales),
    ]
    # ONNX Runtime's integer kernels want a zero point even where it is 0. They take no blocks.
    if zeros.any() or not (codes.block or codes.data_type == TensorProto.FLOAT8E4M3FN):
        operands.append(model.tensor(names.new(f"{name}_zero_point"), codes.data_type, zeros.shape, codes.raw(zeros)))

    tensors: list[TensorProto] = []
    nodes: list[NodeProto] = []
    for kind, constants, options in [("DequantizeLinear", operands, attributes), *after]:
        inputs = [*(nodes[-1].output if nodes else ()), *(tensor.name for tensor in constants)]
        output = name if len(nodes) == len(after) else names.new(f"{name}_{kind}_output")
        nodes.append(helper.make_node(kind, inputs, [output], names.new(f"{name}_{kind}"), **options))
        tensors += constants
    return tensors, nodes
