"""Loads cells into workers within one device's memory, and keeps the files that are made for them."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar

from qbench.artifacts.models import ModelSource
from qbench.protocols.inputs import SAVED, Artifact, LoadOptions
from qbench.protocols.jobs import CellBackend, Job
from qbench.protocols.models import CAPABILITIES, LoadedModel
from qbench.store.cache import Cache, digest
from qbench.store.measurement_result import MeasurementResult
from qbench.system.errors import NotFiniteError, OutOfMemoryError, TooLargeError
from qbench.workers.calls import LazyModule, Worker
from qbench.workers.client import Server, WorkerError
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import atomic_folder

if TYPE_CHECKING:
    from qbench.system import devices
else:
    devices = LazyModule("qbench.system.devices")

_TASK_TOKENS = 1024  # about as many as pass through a model at once when it is scored on a task
_P = ParamSpec("_P")
_T = TypeVar("_T")


@dataclass
class Running(AbstractContextManager["Running"]):
    """A model in its worker. The methods of `model` run there."""

    worker: Worker
    model: Any
    measured: MeasurementResult | None = None

    def weights(self) -> MeasurementResult:
        return self.measured or self.model.weights()

    def measure(
        self, function: Callable[Concatenate[Any, _P], MeasurementResult], /, *arguments: _P.args, **options: _P.kwargs
    ) -> MeasurementResult:
        """Runs a module's function in the worker, with the model as its first argument."""
        result: MeasurementResult = self.model.measure(function, *arguments, **options)
        return result

    def __exit__(self, *_: object) -> None:
        self.worker.close()


class BaselineTooLargeError(OutOfMemoryError):
    """The model that the cell is compared with ran out of memory."""


class WorkerPool:
    """One device's workers. A model's float baseline stays loaded between its cells while there is memory to spare."""

    def __init__(self, server: Server, cache: Cache, device: str, threads: int | None = None) -> None:
        self.cache, self._server, self._device, self._threads = cache, server, device, threads
        self._baseline: tuple[ModelSource, Running] | None = None

    def fork(self) -> Worker:
        """A new worker on this device, for the caller to close."""
        with _closed_on_error(self._server.fork()) as worker:
            worker.call(devices.occupy, self._device, self._threads)
        return worker

    def options(self, job: Job) -> LoadOptions:
        """Downloads the job's model, and says where it is."""
        return load_options(job, self._device, self.cache, weights=True)

    def open(self, job: Job) -> Running:
        """Prepares and loads a cell: beside the baseline, or else alone, or else block by block.

        A backend that foresees a lack of memory goes block by block at once.
        """
        try:
            return self.alone_if_need_be(job, None, partial(self._open, job))
        except OutOfMemoryError:
            if job.stream or not job.can_stream:
                raise
        return self._open(replace(job, stream=True))

    def load(self, job: Job, artifact: Artifact) -> Running:
        """Loads an artifact in the job's backend, in a new worker."""
        options = self.options(job)
        with _closed_on_error(self.fork()) as worker:
            model = worker.create(
                _load, job.cell.backend, artifact._replace(weights=None), options, job.cell.capabilities
            )
            job.check_unchanged(self.cache)
        return Running(worker, model, artifact.weights)

    def saved(self, job: Job, quantize: Callable[[], Running]) -> Artifact:
        """The cell's quantized model as a folder in the cache. If it is not there, the one from `quantize` is saved."""
        assert job.scheme is not None

        def make(folder: Path) -> dict[str, Any]:
            running = quantize()
            with atomic_folder(folder) as partial:
                running.model.save(partial)
            return {"weights": running.weights().model_dump(mode="json")}

        # The machine, for the time that is kept with it, and because a method's sums may round by the thread count.
        inputs = job.calibration and job.calibration.fingerprint, job.file and job.file.fingerprint
        name = digest(job.model_key, job.scheme.to_dict(), inputs, job.machine)
        folder, record = self.cache.keep_file("calibrated", name, make)
        return Artifact(SAVED, folder, MeasurementResult.model_validate(record["weights"]))

    @contextmanager
    def baseline(self, job: Job) -> Iterator[Running]:
        """The job's float model, which is loaded if it is not held already."""
        with blaming("the float baseline"):
            if not self.holds_baseline(job):
                self._open(baseline_job(job))
            assert self._baseline is not None
            yield self._baseline[1]

    def holds_baseline(self, job: Job) -> bool:
        return self._baseline is not None and self._baseline[0] == job.source and self._baseline[1].worker.alive

    def make_room(self, job: Job) -> None:
        """Unloads the baseline unless the cell fits beside it. Its own job starts afresh too, for its peak memory."""
        if job.scheme is not None and self._baseline is not None and self.holds_baseline(job):
            with suppress(WorkerError):
                if self._baseline[1].model.has_room(2 * job.parameters):
                    return
        self.close()

    def alone_if_need_be(self, job: Job, cell: Running | None, work: Callable[[], _T]) -> _T:
        """Does the work. If memory runs out, it unloads the baseline, which is only kept for later, and retries."""
        try:
            return work()
        except OutOfMemoryError:
            if job.scheme is None or self._baseline is None:
                raise
        self.close()
        if cell is not None:
            cell.model.release()
        return work()

    def close(self) -> None:
        """Unloads the baseline."""
        if self._baseline is not None:
            self._baseline[1].worker.close()
            self._baseline = None

    def _open(self, job: Job) -> Running:
        self.make_room(job)
        prepared = job.cell.backend.prepare(job, self)
        running = prepared if isinstance(prepared, Running) else self.load(job, prepared)
        if job.scheme is None:
            self._baseline = job.source, running
        return running


