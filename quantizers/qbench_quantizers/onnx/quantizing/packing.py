"""Applies a scheme to an ONNX model, with the planner and the formats that torch models get.

Each float initializer becomes its codes and a DequantizeLinear, whose result keeps the initializer's name.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.formats import Floats, Planes, get_format
from qbench_quantizers.forms import Form
from qbench_quantizers.onnx.graph.files import Model, nbytes
from qbench_quantizers.onnx.graph.graphs import all_graphs
from qbench_quantizers.onnx.graph.rewriting import normalize, raise_opset
from qbench_quantizers.onnx.quantizing import activations
from qbench_quantizers.onnx.quantizing.codes import Codes, codes_of, opset_for
from qbench_quantizers.onnx.quantizing.storing import store
from qbench_quantizers.onnx.quantizing.weights import Weight, describe, find_weights
from qbench_quantizers.onnx.running.sessions import Feed
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.mixes import ModelFacts
from qbench_quantizers.planning.planner import make_plan
from qbench_quantizers.planning.roles import Role
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.ranges import MINMAX, estimator_maker

_CARRIED_OVER = ("role", "layer", "format", "requested", "reason")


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
    factors: Mapping[str, NDArray[np.float64]] | None = None,
    compact: bool = False,
) -> Plan:
    """Quantize the model in place, and return the plan with the sizes as stored.

    With `feeds`, activations get static ranges too. The `given` weights are already encoded, as they were before
    their channels were multiplied by any `factors`. `compact` is as for `store`.
    """
    formats = {entry.name: entry.format for entry in plan.entries if entry.format}
    raise_opset(model.proto, max(map(opset_for, formats.values())), shapes=not compact)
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
    sizes = store(model, _encoded(model, weights, formats, least, given or {}, factors or {}), compact)
    if feeds is not None:
        activations.insert(model, placement, roundings)
    inputs = dict.fromkeys(least, activations.FORMAT)
    entries = (
        replace(one, nbytes=sizes.get(one.name, one.nbytes), activations=inputs.get(one.name)) for one in plan.entries
    )
    return Plan(tuple(entries), (*plan.notices, *notices))


def _encoded(
    model: Model,
    weights: list[Weight],
    formats: dict[str, str],
    least: dict[str, Floats],
    given: Mapping[str, Planes],
    factors: Mapping[str, NDArray[np.float64]],
) -> Iterator[tuple[Weight, Codes]]:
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
        yield weight, replace(codes, factors=factors.get(weight.label)) if weight.label in given else codes


def matrix_of(values: NDArray[Any], form: Form) -> NDArray[np.float32]:
    turned = values.swapaxes(*form.swap) if form.swap else values
    return np.ascontiguousarray(turned, np.float32).reshape(form.packed_shape)
