"""Loads a job's models into workers, within the device's memory."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import TypeVar

from qbench.artifacts.models import ModelSource, check_unchanged
from qbench.execute import workloads
from qbench.execute.derived import Derived, Made, needs_only_importance
from qbench.execute.identity import library_versions
from qbench.execute.jobs import WEIGHTS, Job
from qbench.protocols.inputs import Loading
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult
from qbench.system.errors import NotFiniteError, OutOfMemoryError
from qbench.workers.calls import Worker
from qbench.workers.client import ForkServer, WorkerError
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.scheme import ONNX_RUNTIME, Scheme

_T = TypeVar("_T")
_STREAMING_MARGIN = 1.25  # times the float weights: with less room than that, a cell that can is packed as it loads


class OtherTooLargeError(OutOfMemoryError):
    """The model that the cell is compared with ran out of memory."""


class Subjects:
    """Keeps a model's float baseline loaded between its cells, while there is memory to spare."""

    def __init__(self, server: ForkServer, cache: Cache, device: str, threads: int | None) -> None:
        self._server, self._cache, self._device, self._threads = server, cache, device, threads
        self._baseline: tuple[ModelSource, Worker] | None = None
        self.derived = Derived(cache, self._fork, self.as_baseline)

    def close(self) -> None:
        if self._baseline is not None:
            self._baseline[1].close()
            self._baseline = None

    def alone_if_need_be(self, job: Job, worker: Worker | None, work: Callable[[], _T]) -> _T:
        """A baseline that is only kept for later must not be what a cell runs out of memory on."""
        try:
            return work()
        except OutOfMemoryError:
            if job.scheme is None or self._baseline is None:
                raise
        self.clear_the_device(job, worker)
        return work()

    def clear_the_device(self, job: Job, worker: Worker | None) -> None:
        self.close()
        if worker is not None and job.runtime is None:
            worker.request("release")

    def prepare(self, job: Job) -> tuple[Worker, MeasurementResult | None]:
        """Beside the baseline, or else alone, or else without its float weights ever being whole."""
        if job.streams and job.source.ref.device_map is not None:
            return self.alone_if_need_be(job, None, partial(self._prepare_once, job, stream=True))
        try:
            return self.alone_if_need_be(job, None, partial(self._prepare_once, job))
        except OutOfMemoryError:
            if not job.streams or job.source.ref.random:
                raise
        return self._prepare_once(job, stream=True)

    def _prepare_once(self, job: Job, stream: bool = False) -> tuple[Worker, MeasurementResult | None]:
        """The worker that holds the cell's model, and the measurement of its weights."""
        _check_libraries(job)
        if job.source.ref.workload is not None:
            return self._prepare_workload(job)
        importance = self.derived.importance(job)
        self._make_room(job)
        if job.checkpoint is not None:
            return self._prepare_checkpoint(job, job.checkpoint.fetch())
        if job.calibration is not None and not needs_only_importance(job):
            return self._prepare_calibrated(job, stream)
        if job.scheme is None or (job.file is None and job.runtime is None):
            return self._load(job, job.scheme, importance, stream)
        file = self.derived.mix_file(job, importance) if job.file is None else Made(job.file.shards[0], [])
        if job.runtime is None:
            worker, weights = self._load(job, Scheme(job.scheme.name, file=str(file.path)))
            with _closed_on_error(worker):
                return worker, self._with_metadata(job, weights)
        weighed = self._with_metadata(job, self._weigh(job, file)) if WEIGHTS in job.steps else None
        return self._host(job, file.path), weighed

    def _with_metadata(self, job: Job, weights: MeasurementResult) -> MeasurementResult:
        """Checks a user's GGUF file against the model. In a process apart, so that no peak holds the tokenizer."""
        if job.file is not None and WEIGHTS in job.steps:
            with self._fork() as worker:
                arguments = (job.file.shards[0], job.source.fetch(), job.trust_remote_code)
                worker.request("qbench.backends.torch.gguf_metadata:compare_with_checkpoint", *arguments).note_in(
                    weights
                )
            self.check_file(job)
        return weights

    def _prepare_workload(self, job: Job) -> tuple[Worker, MeasurementResult]:
        self._make_room(job)
        if job.scheme is not None and (job.runtime or job.source.ref.file):
            file, weights = self.derived.onnx_file(job, job.scheme)
            return self._open_workload(job, workloads.ONNX_SUBJECT, file), weights
        if job.scheme is None or not job.scheme.takes_calibration or job.source.ref.generates:
            return self._load(job, job.scheme, job.calibration)
        with self._fork() as worker:
            batches = worker.request(workloads.CALIBRATION_BATCHES, workloads.setup_of(job, self._device, self._cache))
        return self._load(job, job.scheme, batches)

    def _open_workload(self, job: Job, kind: str, *arguments: object) -> Worker:
        setup = workloads.setup_of(job, self._device, self._cache)
        with _closed_on_error(self._fork()) as worker:
            worker.request(kind, setup, *arguments)
            check_unchanged(job.source, self._cache)
        return worker

    def _prepare_calibrated(self, job: Job, stream: bool) -> tuple[Worker, MeasurementResult]:
        """Calibrated once, in a process apart: later measurements repeat none of it, and its memory is in no peak."""
        if (kept := self.derived.calibrated(job)) is None:
            worker, weights = self._load(job, job.scheme, job.calibration, stream)
            with _closed_on_error(worker):
                try:
                    self.derived.keep_calibrated(job, worker, weights)
                except QbenchError as error:
                    weights.notices.append(f"The calibrated model is not cached, so a rerun calibrates again: {error}")
                    return worker, weights
                if job.steps == (WEIGHTS,) or (kept := self.derived.calibrated(job)) is None:
                    return worker, weights
            worker.close()
        return self._open(job, "CalibratedSubject", kept[0]), kept[1]

    def _prepare_checkpoint(self, job: Job, folder: Path) -> tuple[Worker, MeasurementResult | None]:
        weights = None
        if WEIGHTS in job.steps:  # in a process apart, since it needs the float weights too
            with self._fork() as worker:
                settings = (job.source.ref.dtype, self._device, job.trust_remote_code, _loading(job).device_map)
                weights = worker.request(
                    "qbench.backends.torch.loading.quantized:weigh_checkpoint", job.source.fetch(), folder, *settings
                )
        return self._open(job, "CheckpointSubject", folder), weights

    def _weigh(self, job: Job, file: Made) -> MeasurementResult:
        """In a process apart, which leaves no trace in the runtime's peak memory."""
        with self._fork() as worker:
            settings = (job.source.ref.dtype, job.trust_remote_code, job.scheme, file.path)
            measurement: MeasurementResult = worker.request(
                "qbench.backends.gguf.model:weigh_file", job.source.fetch(), *settings
            )
        check_unchanged(job.source, self._cache)
        assert measurement.weights is not None
        measurement.weights.quantize_seconds = file.seconds
        measurement.notices += file.notices
        return measurement

    def _fork(self) -> Worker:
        with _closed_on_error(self._server.fork()) as worker:
            worker.request("qbench.system.devices:occupy", self._device, self._threads)
        return worker

    def _open(
        self, job: Job, kind: str, quantized: Path | None = None, margin: float = 1, *, is_baseline: bool = False
    ) -> Worker:
        if job.source.ref.workload is not None:
            return self._open_workload(job, workloads.subject_class(job.source.ref))
        folder, how = job.source.fetch(), _loading(job)._replace(room=int(margin * job.parameters), quantized=quantized)
        with _closed_on_error(self._fork()) as worker:
            settings = (job.source.ref.dtype, self._device, job.trust_remote_code, self._cache, how, is_baseline)
            worker.request(f"qbench.backends.torch.causal_lm:{kind}", folder, *settings)
            check_unchanged(job.source, self._cache)
            if quantized is not None and job.checkpoint is not None:
                check_unchanged(job.checkpoint, self._cache)
        return worker

    def _load(
        self, job: Job, scheme: Scheme | None, calibration: object = None, stream: bool = False
    ) -> tuple[Worker, MeasurementResult]:
        margin = _STREAMING_MARGIN if scheme is not None and job.streams else 1
        kind = "StreamedSubject" if stream else "Subject"
        with _closed_on_error(self._open(job, kind, None, margin, is_baseline=scheme is None)) as worker:
            weights = worker.request("quantize", scheme, calibration)
            if stream:
                check_unchanged(job.source, self._cache)
            if scheme is not None:
                self.check_file(job)
        if scheme is None:
            self._baseline = job.source, worker
        return worker, weights

    def _host(self, job: Job, file: Path) -> Worker:
        with _closed_on_error(self._fork()) as worker:
            settings = (job.source.ref.dtype, job.trust_remote_code, self._cache, job.runtime, file)
            worker.request("qbench.backends.gguf.model:HostedSubject", job.source.fetch(), *settings)
            self.check_file(job)
        return worker

    def host_floats(self, job: Job) -> Worker:
        if job.runtime == ONNX_RUNTIME:
            return self._open_workload(job, workloads.ONNX_SUBJECT, self.derived.onnx_file(job, None)[0])
        return self._host(job, self.derived.float_file(job, "f16").path)

    def check_file(self, job: Job) -> None:
        """After each reading of it: figures are stored under the content that the run began with."""
        if job.file is not None:
            job.file.check_unchanged(self._cache)

    def _make_room(self, job: Job) -> None:
        # The baseline's own job starts afresh too, for its peak memory.
        if job.scheme is None or not self.holds_baseline(job):
            self.close()
        elif self._baseline is not None:
            with suppress(WorkerError):
                if fits(self._baseline[1], job, copies=2):
                    return
            self.close()

    def holds_baseline(self, job: Job) -> bool:
        return self._baseline is not None and self._baseline[0] == job.source and self._baseline[1].alive

    @contextmanager
    def as_baseline(self, job: Job) -> Iterator[Worker]:
        with blaming("the float baseline"):
            if not self.holds_baseline(job):
                self.close()
                self._load(job, None)
            assert self._baseline is not None
            yield self._baseline[1]


