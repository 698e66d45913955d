"""Makes the ONNX file of a cell, from a torch model or from a float file, and weighs it."""

import copy
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from qbench.backends.onnxruntime.errors import squared_errors
from qbench.backends.onnxruntime.tracing import traced
from qbench.backends.torch.loading import dtypes
from qbench.backends.torch.loading.modules import WorkloadModule, processor_for
from qbench.backends.torch.weights import Errors, plan_rows
from qbench.protocols.inputs import LoadOptions
from qbench.store.measurement_result import MeasurementResult, Weights
from qbench.store.results import ONNX_RUNTIME
from qbench.workloads import Feed, Workload
from qbench.workloads.items.classes import Classes, classes_in
from qbench.workloads.items.model import CalibrationFeeds
from qbench.workloads.items.passes import dummy_inputs
from qbench.workloads.items.processors import ModelProcessor
from qbench.workloads.registry import get_workload
from qbench_quantizers.checkpoint.files import read_table
from qbench_quantizers.common.atomic import atomic_output
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.formats import Planes
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.onnx.graph.files import Model, read_model
from qbench_quantizers.onnx.graph.graphs import operator
from qbench_quantizers.onnx.graph.rewriting import fold_norms, normalize
from qbench_quantizers.onnx.quantizing import packing
from qbench_quantizers.onnx.quantizing.codes import opset_for
from qbench_quantizers.onnx.running.signature import Port, inputs_of, table_rows
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import Scheme

# Folding a batch norm in and out again rounds to float32, which leaves this share of a weight's square at most.
_FOLDING_ERROR = 1e-12
_UNSIGNED = (
    "In ONNX Runtime, static activations have a zero point, convolutions' results are rounded too, and weights are "
    "rounded for its integer kernels. So the figures differ from the same scheme's in torch."
)


class Unfolded(NamedTuple):
    """A graph with the checkpoint's own weights, and what folding batch norms multiplied their channels by."""

    model: Model
    factors: Mapping[str, NDArray[np.float64]]


def describe_file(options: LoadOptions, workload: Workload, file: Path) -> tuple[list[Port], ModelProcessor, Classes]:
    """The file's inputs, and the processor and classes of the model that it is or was made from."""
    graph = read_model(file).proto.graph
    if not (ports := inputs_of(graph)):
        raise QbenchError("its graph has no input.")
    if options.ref.file is None:
        model = WorkloadModule(options, workload, weights=False)
        return ports, model.processor, model.classes
    card = (options.processor or options.folder) / "config.json"
    classes = classes_in(read_table(card) if card.is_file() and workload.output == "logits" else {}, are_logits=False)
    if any(operator(node) == "Sigmoid" and graph.output[0].name in node.output for node in graph.node):
        classes = classes._replace(multi_label=True)
    return ports, processor_for(options, ports=ports, vocabulary=table_rows(graph, ports[0].name)), classes


def fixed_batch(ports: list[Port]) -> int | None:
    """The only batch size that the inputs take, if there is one."""
    return next((port.shape[0] for port in ports if port.shape and isinstance(port.shape[0], int)), None)


def for_ports(feed: Feed, ports: list[Port]) -> Feed:
    """The feed with the names and types of an ONNX graph's inputs."""
    first, found = next(iter(feed.values())), {}
    for index, port in enumerate(ports):
        values = feed.get(port.name)
        if values is None and port.name == "token_type_ids":
            values = np.zeros_like(first)
        elif values is None and port.name == "position_ids":
            values = np.broadcast_to(np.arange(first.shape[1]), first.shape)
        elif values is None and index:
            raise QbenchError(f'its input "{port.name}" is none of {", ".join(feed)}. Rename it, or check `workload`.')
        found[port.name] = np.ascontiguousarray(first if values is None else values, port.dtype)
    return found


def weigh_original(file: Path) -> MeasurementResult:
    plan = packing.plan_model(model := read_model(file), None)
    return weighed(plan, {}, 0.0, plan, model.file_bytes)


def plan_in_torch(module: torch.nn.Module, scheme: Scheme) -> Plan:
    """Refuses what ONNX cannot hold. Rules match the parameters' names, as they do when torch runs the scheme."""
    plan = plan_model(module, _weights_of(scheme))
    for entry in (one for one in plan.entries if one.format):
        with at(entry.name):
            opset_for(str(entry.format))
    return plan


