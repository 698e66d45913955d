"""A job is the measurements that one cell still lacks. An executor runs jobs, and reports to a sink."""

from collections.abc import Callable
from concurrent import futures
from dataclasses import dataclass, field
from typing import Any, Protocol

from qbench.artifacts.gguf_files import FileSource
from qbench.artifacts.models import ModelSource
from qbench.protocols.inputs import CalibrationWindows, DataAccess, TaskRequest, Windows
from qbench.store.measurement_result import MeasurementResult
from qbench.store.samples import SpeedSamples
from qbench.store.suite_schema import Speed
from qbench_quantizers.planning.scheme import Scheme

# The steps, in the order that they run. Memory comes before anything else has grown the process.
WEIGHTS, MEMORY, FIDELITY, SPEED = "weights", "memory", "fidelity", "speed"
AGREEMENT = "runtime check"  # of an outside runtime with the exact decode of its file


def task_step(name: str) -> str:
    return f"task {name}"


@dataclass(frozen=True)
class Job:
    cell_id: str
    source: ModelSource
    scheme: Scheme | None
    steps: tuple[str, ...]
    trust_remote_code: bool
    machine: str
    access: DataAccess
    parameters: int = 0
    windows: Windows | None = None
    reference_key: str = ""  # names the baseline's stored logits
    tasks: dict[str, tuple[TaskRequest, str]] = field(default_factory=dict)  # step -> request, data fingerprint
    speed: Speed | None = None
    enough_rounds: Callable[[list[SpeedSamples]], bool] | None = None  # given when a gate waits on the timings
    model_key: str = ""  # names the float model, and so what is derived from it
    calibration: CalibrationWindows | None = None
    file: FileSource | None = None
    probe: Windows | None = None  # on which the runtime is checked
    checkpoint: ModelSource | None = None  # the model, already quantized
    libraries: dict[str, str] | None = None  # the versions of an outside quantizer that the figures are stored under
    own_head: bool = False  # whether its output head may differ from the baseline's
    streams: bool = False  # whether it can be quantized while it loads
    processor: ModelSource | None = None
    items: tuple[str, ...] | None = None  # as in `Setup`

    @property
    def runtime(self) -> str | None:
        """None is torch."""
        return self.scheme.runtime if self.scheme else None


class Sink(Protocol):
    """Its methods may be called from any thread."""

    def progress(self, step: str, done: float) -> None: ...

    def measured(self, step: str, measurement: MeasurementResult) -> None: ...

    def crashed(self, step: str, message: str, detail: str) -> None: ...

    def lost(self, step: str, message: str, detail: str) -> None:
        """A crash in which the process died, so that another attempt may succeed."""


class Executor(Protocol):
    def describe(self) -> dict[str, Any]:
        """The hardware, device, thread count and kernels that jobs will run on; and `code` and `runtimes`, if not
        this process's."""

    def submit(self, job: Job, sink: Sink) -> Callable[[], None]:
        """Returns a function that blocks until the job has ended. The job starts no later than that call."""

    def close(self) -> None:
        """Ends every job and process."""


def wait_for(ended: futures.Future[None]) -> None:
    """Waits in short sleeps. Where a library has set SIGINT to restart system calls, an untimed wait misses Ctrl-C."""
    while not ended.done():
        futures.wait([ended], timeout=0.25)
    ended.result()