def fits(observer: Worker, job: Job, copies: float) -> bool:
    """Whether the device has room for so many more times the float weights."""
    return bool(observer.request("free_bytes") > copies * observer.request("float_width") * job.parameters)


def _loading(job: Job) -> Loading:
    return Loading(job.source.ref.random, json.loads(job.source.ref.device_map or "null"))


def _check_libraries(job: Job) -> None:
    """A node of a cluster may have others than the driver."""
    if job.scheme is not None and job.scheme.outside is not None:
        here, wanted = library_versions(job.scheme.outside.libraries), job.libraries or {}
        if name := next((name for name in here | wanted if here.get(name) != wanted.get(name)), None):
            raise QbenchError(
                f"{name} is {here.get(name, 'missing')} where the cell runs, and {wanted.get(name, 'missing')} where "
                "the run started. Install the same in both."
            )


@contextmanager
def _closed_on_error(worker: Worker) -> Iterator[Worker]:
    try:
        yield worker
    except BaseException:
        worker.close()
        raise


@contextmanager
def blaming(other: str) -> Iterator[None]:
    cause = f"{other}, which this cell is compared with, failed"
    try:
        yield
    except WorkerError as error:
        raise type(error)(f"{cause}: {error}", error.detail) from None
    except OutOfMemoryError as error:
        raise OtherTooLargeError(f"{cause}: {error}") from None
    except (QbenchError, NotFiniteError) as error:
        raise type(error)(f"{cause}: {error}") from None
