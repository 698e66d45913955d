"""Applies a scheme to an ONNX model, with the planner and the formats that torch models get.

Each float initializer becomes its codes and a DequantizeLinear, whose result keeps the initializer's name.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper

from qbench_kernels.layouts import Layout
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.formats import Floats, Planes, get_format
from qbench_quantizers.formats.base import ONNX
from qbench_quantizers.formats.registry import export_format
from qbench_quantizers.forms import Form, swapped
from qbench_quantizers.onnx.graph.files import Model, nbytes
from qbench_quantizers.onnx.graph.graphs import Names, all_graphs
from qbench_quantizers.onnx.graph.rewriting import drop_inputs, normalize, raise_opset
from qbench_quantizers.onnx.quantizing import activations
from qbench_quantizers.onnx.quantizing.weights import Weight, describe, find_weights
from qbench_quantizers.onnx.running.sessions import Feed
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.mixes import ModelFacts
from qbench_quantizers.planning.planner import make_plan
from qbench_quantizers.planning.roles import Role
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.ranges import MINMAX, estimator_maker

_PER_AXIS, _FLOAT8, _BLOCKS_AND_NIBBLES = 13, 19, 21

_CARRIED_OVER = ("role", "layer", "format", "requested", "reason")


@dataclass(frozen=True)
class Codes:
    data_type: int
    values: NDArray[Any]  # [rows, cols], a byte each
    scales: Floats  # [], [rows] or [rows, blocks]
    zeros: NDArray[Any]  # as `scales`, in the type of `values`

    @property
    def block(self) -> int:
        """The number of weights that share a scale, or 0 if a row has only one."""
        return int(self.values.shape[1] // self.scales.shape[1]) if self.scales.ndim == 2 else 0

    def raw(self, values: NDArray[Any]) -> bytes:
        """Return the bytes to store. Two 4-bit codes share a byte, the first in its low half, with no row padding."""
        if self.data_type not in (TensorProto.INT4, TensorProto.UINT4):
            return values.tobytes()
        flat = values.reshape(-1).view(np.uint8) & 15
        flat = np.pad(flat, (0, flat.size % 2))
        return bytes((flat[::2] | flat[1::2] << 4).tobytes())

    def for_integer_kernels(self, least: Floats, matrix: Floats, kernel: int) -> "Codes":
        """Rounds `matrix` again. `least` is [rows], and each `kernel` columns are one input channel's.

        Blocks and floats are left alone.
        """
        if self.block or self.data_type == TensorProto.FLOAT8E4M3FN:
            return self
        scales = np.asarray(np.maximum(self.scales, least if self.scales.ndim else least.max()), np.float32)
        exact = (matrix / scales.reshape(-1, 1)).reshape(len(matrix), -1, kernel)
        # Neighbouring pixels are alike, and channels share a mean, so what reaches an output is mostly sums of errors.
        kernels = _adding_up_to(np.rint(exact.sum((1, 2))), exact.sum(2))
        codes = _adding_up_to(kernels, exact).reshape(matrix.shape) + self.zeros.reshape(-1, 1)
        codes = codes.clip(min(self.values.min(), self.zeros.min()), max(self.values.max(), self.zeros.max()))
        return replace(self, values=codes.astype(self.values.dtype), scales=scales)


def _adding_up_to(totals: Floats, exact: Floats) -> Floats:
    """Round to integers with those sums along the last axis. The closest calls are the ones rounded the other way."""
    codes = np.rint(exact)
    excess = (codes.sum(-1) - totals)[..., None]
    places = np.argsort(np.argsort(np.sign(excess) * (exact - codes)))
    return np.asarray(codes - np.sign(excess) * (places < np.abs(excess)))


def opset_for(format_name: str) -> int:
    """Return the least opset that can hold the format, or raise if none can."""
    layout = _layout(format_name)
    if layout.family.startswith("fp8"):
        return _FLOAT8
    return _BLOCKS_AND_NIBBLES if layout.integers.bits <= 4 or layout.integers.grouped else _PER_AXIS


def codes_of(format_name: str, planes: Planes, cols: int) -> Codes:
    """Unpack a format's planes. Integers of other widths are held in the next of 4 and 8 bits."""
    layout = _layout(format_name)
    shape = () if layout.has_matrix_scale else (-1,)
    if layout.family.startswith("fp8"):
        scales = _view(planes["scales"], np.float32).reshape(shape)
        return Codes(TensorProto.FLOAT8E4M3FN, planes["data"], scales, np.zeros_like(scales, np.uint8))
    spec, values = layout.integers, _unpack(planes["data"], layout.integers.bits, cols)
    if spec.grouped:
        scales = _view(planes["scales"], np.float16).astype(np.float32)
        zeros = np.zeros_like(scales) if spec.symmetric else _unpack(planes["zeros"], spec.bits, scales.shape[1])
    else:
        stored = _view(planes["scales"], np.float32)
        scales = stored[..., 0].reshape(shape)
        zeros = np.zeros_like(scales) if spec.symmetric else stored[..., 1].reshape(shape)
    if not spec.symmetric:
        return Codes(TensorProto.UINT4 if spec.bits <= 4 else TensorProto.UINT8, values, scales, zeros.astype(np.uint8))
    values = (values if layout.kind == "int8" else values - np.uint8(1 << spec.bits - 1)).view(np.int8)
    return Codes(TensorProto.INT4 if spec.bits <= 4 else TensorProto.INT8, values, scales, zeros.astype(np.int8))


