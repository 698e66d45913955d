"""A cell's speed beside its baseline's, and its peak memory. A suite's [speed] section asks for both."""

import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import cache
from typing import Any, Self

from qbench.protocols.inputs import EVENTS, Round, TimingSetup
from qbench.protocols.jobs import Job
from qbench.protocols.measurement import Measurement
from qbench.protocols.models import Memory, Timing
from qbench.protocols.pool import BaselineTooLargeError, Running, WorkerPool, blaming
from qbench.stats import metrics
from qbench.stats.table import is_speedup
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell, Metric
from qbench.store.samples import Samples, SpeedSamples, Timings
from qbench.store.suite_schema import Speed
from qbench.system.errors import OutOfMemoryError, UnavailableError
from qbench.system.machine import tuning
from qbench.workers.calls import Progress
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.endpoint import SERVER

# A gate is judged after `rounds` times each of these. Every look is a chance to be fooled by noise, so the number of
# looks is fixed beforehand and the intervals are widened for it.
LOOKS = (1, 2, 4, 8)
_WARM_UP_TOKENS = 4
_SETTLE_SECONDS = 0.02  # the OpenMP threads of the process that just ran spin for a moment before they sleep
_UNFUSED = (
    "Decoding was timed by the model's own step, for the baseline too, because the fused step cannot serve the {}: {}."
)
_UNCAPTURED = (
    "Decoding was timed without a CUDA graph, for the baseline too, because the {} cannot be captured: {}. "
    "The time to launch each kernel then hides much of a format's gain."
)

Timer = Callable[[Speed, int, int], Round]  # (settings, batch, decode steps)
_UNCOUNTED = Metric(value=None, reason="the weights that a decode step reads could not be counted")
_UNCOMPILED = Metric(value=None, reason="only torch's decode step is compiled")


class RetimeError(Exception):
    """The baseline cannot run in the cell's loop, and the cell is gone. Call `in_turn` again with a new one."""


class Rounds:
    """Decides the order and the number of timing rounds, and takes them."""

    def __init__(
        self,
        speed: Speed,
        machine: str,
        enough: Callable[[list[SpeedSamples]], bool] | None,
        progress: Progress = lambda _: None,
    ) -> None:
        self._speed, self._machine, self._enough, self._progress = speed, machine, enough, progress
        self._notices: list[str] = []

    def alternate(self, cell: Timer, baseline: Timer | None) -> MeasurementResult:
        """Times the two in alternate rounds, so that a change in the machine's load leaves their ratio alone."""
        sides = {"cell": cell} if baseline is None else {"cell": cell, "baseline": baseline}
        looks = LOOKS if self._enough else LOOKS[:1]
        self._start()
        for samples in self._samples:
            samples.looks = len(looks)
            samples.baseline = None if baseline is None else Timings()
        while not all(self._warm_up(side, timer) for side, timer in sides.items()):
            pass
        deadline, planned = time.monotonic() + self._speed.max_seconds, self._speed.rounds
        for done in range(1, planned * looks[-1] + 1):
            for samples in self._samples:
                for side in sorted(sides, reverse=done % 2 == 0):
                    self._take(sides[side], samples, getattr(samples, side))
            self._progress(min(done / planned, 1))
            at_look = done % planned == 0 and done // planned in looks
            if done >= planned and time.monotonic() > deadline:
                break
            if at_look and (self._enough is None or self._enough(self._samples)):
                return self._measurement(0.0)
        return self._measurement(self._speed.max_seconds if self._enough else 0.0)

    def in_turn(self, cell: Timer, unload_cell: Callable[[], object], baseline: Timer) -> MeasurementResult:
        """Times the cell, unloads it, and then times the baseline."""
        self._start()
        for samples in self._samples:
            samples.baseline, samples.alternated = Timings(), False
        for half, (side, timer) in enumerate((("cell", cell), ("baseline", baseline))):
            while not self._warm_up(side, timer):
                if side == "baseline":
                    raise RetimeError
            for done in range(1, self._speed.rounds + 1):
                for samples in self._samples:
                    self._take(timer, samples, getattr(samples, side))
                self._progress((half + done / self._speed.rounds) / 2)
            unload_cell()
        notice = (
            "The cell and its baseline did not fit in memory together, so they were timed in turn. "
            "A change in the machine's load between the two shows up in the speed-up."
        )
        return self._measurement(self._speed.max_seconds, notice)

    def of_cell_alone(self) -> MeasurementResult:
        """The cell's rounds, once `in_turn` has failed on the baseline."""
        for samples in self._samples:
            samples.baseline = None
        return self._measurement(self._speed.max_seconds)

    def _start(self) -> None:
        shape = self._speed.model_dump(include={"prompt", "generate"})
        self._samples = [
            SpeedSamples(batch=batch, machine=self._machine, cell=Timings(), **shape) for batch in self._speed.batch
        ]

    def _measurement(self, gave_up_at: float, *notices: str) -> MeasurementResult:
        return MeasurementResult(
            samples=Samples(speed=self._samples),
            protocol={"clock": EVENTS} if self._setup.clock == EVENTS else {},
            notices=[*self._notices, *notices],
            kernels=dict(self._setup.kernels or {}),
            kernel_faults=list(self._setup.kernel_faults),
            gave_up_at=gave_up_at,
        )

    def _warm_up(self, side: str, timer: Timer) -> bool:
        """Runs one side untimed, the cell first. Any compiling happens here, before the time cap starts to run.

        False when a step cannot be fused or captured: that is then off for both sides, which must warm up again.
        """
        for samples in self._samples:
            first = timer(self._speed, samples.batch, min(samples.generate, _WARM_UP_TOKENS))
            if not isinstance(first, Round):
                raise QbenchError("the backend's `time_round` must return a qbench.backends.Round.")
            setup = first.setup
            whose = "model" if side == "cell" else "baseline"
            if setup.unfused is not None and self._speed.fused_step:
                self._give_up("fused_step", _UNFUSED.format(whose, setup.unfused))
                return False
            if setup.uncaptured is not None and self._speed.cuda_graph:
                self._give_up("cuda_graph", _UNCAPTURED.format(whose, setup.uncaptured))
                return False
            if side == "cell":
                self._setup: TimingSetup = setup
                samples.loop, samples.step_bytes, samples.compile_seconds = setup[:3]
                samples.unit, samples.joules_per_token = setup.unit, setup.joules_per_token
            elif setup.loop != samples.loop:
                raise QbenchError(
                    f'the cell decodes in the "{samples.loop}" loop and its baseline in the "{setup.loop}" loop, so '
                    "their speeds do not compare. Give both the same model class."
                )
        # A GPU's allocator and libraries pay once for each new length, so every length is met before the first round.
        for samples in self._samples if setup.clock == EVENTS else ():
            timer(self._speed, samples.batch, samples.generate)
        return True

    def _give_up(self, setting: str, notice: str) -> None:
        self._speed = self._speed.model_copy(update={setting: False})
        self._notices.append(notice)

    def _take(self, timer: Timer, samples: SpeedSamples, timings: Timings) -> None:
        time.sleep(_SETTLE_SECONDS)
        seconds = timer(self._speed, samples.batch, samples.generate)
        for name in Timings.model_fields:
            getattr(timings, name).append(getattr(seconds, name))


