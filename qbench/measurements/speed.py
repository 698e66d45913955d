"""A cell's speed beside its baseline's, and its peak memory. A suite's [speed] section asks for both."""

from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, Self

from qbench.measurements.rounds import RetimeError, Rounds
from qbench.protocols.inputs import Round
from qbench.protocols.jobs import Job
from qbench.protocols.measurement import Measurement
from qbench.protocols.models import Memory, Timing
from qbench.protocols.pool import BaselineTooLargeError, Running, WorkerPool, blaming
from qbench.stats import metrics
from qbench.store import suite_schema
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell, Metric
from qbench.system.errors import OutOfMemoryError
from qbench.system.machine import tuning
from qbench.workers.calls import Progress

_UNCOUNTED = Metric(value=None, reason="the weights that a decode step reads could not be counted")
_UNCOMPILED = Metric(value=None, reason="only torch's decode step is compiled")


class _OfSpeedSection(Measurement):
    uses_text = False

    @classmethod
    def for_job(cls, name: str, job: Job) -> list[Self]:
        return [cls(name, job)] if job.suite.speed else []

    @property
    def section(self) -> suite_schema.Speed:
        assert self.job.suite.speed is not None
        return self.job.suite.speed

    def key(self) -> Any:
        return [self.section.model_dump(include={"batch", "prompt", "generate"}), self.job.machine, tuning()]

    def at_each_batch(self, names: Iterable[str]) -> list[str]:
        return [
            name + metrics.batch_suffix(batch, self.section.batch) for batch in self.section.batch for name in names
        ]


class PeakMemory(_OfSpeedSection):
    needs = (Memory,)

    def run(self, cell: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        return cell.measure(_peak_memory, self.section, self.job.machine)

    def add_to(self, cell: Cell, own: MeasurementResult, baseline: MeasurementResult) -> None:
        cell.samples.memory = own.samples.memory
        cell.metrics |= own.missing(self.at_each_batch([metrics.MEMORY_METRIC, metrics.MODEL_MEMORY_METRIC]))
        cell.metrics |= metrics.memory_metrics(own.samples.memory) if own.samples.memory else {}


def _peak_memory(model: Any, speed: suite_schema.Speed, machine: str) -> MeasurementResult:
    peaks: MeasurementResult = model.peak_memory(speed, machine)
    return peaks


class Speed(_OfSpeedSection):
    needs, loads_baseline = (Timing,), True

    def key(self) -> Any:
        return [super().key(), self.section.model_dump(exclude={"max_seconds"})]

    def run(self, cell: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        job = self.job
        rounds = Rounds(self.section, job.machine, job.enough_rounds, progress)
        if job.scheme is None or (job.cell.has_own_backend and not job.cell.backend.float_type):
            return rounds.alternate(cell.model.time_round, None)
        return (self._beside_own_floats if job.cell.has_own_backend else self._beside_baseline)(cell, pool, rounds)

    def _beside_baseline(self, cell: Running, pool: WorkerPool, rounds: Rounds) -> MeasurementResult:
        job = self.job

        def time_baseline(*shape: Any) -> Round:
            with pool.baseline(job) as baseline:
                seconds: Round = baseline.model.time_round(*shape)
                return seconds

        if pool.holds_baseline(job) or cell.model.has_room(1.25 * job.parameters):
            with suppress(OutOfMemoryError):  # the two models fit, but not with their caches
                return rounds.alternate(cell.model.time_round, time_baseline)
            pool.close()
            cell.model.release()
        try:
            with suppress(RetimeError):
                return rounds.in_turn(cell.model.time_round, cell.worker.close, time_baseline)
            while True:  # each attempt has given up the fused step, or graphs
                pool.close()
                with pool.open(job) as again, suppress(RetimeError):
                    return rounds.in_turn(again.model.time_round, again.worker.close, time_baseline)
        except BaselineTooLargeError:
            return rounds.of_cell_alone().without_baseline()

    def _beside_own_floats(self, cell: Running, pool: WorkerPool, rounds: Rounds) -> MeasurementResult:
        job, backend = self.job, self.job.cell.backend
        with ExitStack() as stack:
            floats = cache(lambda: stack.enter_context(pool.load(job, backend.speed_baseline(job, pool))))

            def time_floats(*shape: Any) -> Round:
                with blaming(f"{backend.name}'s {backend.float_type}"):
                    seconds: Round = floats().model.time_round(*shape)
                    return seconds

            if cell.model.has_room(0.75 * job.parameters):
                return rounds.alternate(cell.model.time_round, time_floats)
            return rounds.in_turn(cell.model.time_round, cell.worker.close, time_floats)

    def add_to(self, cell: Cell, own: MeasurementResult, baseline: MeasurementResult) -> None:
        spec, section = self.job.cell, self.section
        cell.samples.speed = timed = own.samples.speed
        names = list(metrics.SPEED_METRICS if spec.model.generates else metrics.FORWARD_METRICS)
        cell.metrics |= own.missing(self.at_each_batch(names + [metrics.COMPILE_METRIC] * section.compile))
        if timed and spec.model.generates:
            cell.metrics |= dict.fromkeys(self.at_each_batch(["decode_bandwidth"]), _UNCOUNTED)
        if timed and section.compile:
            cell.metrics |= dict.fromkeys(self.at_each_batch([metrics.COMPILE_METRIC]), _UNCOMPILED)
        cell.metrics |= metrics.speed_metrics(timed, own is baseline)
        if own.unpaired:
            cell.metrics |= own.missing(self.at_each_batch([name for name in names if name.endswith("_speedup")]))
        kept = {"batch", "prompt", "rounds"} | ({"generate"} if spec.model.generates else set())
        cell.protocol["speed"] = protocol = section.model_dump(include=kept)
        if timed:
            protocol |= {"rounds": len(timed[0].cell.decode), "loop": timed[0].loop, **own.protocol}
        if timed and spec.has_own_backend and spec.backend.float_type:
            protocol["against"] = f"{spec.backend.name}'s {spec.backend.float_type}"
