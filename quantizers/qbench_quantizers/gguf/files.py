"""Reading ranges of a file, and writing files that appear whole or not at all."""

import errno
import os
import signal
import stat
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from qbench_quantizers.common.errors import QbenchError


@contextmanager
def reading(path: Path) -> Iterator[BinaryIO]:
    try:
        # Opening a pipe would wait for its writer.
        if not stat.S_ISREG(path.stat().st_mode):
            raise QbenchError(f"{path}: this is a folder, a pipe or a device. Name a file.")
        with path.open("rb") as file:
            yield file
    except OSError as error:
        raise QbenchError(f"{path}: cannot read the file: {error.strerror}. Check the path.") from None


def read_into(path: Path, offset: int, buffer: Any) -> None:
    """Fills a contiguous array. A mapping would count towards resident memory, and crash if the file shrank."""
    with reading(path) as file:
        file.seek(offset)
        if file.readinto(buffer) != buffer.nbytes:  # type: ignore[attr-defined]
            raise QbenchError(f"{path}: the file became shorter while it was read. Try again when it is complete.")


def check_output(path: Path, inputs: Sequence[Path] = ()) -> None:
    """Refuses a path that cannot take a new file, or that leads to one of `inputs`."""
    with writing(path):
        if not path.exists():
            if not path.parent.is_dir():
                raise QbenchError(f"{path}: the folder {path.parent} does not exist. Make it, or choose another.")
        elif not path.is_file():
            raise QbenchError(f"{path}: this is a folder, a pipe or a device. Name the output file itself.")
        elif not os.access(path, os.W_OK):
            raise QbenchError(f"{path}: the file is read-only. Delete it, or choose another name.")
        elif same := next((source for source in inputs if source.exists() and path.samefile(source)), None):
            raise QbenchError(f"{path}: the output would overwrite the input {same}. Choose another name.")


class Draft:
    """A file of a known size that is not yet under its name. Threads may write different parts at once."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._target = Path(os.path.realpath(path))  # an output that is a link stays one
        self._scratch = self._target.with_name(f".{os.urandom(16).hex()}.partial")
        self._descriptor = -1
        self._named = False

    def write(self, offset: int, data: Any) -> None:
        view = memoryview(data)
        rest = view.cast("B") if view.nbytes else b""
        with writing(self.path):
            while rest:
                written = os.pwrite(self._descriptor, rest, offset)
                rest, offset = rest[written:], offset + written

    def _open(self, size: int, total: int) -> None:
        # A file with no name vanishes however its process ends. Only Linux has them, and not on every file system.
        if hasattr(os, "O_TMPFILE") and Path("/proc/self/fd").is_dir():
            with suppress(OSError):
                self._descriptor = os.open(self._target.parent, os.O_TMPFILE | os.O_WRONLY, 0o666)
        if self._descriptor < 0:
            self._named = True
            self._descriptor = os.open(self._scratch, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
        disk = os.fstatvfs(self._descriptor)
        free = disk.f_bfree * disk.f_frsize
        if disk.f_blocks and free < total:  # some network file systems report no size at all
            raise OSError(errno.ENOSPC, f"the output takes {total:,} bytes, and the disk has {free:,} left")
        os.ftruncate(self._descriptor, size)

    def _finish(self) -> None:
        if self._target.exists():
            os.fchmod(self._descriptor, stat.S_IMODE(self._target.stat().st_mode))
        os.fsync(self._descriptor)
        if not self._named:
            self._named = True
            # Only with a folder's descriptor does Python follow the link in /proc, and not link to the link.
            folder = os.open("/proc/self/fd", os.O_RDONLY)
            try:
                os.link(str(self._descriptor), self._scratch, src_dir_fd=folder)
            finally:
                os.close(folder)

    def _close(self) -> None:
        if self._named:
            self._scratch.unlink(missing_ok=True)
        if self._descriptor >= 0:
            os.close(self._descriptor)


@contextmanager
def drafting(sizes: dict[Path, int]) -> Iterator[list[Draft]]:
    """Files of zeros to fill. They take their names when the block ends, and only if it raised nothing."""
    drafts = [Draft(path) for path in sizes]
    with ExitStack() as stack:
        for draft in drafts:
            check_output(draft.path)
            stack.callback(draft._close)
            with writing(draft.path):
                draft._open(sizes[draft.path], sum(sizes.values()))
        yield drafts
        for draft in drafts:
            with writing(draft.path):
                draft._finish()
        with uninterrupted():
            for draft in drafts:
                with writing(draft.path):
                    draft._scratch.replace(draft._target)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        remedy = "Free some space, or write to another disk" if full else "Choose another path"
        raise QbenchError(f"{path}: cannot write the file: {error.strerror}. {remedy}.") from None


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Puts off Ctrl-C and `kill`, which between two renames would leave new shards among old ones."""
    signals = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    caught: list[int] = []
    handlers = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in signals}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        for received in caught:
            signal.raise_signal(received)
