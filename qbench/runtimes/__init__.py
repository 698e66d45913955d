"""What a runtime is: something other than torch that runs a whole model from a GGUF file.

Token ids go in and logits come out. qbench does the tokenizing, scoring, sampling and timing, as it does for torch.
"""

from pathlib import Path
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from qbench.protocols.backend import Build

__all__ = ["Build", "Model", "Runtime", "Session"]


class Session(Protocol):
    """The state of some sequences that advance together."""

    def run(self, ids: NDArray[np.int32], start: int, outputs: int) -> NDArray[np.float32]:
        """Forgets every position from `start` on, and puts `ids`, [sequences, count], in their place.

        Returns the logits at the last `outputs` of them, [sequences, outputs, vocabulary], in an array of their own.
        """

    def close(self) -> None: ...


class Model(Protocol):
    def session(self, sequences: int, positions: int) -> Session:
        """A session with room for `positions` tokens in each sequence. Several may be open at once."""


class Runtime(Protocol):
    def build(self) -> Build:
        """Raises QbenchError, with the remedy, if it is not installed. Every run asks, so it imports nothing heavy."""

    def load(self, file: Path, threads: int) -> Model:
        """Loads the only or the first shard, in a process that holds no other model."""
