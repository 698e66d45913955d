"""Runs jobs on one device, each in a fresh process."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

from qbench.data.models import ModelSource, check_unchanged
from qbench.execute import timing
from qbench.execute.jobs import FIDELITY, MEMORY, SPEED, WEIGHTS, Job, Sink
from qbench.execute.workers import ForkServer, Worker, WorkerDiedError, WorkerError
from qbench.measure.inputs import NotFiniteError, Progress
from qbench.store.cache import Cache, hash_file
from qbench.store.measurement import Measurement
from qbench_kernels.errors import QbenchError

_FLOAT_BYTES = 4  # for each parameter, at most
_BASELINE_FAILED = "the float baseline, which this cell is compared with, failed"


class Runner:
    """Keeps a model's float baseline loaded between its cells, while there is memory to spare."""

    def __init__(self, server: ForkServer, cache: Cache, device: str, threads: int | None = None) -> None:
        self._server, self._cache, self._device, self._threads = server, cache, device, threads
        self._baseline: tuple[ModelSource, Worker] | None = None

    def run(self, job: Job, sink: Sink) -> None:
        sink.progress(WEIGHTS, 0)
        steps = [step for step in job.steps if step != WEIGHTS]
        if FIDELITY in steps and job.scheme is not None and not self._has_reference(job):
            # Before the cell loads, so that the two need not fit in memory together.
            with _reporting(FIDELITY, sink):
                steps.remove(FIDELITY)
                with self._as_baseline(job) as baseline:
                    self._record_reference(job, baseline, lambda _: None)
                steps = [step for step in job.steps if step != WEIGHTS]
        self._make_room(job)
        worker = None
        with _reporting(WEIGHTS, sink):
            worker, weights = self._load(job, as_baseline=job.scheme is None)
        if worker is None:
            return
        try:
            if WEIGHTS in job.steps:
                sink.measured(WEIGHTS, weights)
            for step in steps:
                sink.progress(step, 0)
                with _reporting(step, sink):
                    sink.measured(step, self._measure(job, worker, step, partial(sink.progress, step)))
                if worker.closed:
                    break
        finally:
            if job.scheme is not None:
                worker.close()

    def close(self) -> None:
        if self._baseline is not None:
            self._baseline[1].close()
            self._baseline = None

    def _load(self, job: Job, *, as_baseline: bool) -> tuple[Worker, Measurement]:
        folder = job.source.fetch()
        worker = self._server.fork()
        try:
            worker.call("qbench.measure.devices:occupy", self._device, self._threads)
            settings = (job.source.ref.dtype, self._device, job.trust_remote_code, self._cache)
            worker.call("qbench.measure.subject:Subject", folder, *settings)
            check_unchanged(job.source, self._cache)
            weights = worker.call("quantize", None if as_baseline else job.scheme, FIDELITY in job.steps)
        except BaseException:
            worker.close()
            raise
        if as_baseline:
            self._baseline = job.source, worker
        return worker, weights

    def _make_room(self, job: Job) -> None:
        # The baseline's own job starts afresh too, for its peak memory.
        if job.scheme is None or not self._holds_baseline(job):
            self.close()
        elif self._baseline is not None:
            with suppress(WorkerError):
                if self._fits(self._baseline[1], job, copies=2):
                    return
            self.close()

    def _holds_baseline(self, job: Job) -> bool:
        return self._baseline is not None and self._baseline[0] == job.source and self._baseline[1].alive

    def _fits(self, observer: Worker, job: Job, copies: float) -> bool:
        return bool(observer.call("free_bytes") > copies * _FLOAT_BYTES * job.parameters)

    @contextmanager
    def _as_baseline(self, job: Job) -> Iterator[Worker]:
        try:
            if not self._holds_baseline(job):
                self.close()
                self._load(job, as_baseline=True)
            assert self._baseline is not None
            yield self._baseline[1]
        except WorkerError as error:
            raise type(error)(f"{_BASELINE_FAILED}: {error}", error.detail) from None
        except (QbenchError, NotFiniteError) as error:
            raise type(error)(f"{_BASELINE_FAILED}: {error}") from None

    def _measure(self, job: Job, worker: Worker, step: str, progress: Progress) -> Measurement:
        if step == SPEED:
            return self._time(job, worker, progress)
        if step == FIDELITY and job.scheme is None:
            return self._record_reference(job, worker, progress)
        if step == MEMORY:
            measurement = worker.call("memory", job.speed, job.machine)
        elif step == FIDELITY:
            measurement = worker.call("fidelity", job.windows, self._reference_path(job), progress=progress)
        else:
            request, fingerprint = job.tasks[step]
            measurement = worker.call("task", request, job.access, fingerprint, progress=progress)
        return cast(Measurement, measurement)

    def _time(self, job: Job, worker: Worker, progress: Progress) -> Measurement:
        time_cell = partial(worker.call, "time_round")

        def time_baseline(*shape: object) -> Any:
            with self._as_baseline(job) as baseline:
                return baseline.call("time_round", *shape)

        assert job.speed is not None
        rounds = timing.Rounds(job.speed, job.machine, job.enough_rounds, progress)
        if job.scheme is None:
            return rounds.alternate(time_cell, None)
        if self._holds_baseline(job) or self._fits(worker, job, copies=1.25):
            return rounds.alternate(time_cell, time_baseline)
        return rounds.in_turn(time_cell, worker.close, time_baseline)

    def _reference_path(self, job: Job) -> Path:
        return self._cache.folder / "references" / job.reference_key

    def _has_reference(self, job: Job) -> bool:
        path, checksum = self._reference_path(job), self._cache.get(job.reference_key)
        return checksum is not None and path.is_file() and hash_file(path) == checksum

    def _record_reference(self, job: Job, baseline: Worker, progress: Progress) -> Measurement:
        path = self._reference_path(job)
        measurement: Measurement = baseline.call("record_reference", job.windows, path, progress=progress)
        self._cache.put(job.reference_key, hash_file(path))
        return measurement


@contextmanager
def _reporting(step: str, sink: Sink) -> Iterator[None]:
    """Whatever goes wrong in a step stays with its cell."""
    try:
        yield
    except NotFiniteError as error:
        sink.measured(step, Measurement(failure=f"{step}: {error}"))
    except WorkerDiedError as error:
        sink.lost(step, str(error), error.detail)
    except WorkerError as error:
        sink.crashed(step, str(error), error.detail)
    except QbenchError as error:
        sink.crashed(step, str(error), "")