def no_speed_baseline(backend: str) -> str:
    if backend == SERVER:
        return "a server runs on its own hardware, with no float model beside it to be timed against"
    return f"{backend} has no float model to be timed against, as it defines no `float_type` and `speed_baseline`"


class _OfSpeedSection(Measurement):
    uses_text = False

    @classmethod
    def for_job(cls, name: str, job: Job) -> list[Self]:
        return [cls(name, job)] if job.suite.speed else []

    @property
    def section(self) -> Speed:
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


def _peak_memory(model: Any, speed: Speed, machine: str) -> MeasurementResult:
    peaks: MeasurementResult = model.peak_memory(speed, machine)
    return peaks


class PairedSpeed(_OfSpeedSection):
    needs, loads_baseline = (Timing,), True

    def key(self) -> Any:
        return [super().key(), self.section.model_dump(exclude={"max_seconds"})]

    def run(self, cell: Running, pool: WorkerPool, progress: Progress) -> MeasurementResult:
        job = self.job
        rounds = Rounds(self.section, job.machine, job.enough_rounds, progress)
        if job.scheme is None or (job.cell.has_own_backend and not job.cell.backend.float_type):
            try:
                return rounds.alternate(cell.model.time_round, None)
            except UnavailableError as error:
                return MeasurementResult(unavailable=str(error))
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
        try:
            with blaming(f"{backend.name}'s {backend.float_type}"):
                artifact = backend.speed_baseline(job, pool)
        except UnavailableError as error:
            return rounds.alternate(cell.model.time_round, None).model_copy(update={"unpaired": str(error)})
        with ExitStack() as stack:
            floats = cache(lambda: stack.enter_context(pool.load(job, artifact)))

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
        elif timed and spec.has_own_backend and not spec.backend.float_type:
            alone = Metric(value=None, reason=no_speed_baseline(spec.backend.name))
            cell.metrics |= dict.fromkeys(self.at_each_batch([*filter(is_speedup, names)]), alone)
        kept = {"batch", "prompt", "rounds"} | ({"generate"} if spec.model.generates else set())
        cell.protocol["speed"] = protocol = section.model_dump(include=kept)
        if timed:
            protocol |= {"rounds": len(timed[0].cell.decode), "loop": timed[0].loop, **own.protocol}
        if timed and spec.has_own_backend and spec.backend.float_type:
            protocol["against"] = f"{spec.backend.name}'s {spec.backend.float_type}"
