"""Static 8-bit activations: where pairs of QuantizeLinear and DequantizeLinear go, and with what ranges."""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.files import writing
from qbench_quantizers.formats import Floats
from qbench_quantizers.onnx.graph.files import Model
from qbench_quantizers.onnx.graph.graphs import Names, integer, operator
from qbench_quantizers.onnx.quantizing.weights import CONVOLUTIONS, Weight
from qbench_quantizers.onnx.running.sessions import Feed, RuntimeRefusal, Session
from qbench_quantizers.ranges import Estimator, estimated_range

FORMAT = "int8:symmetric=false,static=true"

_PRODUCTS = (*CONVOLUTIONS, "MatMul", "Gemm")
_CLAMPS = ("Relu", "Clip")
# Between convolutions these run on codes too. The first kind needs its own range, and the second keeps its input's.
_RESCALING = ("Add", "Concat", "AveragePool", "GlobalAveragePool")
_MOVING = ("MaxPool", "Flatten", "Reshape")
# A runtime adds a bias to an int32 sum, in steps of the input's scale times the weight's.
_MOST_BIAS_STEPS = 2.0**30

Rounding = tuple[np.float32, np.uint8]  # the scale and the zero point


@dataclass
class Placement:
    layers: list[tuple[NodeProto, Weight]] = field(default_factory=list)  # those that get quantized inputs
    ranges: dict[str, str] = field(default_factory=dict)  # each tensor that is rounded, and whose range it takes
    # Every node reads these rounded. The other tensors stay float for all but `layers`, as a residual stream should.
    everywhere: set[str] = field(default_factory=set)


def place(model: Model, packed: Iterable[Weight]) -> Placement:
    """Choose the tensors to quantize. Only the main graph counts: a runtime does not show values in subgraphs."""
    graph, placement = model.proto.graph, Placement()
    nodes, stored = list(graph.node), {tensor.name for tensor in graph.initializer}
    weight_of = {
        use.node.output[0]: weight
        for weight in packed
        for use in weight.uses
        if use.node and use.operand == 1 and _takes_codes(use.node, weight) and use.node.input[0] not in stored
    }
    readers: dict[str, list[NodeProto]] = defaultdict(list)
    for node in nodes:
        for name in node.input:
            readers[name].append(node)
    returned = {output.name for output in graph.output}

    def round_result(node: NodeProto, same_as: str | None = None) -> None:
        name = node.output[0]
        # A range that ends where the clamp does wastes no codes, and lets the runtime drop the clamp.
        if not same_as and name not in returned and len(readers[name]) == 1 and operator(readers[name][0]) in _CLAMPS:
            name = readers[name][0].output[0]
        if name not in returned:
            placement.ranges[name] = same_as or name
            placement.everywhere.add(name)

    for node in nodes:
        kind = operator(node)
        if kind in _PRODUCTS and node.output[0] in weight_of:
            placement.layers.append((node, weight_of[node.output[0]]))
            placement.ranges.setdefault(node.input[0], node.input[0])
            if kind == "Conv":
                round_result(node)
        elif kind in _RESCALING and placement.everywhere.issuperset(node.input):
            round_result(node)
        elif kind in _MOVING and node.input[0] in placement.everywhere:
            round_result(node, placement.ranges[node.input[0]])
    return placement


def calibrate(
    model: Model, placement: Placement, feeds: Iterable[Feed], make: Callable[[], Estimator]
) -> dict[str, Rounding]:
    """Runs the float model. Returns how each tensor of `placement.ranges` is rounded."""
    estimators = {name: make() for name in placement.ranges.values()}
    observed, seen = model.copy(), set()
    given = {value.name for value in observed.proto.graph.input}
    wanted = [name for name in estimators if name not in given]
    returned = {output.name for output in observed.proto.graph.output}
    observed.proto.graph.output.extend(ValueInfoProto(name=name) for name in wanted if name not in returned)
    with tempfile.TemporaryDirectory() as folder:
        with writing(path := Path(folder, "observed.onnx")):
            observed.save(path)
        try:
            session = Session(path)
            for feed in feeds:
                values = feed | (session.run(feed, wanted) if wanted else {})
                for name, estimator in estimators.items():
                    if (row := _real_values(name, values[name], feed.get("attention_mask"))).size:
                        estimator.observe(row)
                        seen.add(name)
        except RuntimeRefusal as error:
            raise QbenchError(f"ONNX Runtime cannot run the model on the calibration data: {error}.") from None
    if unseen := next((name for name in estimators if name not in seen), None):
        raise QbenchError(f'"{unseen}" is empty or masked in every calibration sample. Give samples that reach it.')
    roundings = {name: _rounding(*estimated_range(one, FORMAT, 1)) for name, one in estimators.items()}
    return {name: roundings[source] for name, source in placement.ranges.items()}