def write_cell(options: LoadOptions, scheme: Scheme | None, path: Path) -> MeasurementResult:
    """Writes the model under a scheme, or with none its float export, and returns its size and error."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return write_file(options, get_workload(str(options.ref.workload)), scheme, path)


def write_file(options: LoadOptions, workload: Workload, scheme: Scheme | None, path: Path) -> MeasurementResult:
    if options.ref.file is not None:
        assert scheme is not None
        original = read_model(options.file)
        ports, processor, _ = describe_file(options, workload, options.file)
        feeds = CalibrationFeeds(options, workload, processor, fixed_batch(ports)) if scheme.takes_calibration else None
        return _write(original, packing.plan_model(original, scheme), scheme, feeds, path, lambda feed: feed)
    model = WorkloadModule(options._replace(device="cpu"), workload)
    feeds = CalibrationFeeds(options, workload, model.processor) if scheme and scheme.takes_calibration else None
    planned = plan_in_torch(model.module, scheme) if scheme else Plan(())
    module, given, errors, started = model.module, dict[str, Planes](), Errors(), time.perf_counter()
    if scheme and scheme.method:
        module, given = _with_method(model, scheme, feeds, errors)
    seconds = time.perf_counter() - started - errors.seconds
    with traced(model, module, examples(workload, model)) as original:
        # Integer kernels need positive scales, so there a method's codes keep their norm apart.
        unfolded = Unfolded(original.copy(), fold_norms(original, keep=given if scheme and scheme.activations else ()))
        plan = packing.plan_like(original, planned)
        measurement = _write(original, plan, scheme, feeds, path, model.taken, given, errors.sums, unfolded)
    weights = measurement.weights
    assert weights is not None
    weights.quantize_seconds = seconds + (weights.quantize_seconds or 0)
    weights.head = planned.head_format or weights.dtype
    note_checkpoint(weights, model, module)
    return measurement


def note_checkpoint(weights: Weights, model: WorkloadModule, floats: torch.nn.Module) -> None:
    """Records the type and the size of the checkpoint. `floats` has its parameters, none of them packed."""
    if model.stored_dtype is not None:
        weights.checkpoint_dtype = dtype_name(model.stored_dtype)
        weights.float_dtype = dtypes.kept_dtype(model.module)
        weights.checkpoint_format = dtypes.checkpoint_format(model.module)
        count = sum(one.numel() for one in floats.parameters())
        weights.checkpoint_bytes = dtypes.checkpoint_bytes(model.module, count, model.stored_dtype)


def _write(
    original: Model,
    plan: Plan,
    scheme: Scheme | None,
    feeds: CalibrationFeeds | None,
    path: Path,
    named: Callable[[Feed], Feed],
    given: Mapping[str, Planes] | None = None,
    known_errors: Mapping[str, dict[str, float]] | None = None,
    unfolded: Unfolded | None = None,
) -> MeasurementResult:
    floats, packed, ports = packing.plan_model(original, None), original.copy(), inputs_of(original.proto.graph)
    inputs: Iterable[Feed] | None = None
    if feeds is not None and scheme and scheme.activations:
        inputs = (for_ports(named(feed), ports) for feed in feeds)
    started, (source, factors) = time.perf_counter(), unfolded or (original, {})
    if scheme is not None:
        is_compact = unfolded is not None and inputs is None
        plan = packing.pack(packed, plan, inputs, scheme.ranges, given, factors, is_compact)
    seconds = time.perf_counter() - started
    with atomic_output(path) as draft:
        packed.save(draft)
        normalize((written := read_model(draft)).proto)
        file_bytes = written.file_bytes
        errors = squared_errors(source, written, factors)
        moved = (name for name, one in errors.items() if one["squared_error"] > _FOLDING_ERROR * one["squared_weight"])
        if off := next((name for name in moved if name in (given or ())), None):
            raise QbenchError(
                f"{off}: ONNX would hold other values than the method chose. Remove `method` or `activations`."
            )
    errors = {name: (known_errors or {}).get(name, one) for name, one in errors.items()}
    measurement = weighed(plan, errors, seconds, floats, file_bytes)
    if feeds is not None:
        measurement.protocol = feeds.protocol
        measurement.notices += [*feeds.notices, *[_UNSIGNED] * (inputs is not None)]
    return measurement


def weighed(
    plan: Plan, errors: Mapping[str, dict[str, float]], seconds: float | None, floats: Plan, file_bytes: int
) -> MeasurementResult:
    dtype = max(floats.entries, key=lambda entry: entry.numel).dtype
    weights = Weights(
        plan=plan_rows(plan, errors),
        quantize_seconds=seconds,
        file_bytes=file_bytes,
        dtype=dtype,
        checkpoint_dtype=dtype,
        checkpoint_bytes=floats.nbytes,
        head=next((entry.format for entry in plan.entries if entry.role == "embedding"), None) or dtype,
        activations=next((entry.activations for entry in plan.entries if entry.activations), None),
        kernels={entry.format: ONNX_RUNTIME for entry in plan.entries if entry.format},
    )
    return MeasurementResult(weights=weights, notices=list(plan.notices))


def _weights_of(scheme: Scheme) -> Scheme:
    return replace(scheme, runtime=None, activations=None, ranges=None)


def _with_method(
    model: WorkloadModule, scheme: Scheme, feeds: CalibrationFeeds | None, errors: Errors
) -> tuple[torch.nn.Module, dict[str, Planes]]:
    """A float module with the values that the method chose, and their codes by every name that they have."""
    twin, given = copy.deepcopy(model.module), dict[str, Planes]()
    inputs = [model.arguments(feed) for feed in feeds] if feeds and scheme.needs_calibration else None
    plan = quantize(model.module, _weights_of(scheme), calibration=inputs, observe=errors.add_packed)
    twin.load_state_dict(model.module.state_dict(), strict=False)  # a method may fold its scales into a norm
    for entry in (one for one in plan.entries if one.format):
        site = parameter_ref(model.module, entry)
        weight = site.installed()
        assert weight is not None
        if weight.transform is not None:
            raise QbenchError(
                f"{entry.name}: the method transforms its input as the model runs, which an export cannot. "
                'Use gptq, or an option such as "awq:fold=only".'
            )
        twin.get_parameter(entry.name).data = site.form.restore(weight.tensor().decode(torch.float32))
        planes = {name: plane.numpy() for name, plane in weight.tensor().planes.items()}
        given |= dict.fromkeys((entry.name, *entry.aliases), planes)
        errors.sums |= dict.fromkeys(entry.aliases, errors.sums[entry.name])
    return twin, given


def examples(workload: Workload, model: WorkloadModule) -> list[Feed]:
    """The feeds on which a model is traced and checked."""
    shapes = (2, 9), (3, 14), (1, 5)
    feeds = [dummy_inputs(workload, model.processor, batch, tokens, batch) for batch, tokens in shapes]
    for feed in feeds[:2]:
        if "attention_mask" in feed:
            feed["attention_mask"][-1, -3:] = 0
    return feeds
