"""Writes models in other tools' formats, for `qbench export` and `qbench gguf`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Output(NamedTuple):
    """What to write."""

    name: str  # the path as it was typed, for messages
    path: Path
    target: str
    tokenizer: bool
    partial: bool  # whether parts of the checkpoint that are not measured may be left out
    overwrite: bool


class Written(NamedTuple):
    """What was written, in words."""

    description: str
    notices: Sequence[str]
