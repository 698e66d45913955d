"""Completes the jobs that must run, refusing what cannot work before any weights are downloaded or loaded."""

from collections.abc import Callable
from dataclasses import replace
from itertools import groupby
from typing import TYPE_CHECKING, Any

from qbench.data import python_docs
from qbench.execute.inputs import Inputs
from qbench.measurements.registry import measurements_of
from qbench.protocols.backend import Inspector, inspect_cell
from qbench.protocols.inputs import LoadOptions, Windows
from qbench.protocols.jobs import RUNTIME_CHECK, CellSpec, Job
from qbench.protocols.pool import load_options
from qbench.store.results import TORCH
from qbench.store.suite_schema import Document, Fidelity
from qbench.suite.workloads import scored_sections
from qbench.workers.calls import LazyModule, Worker
from qbench.workers.client import WorkerError
from qbench_quantizers.common.errors import QbenchError, at

if TYPE_CHECKING:
    from qbench.backends.torch import preflight
else:
    preflight = LazyModule("qbench.backends.torch.preflight")

# Enough for an interval. A runtime that computes something else shows it at once.
_PROBE_WINDOWS, _PROBE_CONTEXT = 8, 128


def plan_jobs(inputs: Inputs, helper: Callable[[], Worker], jobs: list[Job]) -> dict[CellSpec, Job | WorkerError]:
    """Each cell's completed job. If a model's own code crashes, its cells get the crash, and the other models run."""
    planned: dict[CellSpec, Job | WorkerError] = {job.cell: job for job in jobs}
    readable = (job for job in jobs if not (job.file and job.file.problem))
    for model, together in groupby(readable, lambda job: job.cell.model):  # a suite lists each model's cells in a row
        own = list(together)
        try:
            with at(*inputs.place(model), model.name):
                planned |= {job.cell: job for job in plan_model(inputs, helper(), own)}
        except WorkerError as error:
            planned |= {job.cell: error for job in own}
    for cell, job in planned.items():
        if isinstance(job, Job) and job.file and job.file.problem:
            planned[cell] = WorkerError(job.file.problem)
    return planned


def plan_model(inputs: Inputs, worker: Worker, jobs: list[Job]) -> list[Job]:
    """The jobs of one model, with their token ids and what their schemes' plans show."""
    first, model = jobs[0], jobs[0].cell.model
    source, suite = first.source.plain(inputs.cache, first.trust_remote_code), scored_sections(first.suite, model)
    options = load_options(replace(first, source=source), "cpu", inputs.cache, weights=False)
    inspector, inspecting = worker.create(inspect_cell, first.cell.baseline, options), first.cell.baseline.backend
    is_plain = suite.fidelity is not None and bool(suite.fidelity.given_context or isinstance(inputs.text, str))
    check_lengths(
        suite if is_plain else suite.model_copy(update={"fidelity": None}),
        limit := inspector.check_model(first.items.fingerprints is not None),
    )
    wanted = [step for job in jobs for step in measurements_of(job) if step.name in job.steps]
    is_checked = any(step.name == RUNTIME_CHECK for step in wanted)
    windows = calibration = None
    if suite.fidelity is not None and (is_checked or any(step.uses_text for step in wanted)):
        windows = inspector.windows(inputs.scored_text(model) or "", suite.fidelity, "[fidelity] and [tasks]")
        windows = windows.shuffled() if suite.fidelity.precision else windows
    if suite.tasks is not None:
        inspector.check_tokenizer(suite.tasks)
    if suite.calibration is not None and any(job.cell.calibrated for job in jobs):
        calibration = inspector.calibration(None if model.random else inputs.calibration_text(model), suite.calibration)
    probe, planned = _probe(inspector, windows, limit) if is_checked else None, []
    for job in jobs:
        if job.cell.backend != inspecting:
            inspector, inspecting = worker.create(inspect_cell, job.cell, options), job.cell.backend
        with at(*([f"scheme {job.cell.scheme_name}"] if job.scheme else [])):
            if job.checkpoint is not None and job.checkpoint.has_adapter:
                raise QbenchError(
                    "checkpoint: it holds an adapter, which cannot be merged into packed weights. Name the adapter in "
                    "`models`, and quantize it with a scheme."
                )
            if job.file is not None and job.file.listed is not None:
                facts = _check_listed(job, inspector, worker, options)
            else:
                scheme = None if job.scheme and job.scheme.endpoint else job.scheme  # a server's has nothing to plan
                checkpoint = job.checkpoint.fetch(weights=False) if job.checkpoint else None
                facts = inspector.check_scheme(scheme, checkpoint)
        own = calibration if job.cell.calibrated else None
        planned.append(replace(job, source=source, windows=windows, probe=probe, calibration=own, **facts))
    return planned


def _check_listed(job: Job, inspector: Inspector, worker: Worker, options: LoadOptions) -> dict[str, Any]:
    """The job's fields for one of many files. One that does not fit gets a `problem`, and the others run."""
    assert job.file is not None
    if job.file.repository is not None:  # it is checked as it loads
        if job.cell.backend.name == TORCH and (why := worker.call(preflight.why_no_gguf, options)):
            raise QbenchError(f'{why} Add runtime = "llama.cpp".')
        return inspector.check_scheme(None, None) | {"own_head": True}
    try:
        return inspector.check_scheme(job.scheme, None)
    except (QbenchError, WorkerError) as error:
        if not worker.alive:
            raise
        return {"file": replace(job.file, problem=str(error))}


def _probe(inspector: Inspector, windows: Windows | None, limit: int | None) -> Windows:
    """The windows on which a runtime is checked: the first of [fidelity], or else some of the built-in text."""
    if windows is None:
        context = min(_PROBE_CONTEXT, limit or _PROBE_CONTEXT)
        section = Fidelity(tokens=_PROBE_WINDOWS * context, context=context)
        windows = inspector.windows(python_docs.evaluation_text(), section, "`runtime`, which is checked on text")
    return replace(windows.head(_PROBE_WINDOWS), notices=[])


def check_lengths(document: Document, limit: int | None) -> None:
    """Refuses a section that needs more positions than the `limit` that the model holds."""
    fidelity, calibration, speed = document.fidelity, document.calibration, document.speed
    if limit and fidelity and min(fidelity.context, fidelity.tokens) > limit:
        raise QbenchError(f"fidelity.context is {fidelity.context}, but the model holds {limit} tokens. Lower it.")
    if limit and calibration and (context := calibration.context or 0) > limit:
        raise QbenchError(f"calibration.context is {context}, but the model holds {limit} tokens. Lower it.")
    if limit and speed and (total := speed.prompt + speed.generate) > limit:
        raise QbenchError(f"speed.prompt + speed.generate is {total}, but the model holds {limit} tokens. Lower them.")
