"""Refuses, before any work, a gate that could never judge anything."""

import re
from collections.abc import Iterable

from qbench.artifacts.models import ModelRef
from qbench.data.task_index import TaskEntry
from qbench.gates.targets import applies, matches
from qbench.measurements.fidelity import item_metrics
from qbench.measurements.speed import no_speed_baseline
from qbench.protocols.jobs import CellSpec
from qbench.protocols.models import ExactLogits, Memory, Timing, TopTokens, TorchModule
from qbench.stats import metrics, served
from qbench.stats.choices import ANSWER_KL
from qbench.stats.parts import part_of
from qbench.stats.table import is_speedup, measurement_of
from qbench.store.suite_schema import LLAMA_PERPLEXITY, Document, Gate
from qbench.suite.workloads import sections_for
from qbench_quantizers.common.errors import QbenchError, did_you_mean

_NEVER_RIGHT_OR_WRONG = {"perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte", "bleu", "chrf", "ter"}
# What a suite lacks that does not measure a built-in metric, by the metric's measurement.
_NEEDS_SECTION = {
    **dict.fromkeys(("fidelity", "top tokens", "replies"), "Add a [fidelity] section."),
    "percentiles": f'Add a [fidelity] section with protocol = "{LLAMA_PERPLEXITY}".',
    **dict.fromkeys(("speed", "warm-up", "memory"), "Add a [speed] section with that batch size."),
}
_OF_SERVERS = ("top tokens", "replies")
_NEEDS_CAPABILITY: dict[str, type] = {"speed": Timing, "forward": Timing, "memory": Memory}
_NEEDS_COMPILE = "Add a [speed] section with that batch size and `compile = true`."


def check_gate(
    gate: Gate, document: Document, cells: list[CellSpec], tasks: list[TaskEntry], more: Iterable[str] = ()
) -> Gate:
    """Returns the gate with its metric in the letter case that results use. `more` are plug-ins' metrics."""
    check_globs("models", gate.models, list(dict.fromkeys(cell.model.name for cell in cells)))
    check_globs("schemes", gate.schemes, list(dict.fromkeys(cell.scheme_name for cell in cells)))
    if gate.schemes is None and all(cell.scheme is None for cell in cells):
        raise QbenchError("the suite has no quantized cell for this gate. List a scheme.")
    gated = [cell for cell in cells if applies(gate, cell.model.name, cell.scheme_name)]
    if not gated:
        raise QbenchError("none of its schemes is for any of its models. Change `models` or `schemes`.")
    name = gate.metric.lower()
    if name == metrics.NOISE_FLOOR_METRIC:
        raise QbenchError(f"metric: {name} is a figure of the float model, which no scheme changes. Gate kl.")
    for cell in gated:
        _check_backend(name, cell)
    if name == metrics.RUNTIME_METRIC:
        return gate.model_copy(update={"metric": name})
    if measurement_of(name) in _OF_SERVERS and document.fidelity is not None:
        more = [*more, name]
    for ref in dict.fromkeys(cell.model if cell.model.workload else None for cell in gated):
        own = document if ref is None else sections_for(document, ref)
        gate = _check_metric(gate, own, tasks if own.tasks else [], ref, more)
    return gate


def _check_backend(metric: str, cell: CellSpec) -> None:
    """Refuses a metric that the cell's backend cannot give."""
    is_in_torch, backend = TorchModule in cell.capabilities, cell.backend.name
    _check_server(metric, cell)
    if metric == metrics.RUNTIME_METRIC and ExactLogits not in cell.capabilities:
        if not is_in_torch:
            raise QbenchError(f"metric: {backend} has no {metric}. Gate kl, which includes its error.")
        raise QbenchError(
            f'metric: only a scheme with a `runtime` has {metric}, and "{cell.scheme_name}" has none. '
            "Name those that do in `schemes`."
        )
    if metric == metrics.FILE_METRIC and is_in_torch and cell.scheme and not (cell.scheme.file or cell.checkpoint):
        raise QbenchError(
            f'metric: "{cell.scheme_name}" is quantized in memory, so it has no {metric}. Gate weight_bytes, or name '
            "in `schemes` those with a `file`, a `checkpoint` or a `runtime`."
        )
    if (needed := _NEEDS_CAPABILITY.get(measurement_of(metric) or "")) and needed not in cell.capabilities:
        raise QbenchError(f'metric: {backend} cannot measure {metric}. Leave "{cell.scheme_name}" out of `schemes`.')
    if is_speedup(metric) and cell.has_own_backend and not cell.backend.float_type:
        raise QbenchError(f"metric: {no_speed_baseline(backend)}. Gate decode_tps.")


