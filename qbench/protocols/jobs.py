"""A cell as the suite declares it, and the job that measures it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

from qbench.artifacts.gguf_files import FileSource
from qbench.artifacts.models import ModelRef, ModelSource, check_unchanged
from qbench.data.task_index import TaskEntry
from qbench.protocols.inputs import (
    Artifact,
    CalibrationWindows,
    DataAccess,
    LoadOptions,
    PreparedItems,
    PreparedTask,
    Windows,
)
from qbench.protocols.models import LoadedModel
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult
from qbench.store.samples import SpeedSamples
from qbench.store.suite_schema import Document
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.planning.third_party import Checkpoint

# The names of the built-in measurements. Each is one step of a job.
WEIGHTS, MEMORY, FIDELITY, ITEMS, SPEED = "weights", "memory", "fidelity", "items", "speed"
RUNTIME_CHECK, NOISE_FLOOR, EXAMPLES = "runtime check", "noise floor", "examples"
SERVED_REPLIES = "greedy replies"


def task_step(name: str) -> str:
    return f"task {name}"


class CellBackend(Protocol):
    """The members of a `Backend` that are reached through a cell. `Backend` itself takes cells, so it comes later."""

    name: str
    float_type: str
    in_process: bool
    is_cached: bool

    def build(self) -> Any: ...
    def gpus(self, device: str) -> list[str]: ...
    def inspect(self, options: LoadOptions) -> Any: ...
    def prepare(self, job: "Job", pool: Any) -> Any: ...
    def speed_baseline(self, job: "Job", pool: Any) -> Artifact: ...
    def load(self, artifact: Artifact, options: LoadOptions) -> LoadedModel: ...


@dataclass(frozen=True)
class CellSpec:
    """One model under one scheme, and the backend that runs it."""

    model: ModelRef
    scheme_name: str
    scheme: Scheme | None  # None is the float baseline
    backend: CellBackend = field(compare=False)
    compared_with: "CellSpec | None" = field(default=None, compare=False)  # None for the baseline
    capabilities: frozenset[type] = field(default=frozenset(), compare=False)  # as `Backend.check` gave them

    @property
    def id(self) -> str:
        return f"{self.model.name}::{self.scheme_name}"

    @property
    def baseline(self) -> "CellSpec":
        """The cell of the float model."""
        return self.compared_with or self

    @property
    def has_own_backend(self) -> bool:
        """Whether it runs in another backend than its baseline."""
        return self.backend.name != self.baseline.backend.name

    @property
    def checkpoint(self) -> Checkpoint | None:
        return self.scheme.outside if self.scheme and isinstance(self.scheme.outside, Checkpoint) else None

    @property
    def calibrated(self) -> bool:
        return self.scheme is not None and self.scheme.takes_calibration


@dataclass(frozen=True)
class Job:
    """Everything that measuring one cell needs, with each input pinned to its content."""

    cell: CellSpec
    suite: Document  # only the sections that apply to the cell's model
    source: ModelSource  # the float model
    access: DataAccess
    machine: str  # a fingerprint of the hardware
    threads: int
    trust_remote_code: bool = False
    file: FileSource | None = None  # the scheme's GGUF file
    checkpoint: ModelSource | None = None  # the scheme's quantized checkpoint
    processor: ModelSource | None = None
    items: PreparedItems = field(default_factory=PreparedItems)
    task_entries: tuple[TaskEntry, ...] = ()
    tasks: dict[str, PreparedTask] = field(default_factory=dict)  # by step
    build: dict[str, str] | None = None  # the version and fingerprint of the backend
    baseline_build: dict[str, str] | None = None  # and of the baseline's
    libraries: dict[str, str] | None = None  # the versions of a third-party quantizer
    model_key: str = ""  # names the float model in the cache. Empty for a model in memory, of which nothing is cached
    data_key: str = ""  # names the text or the items that are scored
    replies: int = 0  # how many are compared with the baseline's
    has_records: bool = False  # whether that text is conversations or documents

    # These are filled in once the cache has shown which steps must run.
    steps: tuple[str, ...] = ()
    earlier: dict[str, MeasurementResult] = field(default_factory=dict)  # by step: results that a later step may read
    windows: Windows | None = None
    probe: Windows | None = None  # on which the runtime is checked
    calibration: CalibrationWindows | None = None
    parameters: int = 0
    own_head: bool = False  # whether its output head may differ from the baseline's
    can_stream: bool = False  # whether it can go through the model block by block
    stream: bool = False  # whether it must, since loading it whole has run out of memory
    memory: int | None = None  # the bytes that the run may take. None: what is free
    enough_rounds: Callable[[list[SpeedSamples]], bool] | None = None  # given when a gate waits on the timings

    @property
    def cell_id(self) -> str:
        return self.cell.id

    @property
    def scheme(self) -> Scheme | None:
        return self.cell.scheme

    def check_unchanged(self, cache: Cache) -> None:
        """Call it after reading the job's files: figures are stored under the content that the run began with."""
        for source in filter(None, (self.source, self.checkpoint, self.processor)):
            check_unchanged(source, cache)
        if self.file is not None:
            self.file.check_unchanged(cache)
