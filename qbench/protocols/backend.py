"""What a backend is: the code that turns a cell into a model which runs."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

from qbench.data.conversations import Corpus, TextRecord
from qbench.data.held_out import CalibrationText
from qbench.protocols.inputs import Artifact, CalibrationWindows, LoadOptions, Windows
from qbench.protocols.jobs import WEIGHTS, CellSpec, Job
from qbench.protocols.models import LoadedModel, Logits
from qbench.protocols.pool import Running, WorkerPool
from qbench.store.samples import PlanRow
from qbench.store.suite_schema import Calibration, Fidelity, Tasks
from qbench.workers.calls import Progress
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.scheme import Scheme


class Build(NamedTuple):
    """A backend as it is installed."""

    version: str  # shown in reports
    files: Sequence[Path] = ()  # its binaries; their content is part of each measurement's cache key
    settings: Sequence[str] = ()  # likewise: whatever else changes its figures, such as environment variables


class Inspector(Protocol):
    """Answers questions about a model, in a worker, before its weights are downloaded."""

    def check_model(self, items: bool) -> int | None:
        """Refuses a model that cannot be measured, and with `items` its data. Returns the most tokens that it holds."""

    def tokenizer(self, needed_by: str) -> Any:
        """`needed_by` names what to remove from the suite if the model has none."""

    def config(self) -> Any:
        """As transformers has it."""

    def check_tokenizer(self, section: Tasks) -> None: ...

    def windows(self, text: Corpus, section: Fidelity, needed_by: str) -> Windows:
        """The text as token ids. `needed_by` names what to remove from the suite if the model has no tokenizer."""

    def calibration(self, text: CalibrationText | None, section: Calibration) -> CalibrationWindows:
        """With no text, random ids."""

    def check_scheme(self, scheme: Scheme | None, checkpoint: Path | None) -> dict[str, Any]:
        """Refuses a scheme that does not fit the model. Returns the job's `parameters`, `own_head` and `can_stream`."""

    def explain(
        self, scheme: Scheme | None, checkpoint: Path | None
    ) -> tuple[list[PlanRow], dict[str, Any], list[str]]:
        """The plan's rows, the modules that have each kind of quantizer which belongs to no weight, and its notices."""


@runtime_checkable
class Answering(Protocol):
    """An inspector whose float model can answer the records that have no reply."""

    def check_prompts(self, records: list[TextRecord], section: Fidelity | Calibration) -> None:
        """Refuses a model that cannot answer them. The weights need not be there."""

    def answer(
        self, records: list[TextRecord], section: Fidelity | Calibration, progress: Progress
    ) -> list[TextRecord]:
        """The records, with replies to as many prompts as give the section its tokens, and without the others."""


@dataclass
class Backend(ABC):
    """A subclass must write `load`. By default it is given the cell's model as a folder that `qbench.load` reads.

    `load` and `inspect` run in a worker. The other methods run in the parent, and must not import torch.
    """

    name: str  # as a scheme's `runtime` gives it

    capabilities = frozenset[type]({Logits})  # of the models that `load` returns
    suffix = ""  # of the model files whose baselines it runs too, such as ".onnx"
    float_type = ""  # of its own float model, if `speed_baseline` makes one
    in_process = False  # whether a run on this backend alone can do without worker processes
    is_cached = True  # False where a cell can change though no key does, as a server can behind its address

    def build(self) -> Build | None:
        """Its version, or a QbenchError that says how to install it. None if qbench's own libraries are all it uses."""
        return None

    def gpus(self, device: str) -> list[str]:
        """The GPUs that it finds and uses without torch, under a `--device` other than cpu. They are in its keys."""
        return []

    def check(self, cell: CellSpec) -> frozenset[type]:
        """The capabilities that the cell's model will have. A cell that it cannot serve raises a QbenchError."""
        if cell.model.workload is not None or cell.model.file is not None:
            raise cannot_run(cell, "it is for causal language models in torch")
        if cell.model.random:
            raise cannot_run(cell, "`runtime` needs a checkpoint, and the model has random weights")
        return self.capabilities

    def inspect(self, options: LoadOptions) -> Inspector | None:
        """None leaves the model's checks to the backend of its baseline."""
        return None

    def prepare(self, job: Job, pool: WorkerPool) -> Artifact | Running:
        """Makes what `load` reads. If that leaves the model loaded, it may return the running model itself."""
        assert job.scheme is not None
        cell = replace(job.cell, scheme=replace(job.scheme, runtime=None), backend=job.cell.baseline.backend)
        with ExitStack() as stack:
            saved = pool.saved(job, lambda: stack.enter_context(pool.open(replace(job, cell=cell, steps=(WEIGHTS,)))))
        assert saved.weights is not None
        if saved.weights.weights is not None:
            saved.weights.weights.file_bytes = sum(file.stat().st_size for file in saved.path.glob("*.safetensors"))
            saved.weights.weights.kernels = dict.fromkeys(saved.weights.weights.kernels, self.name)
        return saved

    def speed_baseline(self, job: Job, pool: WorkerPool) -> Artifact:
        """The float model that speed-ups in this backend are measured against. It needs a `float_type`."""
        raise NotImplementedError

    @abstractmethod
    def load(self, artifact: Artifact, options: LoadOptions) -> LoadedModel:
        """Loads the artifact, in a process that holds no other model."""


def inspect_cell(cell: CellSpec, options: LoadOptions) -> Inspector:
    """The inspector of the cell's backend, or else that of its baseline's."""
    inspector: Inspector | None = cell.backend.inspect(options) or cell.baseline.backend.inspect(options)
    assert inspector is not None
    return inspector


def cannot_run(cell: CellSpec, cause: str) -> QbenchError:
    """The error for a scheme that a backend cannot serve on this model."""
    name = cell.model.name
    return QbenchError(
        f'"{name}" cannot run it: {cause}. Declare the scheme as a table, and leave "{name}" out of its `models`.'
    )
