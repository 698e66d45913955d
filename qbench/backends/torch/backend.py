"""Says what a worker must load for a cell in torch. This module imports no torch."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qbench.protocols.backend import Backend, Inspector, cannot_run
from qbench.protocols.inputs import FLOAT, QUANTIZED, STREAMED, Artifact, LoadOptions
from qbench.protocols.jobs import WEIGHTS, CellSpec, Job
from qbench.protocols.models import Forward, LoadedModel, Logits, Memory, Timing, TorchModule
from qbench.protocols.pool import Running, WorkerPool
from qbench.store.cache import digest
from qbench.store.results import SEQ2SEQ
from qbench.system.machine import library_versions
from qbench.workers.calls import LazyModule
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.methods import IMATRIX
from qbench_quantizers.planning.scheme import Scheme, refuse_cache_types

if TYPE_CHECKING:
    from qbench.backends.torch import preflight
    from qbench.backends.torch.loading import weighing
    from qbench.backends.torch.models import causal_lm, workloads
else:
    preflight = LazyModule("qbench.backends.torch.preflight")
    weighing = LazyModule("qbench.backends.torch.loading.weighing")
    causal_lm = LazyModule("qbench.backends.torch.models.causal_lm")
    workloads = LazyModule("qbench.backends.torch.models.workloads")

# For each workload that generates text, the class of its models and their own capabilities.
_GENERATING: dict[str | None, tuple[Any, set[type]]] = {
    None: (causal_lm.CausalLM, {Logits}),
    SEQ2SEQ: (workloads.Seq2seq, set()),
}
_SINGLE_PASS: tuple[Any, set[type]] = workloads.TorchSinglePass, {Forward}


class TorchBackend(Backend):
    capabilities = frozenset({TorchModule, Timing, Memory})

    def check(self, cell: CellSpec) -> frozenset[type]:
        refuse_cache_types(cell.scheme)
        if cell.scheme is not None and (cell.scheme.file or cell.checkpoint):
            key, needed = ("file", "a checkpoint") if cell.scheme.file else ("checkpoint", "its float original")
            if cell.model.workload is not None:
                raise cannot_run(cell, "it is for causal language models in torch")
            if cell.model.random:
                raise cannot_run(cell, f"`{key}` needs {needed}, and the model has random weights")
        return self.capabilities | _GENERATING.get(cell.model.workload, _SINGLE_PASS)[1]

    def inspect(self, options: LoadOptions) -> Inspector:
        return preflight.inspector_for(options)

    def prepare(self, job: Job, pool: WorkerPool) -> Artifact | Running:
        _check_libraries(job)
        options, scheme = pool.options(job), job.scheme
        if job.checkpoint is not None:
            folder, weights = job.checkpoint.fetch(), None
            if WEIGHTS in job.steps:  # in a process apart, since it needs the float weights too
                with pool.fork() as worker:
                    weights = worker.call(weighing.weigh_checkpoint, folder, options)
            return Artifact(QUANTIZED, folder, weights)
        if scheme is not None and job.file is not None:
            scheme = Scheme(scheme.name, file=str(job.file.shards[0]))
        artifact = Artifact(STREAMED if job.stream else FLOAT, options.folder, None, scheme, job.calibration)
        if job.cell.calibrated and Forward in job.cell.capabilities:
            with pool.fork() as worker:  # or the libraries that read data would stay in the cell's peak memory
                return artifact._replace(calibration=worker.call(workloads.calibration_batches, options))
        if job.calibration is None or Logits not in job.cell.capabilities:
            return artifact
        if (path := importance(job, pool)) is not None:
            return artifact._replace(calibration=path)
        return _calibrated(job, artifact, pool)

    def load(self, artifact: Artifact, options: LoadOptions) -> LoadedModel:
        model: LoadedModel = _GENERATING.get(options.ref.workload, _SINGLE_PASS)[0](artifact, options)
        return model


def importance(job: Job, pool: WorkerPool) -> Path | None:
    """The file of the importance matrix, which all of a model's schemes share. None if the scheme needs more.

    Any other calibration depends on the scheme, since each layer sees the quantized layers before it.
    """
    scheme, calibration = job.scheme, job.calibration
    if scheme is None or calibration is None or scheme.method != IMATRIX or scheme.has_static_ranges:
        return None

    def make(path: Path) -> dict[str, Any]:
        with pool.baseline(job) as baseline:
            baseline.model.record_importance(calibration, path)
        pool.make_room(job)
        return {}

    return pool.cache.keep_file("importance", digest(job.model_key, calibration.fingerprint), make)[0]


def _calibrated(job: Job, artifact: Artifact, pool: WorkerPool) -> Artifact | Running:
    """Calibrates once, in a process apart: later measurements repeat none of it, and its memory is in no peak."""
    loaded: list[Running] = []
    with ExitStack() as stack:

        def calibrate() -> Running:
            loaded.append(stack.enter_context(pool.load(job, artifact)))
            return loaded[0]

        try:
            saved = pool.saved(job, calibrate)
            if not loaded or job.steps != (WEIGHTS,):
                return saved
        except QbenchError as error:
            if not loaded:
                raise
            loaded[0].measured = weights = loaded[0].weights()
            weights.notices.append(f"The calibrated model is not cached, so a rerun calibrates again: {error}")
        stack.pop_all()
    return loaded[0]


def _check_libraries(job: Job) -> None:
    """A node of a cluster may have other versions of a third-party quantizer than the driver."""
    if job.scheme is not None and job.scheme.outside is not None:
        here, wanted = library_versions(job.scheme.outside.libraries), job.libraries or {}
        if name := next((name for name in here | wanted if here.get(name) != wanted.get(name)), None):
            raise QbenchError(
                f"{name} is {here.get(name, 'missing')} where the cell runs, and {wanted.get(name, 'missing')} where "
                "the run started. Install the same in both."
            )
