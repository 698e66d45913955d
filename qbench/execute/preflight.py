"""Turns cells into jobs, refusing what cannot work before any weights are downloaded or loaded."""

from collections.abc import Callable
from dataclasses import replace

from qbench.artifacts.models import ModelRef
from qbench.data import python_docs
from qbench.execute import workloads
from qbench.execute.inputs import Inputs
from qbench.execute.jobs import AGREEMENT, FIDELITY, Job
from qbench.protocols.inputs import Windows
from qbench.store.suite_schema import Document
from qbench.suite.load import CellSpec, Suite
from qbench.suite.messages import at
from qbench.suite.workloads import sections_for
from qbench.workers.calls import Worker
from qbench.workers.client import WorkerError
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
                plan = _plan_workload if model.workload else _plan_model
                jobs |= plan(sections_for(suite.document, model), inputs, helper(), own)
        except WorkerError as error:
            jobs |= dict.fromkeys(own, error)
    return jobs


def _plan_model(
    document: Document, inputs: Inputs, worker: Worker, missing: dict[CellSpec, tuple[str, ...]]
) -> dict[CellSpec, Job]:
    model = next(iter(missing)).model
    shared = _shared_job(document, inputs, model)
    # Given a dtype, it opens no file of weights. A damaged one fails its own model's cells, and the others run.
    folder, dtype = shared.source.fetch(weights=False), model.dtype or "float32"
    worker.request("qbench.backends.torch.preflight:Inspector", folder, dtype, inputs.trust_remote_code)
    if model.config is not None:
        worker.request("check_inline_config")
    worker.request("check_causal")
    check_lengths(document, limit := worker.request("max_positions"))
    wanted = {step for steps in missing.values() for step in steps}
    windows = calibration = None
    if document.fidelity is not None and wanted & {FIDELITY, AGREEMENT}:
        fidelity = document.fidelity
        windows = worker.request("windows", inputs.text, fidelity.tokens, fidelity.context, fidelity.protocol)
    if document.tasks is not None and (windows is None or document.tasks.chat_template):
        worker.request("check_tokenizer", document.tasks.chat_template)
    if model.random and any(cell.calibrated for cell in missing):
        calibration = worker.request("random_calibration", document.calibration)
    elif any(cell.calibrated for cell in missing):
        calibration = worker.request("calibration", inputs.calibration_text, document.calibration)
    probe = _probe(worker, windows, limit) if AGREEMENT in wanted else None
    shared, jobs = replace(shared, windows=windows, probe=probe), {}
    for cell, steps in missing.items():
        jobs[cell] = _job(shared, cell, steps, inputs, worker)
        if cell.calibrated:
            jobs[cell] = replace(jobs[cell], calibration=calibration)
    return jobs


def _plan_workload(
    document: Document, inputs: Inputs, worker: Worker, missing: dict[CellSpec, tuple[str, ...]]
) -> dict[CellSpec, Job]:
    model, calibration = next(iter(missing)).model, None
    shared = _shared_job(document, inputs, model)
    worker.request(workloads.INSPECTOR, workloads.setup_of(shared, "cpu", inputs.cache, weights=False))
    if shared.items is not None:
        worker.request("check_items")
    if model.generates:
        check_lengths(document, worker.request("max_positions"))
        if document.tasks is not None:
            worker.request("check_tokenizer", document.tasks.chat_template)
        if any(cell.calibrated for cell in missing):
            calibration = worker.request("calibration", inputs.calibration_text, document.calibration)
    return {
        cell: replace(_job(shared, cell, steps, inputs, worker), calibration=calibration if cell.calibrated else None)
        for cell, steps in missing.items()
    }


def _shared_job(document: Document, inputs: Inputs, model: ModelRef) -> Job:
    return Job(
        cell_id="",
        source=inputs.source(model).plain(inputs.cache, inputs.trust_remote_code),
        scheme=None,
        steps=(),
        trust_remote_code=inputs.trust_remote_code,
        machine=inputs.machine,
        access=inputs.access,
        reference_key=inputs.reference_key(model),
        tasks={step: (task.request, task.fingerprint) for step, task in inputs.tasks.items() if task.fingerprint},
        speed=document.speed,
        model_key=inputs.model_key(model),
        processor=inputs.processor(model),
        items=inputs.items(model).fingerprints,
    )


def _job(shared: Job, cell: CellSpec, steps: tuple[str, ...], inputs: Inputs, worker: Worker) -> Job:
    checkpoint = inputs.checkpoint(cell)
    with at(*([f"scheme {cell.scheme_name}"] if cell.scheme else [])):
        if checkpoint is not None and checkpoint.has_adapter:
            raise QbenchError(
                "checkpoint: it holds an adapter, which cannot be merged into packed weights. Name the adapter in "
                "`models`, and quantize it with a scheme."
            )
        facts = worker.request("check_scheme", cell.scheme, checkpoint and checkpoint.fetch(weights=False))
    job = replace(shared, cell_id=cell.id, scheme=cell.scheme, steps=steps, **facts)
    return replace(job, checkpoint=checkpoint, libraries=inputs.libraries(cell), file=inputs.file(cell))


def _probe(worker: Worker, windows: Windows | None, limit: int | None) -> Windows:
    """The first fidelity windows. Without any, some of the built-in text: tasks rest on the runtime as well."""
    if windows is None:
        context = min(_PROBE_CONTEXT, limit or _PROBE_CONTEXT)
        windows = worker.request("probe_windows", python_docs.evaluation_text(), _PROBE_WINDOWS * context, context)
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
