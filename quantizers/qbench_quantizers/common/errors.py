"""Wording shared by error messages."""

import difflib
import reprlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from qbench_kernels.errors import QbenchError

__all__ = ["QbenchError", "at", "described", "did_you_mean", "first_line"]


@contextmanager
def at(*place: str | Path) -> Iterator[None]:
    """Puts the file and the key in front of any error raised inside."""
    try:
        yield
    except QbenchError as error:
        raise QbenchError(": ".join(map(str, (*place, error)))) from None


def described(value: object) -> str:
    """A wrong value as a message names it, such as "the int 3"."""
    return "None" if value is None else f"the {type(value).__name__} {reprlib.repr(value)}"


def did_you_mean(word: str, choices: Iterable[str], count: int = 1) -> str:
    """A sentence with a leading space that offers the nearest choices, or nothing when none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=count, cutoff=0.6)
    if not nearest:
        return ""
    return " Did you mean " + " or ".join(f'"{by_folded[name]}"' for name in nearest) + "?"


def first_line(error: BaseException) -> str:
    """The first line of another library's error, to quote inside a sentence."""
    return (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")
