"""Refuses, before any work, a gate that could never judge anything."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from qbench.artifacts.models import ModelRef
from qbench.data.task_index import TaskEntry
from qbench.gates.targets import applies, matches
from qbench.stats import metrics
from qbench.stats.table import measurement_of
from qbench.store.results import BASELINE
from qbench.store.suite_schema import LLAMA_PERPLEXITY, Document, Gate
from qbench.suite.workloads import quality_metrics, sections_for
from qbench_quantizers.common.errors import QbenchError, did_you_mean

_NEVER_RIGHT_OR_WRONG = {"perplexity", "word_perplexity", "byte_perplexity", "bits_per_byte", "bleu", "chrf", "ter"}
# What a suite lacks that does not measure a built-in metric, by the metric's measurement.
_NEEDS_SECTION = {
    "fidelity": "Add a [fidelity] section.",
    "percentiles": f'Add a [fidelity] section with protocol = "{LLAMA_PERPLEXITY}".',
    **dict.fromkeys(("speed", "warm-up", "memory"), "Add a [speed] section with that batch size."),
}
_NEEDS_COMPILE = "Add a [speed] section with that batch size and `compile = true`."


class Target(NamedTuple):
    """A cell that a gate may apply to."""

    model: str
    scheme: str
    runtime: str | None = None
    ref: ModelRef | None = None  # where the model has a workload
    in_memory: bool = False  # it is quantized as it loads, and has no file
    runtime_check: bool = False  # its runtime is compared with the exact decode of its file
    plug_in_metrics: tuple[str, ...] = ()  # the full names of those that its plug-in measurements give


def check_gate(gate: Gate, document: Document, cells: list[Target], tasks: list[TaskEntry]) -> Gate:
    """Returns the gate with its metric in the letter case that results use."""
    check_globs("models", gate.models, list(dict.fromkeys(cell.model for cell in cells)))
    check_globs("schemes", gate.schemes, list(dict.fromkeys(cell.scheme for cell in cells)))
    if gate.schemes is None and all(cell.scheme == BASELINE for cell in cells):
        raise QbenchError("the suite has no quantized cell for this gate. List a scheme.")
    gated = [cell for cell in cells if applies(gate, cell.model, cell.scheme)]
    if not gated:
        raise QbenchError("none of its schemes is for any of its models. Change `models` or `schemes`.")
    if gate.metric.lower() == metrics.RUNTIME_METRIC:
        if unchecked := next((cell.runtime for cell in gated if cell.runtime and not cell.runtime_check), None):
            raise QbenchError(
                f"metric: {unchecked} has no {metrics.RUNTIME_METRIC}. Gate kl, which includes its error."
            )
        if inside := next((cell for cell in gated if cell.runtime is None), None):
            raise QbenchError(
                f'metric: only a scheme with a `runtime` has {metrics.RUNTIME_METRIC}, and "{inside.scheme}" has none. '
                "Name those that do in `schemes`."
            )
        return gate.model_copy(update={"metric": metrics.RUNTIME_METRIC})
    if gate.metric.lower() == metrics.FILE_METRIC and (fileless := [cell for cell in gated if cell.in_memory]):
        raise QbenchError(
            f'metric: "{fileless[0].scheme}" is quantized in memory, so it has no {metrics.FILE_METRIC}. Gate '
            "weight_bytes, or name in `schemes` those with a `file`, a `checkpoint` or a `runtime`."
        )
    for ref, more in dict.fromkeys((cell.ref, cell.plug_in_metrics) for cell in gated):
        own = document if ref is None else sections_for(document, ref)
        gate = _check_metric(gate, own, tasks if own.tasks else [], ref, more)
    return gate


def _check_metric(
    gate: Gate, document: Document, tasks: list[TaskEntry], ref: ModelRef | None, more: Iterable[str]
) -> Gate:
    measured = [*_measured_metrics(document, tasks, ref), *more]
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
    if section := _NEEDS_SECTION.get(measurement_of(name) or ""):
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
        *(quality_metrics(ref) if ref else ()),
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
        if task.metrics and set(task.metrics) <= _NEVER_RIGHT_OR_WRONG:
            names.remove(f"{task.name}.flips")
    return names
