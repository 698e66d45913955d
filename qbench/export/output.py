"""What an export is to write, and what it reports afterwards. Neither needs torch."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple


class Output(NamedTuple):
    name: str  # the path as it was typed, for messages
    path: Path
    target: str
    tokenizer: bool
    partial: bool  # whether parts of the checkpoint that are not measured may be left out
    overwrite: bool


class Written(NamedTuple):
    description: str
    notices: Sequence[str]
