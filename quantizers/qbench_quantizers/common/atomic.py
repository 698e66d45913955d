"""Atomic writes: a file or folder appears under its name whole, or not at all. It imports no torch.

Everything is first written under a hidden `.partial` name in the same folder, synced to disk, and then renamed. So
after a full disk or a kill, an older file is intact. An `OSError` on the way becomes a `QbenchError` with the path.
"""

import errno
import os
import shutil
import signal
import stat
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

from qbench_quantizers.common.files import check_output, real_path, writing


def partial_path(folder: Path) -> Path:
    """Return an unused hidden name in `folder`. The cache's housekeeping knows abandoned writes by this pattern."""
    return folder / f".{os.urandom(16).hex()}.partial"


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """Yield a new hidden folder in `parent`, and remove it afterwards with whatever is left in it."""
    scratch = partial_path(parent)
    try:
        scratch.mkdir(parents=True)
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def sync(*paths: Path) -> None:
    """Wait until these files, and these folders' lists of names, are on disk."""
    for path in paths:
        is_file = path.is_file()
        # Some network file systems cannot sync a folder.
        with nullcontext() if is_file else suppress(OSError):
            descriptor = os.open(path, os.O_RDWR if is_file else os.O_RDONLY)
            try:
                os.fsync(descriptor)
            finally:
                os.close(descriptor)


@contextmanager
def atomic_file(path: Path) -> Iterator[Path]:
    """Yield a path to write. It replaces `path`, whose folder is made if need be, when the block ends normally."""
    partial = partial_path(path.parent)
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            sync(partial)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as partial:
        partial.write_bytes(text.encode())


def write_files(contents: Mapping[Path, bytes]) -> None:
    """Write several files. None is renamed before all are on disk, and the first is renamed last."""
    with ExitStack() as stack:
        for path, content in contents.items():
            partial = stack.enter_context(atomic_file(path))
            partial.write_bytes(content)
            sync(partial)


@contextmanager
def atomic_output(path: Path) -> Iterator[Path]:
    """As `atomic_file`, for a user's output: a link stays a link, and an older file's permissions are kept.

    The yielded path has the output's own name. Side files that are written next to it move with it.
    """
    target = real_path(path)
    with writing(path), scratch_folder(target.parent) as scratch:
        yield scratch / target.name
        files = sorted(scratch.iterdir(), key=lambda file: file.name == target.name)
        sync(*files)
        for file in files:
            if (older := target.with_name(file.name)).exists():
                shutil.copymode(older, file)
        with _uninterrupted():
            for file in files:
                file.replace(target.with_name(file.name))


@contextmanager
def atomic_folder(path: Path, *, replace: bool = True) -> Iterator[Path]:
    """Yield an empty folder to fill. It takes the name `path` when the block ends normally.

    Without `replace`, it is an error if a folder with files in it has that name by then.
    """
    target = real_path(path)
    with writing(path, "there"), scratch_folder(target.parent) as scratch:
        new, older = scratch / "new", scratch / "older"
        new.mkdir()
        yield new
        sync(*new.rglob("*"), new)
        if replace and target.exists():
            shutil.copymode(target, new)
            with _uninterrupted():
                target.rename(older)
                try:
                    new.rename(target)
                except OSError:
                    older.rename(target)
                    raise
        else:
            new.rename(target)
        sync(target.parent)


class PartialFile:
    """A file of a known size that is not yet under its name. Threads may write different parts at once."""

    def __init__(self, path: Path) -> None:
        self.path, self._target = path, real_path(path)
        self._partial = partial_path(self._target.parent)
        self._descriptor = -1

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
            self._descriptor = os.open(self._partial, os.O_CREAT | os.O_EXCL | os.O_WRONLY, 0o666)
        disk = os.fstatvfs(self._descriptor)
        free = disk.f_bfree * disk.f_frsize
        if disk.f_blocks and free < total:  # some network file systems report no size at all
            raise OSError(errno.ENOSPC, f"the output takes {total:,} bytes, and the disk has {free:,} left")
        os.ftruncate(self._descriptor, size)

    def _finish(self) -> None:
        if self._target.exists():
            os.fchmod(self._descriptor, stat.S_IMODE(self._target.stat().st_mode))
        os.fsync(self._descriptor)
        if not self._partial.exists():
            # Only with a folder's descriptor does Python follow the link in /proc, and not link to the link.
            folder = os.open("/proc/self/fd", os.O_RDONLY)
            try:
                os.link(str(self._descriptor), self._partial, src_dir_fd=folder)
            finally:
                os.close(folder)

    def _close(self) -> None:
        with suppress(OSError):  # it was renamed, or never had a name
            self._partial.unlink()
        if self._descriptor >= 0:
            os.close(self._descriptor)


@contextmanager
def sized_files(sizes: Mapping[Path, int]) -> Iterator[list[PartialFile]]:
    """As `atomic_output`, for large files of known sizes. Yield them full of zeros, if the disk has room for all."""
    files = [PartialFile(path) for path in sizes]
    with ExitStack() as stack:
        for file in files:
            check_output(file.path)
            stack.callback(file._close)
            with writing(file.path):
                file._open(sizes[file.path], sum(sizes.values()))
        yield files
        for file in files:
            with writing(file.path):
                file._finish()
        with _uninterrupted():
            for file in files:
                with writing(file.path):
                    file._partial.replace(file._target)


@contextmanager
def _uninterrupted() -> Iterator[None]:
    """Put off Ctrl-C and `kill`, which between two renames would leave new files among old ones."""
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
