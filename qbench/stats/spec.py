"""`MetricSpec`: all that qbench needs to know about one metric. Built-in metrics and plug-ins' are declared alike."""

import re
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal, NamedTuple, get_args

from qbench_kernels.errors import QbenchError

NumberFormat = Literal["significant", "score", "percent", "times", "size", "size/s", ".1f", ".2f", ".4f"]


class Exact(NamedTuple):
    """A figure with no sampling error. `read` returns it, or the reason why it is null, or None to leave it out."""

    read: Callable[..., float | str | None]


class WindowMean(NamedTuple):
    """A mean over the windows of a text. "exp" is its exponential, and "ratio" that over the baseline's."""

    field: Literal["kl", "nll", "top1"]
    form: Literal["divergence", "share", "exp", "ratio"]


class Share(NamedTuple):
    """The share of a server's replies for which a field of `ReplySamples` holds."""

    field: Literal["agrees", "unfinished", "same_template"]


class Timed(NamedTuple):
    """A geometric mean over the timing rounds. The "rate" of the first token is its latency."""

    stage: Literal["first_token", "prefill", "decode"]
    form: Literal["rate", "speedup", "bandwidth"] = "rate"


class Detail(IntEnum):
    """The smallest view that shows a column: a page's overview, the terminal, or a page's full tables."""

    OVERVIEW = 0
    BRIEF = 1
    FULL = 2


class Place(NamedTuple):
    """Where a built-in metric's column stands in reports."""

    table: Literal["size", "fidelity", "server", "runtime", "percentiles", "speed"]
    position: float
    detail: Detail = Detail.FULL


@dataclass(frozen=True)
class MetricSpec:
    """One metric: its name, which direction is better, how samples give it, and how reports show it.

    A plug-in measurement's `samples` is "window" or "item", for the mean of one value for each, or else "single".
    """

    name: str
    better: Literal["lower", "higher"]
    samples: Literal["window", "item", "single"] | Exact | WindowMean | Share | Timed
    heading: str = ""  # of its column; by default its name
    number_format: NumberFormat = "significant"
    unit: str = ""
    place: Place | None = None  # a plug-in's metrics have a table of their own

    def __post_init__(self) -> None:
        if not re.fullmatch(r"(?!(delta|recovery|flips)$)[a-z][a-z0-9_]*", self.name):
            raise QbenchError(
                f'"{self.name}" cannot name a metric. Use a-z, 0-9 and "_", and not delta, recovery or flips.'
            )
        choices = {"better": ("lower", "higher"), "number_format": get_args(NumberFormat)}
        if not isinstance(self.samples, Exact | WindowMean | Share | Timed):
            choices["samples"] = ("window", "item", "single")
        for field, allowed in choices.items():
            if getattr(self, field) not in allowed:
                raise QbenchError(f'metric "{self.name}": `{field}` must be one of {", ".join(allowed)}.')

    @property
    def is_speedup(self) -> bool:
        return isinstance(self.samples, Timed) and self.samples.form == "speedup"