def baseline_job(job: Job) -> Job:
    """The same job for the float model."""
    unset: dict[str, Any] = dict.fromkeys(("file", "checkpoint", "calibration", "libraries"))
    return replace(job, cell=job.cell.baseline, build=job.baseline_build, can_stream=False, stream=False, **unset)


def load_options(job: Job, device: str, cache: Cache, *, weights: bool) -> LoadOptions:
    folder = job.source.fetch(weights=weights).absolute()
    processor = job.processor.fetch(weights=False).absolute() if job.processor else None
    settings = (device, job.trust_remote_code, cache, job.access, job.items.fingerprints, job.source.fingerprint)
    longest = max((len(ids) for one in (job.windows, job.calibration) if one for ids in one.ids), default=0)
    longest = max(longest, _TASK_TOKENS * bool(job.tasks))
    sizes, own_gpus = (job.threads, job.parameters, job.memory, longest), "device" in (job.build or {})
    return LoadOptions(job.source.ref, folder, processor, *settings, *sizes, own_gpus)


def _load(backend: CellBackend, artifact: Artifact, options: LoadOptions, capabilities: frozenset[type]) -> LoadedModel:
    """Loads a model, and checks that it keeps its backend's promises."""
    model, blame = backend.load(artifact, options), f'the backend "{backend.name}"'
    if not isinstance(model, LoadedModel):
        raise QbenchError(f"{blame}: `load` returned a {type(model).__name__}. Return a LoadedModel.")
    if not hasattr(model, "options"):
        raise QbenchError(f"{blame}: its model's __init__ must first call super().__init__(options).")
    if lacking := [
        f"`{method}`, for {one.__name__}"
        for one, method in CAPABILITIES.items()
        if one in capabilities and not hasattr(model, method)
    ]:
        raise QbenchError(f"{blame}: its model lacks {'; '.join(lacking)}. Write it, or change `capabilities`.")
    return model


@contextmanager
def _closed_on_error(worker: Worker) -> Iterator[Worker]:
    try:
        yield worker
    except BaseException:
        worker.close()
        raise


@contextmanager
def blaming(other: str) -> Iterator[None]:
    """Reports a failure inside it as that of `other`, the model that the cell is compared with."""
    cause = f"{other}, which this cell is compared with, failed"
    try:
        yield
    except WorkerError as error:
        raise type(error)(f"{cause}: {error}", error.detail) from None
    except (OutOfMemoryError, TooLargeError) as error:
        raise BaselineTooLargeError(f"{cause}: {error}") from None
    except (QbenchError, NotFiniteError) as error:
        raise type(error)(f"{cause}: {error}") from None
