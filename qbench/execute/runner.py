"""Takes a job's measurements on one device, each job in a fresh process."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple, cast

from qbench.artifacts.models import check_unchanged
from qbench.execute.file_sizes import file_bytes
from qbench.execute.jobs import AGREEMENT, FIDELITY, MEMORY, SPEED, WEIGHTS, Job, Sink
from qbench.execute.subjects import OtherTooLargeError, Subjects, blaming, fits
from qbench.measurements import rounds as timing
from qbench.store.cache import Cache, hash_file
from qbench.store.measurement_result import MeasurementResult
from qbench.system.errors import NotFiniteError, OutOfMemoryError
from qbench.workers.calls import Progress, Worker
from qbench.workers.client import ForkServer, WorkerDiedError, WorkerError
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.scheme import ONNX_RUNTIME

_UNPAIRED = "the float baseline does not fit in memory, so there is nothing to compare with"


class _Reference(NamedTuple):
    """What a cell's fidelity is measured against, besides the baseline's stored states."""

    head: Path | None = None  # None: the cell's own is the same
    lacking: bool = False


class Runner:
    def __init__(self, server: ForkServer, cache: Cache, device: str, threads: int | None = None) -> None:
        self._cache, self._subjects = cache, Subjects(server, cache, device, threads)

    def run(self, job: Job, sink: Sink) -> None:
        sink.progress(WEIGHTS, 0)
        steps = [step for step in job.steps if step != WEIGHTS]
        reference = _Reference()
        if FIDELITY in steps and job.scheme is not None:
            # Before the cell loads, so that the two need not fit in memory together.
            with _reporting(FIDELITY, sink):
                steps.remove(FIDELITY)
                reference = self._reference(job)
                steps = [step for step in job.steps if step != WEIGHTS]
        worker = None
        with _reporting(WEIGHTS, sink):
            worker, weights = self._subjects.prepare(job)
        if worker is None:
            return
        try:
            if weights is not None and WEIGHTS in job.steps:
                if job.calibration is not None:
                    job.calibration.note_in(weights)
                assert weights.weights is not None
                weights.weights.file_bytes = file_bytes(job, weights.weights, self._subjects.derived)
                sink.measured(WEIGHTS, weights)
            for step in steps:
                sink.progress(step, 0)
                with _reporting(step, sink):
                    measure = partial(self._measure, job, worker, step, reference, partial(sink.progress, step))
                    alone = partial(self._subjects.alone_if_need_be, job, worker, measure)
                    sink.measured(step, measure() if step == SPEED else alone())
                if not worker.alive:
                    break
        finally:
            if job.scheme is not None:
                worker.close()

    def close(self) -> None:
        self._subjects.close()

    def _measure(
        self, job: Job, worker: Worker, step: str, reference: _Reference, progress: Progress
    ) -> MeasurementResult:
        if step == SPEED:
            return self._time(job, worker, progress)
        if step == FIDELITY and job.scheme is None:
            return self._record_reference(job, worker, progress)
        if step == MEMORY:
            measurement = worker.request("memory", job.speed, job.machine)
        elif step == FIDELITY and reference.lacking:
            measurement = _unpaired(worker.request("perplexity", job.windows, progress=progress))
        elif step == FIDELITY:
            head = [reference.head] if job.runtime in (None, ONNX_RUNTIME) else []
            measurement = worker.request("fidelity", job.windows, self._reference_path(job), *head, progress=progress)
        elif step == AGREEMENT:
            measurement = worker.request("agreement", job.probe, progress=progress)
            self._subjects.check_file(job)
        else:
            request, fingerprint = job.tasks[step]
            measurement = worker.request("task", request, job.access, fingerprint, progress=progress)
        if step in job.tasks or job.runtime is not None:  # the tokenizer, or the weights, were read only now
            check_unchanged(job.source, self._cache)
        if step == FIDELITY and job.items:
            check_unchanged(job.processor or job.source, self._cache)
        return cast(MeasurementResult, measurement)

    def _time(self, job: Job, worker: Worker, progress: Progress) -> MeasurementResult:
        time_cell = partial(worker.request, "time_round")

        def time_baseline(*shape: object) -> Any:
            with self._subjects.as_baseline(job) as baseline:
                return baseline.request("time_round", *shape)

        assert job.speed is not None
        rounds = timing.Rounds(job.speed, job.machine, job.enough_rounds, progress)
        if job.scheme is None:
            return rounds.alternate(time_cell, None)
        if job.runtime is not None:
            return self._time_hosted(job, worker, rounds)
        if self._subjects.holds_baseline(job) or fits(worker, job, copies=1.25):
            with suppress(OutOfMemoryError):  # the two models fit, but not with their caches
                return rounds.alternate(time_cell, time_baseline)
            self._subjects.clear_the_device(job, worker)
        try:
            with suppress(timing.RetimeError):
                return rounds.in_turn(time_cell, worker.close, time_baseline)
            while True:  # each attempt has given up the fused step, or graphs
                self._subjects.close()
                with self._subjects.prepare(job)[0] as again, suppress(timing.RetimeError):
                    return rounds.in_turn(partial(again.request, "time_round"), again.close, time_baseline)
        except OtherTooLargeError:
            return _unpaired(rounds.without_baseline())

    def _time_hosted(self, job: Job, worker: Worker, rounds: timing.Rounds) -> MeasurementResult:
        with ExitStack() as workers:
            floats = lru_cache(lambda: workers.enter_context(self._subjects.host_floats(job)))

            def time_floats(*shape: object) -> Any:
                with blaming(f"{job.runtime}'s {'float32' if job.runtime == ONNX_RUNTIME else 'F16'}"):
                    return floats().request("time_round", *shape)

            if fits(worker, job, copies=0.75):
                return rounds.alternate(partial(worker.request, "time_round"), time_floats)
            return rounds.in_turn(partial(worker.request, "time_round"), worker.close, time_floats)

    def _reference(self, job: Job) -> _Reference:
        try:
            if not self._has_reference(job):
                with self._subjects.as_baseline(job) as baseline:
                    self._record_reference(job, baseline, lambda _: None)
            own_head = job.runtime is None and job.own_head
            return _Reference(self._subjects.derived.head(job) if own_head else None)
        except OtherTooLargeError:
            if job.runtime or job.source.ref.workload:  # no figure of theirs does without the float model
                raise
            return _Reference(lacking=True)

    def _reference_path(self, job: Job) -> Path:
        return self._cache.folder / "references" / job.reference_key

    def _has_reference(self, job: Job) -> bool:
        path, checksum = self._reference_path(job), self._cache.get(job.reference_key)
        return checksum is not None and path.is_file() and hash_file(path) == checksum

    def _record_reference(self, job: Job, baseline: Worker, progress: Progress) -> MeasurementResult:
        path = self._reference_path(job)
        measurement: MeasurementResult = baseline.request("record_reference", job.windows, path, progress=progress)
        self._cache.put(job.reference_key, hash_file(path))
        return measurement


def _unpaired(measurement: MeasurementResult) -> MeasurementResult:
    return measurement.model_copy(update={"unpaired": _UNPAIRED})


@contextmanager
def _reporting(step: str, sink: Sink) -> Iterator[None]:
    """Whatever goes wrong in a step stays with its cell."""
    try:
        yield
    except NotFiniteError as error:
        sink.measured(step, MeasurementResult(failure=f"{step}: {error}"))
    except WorkerDiedError as error:
        sink.lost(step, str(error), error.detail)
    except WorkerError as error:
        sink.crashed(step, str(error), error.detail)
    except QbenchError as error:
        sink.crashed(step, str(error), "")
