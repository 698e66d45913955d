"""Puts a cell together from its measurements and its baseline's."""

from collections.abc import Mapping, Sequence
from typing import Any

from qbench.data.task_index import TaskEntry
from qbench.execute import workloads
from qbench.execute.jobs import AGREEMENT, FIDELITY, MEMORY, SPEED, WEIGHTS, task_step
from qbench.report.content.runtimes import runtime_notices
from qbench.stats import metrics
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell, Metric
from qbench.store.samples import Samples
from qbench.store.suite_schema import DatasetText, Document

_NOT_REACHED = "it was not measured, because the cell ended in an error"
_UNCOUNTED = Metric(value=None, reason="the weights that a decode step reads could not be counted")
_UNCOMPILED = Metric(value=None, reason="only torch's decode step is compiled")
_RANDOM_WEIGHTS = "The weights are random: size, speed and memory hold for the shape, and nothing shows quality."


def assemble(
    cell: Cell,
    document: Document,
    tasks: tuple[TaskEntry, ...],
    own: Mapping[str, MeasurementResult],
    baseline: Mapping[str, MeasurementResult],
    crashes: Mapping[str, str],
    of_items: Sequence[str] = (),
) -> Cell:
    """Fills in `cell`. `own` and `baseline` are by step, and are one object for the baseline's own cell.

    `of_items` are the metrics that a workload's data gives.
    """
    is_baseline = own is baseline

    def missing(step: str, names: list[str]) -> dict[str, Metric]:
        found = own.get(step)
        reason = crashes.get(step) or (found and (found.failure or found.unavailable or found.unpaired)) or _NOT_REACHED
        return dict.fromkeys(names, Metric(value=None, reason=reason))

    def samples(measurements: Mapping[str, MeasurementResult], step: str) -> Samples:
        return measurements[step].samples if step in measurements else Samples()

    if WEIGHTS in own and (weights := own[WEIGHTS].weights) is not None:
        cell = cell.model_copy(update={name: value for name, value in weights if name in Cell.model_fields})
        cell.metrics = metrics.weight_metrics(
            weights.plan, weights.quantize_seconds, weights.unknown_error, weights.file_bytes
        )
        cell.kernels = _kernels_that_ran(own) or cell.kernels
    cell.samples = Samples(
        fidelity=samples(own, FIDELITY).fidelity,
        losses=samples(own, FIDELITY).losses,
        runtime=samples(own, AGREEMENT).runtime,
        speed=samples(own, SPEED).speed,
        memory=samples(own, MEMORY).memory,
    )
    if of_items:
        cell.samples.tasks = dict(samples(own, FIDELITY).tasks)
        cell.metrics |= workloads.quality(list(of_items), own, baseline, missing)
    elif cell.samples.fidelity is not None:
        cell.metrics |= metrics.fidelity_metrics(cell.samples.fidelity, samples(baseline, FIDELITY).fidelity)
    elif document.fidelity is not None:
        cell.metrics |= missing(FIDELITY, metrics.fidelity_metric_names(document.fidelity.protocol))
    if cell.samples.losses is not None:
        cell.metrics["perplexity"] = metrics.perplexity(cell.samples.losses)
    if cell.samples.runtime is not None:
        cell.metrics |= metrics.runtime_metrics(cell.samples.runtime)
    elif cell.runs_gguf:
        cell.metrics |= missing(AGREEMENT, [metrics.RUNTIME_METRIC])
    for entry in tasks:
        step = task_step(entry.name)
        scored = samples(own, step).tasks
        cell.samples.tasks |= scored
        for name, task in scored.items():
            cell.metrics |= metrics.task_metrics(name, task, samples(baseline, step).tasks.get(name))
        if not scored:
            cell.metrics |= missing(step, metrics.task_metric_names(entry.name, entry.metrics or []))
    if document.speed is not None:
        suffixes = [metrics.batch_suffix(batch, document.speed.batch) for batch in document.speed.batch]
        timed = list(metrics.SPEED_METRICS if cell.generates else metrics.FORWARD_METRICS)
        timed += [metrics.COMPILE_METRIC] if document.speed.compile else []
        cell.metrics |= missing(SPEED, [name + suffix for suffix in suffixes for name in timed])
        peaks = (metrics.MEMORY_METRIC, metrics.MODEL_MEMORY_METRIC)
        cell.metrics |= missing(MEMORY, [name + suffix for suffix in suffixes for name in peaks])
        if cell.samples.speed and cell.generates:
            cell.metrics |= {f"decode_bandwidth{suffix}": _UNCOUNTED for suffix in suffixes}
        if cell.samples.speed and document.speed.compile and cell.hosted:
            cell.metrics |= {metrics.COMPILE_METRIC + suffix: _UNCOMPILED for suffix in suffixes}
        cell.metrics |= metrics.speed_metrics(cell.samples.speed, is_baseline)
        if SPEED in own and own[SPEED].unpaired:
            cell.metrics |= missing(SPEED, [name for name in cell.metrics if "_speedup" in name and "." not in name])
        cell.metrics |= metrics.memory_metrics(cell.samples.memory) if cell.samples.memory else {}

    unscored = {"fidelity": None, "tasks": None} if cell.random_weights else {}
    cell.protocol |= _protocol(document.model_copy(update=unscored), tasks, own)
    if not cell.generates:
        steps = {"fidelity": FIDELITY, "calibration": WEIGHTS}
        cell.protocol |= {
            name: own[step].protocol for name, step in steps.items() if step in own and own[step].protocol
        }
        cell.protocol.get("speed", {}).pop("generate", None)
    if cell.samples.speed and cell.hosted:
        cell.protocol["speed"]["against"] = cell.timed_against
    cell.notices += [*runtime_notices(cell), *(notice for step in own.values() for notice in step.notices)]
    cell.notices += dict.fromkeys(fault for measurement in own.values() for fault in measurement.kernel_faults)
    cell.notices += [_RANDOM_WEIGHTS] if cell.random_weights else []
    cell.failure = next((measurement.failure for measurement in own.values() if measurement.failure), None)
    if crashes:
        step, message = next(iter(crashes.items()))
        cell.status, cell.reason = "error", message if step == WEIGHTS else f"{step}: {message}"
    return cell


