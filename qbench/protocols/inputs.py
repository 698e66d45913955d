"""The data that pass between the parent and a worker."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

from qbench.artifacts.models import ModelRef
from qbench.data.conversations import TextRecord
from qbench.data.sources import DataRoots
from qbench.data.task_index import TaskEntry
from qbench.store.cache import Cache, digest
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Data
from qbench_quantizers.planning.scheme import Scheme

HOST, EVENTS = "host", "CUDA events"  # the clocks
# The kinds of artifact that torch loads.
FLOAT = "transformers"  # a float model, which is quantized once it is loaded
STREAMED = "streamed"  # the same, read block by block, so that its floats are never all in memory
QUANTIZED = "quantized"  # a checkpoint that the user names
SAVED = "qbench"  # a folder that `qbench.save` wrote


@dataclass(frozen=True)
class Windows:
    """The token ids on which fidelity is measured."""

    ids: Sequence[Sequence[int]]
    fingerprint: str
    notices: list[str]
    protocol: str
    first: int  # of each window's positions, the first whose prediction is scored
    special_tokens: str = "none added"  # the policy, in words
    # Where each window is a conversation or a document: those records, and their scored positions in rising order.
    records: Sequence[TextRecord] | None = None
    masks: Sequence[Sequence[int]] | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)  # more of the protocol, such as template arguments
    order: Sequence[int] | None = None  # once they are shuffled, where each was in the text

    @property
    def scored(self) -> Sequence[Sequence[int]]:
        """For each window, the positions whose prediction of the next token is scored."""
        return self.masks or [range(self.first, len(ids) - 1) for ids in self.ids]

    def head(self, count: int) -> "Windows":
        """The first windows."""
        masks, records = self.masks and self.masks[:count], self.records and self.records[:count]
        return replace(self, ids=self.ids[:count], masks=masks, records=records)

    def described(self) -> dict[str, Any]:
        """The protocol, as results store it."""
        found = {"name": self.protocol, "tokens": sum(map(len, self.ids)), "context": max(map(len, self.ids))}
        found |= {"windows": len(self.ids), "special_tokens": self.special_tokens, "fingerprint": self.fingerprint}
        if self.records is not None:
            found |= {"tokens": sum(map(len, self.scored)), "records": len(self.ids), **self.settings}
        return found

    def shuffled(self) -> "Windows":
        """In a seeded order, so that the first are a fair sample of the whole text. Records are so already."""
        if self.records is not None:
            return self
        order = sorted(range(len(self.ids)), key=lambda at: digest(self.fingerprint, at))
        masks = self.masks and [self.masks[at] for at in order]
        ids = [self.ids[at] for at in order]
        return replace(self, ids=ids, masks=masks, fingerprint=digest(self.fingerprint, order), order=order)


@dataclass(frozen=True)
class CalibrationWindows:
    ids: Sequence[Sequence[int]]
    fingerprint: str
    notices: list[str]
    is_random: bool = False

    def note_in(self, weights: MeasurementResult) -> None:
        sizes = {"tokens": sum(map(len, self.ids)), "context": max(map(len, self.ids)), "windows": len(self.ids)}
        weights.protocol = {**sizes, "fingerprint": self.fingerprint} | (
            {"text": "random ids"} if self.is_random else {}
        )
        weights.notices += self.notices


class MetadataReport(NamedTuple):
    """What comparing a GGUF file's metadata with its model's has found."""

    failure: str | None
    notices: list[str]

    def note_in(self, weights: MeasurementResult) -> None:
        weights.failure = weights.failure or self.failure
        weights.notices += self.notices


@dataclass(frozen=True)
class DataAccess:
    roots: DataRoots
    scratch: Path  # where the `datasets` library unpacks local data, in a folder for each content
    stamps: dict[str, str]  # source -> stamp, as far as known


@dataclass(frozen=True)
class TaskRequest:
    entries: list[TaskEntry]  # the task or group, then its members
    limit: int | None
    fewshot: int | None
    trust_remote_code: bool
    chat_template: bool = False
    template_arguments: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.entries[0].name


class PreparedTask(NamedTuple):
    """A task whose prompts have been built once, to identify them."""

    request: TaskRequest
    fingerprint: str | None
    unavailable: str | None  # why there is no fingerprint
    scoring: str  # a digest of its definition, and of the code that this runs


class PreparedItems(NamedTuple):
    """A workload's items, read once to identify them."""

    fingerprints: tuple[str, ...] | None = None  # of those that are scored, and of those that calibrate, if any do
    unavailable: str | None = None


