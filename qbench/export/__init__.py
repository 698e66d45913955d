"""Writes models in other tools' formats, for `qbench export` and `qbench gguf`."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

AUTO = "auto"  # the type that holds a checkpoint's weights exactly


class Conversion(NamedTuple):
    """How to write a checkpoint as a GGUF file of floats."""

    type: str = AUTO
    tokenizer: bool = True
    partial: bool = False
    converter: str | None = None  # a folder with llama.cpp's converter, which then writes any architecture
    trust_remote_code: bool = False


class Output(NamedTuple):
    """What to write."""

    name: str  # the path as it was typed, for messages
    path: Path
    target: str
    tokenizer: bool
    partial: bool  # whether parts of the checkpoint that are not measured may be left out
    overwrite: bool
    memory: int | None = None  # the bytes that the work may take. None: what is free
    resume: Path | None = None  # a folder for finished work, which serves only this model, calibration and scheme


class Written(NamedTuple):
    """What was written, in words."""

    description: str
    notices: Sequence[str]
