"""What an explanation holds. explain.json has these fields."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

Move = tuple[str, float, float]  # a token, with its probability in the float model and in the quantized one


@dataclass(frozen=True)
class Offender:
    """One packed weight. An error is a norm over the float one, and an outlier is a peak over the RMS."""

    name: str
    aliases: list[str]
    role: str
    layer: int | None
    format: str
    activations: str | None
    nbytes: int
    kl: float  # estimated, with nothing else quantized
    weight_error: float | None = None
    output_error: float | None = None  # None for a table that is only looked up, as is `input_outlier`
    weight_outlier: float | None = None
    input_outlier: float | None = None
    ablated_kl: float | None = None


@dataclass(frozen=True)
class Token:
    window: int
    position: int
    kl: float
    context: str
    following: str  # in the text
    lost: Move
    gained: Move


@dataclass(frozen=True)
class Item:
    """Each pair is the float model's, then the quantized one's."""

    task: str
    number: int
    prompt: str  # the item's own question, without few-shot examples or a chat template
    answers: tuple[str, str]
    right: tuple[bool, bool] | None  # None where the task has no right and wrong
    shift: float | None  # the largest change in a choice's log-likelihood; None for generated text
    changed: bool

    @property
    def flipped(self) -> bool:
        return self.right is not None and self.right[0] != self.right[1]


class Estimate(NamedTuple):
    value: float
    low: float | None
    high: float | None


@dataclass(frozen=True)
class Ablation:
    rank_correlation: float | None  # Spearman's; None where it is not defined
    seconds: float


@dataclass(frozen=True)
class Explanation:
    model: str
    scheme: str
    definition: dict[str, Any]  # the scheme's keys
    text: str
    text_tokens: int
    context: int
    kl: Estimate  # of the whole scheme, measured
    estimate_seconds: float
    parameters: list[Offender]  # the worst first
    tokens: list[Token]
    items: list[Item]  # those that flipped first
    items_scored: int
    items_flipped: int
    ablation: Ablation | None = None
    notices: list[str] = field(default_factory=list)
    format_version: int = 1
