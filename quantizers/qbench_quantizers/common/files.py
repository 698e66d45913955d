"""Checks of the paths that users give, and file errors as messages. It imports no torch."""

import errno
import os
import stat
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from qbench_quantizers.common.errors import QbenchError, at

LFS_POINTER = b"version https://git-lfs"  # how the file begins that `git clone` leaves in place of a large one


def user_path(given: str | os.PathLike[str]) -> Path:
    """Return a path as a user wrote it, with `~` expanded where it names a home."""
    if not isinstance(given, str | os.PathLike):
        raise QbenchError(f"expected a path, not a {type(given).__name__}.")
    path = Path(os.path.expanduser(given))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    try:
        lengths = [len(os.fsencode(part)) for part in path.parts]
    except UnicodeEncodeError as error:
        raise QbenchError(f'"{given}" cannot be a path in the encoding {error.encoding}. Use a UTF-8 locale.') from None
    if "\0" in str(path) or max(lengths, default=0) > 255:
        raise QbenchError(f'"{str(given)[:40]}..." cannot be a path. Name a file or a folder.')
    return path


def folder_argument(given: object, argument: str) -> Path:
    """Return the path in a Python argument that names a folder."""
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    with at(argument):
        if not isinstance(text, str) or not text.strip():
            found = repr(text) if isinstance(text, str) else f"a {type(given).__name__}"
            raise QbenchError(f"expected the path of a folder, not {found}.")
        return user_path(text)


def real_path(path: Path) -> Path:
    """Follow every link. Unlike `Path.resolve`, it does not raise on a loop."""
    return Path(os.path.realpath(path))


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    """Open a regular file, and name it in any `OSError`."""
    try:
        # Opening a pipe would wait for its writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise QbenchError(f"{path}: this is a folder, a pipe or a device. Name a file.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise QbenchError(f"{path}: cannot read the file: {error.strerror}. Check the path.") from None


def read_into(path: Path, offset: int, buffer: Any) -> None:
    """Fill a contiguous array. A mapping would count towards resident memory, and crash if the file shrank."""
    with reading(path) as file:
        file.seek(offset)
        if file.readinto(buffer) != buffer.nbytes:  # type: ignore[attr-defined]
            raise QbenchError(f"{path}: the file became shorter while it was read. Try again when it is complete.")


def starts_with(path: Path, start: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(start)) == start


@contextmanager
def writing(path: Path, what: str = "the file") -> Iterator[None]:
    """Turn an `OSError` into a message that names the path and a remedy."""
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or write to another disk" if full else "Choose another path"
        raise QbenchError(f"{path}: cannot write {what}: {error.strerror or error}. {remedy}.") from None


def same_file(path: Path, others: Iterable[Path]) -> Path | None:
    """Return the first of `others` that is this very file or folder, also through a link."""
    return next((other for other in others if other.exists() and path.exists() and path.samefile(other)), None)


def check_not_input(path: Path, inputs: Iterable[Path]) -> None:
    if same := same_file(path, inputs):
        raise QbenchError(f"{path}: the output would overwrite the input {same}. Choose another name.")


def check_output(path: Path, inputs: Iterable[Path] = ()) -> None:
    """Refuse a path that cannot take a new file, or that leads to one of `inputs`."""
    with writing(path):
        if not path.exists():
            if not path.parent.is_dir():
                raise QbenchError(f"{path}: the folder {path.parent} does not exist. Make it, or choose another.")
        elif not path.is_file():
            raise QbenchError(f"{path}: this is a folder, a pipe or a device. Name the output file itself.")
        elif not os.access(path, os.W_OK):
            raise QbenchError(f"{path}: the file is read-only. Delete it, or choose another name.")
        check_not_input(path, inputs)
