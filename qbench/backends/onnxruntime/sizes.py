"""The bytes of a torch model's ONNX export: those that a choice of formats will take, and those that a file has."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from qbench.backends.onnxruntime.errors import squared_errors
from qbench.backends.onnxruntime.files import examples, note_checkpoint, weighed
from qbench.backends.onnxruntime.tracing import traced
from qbench.backends.torch.loading.modules import WorkloadModule
from qbench.protocols.inputs import LoadOptions
from qbench.store.measurement_result import MeasurementResult
from qbench.workloads import Workload
from qbench.workloads.registry import get_workload
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.onnx.graph.files import Model, bytes_in_file, nbytes, read_model
from qbench_quantizers.onnx.graph.graphs import all_graphs
from qbench_quantizers.onnx.graph.rewriting import fold_norms, folded_bias, normalize, raise_opset
from qbench_quantizers.onnx.quantizing import packing
from qbench_quantizers.onnx.quantizing.codes import any_codes, opset_for
from qbench_quantizers.onnx.quantizing.storing import growth
from qbench_quantizers.onnx.quantizing.weights import Weight, describe, find_weights
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import KEEP

_PART = re.compile(r"(.*)_(quantized|scale|zero_point|factors)(?:_\d+)?")
_LENGTH_BYTES = 4  # by which the number that says how long the graph is can grow


class FileSizes(NamedTuple):
    """An export takes `rest` and one size of each weight. That is a few bytes too much at most."""

    rest: int
    # By the name in torch, then by format or KEEP: rounded to nearest, and with a method's codes.
    weights: dict[str, dict[str, tuple[int, int]]]


def predict(model: WorkloadModule, workload: Workload, formats: Mapping[str, Sequence[str]]) -> FileSizes:
    """Returns the sizes of the parameters in their `formats`, leaving out those that the graph takes as no weight."""
    names = {alias: one.name for one in plan_model(model.module, None).entries for alias in (one.name, *one.aliases)}
    with traced(model, model.module, examples(workload, model)) as graph:
        factors, whole = fold_norms(graph), 0
        for opset in sorted({opset_for(name) for own in formats.values() for name in own}):
            raise_opset((raised := graph.copy()).proto, opset, shapes=False)
            whole = max(whole, _saved_bytes(raised))
        weights, found = find_weights(raised.proto.graph), dict[str, dict[str, tuple[int, int]]]()
        for weight, described in zip(weights, describe(weights), strict=True):
            if (name := names.get(weight.label, "")) not in formats or described.obstacle:
                continue
            own = found.setdefault(name, {})  # a tied parameter may be two initializers
            for format in (KEEP, *formats[name]):
                plain, coded = _sizes(weight, format, factors.get(weight.label))
                before = own.get(format, (0, 0))
                own[format] = before[0] + plain, before[1] + coded
    return FileSizes(whole - sum(own[KEEP][0] for own in found.values()), found)


def _sizes(weight: Weight, format: str, factors: NDArray[np.float64] | None) -> tuple[int, int]:
    """A method's codes are chosen before a batch norm is folded in, whose `factors` are then stored beside them."""
    floats = bytes_in_file(weight.tensor)
    if format == KEEP:
        return floats, floats
    codes = any_codes(format, *weight.form.packed_shape)
    plain = floats + growth(weight, codes, compact=True)
    return plain, plain if factors is None else floats + growth(weight, replace(codes, factors=factors), compact=True)


def _saved_bytes(model: Model) -> int:
    bare = model.copy().proto
    del bare.graph.initializer[:]
    return int(bare.ByteSize()) + sum(map(bytes_in_file, model.proto.graph.initializer)) + _LENGTH_BYTES


def weigh_export(options: LoadOptions, file: Path) -> MeasurementResult:
    """The size and error of a file that was exported from the model, which its tensors' names must show."""
    workload, written = get_workload(str(options.ref.workload)), read_model(file)
    model = WorkloadModule(options, workload)
    normalize(written.proto)
    stored = {one.name: one for graph in all_graphs(written.proto.graph) for one in graph.initializer}
    parts: dict[str, list[tuple[str, TensorProto]]] = {}
    for name, tensor in stored.items():
        if part := _PART.fullmatch(name):
            parts.setdefault(part[1], []).append((part[2], tensor))
    with traced(model, model.module, examples(workload, model)) as graph:
        unfolded = graph.copy()
        apart = [name for name in parts if folded_bias(name) not in stored]  # they keep their batch norm, or have none
        errors = squared_errors(unfolded, written, fold_norms(graph, keep=apart))
        floats = packing.plan_like(graph, planned := plan_model(model.module, None))
    entries, matrices = [], {one.name for one in planned.entries if len(one.shape) > 1}
    for entry in floats.entries:
        if entry.name in errors and entry.name in parts:
            codes = [tensor for kind, tensor in parts[entry.name] if kind == "quantized"]
            is_float = codes[0].data_type == TensorProto.FLOAT8E4M3FN
            format = "fp8" if is_float else f"{round(8 * sum(map(nbytes, codes)) / entry.numel)}-bit integers"
            size = sum(nbytes(tensor) for _, tensor in parts[entry.name])
            entry = replace(entry, format=format, requested=format, nbytes=size, reason="the file's")
        elif entry.name in matrices and tuple(stored.get(entry.name, TensorProto()).dims) != entry.shape:
            raise QbenchError(
                f"{file.name} holds no {entry.name} of this model's shape, so qbench did not export it from this "
                "model. To score another ONNX file, make it one of the suite's `models`."
            )
        else:
            entry = replace(entry, reason="float in the file")
        entries.append(entry)
    measurement = weighed(Plan(tuple(entries)), errors, None, floats, written.file_bytes)
    assert measurement.weights is not None
    note_checkpoint(measurement.weights, model, model.module)
    return measurement
