"""Turns cells into jobs, refusing what cannot work before any weights are downloaded or loaded."""

from collections.abc import Callable
from dataclasses import replace

from qbench.data import python_docs
from qbench.execute.inputs import Inputs
from qbench.execute.jobs import AGREEMENT, FIDELITY, Job
from qbench.execute.workers import Worker, WorkerError
from qbench.measure.inputs import Windows
from qbench.suite.load import CellSpec, Suite
from qbench.suite.messages import at
from qbench.suite.schema import Document
from qbench_kernels.errors import QbenchError

# Enough for an interval. A runtime that computes something else shows it at once.
_PROBE_WINDOWS, _PROBE_CONTEXT = 8, 128


def plan_jobs(
    suite: Suite, inputs: Inputs, helper: Callable[[], Worker], missing: dict[CellSpec, tuple[str, ...]]
) -> dict[CellSpec, Job | WorkerError]:
    """A model whose own code crashes is no usage error: its cells get the crash, and the other models run."""
    jobs: dict[CellSpec, Job | WorkerError] = {}
    for model in dict.fromkeys(cell.model for cell in missing):
        own = {cell: steps for cell, steps in missing.items() if cell.model == model}
        try:
            with at(suite.path, inputs.place(model), model.name):
                jobs |= _plan_model(suite.document, inputs, helper(), own)
        except WorkerError as error:
            jobs |= dict.fromkeys(own, error)
    return jobs


def _plan_model(
    document: Document, inputs: Inputs, worker: Worker, missing: dict[CellSpec, tuple[str, ...]]
) -> dict[CellSpec, Job]:
    model = next(iter(missing)).model
    source = inputs.source(model)
    worker.call(
        "qbench.measure.preflight:Inspector", source.fetch(weights=False), model.dtype, inputs.trust_remote_code
    )
    if model.config is not None:
        worker.call("check_inline_config")
    if model.random:
        document = document.model_copy(update={"fidelity": None, "tasks": None})
    check_lengths(document, limit := worker.call("max_positions"))
    wanted = {step for steps in missing.values() for step in steps}
    windows = calibration = None
    if document.fidelity is not None and wanted & {FIDELITY, AGREEMENT}:
        fidelity = document.fidelity
        windows = worker.call("windows", inputs.text, fidelity.tokens, fidelity.context, fidelity.protocol)
    if document.tasks is not None and (windows is None or document.tasks.chat_template):
        worker.call("check_tokenizer", document.tasks.chat_template)
    if model.random and any(cell.calibrated for cell in missing):
        calibration = worker.call("random_calibration", document.calibration)
    elif any(cell.calibrated for cell in missing):
        calibration = worker.call("calibration", inputs.calibration_text, document.calibration)
    shared = Job(
        cell_id="",
        source=source,
        scheme=None,
        steps=(),
        trust_remote_code=inputs.trust_remote_code,
        machine=inputs.machine,
        access=inputs.access,
        windows=windows,
        reference_key=inputs.reference_key(model),
        tasks={step: (task.request, task.fingerprint) for step, task in inputs.tasks.items() if task.fingerprint},
        speed=document.speed,
        model_key=inputs.model_key(model),
        probe=_probe(worker, windows, limit) if AGREEMENT in wanted else None,
    )
    jobs = {}
    for cell, steps in missing.items():
        checkpoint = inputs.checkpoint(cell)
        with at(*([f"scheme {cell.scheme_name}"] if cell.scheme else [])):
            facts = worker.call("check_scheme", cell.scheme, checkpoint and checkpoint.fetch(weights=False))
        job = replace(shared, cell_id=cell.id, scheme=cell.scheme, steps=steps, **facts)
        job = replace(job, checkpoint=checkpoint, libraries=inputs.libraries(cell))
        if cell.calibrated:
            noted = worker.call("note_overlap", windows, calibration) if FIDELITY in steps else windows
            job = replace(job, calibration=calibration, windows=noted)
        jobs[cell] = replace(job, file=inputs.file(cell))
    return jobs


def _probe(worker: Worker, windows: Windows | None, limit: int | None) -> Windows:
    """The first fidelity windows. Without any, some of the built-in text: tasks rest on the runtime as well."""
    if windows is None:
        context = min(_PROBE_CONTEXT, limit or _PROBE_CONTEXT)
        windows = worker.call("probe_windows", python_docs.evaluation_text(), _PROBE_WINDOWS * context, context)
    assert windows is not None
    return replace(windows, ids=windows.ids[:_PROBE_WINDOWS], notices=[])


def check_lengths(document: Document, limit: int | None) -> None:
    fidelity, speed = document.fidelity, document.speed
    if limit is not None and fidelity is not None and min(fidelity.context, fidelity.tokens) > limit:
        raise QbenchError(f"fidelity.context is {fidelity.context}, but the model holds {limit} tokens. Lower it.")
    context = document.calibration.context if document.calibration else None
    if limit is not None and context is not None and context > limit:
        raise QbenchError(f"calibration.context is {context}, but the model holds {limit} tokens. Lower it.")
    if limit is not None and speed is not None and speed.prompt + speed.generate > limit:
        raise QbenchError(
            f"speed.prompt + speed.generate is {speed.prompt + speed.generate}, "
            f"but the model holds {limit} tokens. Lower them."
        )