def _layout(format_name: str) -> Layout:
    """ONNX export reads planes without torch, so a format needs the layout of the one that it names, or names none."""
    format = get_format(format_name)
    stored = export_format(format, ONNX) if hasattr(format, "exports") else format
    layout = format.layout if stored and stored.layout == format.layout else None
    if layout and layout.kind in ("fp8", "fp8_tensor"):
        return layout
    if layout and layout.family in ("int8", "int4", "intn") and layout.band is None:
        return layout
    raise QbenchError(
        f"ONNX Runtime has no DequantizeLinear for {format_name}. Use integers with a scale for each tensor, channel "
        "or block, or fp8 with one for each tensor or channel."
    )


def _view(plane: NDArray[np.uint8], dtype: type) -> NDArray[Any]:
    return np.ascontiguousarray(plane).view(dtype)


def _unpack(stream: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    if bits == 8:
        return stream
    if bits == 4:
        return np.stack([stream & 15, stream >> 4], -1).reshape(len(stream), -1)[:, :count]
    each = np.unpackbits(stream, axis=1, count=count * bits, bitorder="little").reshape(len(stream), count, bits)
    return np.packbits(each, axis=2, bitorder="little")[..., 0]


def plan_model(model: Model, scheme: Scheme | None, min_elements: int = 0) -> Plan:
    """Normalize the model, and plan its weights. The sizes are the formats' own until `pack` has run."""
    normalize(model.proto)
    weights = find_weights(model.proto.graph)
    parameters = describe(weights, min_elements)
    if scheme and all(one.obstacle for one in parameters):
        largest = sorted(parameters, key=lambda one: -one.numel)[:3]
        causes = ", ".join(f'"{one.name}" ({one.obstacle})' for one in largest)
        raise QbenchError(
            f"there is nothing to quantize: {f'its largest tensors are {causes}' if causes else 'it has no weights'}. "
            "Name a float model with a Conv, MatMul or Gemm."
        )
    if scheme and not any(one.role == Role.EMBEDDING for one in parameters):
        scheme = replace(scheme, head=None)
    plan = make_plan(parameters, ModelFacts("onnx", 0), scheme and replace(scheme, activations=None))
    entries = [
        replace(entry, aliases=(), nbytes=entry.nbytes if entry.format else nbytes(weight.tensor))
        for weight, entry in zip(weights, plan.entries, strict=True)
    ]
    for entry in entries:
        if entry.format:
            opset_for(entry.format)
    sparse = sum(len(graph.sparse_initializer) for graph in all_graphs(model.proto.graph))
    return Plan(tuple(entries), (*plan.notices, *[f"{sparse} sparse tensors are left as they are"] * bool(sparse)))


def plan_like(model: Model, planned: Plan) -> Plan:
    """The plan of a torch model, carried over to its export by the parameters' names."""
    by_name = {name: entry for entry in planned.entries for name in (entry.name, *entry.aliases)}
    entries, found = [], set()
    parameters = describe(find_weights(model.proto.graph))
    for entry, parameter in zip(plan_model(model, None).entries, parameters, strict=True):
        if (twin := by_name.get(entry.name)) is None:
            entry = replace(entry, reason=parameter.obstacle or "no parameter in torch")
        elif twin.format and parameter.obstacle:
            entry = replace(entry, role=twin.role, layer=twin.layer, reason=parameter.obstacle)
        else:
            entry = replace(entry, **{key: getattr(twin, key) for key in _CARRIED_OVER})
            found.add(twin.name)
        entries.append(entry)
    missed = [entry.name for entry in planned.entries if entry.format and entry.name not in found]
    if missed and not any(entry.format for entry in entries):
        raise QbenchError(f"no operator of its ONNX export takes a packed weight as such, as with {missed[0]}.")
    notice = (
        f"{len(missed)} weights that torch would pack are float or absent in ONNX, such as {min(missed, default='')}"
    )
    return Plan(tuple(entries), (*planned.notices, *[notice] * bool(missed)))


def pack(
    model: Model,
    plan: Plan,
    feeds: Iterable[Feed] | None = None,
    ranges: str | None = None,
    given: Mapping[str, Planes] | None = None,
) -> Plan:
    """Quantize the model in place, and return the plan with the sizes as stored.

    With `feeds`, activations get static ranges too. The `given` weights are already encoded.
    """
    formats = {entry.name: entry.format for entry in plan.entries if entry.format}
    raise_opset(model.proto, max(map(opset_for, formats.values())))
    weights = [weight for weight in find_weights(model.proto.graph) if weight.label in formats]
    if lost := formats.keys() - {weight.label for weight in weights}:
        raise QbenchError(f'converting its opset lost "{min(lost)}". Export the model at a later opset.')
    least: dict[str, Floats] = {}
    notices = []
    if overridable := sum(value.name in formats for value in model.proto.graph.input):
        notices.append(f"{overridable} of the packed weights were also optional inputs, and can no longer be fed")
    if feeds is not None:
        placement = activations.place(model, weights)
        if not placement.layers:
            raise QbenchError(
                "no float32 Conv, MatMul or Gemm of the main graph has a packed weight, so no activation can be "
                "quantized. Leave out the calibration."
            )
        roundings = activations.calibrate(model, placement, feeds, estimator_maker(ranges or MINMAX))
        least = activations.least_scales(model, placement, roundings)
        if missed := [one.label for one in weights if one.label not in least and one.operators != ["Gather"]]:
            notices.append(f"{len(missed)} of the packed weights get float inputs, such as {missed[0]}")
    sizes = store(model, _encoded(model, weights, formats, least, given or {}))
    if feeds is not None:
        activations.insert(model, placement, roundings)
    inputs = dict.fromkeys(least, activations.FORMAT)
    entries = (
        replace(one, nbytes=sizes.get(one.name, one.nbytes), activations=inputs.get(one.name)) for one in plan.entries
    )
    return Plan(tuple(entries), (*plan.notices, *notices))


def _encoded(
    model: Model, weights: list[Weight], formats: dict[str, str], least: dict[str, Floats], given: Mapping[str, Planes]
) -> Iterator[tuple[Weight, Form, Codes]]:
    for weight in weights:
        name, form = formats[weight.label], weight.form
        matrix = matrix_of(model.array(weight.tensor), form)
        with at(f'tensor "{weight.label}"'):
            planes = given.get(weight.label) or get_format(name).encode(matrix)
        codes = codes_of(name, planes, form.packed_shape[1])
        if (scales := least.get(weight.label)) is not None:
            is_bytes = codes.data_type == TensorProto.UINT8
            if is_bytes and "Conv" in weight.operators and codes.zeros.ndim == 1 and np.ptp(codes.zeros):
                raise QbenchError(
                    f'tensor "{weight.label}": ONNX Runtime\'s integer convolution takes no zero point for each '
                    "channel. With static activations, use symmetric weights, or one scale for the tensor."
                )
            if codes.data_type == TensorProto.INT8 and weight.label not in given:
                scales = np.maximum(scales, activations.unsaturated_scales(matrix, weight))
            if weight.label not in given or (not codes.block and (scales > codes.scales).any()):
                codes = codes.for_integer_kernels(scales, matrix, math.prod(weight.shape[2:]))
        yield weight, form, codes


def matrix_of(values: NDArray[Any], form: Form) -> NDArray[np.float32]:
    turned = values.swapaxes(*form.swap) if form.swap else values
    return np.ascontiguousarray(turned, np.float32).reshape(form.packed_shape)


def store(model: Model, packed: Iterable[tuple[Weight, Form, Codes]]) -> dict[str, int]:
    """Replace the weights in the graph, and return the bytes that each now takes, by its label."""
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