def least_scales(model: Model, placement: Placement, roundings: dict[str, Rounding]) -> dict[str, Floats]:
    """Return each weight's least scales at which its bias fits an int32. Dead channels would have smaller ones."""
    stored = {tensor.name: tensor for tensor in model.proto.graph.initializer}
    for node in model.proto.graph.node:
        if operator(node) == "Identity" and node.input[0] in stored:
            stored[node.output[0]] = stored[node.input[0]]
    least: dict[str, Floats] = {}
    for node, weight in placement.layers:
        rows = weight.form.packed_shape[0]
        bias = np.zeros(rows, np.float32)
        if len(node.input) > 2 and node.input[2] in stored:
            sizes = np.abs(model.array(stored[node.input[2]])).reshape(-1)
            bias += sizes if sizes.size == rows else sizes.max()
        # The second term keeps the product of the two scales a normal number.
        needed = (bias / _MOST_BIAS_STEPS + 1e-30) / roundings[node.input[0]][0]
        least[weight.label] = np.maximum(least.get(weight.label, 0), needed).astype(np.float32)
    return least


def unsaturated_scales(matrix: Floats, weight: Weight) -> Floats:
    """The least scale of each row at which signed bytes give the same sums on every x86 CPU.

    Without VNNI, two neighbouring products of an input byte and a weight are added in 16 bits, which clips unless the
    two weights add up to 128 or less. Rounding may add two. A convolution's neighbours are input channels.
    """
    width = weight.shape[1] if "Conv" in weight.operators else matrix.shape[1]
    ordered = matrix.reshape(len(matrix), width, -1).swapaxes(1, 2).reshape(matrix.shape)
    pairs = ordered[:, 1:] + ordered[:, :-1] if width % 2 else ordered[:, 1::2] + ordered[:, ::2]
    is_depthwise = width == 1 and any(use.node and integer(use.node, "group") > 1 for use in weight.uses)
    return np.asarray(np.abs(pairs).max(1, initial=0) / 126 * (not is_depthwise), np.float32)


def insert(model: Model, placement: Placement, roundings: dict[str, Rounding]) -> None:
    """Insert each QuantizeLinear and DequantizeLinear pair just before the first node that reads it."""
    graph, names = model.proto.graph, Names(model.proto.graph)
    layers, rounded, ordered = {node.output[0] for node, _ in placement.layers}, {}, []
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name in placement.everywhere or (index == 0 and node.output[0] in layers):
                if name not in rounded:
                    ordered += _pair(model, names, name, roundings[name])
                    rounded[name] = ordered[-1].output[0]
                node.input[index] = rounded[name]
        ordered.append(node)
    del graph.node[:]
    graph.node.extend(ordered)


def _takes_codes(node: NodeProto, weight: Weight) -> bool:
    if operator(node) not in _PRODUCTS or weight.tensor.data_type != TensorProto.FLOAT:
        return False
    # An integer kernel takes one scale for each output, so the weight's axis must be this node's.
    own = next(use.axis for use in weight.uses if use.node is node and use.operand == 1)
    return own == weight.axis and (operator(node) in CONVOLUTIONS or len(weight.shape) == 2)


def _real_values(name: str, values: NDArray[Any], mask: NDArray[Any] | None) -> Floats:
    """Return the values as [1, n], without the positions that are padding."""
    if values.dtype != np.float32:
        raise QbenchError(f'"{name}" is {values.dtype}, and only float32 activations are quantized. Export in float32.')
    if mask is not None and mask.ndim == 2 and not mask.all():
        if values.ndim > 2 and values.shape[:2] == mask.shape:
            values = values[mask != 0]
        elif values.ndim == 2 and len(values) == mask.size:
            values = values[mask.reshape(-1) != 0]
    if not np.isfinite(values).all():
        raise QbenchError(f'"{name}" holds NaN or Inf on the calibration data. Check the samples and the float model.')
    return values.reshape(1, -1)


def _rounding(low: Floats, high: Floats) -> Rounding:
    bottom, top = min(float(low[0]), 0.0), max(float(high[0]), 0.0)
    scale = np.float32((top - bottom) / 255)
    if scale < np.finfo(np.float32).tiny:
        return np.float32(1), np.uint8(0)
    return scale, np.uint8(np.clip(np.rint(-bottom / scale), 0, 255))


def _pair(model: Model, names: Names, name: str, rounding: Rounding) -> list[NodeProto]:
    scale, zero = names.new(f"{name}_scale"), names.new(f"{name}_zero_point")
    model.proto.graph.initializer.extend(map(model.tensor_of, (scale, zero), map(np.asarray, rounding)))
    codes, rounded = names.new(f"{name}_codes"), names.new(f"{name}_rounded")
    return [
        helper.make_node(kind, [source, scale, zero], [result], names.new(f"{name}_{kind}"))
        for kind, source, result in (("QuantizeLinear", name, codes), ("DequantizeLinear", codes, rounded))
    ]
