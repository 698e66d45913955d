"""What one measurement of one cell leaves in the cache. A cell is assembled from these."""

from collections.abc import Iterable
from typing import Any

from qbench.store.results import Metric
from qbench.store.samples import PlanRow, Record, Samples

UNCOMPRESSED = "the checkpoint was saved uncompressed, and its weights are rounded only as it runs"


class Weights(Record):
    plan: list[PlanRow]
    quantize_seconds: float | None  # None: a file came quantized
    file_bytes: int | None = None  # None: the cell has no file
    unknown_error: str | None = None  # why some packed rows have no squared error
    dtype: str
    float_dtype: str | None = None
    checkpoint_dtype: str | None = None
    checkpoint_bytes: int | None = None
    checkpoint_format: str | None = None
    head: str | None = None
    activations: str | None = None
    kv_cache: str | None = None
    kernels: dict[str, str] = {}


class GreedyReply(Record):
    """What a model writes when it is asked one window's question."""

    window: int
    place: str
    question: str
    is_conversation: bool
    ids: list[int]
    pieces: list[str]  # the text that each token adds
    has_ended: bool  # or else it was cut off


class TaskAnswer(Record):
    """What a model answered to one item of a task. Only the baseline's keeps the question and what was expected."""

    number: int
    answer: str
    question: str = ""
    expected: str = ""


class MeasurementResult(Record):
    weights: Weights | None = None
    samples: Samples = Samples()
    # By multiple-choice task, each item's log-likelihood of each choice. None stands for minus infinity.
    choices: dict[str, list[list[float | None]]] = {}
    protocol: dict[str, Any] = {}
    notices: list[str] = []
    # These three quote the user's data, and never enter a cell.
    replies: list[GreedyReply] = []
    baseline_replies: list[GreedyReply] = []  # to the same questions
    answers: dict[str, list[TaskAnswer]] = {}  # by task
    kernels: dict[str, str] = {}  # format -> the path, asked once the work was done
    kernel_faults: list[str] = []  # warnings of kernels that failed their check. With any, this is not cached
    gave_up_at: float = 0.0  # the `max_seconds` under which timing ran out of rounds with a gate undecided
    failure: str | None = None  # figures that are not finite, or a file's wrong metadata: it fails the cell
    unavailable: str | None = None  # it cannot be measured here, which fails nothing
    unpaired: str | None = None  # why it was taken without the baseline. It is then not cached
    is_provisional: bool = False  # whether more memory would give another result. It is then not cached

    def missing(self, names: Iterable[str]) -> dict[str, Metric]:
        """Null metrics, with the reason why this result does not give them."""
        return dict.fromkeys(names, Metric(value=None, reason=self.failure or self.unavailable or self.unpaired))

    def without_baseline(self) -> "MeasurementResult":
        reason = "the float baseline does not fit in memory, so there is nothing to compare with"
        return self.model_copy(update={"unpaired": reason})
