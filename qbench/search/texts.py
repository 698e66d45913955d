"""The text that a search learns from, and the text that it is then judged on."""

import re
from dataclasses import dataclass
from pathlib import Path

from qbench.data import python_docs
from qbench_kernels.errors import QbenchError

_SEARCHED_SHARE = 2 / 3
_CHARACTERS_IN_A_TOKEN = 16  # far more than any tokenizer's mean


@dataclass(frozen=True)
class Texts:
    whole: str  # the search reads from its start
    searched: str  # as far as it may
    held_out: str
    file: Path | None  # that holds `whole`. None: it is built in
    held_out_file: Path | None
    is_split: bool  # whether the held-out text is only a part of a text, and so needs a file of its own


def builtin_texts() -> Texts:
    searched = python_docs.calibration_text()
    return Texts(searched, searched, python_docs.evaluation_text(), None, None, False)


def split_text(text: str, file: Path, held_out_tokens: int) -> Texts:
    """The last third is held out, from the next start of a line, or else of a word."""
    start = int(len(text) * _SEARCHED_SHARE)
    near = text[start : start + len(text) // 20]
    found = re.search(r"\n+", near) or re.search(r"\s+", near)
    cut = start + (found.end() if found else 0)
    if not text[:cut].strip() or not text[cut:].strip():
        raise QbenchError(f"--text: {file} is too short to hold a part out. Use a longer text.")
    return Texts(text, text[:cut], text[cut : cut + _CHARACTERS_IN_A_TOKEN * held_out_tokens], file, None, True)
