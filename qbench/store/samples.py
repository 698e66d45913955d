"""Raw observations: one for each parameter, window, task item and timing round. Every metric derives from these."""

import math
from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, PositiveFloat, PositiveInt, model_validator

# Those that llama-perplexity prints besides the 99th, by the name of their metric.
KL_PERCENTILES = {
    "kl_max": 100.0,
    "kl_p99_9": 99.9,
    "kl_p95": 95.0,
    "kl_p90": 90.0,
    "kl_median": 50.0,
    "kl_p10": 10.0,
    "kl_p5": 5.0,
    "kl_p1": 1.0,
    "kl_p0_1": 0.1,
    "kl_min": 0.0,
}


class Record(BaseModel):
    """Stored data. JSON has no NaN, so a figure that is not finite is stored as null beside a reason."""

    model_config = ConfigDict(allow_inf_nan=False)


def _require_same_length(*columns: list[float] | list[int] | list[str] | None) -> None:
    if len({len(column) for column in columns if column is not None}) > 1:
        raise ValueError("its lists must have the same length")


class PlanRow(Record):
    """What happened to one unique parameter."""

    name: str
    aliases: list[str] = []
    shape: list[int]
    numel: int
    role: str
    layer: int | None = None
    format: str | None = None  # None: it stays float
    requested: str | None = None  # differs from `format` after a shape fallback
    dtype: str
    nbytes: int
    reason: str
    activations: str | None = None  # how the inputs that it multiplies are quantized
    squared_error: float | None = None  # summed over the tensor, from the stored bytes
    squared_weight: float | None = None

    @property
    def fell_back(self) -> bool:
        return self.requested is not None and self.requested != self.format


class KlSamples(Record):
    """The KL in one part of the data, for each window that has scored positions there."""

    positions: list[PositiveInt]
    kl: list[float]

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        _require_same_length(self.positions, self.kl)
        return self


class WindowSamples(Record):
    """Fidelity: each list has one entry for each window, a mean over its scored positions."""

    fingerprint: str
    positions: list[PositiveInt]
    kl: list[float]
    nll: list[float]
    top1: list[float]
    kl_p99: float
    kl_percentiles: dict[str, float] = {}  # over positions, like `kl_p99`; by metric, where the protocol has them
    by_category: dict[str, KlSamples] = {}
    by_position: dict[str, KlSamples] = {}  # by a range of token positions, such as "0:128"
    # Whether `precision` ended the scoring. These are then the first of the windows that `fingerprint` names.
    stopped_early: bool = False
    # With `precision`: for each count of windows at which it might have stopped, the percentiles up to there.
    percentiles_at: dict[int, dict[str, float]] = {}

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        _require_same_length(self.positions, self.kl, self.nll, self.top1)
        return self

    def outlasts(self, other: "WindowSamples") -> bool:
        """Whether `other` stopped early on the same windows, and these went on."""
        return other.stopped_early and other.fingerprint == self.fingerprint and len(other.kl) < len(self.kl)

    def shared_with(self, other: "WindowSamples") -> "WindowSamples":
        """The windows that `other` has scored too. A percentile that is not known for them is NaN or absent."""
        if not self.outlasts(other):
            return self
        count = len(other.kl)
        cut: dict[str, Any] = {name: getattr(self, name)[:count] for name in ("positions", "kl", "nll", "top1")}
        for name in ("by_category", "by_position"):
            lengths = {part: len(found.kl) for part, found in getattr(other, name).items()}
            cut[name] = {
                part: KlSamples(positions=found.positions[: lengths[part]], kl=found.kl[: lengths[part]])
                for part, found in getattr(self, name).items()
                if part in lengths
            }
        known = dict(self.percentiles_at.get(count, {}))
        return self.model_copy(update=cut | {"kl_p99": known.pop("kl_p99", math.nan), "kl_percentiles": known})


class LossSamples(Record):
    """The windows of a cell whose baseline could not run."""

    fingerprint: str
    positions: list[PositiveInt]
    nll: list[float]

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        _require_same_length(self.positions, self.nll)
        return self


