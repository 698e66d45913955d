"""What a workload is: a kind of model that answers an item in one forward pass, with its inputs and its scores.

It works on numpy, so one workload serves torch and ONNX Runtime. qbench does the loading, batching, pairing and timing.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from numpy.typing import ArrayLike, NDArray

__all__ = ["Feed", "Processor", "Workload"]

Feed = dict[str, NDArray[Any]]  # a model's inputs by name, each with the batch first


class Processor(Protocol):
    """How the model prepares its items."""

    @property
    def folder(self) -> Path:
        """Where its files are, for a workload that loads another kind of processor."""

    def pixels(self, image: Any) -> NDArray[Any]:
        """One sample, with no batch axis, from a PIL image."""

    def tokens(self, text: str) -> Feed:
        """A batch of one, cut to what the model holds."""

    def random_tokens(self, count: int, rng: np.random.Generator) -> Feed:
        """The same for made-up ids, which need no tokenizer."""


class Workload(Protocol):
    model_class: str  # the class in transformers that loads a checkpoint
    output: str  # the result to take, where there are several. With "logits", KL and top-1 agreement are measured
    unit: str  # what the items are, in the plural
    column: str  # where a data set usually has them

    @property
    def scores(self) -> Sequence[str]:
        """The headline first. Higher is better."""

    def inputs(self, item: Any, processor: Processor) -> Feed:
        """A batch of one."""

    def made_up(self, processor: Processor, tokens: int, rng: np.random.Generator) -> Feed:
        """A batch of one, to time or to export the model with."""

    def vectors(self, output: NDArray[np.float32], feed: Feed) -> NDArray[np.float32]:
        """[batch, n]: what stands for each item."""

    def score(
        self, vectors: NDArray[np.float32], baseline: NDArray[np.float32], labels: NDArray[np.int64] | None
    ) -> Mapping[str, ArrayLike]:
        """For each score that can be given, a value for each item. `baseline` is the float model's vectors."""