def _kernels_that_ran(own: Mapping[str, MeasurementResult]) -> dict[str, str]:
    """From the steps that ran the model. Packing alone can only say which path would be tried."""
    paths: dict[str, set[str]] = {}
    for step, measurement in own.items():
        for name, path in measurement.kernels.items() if step != WEIGHTS else ():
            paths.setdefault(name, set()).update(path.split(" and "))
    return {name: " and ".join(sorted(found)) for name, found in sorted(paths.items())}


def _text_name(text: str | DatasetText) -> str:
    return text if isinstance(text, str) else " ".join(filter(None, (text.dataset, text.config, text.split)))


def _protocol(
    document: Document, tasks: tuple[TaskEntry, ...], own: Mapping[str, MeasurementResult]
) -> dict[str, dict[str, Any]]:
    protocol: dict[str, dict[str, Any]] = {}
    if document.fidelity is not None and FIDELITY in own:
        protocol["fidelity"] = {"text": _text_name(document.fidelity.text), **own[FIDELITY].protocol}
    if document.calibration is not None and WEIGHTS in own and own[WEIGHTS].protocol:
        protocol["calibration"] = {"text": _text_name(document.calibration.text), **own[WEIGHTS].protocol}
    if document.tasks is not None:
        scored = [own[step].protocol for task in tasks if (step := task_step(task.name)) in own and own[step].protocol]
        protocol["tasks"] = {
            "names": [task.name for task in tasks],
            **document.tasks.model_dump(include={"limit", "fewshot"}, exclude_none=True),
            **({"chat_template": True} if any(part.get("chat_template") for part in scored) else {}),
            **({"bos": scored[0]["bos"]} if scored else {}),
            "items": {name: count for part in scored for name, count in part["items"].items()},
        }
    if document.speed is not None:
        protocol["speed"] = document.speed.model_dump(exclude={"max_seconds", "compile", "cuda_graph", "fused_step"})
        if SPEED in own and own[SPEED].samples.speed:
            protocol["speed"]["rounds"] = len(own[SPEED].samples.speed[0].cell.decode)
            protocol["speed"]["loop"] = own[SPEED].samples.speed[0].loop
            protocol["speed"] |= own[SPEED].protocol
    return protocol
