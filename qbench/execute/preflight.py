"""Turns cells into jobs, refusing what cannot work before any weights are downloaded or loaded."""

from collections.abc import Callable
from dataclasses import replace

from qbench.execute.inputs import Inputs
from qbench.execute.jobs import FIDELITY, Job
from qbench.execute.workers import Worker, WorkerError
from qbench.suite.load import CellSpec, Suite, at
from qbench.suite.schema import Document
from qbench_kernels.errors import QbenchError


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
    check_lengths(document, worker.call("max_positions"))
    windows = None
    if document.fidelity is not None and any(FIDELITY in steps for steps in missing.values()):
        fidelity = document.fidelity
        windows = worker.call("windows", inputs.text, fidelity.tokens, fidelity.context, fidelity.protocol)
    if document.tasks is not None and (windows is None or document.tasks.chat_template):
        worker.call("check_tokenizer", document.tasks.chat_template)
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
    )
    jobs = {}
    for cell, steps in missing.items():
        with at(*([f"scheme {cell.scheme_name}"] if cell.scheme else [])):
            parameters = sum(row.numel for row in worker.call("plan", cell.scheme))
        jobs[cell] = replace(shared, cell_id=cell.id, scheme=cell.scheme, steps=steps, parameters=parameters)
    return jobs


def check_lengths(document: Document, limit: int | None) -> None:
    fidelity, speed = document.fidelity, document.speed
    if limit is not None and fidelity is not None and min(fidelity.context, fidelity.tokens) > limit:
        raise QbenchError(f"fidelity.context is {fidelity.context}, but the model holds {limit} tokens. Lower it.")
    if limit is not None and speed is not None and speed.prompt + speed.generate > limit:
        raise QbenchError(
            f"speed.prompt + speed.generate is {speed.prompt + speed.generate}, "
            f"but the model holds {limit} tokens. Lower them."
        )
