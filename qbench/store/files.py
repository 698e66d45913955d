"""Reading the text files that people save, naming paths, and setting earlier outputs aside."""

import codecs
import io
import json
import os
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO, cast

from qbench_kernels.errors import QbenchError

# Bytes that cannot be decoded are read as a lone surrogate, which no valid text holds, so that their line is known.
_UNDECODED, _MARK_UNDECODED = "\ud800", "qbench.mark"
codecs.register_error(_MARK_UNDECODED, lambda error: (_UNDECODED, cast(UnicodeDecodeError, error).end))


def relative_to(folder: Path, path: Path) -> str:
    """Returns `path` as a suite in `folder` names it. A dot tells it from a hub id or a built-in text."""
    found = Path(os.path.relpath(path.absolute().parent.resolve() / path.absolute().name, folder.resolve()))
    return str(found) if found.parts[:1] in ((), ("..",)) else f"./{found}"


def from_here(path: Path) -> Path:
    """Returns the path from the working folder if it lies under that, and else in full."""
    full, here = path.absolute().parent.resolve() / path.name, Path.cwd().resolve()
    return full.relative_to(here) if full.is_relative_to(here) else full


def as_argument(path: Path) -> str:
    """Returns a path for a printed command, where it must not be read as an option or a home folder."""
    return f"./{path}" if str(path).startswith(("-", "~")) else str(path)


def read_text(path: Path, characters: int = -1) -> str:
    """The text of a file, or its first `characters`: the same whatever its byte-order mark, line ends or accents."""
    with _opened(path) as file:
        return unicodedata.normalize("NFC", _checked(file.read(characters), path, file.encoding, 1))


def read_lines(path: Path) -> Iterator[str]:
    """A file's lines, read as they are asked for. Accents are not composed, since that could alter a JSON escape."""
    with _opened(path) as file:
        for number, line in enumerate(file, 1):
            yield _checked(line, path, file.encoding, number)


@contextmanager
def _opened(path: Path) -> Iterator[TextIO]:
    try:
        with path.open("rb") as raw:
            encoding = json.detect_encoding(raw.peek(4)[:4])
            with io.TextIOWrapper(raw, encoding, _MARK_UNDECODED) as file:
                yield file
    except OSError as error:
        raise QbenchError(f"{path}: cannot read the file: {error.strerror}.") from None


def _checked(text: str, path: Path, encoding: str, first_line: int) -> str:
    faults = {
        _UNDECODED: f"is not valid {encoding.removesuffix('-sig').upper()}",
        "\0": "holds NUL bytes, so it is no text",
    }
    for character, fault in faults.items():
        if (place := text.find(character)) >= 0:
            line = first_line + text.count("\n", 0, place)
            raise QbenchError(f"{path}: line {line} {fault}. Save the file as UTF-8.")
    return text


def check_writable(path: Path) -> None:
    """Refuses early a file that could not be written after long work. Its folder need not exist yet."""
    nearest = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if path.is_dir():
        raise QbenchError(f"{path} is a folder. Name a file.")
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise QbenchError(f"{path}: cannot write under {nearest}. Choose another place.")


def previous(path: Path) -> Path:
    """Returns where the file is kept while it is set aside."""
    return path.with_name(f"{path.name}.previous")


def set_aside(paths: Iterable[Path]) -> None:
    """Renames an earlier run's outputs, so that they cannot pass for those of one that then fails.

    Call it before anything can go wrong, and `discard_previous` once the new ones are written. It works on a full disk.
    """
    for path in filter(Path.is_file, paths):
        try:
            path.replace(previous(path))
        except OSError as error:
            raise QbenchError(
                f"{path}: cannot move this earlier output away: {error.strerror}. Write to another folder."
            ) from None


def discard_previous(paths: Iterable[Path]) -> None:
    for path in paths:
        previous(path).unlink(missing_ok=True)
