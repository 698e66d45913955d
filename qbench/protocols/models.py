"""A model that a backend has loaded, and the capabilities that it may have."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, cast, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from qbench.protocols.inputs import Conversation, LoadOptions, Prediction, Round, ServedReply
from qbench.store.measurement_result import MeasurementResult
from qbench.store.samples import MemorySamples, Samples
from qbench.store.suite_schema import Speed
from qbench.system import memory
from qbench.workers.calls import LazyModule
from qbench_kernels.errors import QbenchError

if TYPE_CHECKING:
    from qbench_quantizers.checkpoint import models, tokenizer
else:
    models = LazyModule("qbench_quantizers.checkpoint.models")
    tokenizer = LazyModule("qbench_quantizers.checkpoint.tokenizer")


@runtime_checkable
class Logits(Protocol):
    """A causal language model's predictions. KL, perplexity and tasks are computed from them."""

    def logits(self, ids: Sequence[int], first: int) -> Iterable[Any]:
        """The logits of one sequence, from position `first` to its last: [positions, vocabulary] arrays, in order.

        They are numpy arrays or torch tensors. Several small ones bound the memory of a long sequence.
        """


@runtime_checkable
class ExactLogits(Protocol):
    """The logits of the same weights in exact arithmetic, which show what the backend's own rounding adds."""

    def exact_logits(self, ids: Sequence[int], first: int) -> Iterable[Any]: ...


@runtime_checkable
class TopTokens(Protocol):
    """The likeliest tokens alone, as a server gives them. They bound the KL from below."""

    def top_tokens(self, ids: Sequence[int], positions: Sequence[int]) -> Iterable[Prediction | None]:
        """For each position, in rising order, the prediction of the next token. None where it gives none."""

    def can_be_asked(self, ids: Sequence[int]) -> bool:
        """Whether it can be given exactly these tokens."""

    top_k: int
    scores_prompts: bool  # whether each prediction has a `logprob`


@runtime_checkable
class Replying(Protocol):
    """A model that renders a conversation and generates by itself, as a server does."""

    def reply(
        self, ids: Sequence[int], conversation: Conversation | None, limit: int, stops: Sequence[str] = ()
    ) -> ServedReply:
        """The greedy reply to the conversation, which the reference renders as `ids`. With none, it continues those."""


@runtime_checkable
class Forward(Protocol):
    """A classifier's or an embedder's one pass over a batch of items."""

    def forward(self, feed: dict[str, NDArray[Any]]) -> NDArray[np.float32]: ...


@runtime_checkable
class Timing(Protocol):
    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        """Times a prompt of `speed.prompt` tokens and `steps` decode steps, in the backend's own loop and clock."""


@runtime_checkable
class Memory(Protocol):
    def run_once(self, speed: Speed, batch: int) -> None:
        """Does the work whose peak memory is measured: one prompt and `speed.generate` decode steps."""


@runtime_checkable
class TorchModule(Protocol):
    """The model as torch has it. Scoring can then share prefixes, and store hidden states in place of logits."""

    def torch_module(self) -> Any: ...


# Each with the name of its method.
CAPABILITIES: dict[type, str] = {
    one: next(name for name in vars(one) if not name.startswith("_"))
    for one in (Logits, ExactLogits, TopTokens, Replying, Forward, Timing, Memory, TorchModule)
}


class LoadedModel:
    """A model in a worker. A subclass calls this constructor before it reads weights, and adds its capabilities."""

    _tokenizer: Any = None
    kept_tokens: int | None = None  # where it has only the first so many of the float model's tokens

    def __init__(self, options: LoadOptions) -> None:
        self.options, self.idle_bytes = options, 0
        with suppress(OSError):
            self.idle_bytes = memory.resident_bytes()

    def weights(self) -> MeasurementResult:
        """The size and error of the weights, unless the artifact came with them."""
        return MeasurementResult(unavailable="the backend does not describe its weights")

    def tokenizer(self) -> Any:
        """The float checkpoint's, so that every backend is given the same ids."""
        if self._tokenizer is None:
            remedy = "Save the tokenizer beside the model, or remove [fidelity] and [tasks]"
            self._tokenizer = tokenizer.read_tokenizer(self.options.folder, self.options.trust_remote_code, remedy)[0]
        return self._tokenizer

    def config(self) -> Any:
        """The float checkpoint's, as transformers reads it."""
        return models.read_config(self.options.folder, self.options.trust_remote_code)

    def measure(self, function: Callable[..., MeasurementResult], /, *args: Any, **options: Any) -> MeasurementResult:
        """Runs a measurement's function on this model. A subclass may add to the result which kernels ran."""
        return function(self, *args, **options)

    def reset(self) -> None:
        """Forgets what earlier calls left behind, such as cached keys and values."""

    def save(self, folder: Path) -> None:
        """Writes the model as `qbench.save` does."""
        raise QbenchError("the backend cannot save a model.")

    def peak_memory(self, speed: Speed, machine: str) -> MeasurementResult:
        """The peak of the process's memory during `run_once`, at each batch size."""
        try:
            peaks = [memory.peak_bytes(partial(cast(Memory, self).run_once, speed, batch)) for batch in speed.batch]
        except OSError as error:
            return MeasurementResult(unavailable=f"peak memory is read from Linux's /proc, which failed: {error}")
        samples = MemorySamples(machine=machine, batch=speed.batch, peak_bytes=peaks, idle_bytes=self.idle_bytes)
        return MeasurementResult(samples=Samples(memory=samples))

    def has_room(self, parameters: float) -> bool:
        """Whether the model's device could load so many more float parameters."""
        return memory.free_bytes(self.options.memory) > 4 * parameters

    def release(self) -> None:
        """Gives back all the memory that the model itself does not need."""
        memory.release_free_memory()


def checked_logits(
    logits: Callable[[Sequence[int], int], Iterable[Any]], ids: Sequence[int], first: int
) -> Iterator[Any]:
    """A backend's logits, refused unless they are exactly those that were asked for."""
    left = len(ids) - first
    for part in logits(ids, first):
        if part.ndim != 2 or not 0 < len(part) <= left:
            raise QbenchError(
                f"the backend gave logits of shape {list(part.shape)}, with {left} positions to go. `logits` must "
                "yield arrays of [positions, vocabulary], from position `first` on, with no batch axis."
            )
        left -= len(part)
        yield part
        del part  # or it would outlive the making of the next one
    if left:
        raise QbenchError(f"the backend gave no logits for the last {left} of {len(ids)} positions.")
