"""Reading the files that people save, and writing ours without ever leaving half of one."""

import codecs
import os
import unicodedata
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qbench_kernels.errors import QbenchError

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def user_path(given: str | os.PathLike[str]) -> Path:
    """A path as a user wrote it, with `~` expanded where it names a home."""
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


def relative_to(folder: Path, path: Path) -> str:
    """As a suite in `folder` names `path`. The dot keeps it from being read as a hub id or a built-in text."""
    found = Path(os.path.relpath(path.absolute().parent.resolve() / path.absolute().name, folder.resolve()))
    return str(found) if found.parts[:1] in ((), ("..",)) else f"./{found}"


def as_argument(path: Path) -> str:
    """For a command that we print, in which it must not be read as an option or a home folder."""
    return f"./{path}" if str(path).startswith(("-", "~")) else str(path)


def read_text(path: Path) -> str:
    """The text of a file, the same whatever its byte-order mark, line ends or way of composing accents."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise QbenchError(f"{path}: cannot read the file: {error.strerror}.") from None
    encoding = next((name for mark, name in _MARKS if raw.startswith(mark)), "utf-8-sig")
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw.count(b"\n", 0, error.start) + 1
        name = encoding.removesuffix("-sig").upper()
        raise QbenchError(f"{path}: line {line} is not valid {name}. Save the file as UTF-8.") from None
    if "\0" in text:
        raise QbenchError(f"{path}: the file holds NUL bytes, so it is binary or unmarked UTF-16. Save it as UTF-8.")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n").replace("\r", "\n"))


def check_writable(path: Path) -> None:
    """For a file that is written only after long work. Its folder need not exist yet."""
    nearest = next(parent for parent in path.absolute().parents if os.path.lexists(parent))
    if path.is_dir():
        raise QbenchError(f"{path} is a folder. Name a file.")
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise QbenchError(f"{path}: cannot write under {nearest}. Choose another place.")


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yields a scratch path that takes the name `path` only once it is whole and on disk."""
    scratch = path.with_name(f".{uuid.uuid4().hex}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield scratch
            with scratch.open("rb") as written:
                os.fsync(written.fileno())
            scratch.replace(path)
        finally:
            scratch.unlink(missing_ok=True)
    except OSError as error:
        raise QbenchError(f"{path}: cannot write the file: {error.strerror or error}.") from None


def write_text(path: Path, text: str) -> None:
    with replacing(path) as scratch:
        scratch.write_bytes(text.encode())