class TopTokenSamples(Record):
    """A server's fidelity. As in `WindowSamples`, each list has a mean for each window."""

    fingerprint: str
    top_k: PositiveInt
    positions: list[PositiveInt]
    kl: list[float]  # over the server's `top_k` likeliest tokens and one bucket for the rest
    top1: list[float]
    nll: list[float] | None = None  # where the server scores prompts

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        _require_same_length(self.positions, self.kl, self.top1, self.nll)
        return self


class ReplySamples(Record):
    """A server's greedy replies. The fingerprint covers the prompts and the reference's replies."""

    fingerprint: str
    agrees: list[bool]  # for each prompt
    unfinished: list[bool]  # for each prompt whose reply the reference ended
    same_template: list[bool]  # for each conversation


class Declaration(Record):
    """How a plug-in measurement declared a metric, so that it can be shown where the plug-in is not installed."""

    per: str  # what each of the score's items is: "window" or "item". With "single" there are none
    heading: str = ""
    number_format: str = "significant"
    unit: str = ""


class TaskScore(Record):
    """One metric of one task.

    `value` is lm-eval's own aggregate. With a `link`, it equals link(sum(items) / sum(weights)), where absent weights
    are all 1. Without one (F1, BLEU) the aggregate is no mean over items, and gets no interval.
    """

    value: float | None
    higher_is_better: bool | None = None
    link: Literal["identity", "exp"] | None = None
    items: list[float] = []
    weights: list[float] | None = None
    declared: Declaration | None = None  # where it is a plug-in measurement's

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        _require_same_length(self.items, self.weights)
        return self

    @property
    def is_binary(self) -> bool:
        return self.link == "identity" and self.weights is None and set(self.items) <= {0.0, 1.0}


class TaskSamples(Record):
    """One task, group of tasks or plug-in measurement. The fingerprint covers its prompts and answers, in order."""

    fingerprint: str
    scores: dict[str, TaskScore]
    # A multiple-choice task beside the baseline. As for a classifier, an item is a window of one position, and `nll` is
    # the loss on the baseline's choice.
    choices: WindowSamples | None = None

    @property
    def is_plug_in(self) -> bool:
        return any(score.declared for score in self.scores.values())


class Timings(Record):
    """Seconds, one entry for each round."""

    first_token: list[PositiveFloat] = []
    prefill: list[PositiveFloat] = []
    decode: list[PositiveFloat] = []

    @model_validator(mode="after")
    def _aligned(self) -> Self:
        _require_same_length(self.first_token, self.prefill, self.decode)
        return self


class SpeedSamples(Record):
    """One batch size. With `alternated`, round i of `baseline` ran right beside round i of `cell`."""

    batch: PositiveInt
    prompt: PositiveInt
    generate: PositiveInt
    machine: str  # fingerprint of the hardware and thread count
    cell: Timings
    baseline: Timings | None = None
    alternated: bool = True
    looks: PositiveInt = 1  # how many times the rounds might have been judged and stopped
    loop: str = "generate"  # on both sides: "static", "compiled", "cuda-graph", a backend's name...
    step_bytes: PositiveInt | None = None  # of the cell's weights, read in one decode step
    compile_seconds: float | None = None  # the cell's
    joules_per_token: float | None = None  # the GPU's energy over whole requests, for each token generated
    # What the items are, such as "images", where a model answers in one forward pass. Every timing is then that pass's.
    unit: str | None = None


class MemorySamples(Record):
    """The peak while generating, for each batch size in order. `idle_bytes` is the process before it held a model."""

    machine: str
    batch: list[int]
    peak_bytes: list[int]
    idle_bytes: int
    reserved_bytes: list[int] | None = None  # on CUDA, what torch's allocator held; `peak_bytes` is what it lent out


class Samples(Record):
    fidelity: WindowSamples | None = None
    losses: LossSamples | None = None  # in place of `fidelity`
    runtime: WindowSamples | None = None  # the backend, with the exact decode of its file as the baseline
    noise_floor: WindowSamples | None = None  # the baseline in bfloat16, on the first windows
    top_tokens: TopTokenSamples | None = None  # a server has these two in place of `fidelity`
    replies: ReplySamples | None = None
    tasks: dict[str, TaskSamples] = {}
    speed: list[SpeedSamples] = []
    memory: MemorySamples | None = None