def _check_server(metric: str, cell: CellSpec) -> None:
    """A server has metrics that no other cell has, and lacks those that need its logits or its weights."""
    measurement, name = measurement_of(metric), cell.scheme_name
    if TopTokens not in cell.capabilities:
        if measurement in _OF_SERVERS:
            raise QbenchError(
                f'metric: only a scheme with a `url` has {metric}, and "{name}" has none. '
                "Name those that do in `schemes`."
            )
    elif measurement not in (None, "speed", *_OF_SERVERS) and metric not in served.TOP_TOKEN_METRICS:
        instead = " Gate kl_topk, which bounds its KL from below." * metric.startswith(("kl", "runtime_kl"))
        raise QbenchError(f'metric: a server cannot give {metric}. Leave "{name}" out of `schemes`.{instead}')


def _check_metric(
    gate: Gate, document: Document, tasks: list[TaskEntry], ref: ModelRef | None, more: Iterable[str]
) -> Gate:
    measured = [*_measured_metrics(document, tasks, ref), *more]
    for task in tasks:
        if task.lacks_choices and gate.metric.lower() == f"{task.name}.{ANSWER_KL}".lower():
            raise QbenchError(
                f"metric: {task.name} is not a multiple-choice task, so it has no {ANSWER_KL}. "
                "Gate one of its own scores, or kl."
            )
    undeclared = any(task.metrics is None and gate.metric.startswith(f"{task.name}.") for task in tasks)
    # A group takes its filters from its members.
    grouped = any(task.kind == "GROUP" and gate.metric.startswith(f"{task.name}.") for task in tasks)
    if gate.metric in measured or undeclared or (grouped and re.sub(r",[^.]*", "", gate.metric) in measured):
        return gate
    for name in measured:
        if name.lower() == gate.metric.lower():
            return gate.model_copy(update={"metric": name})
    name, _, batch = gate.metric.partition("@")
    remedy = f"It measures {', '.join(measured[:40])}{', ...' if measured[40:] else ''}."
    hint = did_you_mean(gate.metric, measured)
    if ref is not None:
        raise QbenchError(
            f'metric: the suite does not measure "{gate.metric}" for "{ref.name}".{hint} '
            f"{remedy} A gate's `models` can leave it out."
        )
    if part_of(gate.metric) is not None and document.fidelity is not None:
        remedy = "Name a `category` of the records, or a range of positions such as kl[0:128]."
    elif section := _NEEDS_SECTION.get(measurement_of(name) or ""):
        remedy, hint = _NEEDS_COMPILE if name == metrics.COMPILE_METRIC else section, ""
    if document.speed is not None and batch == str(document.speed.batch[0]) and name in measured:
        remedy = f'The first batch size has no suffix: write "{name}".'
    raise QbenchError(f'metric: the suite does not measure "{gate.metric}".{hint} {remedy}')


def check_globs(key: str, globs: Iterable[str] | None, names: list[str]) -> None:
    for glob in globs or ():
        if not any(matches(glob, name, is_scheme=key == "schemes") for name in names):
            raise QbenchError(
                f'{key}: "{glob}" matches no cell.{did_you_mean(glob, names)} The {key} are {", ".join(names)}.'
            )


def _measured_metrics(document: Document, tasks: list[TaskEntry], ref: ModelRef | None) -> list[str]:
    names = [
        *metrics.WEIGHT_METRICS,
        metrics.FILE_METRIC,
        *(metrics.fidelity_metric_names(document.fidelity.protocol) if document.fidelity else ()),
        *(item_metrics(ref) if ref else ()),
    ]
    generates = ref is None or ref.generates
    timed = (*metrics.SPEED_METRICS, metrics.ENERGY_METRIC) if generates else metrics.FORWARD_METRICS
    batches = document.speed.batch if document.speed else []
    for batch in batches:
        suffix = metrics.batch_suffix(batch, batches)
        names += [name + suffix for name in (*timed, *metrics.MEMORY_METRICS)]
        names += [metrics.COMPILE_METRIC + suffix] if document.speed and document.speed.compile else []
    for task in tasks:
        if task.kind != "TAG":
            names += metrics.task_metric_names(task.name, task.metrics or [])
            names += [] if task.lacks_choices else [f"{task.name}.{ANSWER_KL}"]
        if task.metrics and set(task.metrics) <= _NEVER_RIGHT_OR_WRONG:
            names.remove(f"{task.name}.flips")
    return names
