"""The text that a search learns from, and the text that it is then judged on."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from qbench.data.held_out import CalibrationText, ScoredText, hold_out
from qbench.standalone.request import read_option, text_file
from qbench.store.suite_schema import BUILTIN_TEXT
from qbench_kernels.errors import QbenchError

_SEARCHED_SHARE = 2 / 3
_CHARACTERS_IN_A_TOKEN = 16  # far more than any tokenizer's mean


class Lengths(NamedTuple):
    """In tokens."""

    searched: int
    held_out: int
    context: int


@dataclass(frozen=True)
class Texts:
    whole: str  # the text that the search reads from its start
    searched: str  # the part of it that is not held out
    held_out: str
    file: Path | None  # that holds `whole`. None: it is built in
    held_out_file: Path | None = None
    is_split: bool = False  # whether the held-out text is only a part of a text, and so needs a file of its own

    def calibration(self, lengths: Lengths) -> CalibrationText:
        """Returns the calibration text as a run of the recipe will have it."""
        return hold_out(self.whole, ScoredText(self.held_out, lengths.held_out), {})


def read_texts(text: str | None, held_out: str | None, tokens: int, held_out_tokens: int) -> Texts:
    """Reads --text and --held-out. Each is by default a part of the built-in text."""
    file = text_file(text) if text is not None else None
    reach = 3 * max(tokens, held_out_tokens)
    whole = read_option("--text", BUILTIN_TEXT if text is None else text, reach, calibration=True)
    if file is not None and held_out is None:
        return _split(whole, file, held_out_tokens)
    held_out = BUILTIN_TEXT if held_out is None else held_out
    texts = Texts(whole, whole, read_option("--held-out", held_out, held_out_tokens), file, text_file(held_out))
    if texts.held_out_file is not None and texts.held_out == whole:
        raise QbenchError("--held-out: it is the searched text. Name another, or leave it out to split --text.")
    return texts


def _split(text: str, file: Path, held_out_tokens: int) -> Texts:
    """Holds out the last third of a text, from the next start of a line, or else of a word."""
    start = int(len(text) * _SEARCHED_SHARE)
    near = text[start : start + len(text) // 20]
    found = re.search(r"\n+", near) or re.search(r"\s+", near)
    cut = start + (found.end() if found else 0)
    if not text[:cut].strip() or not text[cut:].strip():
        raise QbenchError(f"--text: {file} is too short to hold a part out. Use a longer text.")
    return Texts(text, text[:cut], text[cut : cut + _CHARACTERS_IN_A_TOKEN * held_out_tokens], file, None, True)