class ItemsRequest(NamedTuple):
    data: Data
    column: str  # where the workload's items usually are
    calibrates: bool = True  # whether a scheme needs items to calibrate on


class CalibrationBatches(NamedTuple):
    """Of a workload's items, as its model takes them."""

    feeds: list[dict[str, Any]]
    protocol: dict[str, Any]
    notices: list[str]


class LoadOptions(NamedTuple):
    """Where a worker finds a cell's float model and its data, and what it runs them on."""

    ref: ModelRef
    folder: Path  # of the float checkpoint, which also has the tokenizer
    processor: Path | None
    device: str
    trust_remote_code: bool
    cache: Cache
    access: DataAccess
    items: Sequence[str] | None = None  # as `PreparedItems.fingerprints`
    fingerprint: str | None = None  # of the model. A function must return the same one in every process
    threads: int = 1
    parameters: int = 0  # of the float model
    memory: int | None = None  # the bytes that the run's processes may take together. None: what is free
    longest: int = 0  # the tokens of the longest sequence that is scored or calibrated on
    own_gpus: bool = False  # whether the backend is to use those that `Backend.gpus` found

    @property
    def file(self) -> Path:
        """The model, where it is one file."""
        return self.folder / str(self.ref.file)


class Artifact(NamedTuple):
    """What a backend loads."""

    kind: str  # such as "transformers", "qbench", "gguf" or "onnx"
    path: Path
    weights: MeasurementResult | None = None  # its size and error, if they were measured while it was made
    scheme: Scheme | None = None  # which is still to be applied, while it loads
    calibration: Any = None  # for that scheme
    reference: Any = None  # the baseline's backend, for a model that has no tokenizer of its own


class TimingSetup(NamedTuple):
    """How one side's rounds run, at one batch size. See `SpeedSamples`."""

    loop: str
    step_bytes: int | None = None
    compile_seconds: float | None = None
    clock: str = HOST
    uncaptured: str | None = None  # why the step is in no CUDA graph, though one was wanted
    kernels: Mapping[str, str] | None = None  # as in `MeasurementResult`
    kernel_faults: Sequence[str] = ()
    unit: str | None = None
    unfused: str | None = None  # why the fused step cannot serve the model, though it was wanted
    joules_per_token: float | None = None  # where the GPU counts its energy


class Round(NamedTuple):
    """The seconds that one timing round took."""

    first_token: float  # from the request to its first token
    prefill: float  # from the start of the prompt's forward pass to that token
    decode: float  # from that token to the last
    setup: TimingSetup = TimingSetup("own")


class Prediction(NamedTuple):
    """What a server shows of its distribution over one token."""

    top: dict[int, float]  # the log-probabilities of the likeliest, by id
    best: int | None  # None where the server's text for it is no single token's
    logprob: float | None  # of the token that stands there, where the server scores prompts


class Conversation(NamedTuple):
    """The turns before a reply, as a chat template takes them."""

    messages: list[dict[str, Any]]
    tools: list[Any] | None = None
    arguments: Mapping[str, Any] = {}  # the template's variables


class ServedReply(NamedTuple):
    text: str
    has_ended: bool  # or else it was cut off
    prompt_ids: list[int] | None  # what the server's template made of the conversation, where it shows that
    prompt_tokens: int | None  # as the server counted them
    is_parsed: bool = False  # whether the text is put together from parts, such as reasoning and content
    refusal: str | None = None  # why there is no reply


class DataUnavailableError(Exception):
    """The data cannot be reached. The message holds the remedy."""
