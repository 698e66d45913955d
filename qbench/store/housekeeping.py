"""What the cache folder holds, and removing it. QBENCH_CACHE may name a folder with other files, which are left."""

import fcntl
import os
import re
import shutil
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from qbench_kernels.errors import QbenchError

KINDS = {
    "records": "measurements, sensitivities and checksums",
    "references": "float models' outputs, which KL is measured against",
    "heads": "float models' output heads",
    "importance": "importance matrices",
    "merged": "checkpoints with an adapter merged in",
    "calibrated": "calibrated models",
    "unfinished": "the work of a `qbench ship` that did not finish, from which it resumes",
    "gguf": "GGUF files that were made for a runtime",
    "converter": "llama.cpp's converter",
    "onnx": "ONNX files that were made for a runtime",
    "downloads": "GGUF files that were to be dropped once scored, where the run was killed",
    "datasets": "unpacked local data sets",
    "configs": "configs of models with random weights",
    "shipped": "copies that a Ray cluster's driver sent",
    "cuda": "compiled CUDA encoders",
    "tuning": "chosen GPU kernels",
}

_DRAFT = re.compile(r"\.(qbench-)?[0-9a-f]{32}\.partial|\.partial\w{8}")
_ENTRY = re.compile(rf"(\w+-sm_\w+-)?[0-9a-f]{{32}}(\.gguf|\.lock)?|{_DRAFT.pattern}")
_ABANDONED_SECONDS = 3600


def entries(folder: Path, kind: str) -> list[Path]:
    return _named(folder / kind, _ENTRY)


def size_of(entry: Path) -> int:
    return sum(stat.st_size for stat in _stats(entry))


def clear(folder: Path, kinds: Iterable[str]) -> None:
    with _locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
        for entry in (one for kind in kinds for one in entries(folder, kind)):
            try:
                _remove(entry)
            except OSError as error:
                raise QbenchError(f"{entry}: cannot remove it: {error.strerror}.") from None


@contextmanager
def in_use(folder: Path) -> Iterator[None]:
    """Keeps `clear` out of the cache, and removes what killed runs left half written in it."""
    with suppress(OSError):  # the first write reports it
        folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder, fcntl.LOCK_SH):
        # Records are many, and their drafts are tiny.
        for kind in KINDS.keys() - {"records"}:
            remove_abandoned(folder / kind)
        yield


@contextmanager
def scratch_folder(parent: Path) -> Iterator[Path]:
    """A folder that is removed after use. Those that killed runs left in `parent` are removed first."""
    parent.mkdir(parents=True, exist_ok=True)
    folder = parent / uuid.uuid4().hex
    with ExitStack() as stack:
        with _locked(parent, fcntl.LOCK_EX):  # or another run could take the new folder for one that was left
            for other in _named(parent, _ENTRY):
                with suppress(QbenchError), _locked(other, fcntl.LOCK_EX | fcntl.LOCK_NB) as is_held:
                    if is_held:
                        shutil.rmtree(other, ignore_errors=True)
            folder.mkdir()
            stack.enter_context(_locked(folder, fcntl.LOCK_SH))
            stack.callback(shutil.rmtree, folder, ignore_errors=True)
        yield folder


def remove_abandoned(folder: Path) -> None:
    """Drafts that nothing has written to for long. A younger one may be another run's."""
    for draft in _named(folder, _DRAFT):
        with suppress(OSError):
            touched = max(stat.st_mtime for stat in (draft.lstat(), *_stats(draft)))
            if time.time() - touched > _ABANDONED_SECONDS:
                _remove(draft)


@contextmanager
def _locked(folder: Path, how: int) -> Iterator[bool]:
    """Holds a lock on the folder itself, which ends with the process however that ends. Yields whether it has one."""
    descriptor, is_held = None, True
    try:
        try:
            fcntl.flock(descriptor := os.open(folder, os.O_RDONLY), how)
        except BlockingIOError:
            raise QbenchError(f"{folder}: a run is using the cache. Clear it when that has ended.") from None
        except OSError:  # no such folder, or a file system without these locks
            is_held = False
        yield is_held
    finally:
        if descriptor is not None:
            os.close(descriptor)


def _named(folder: Path, pattern: re.Pattern[str]) -> list[Path]:
    try:
        return [entry for entry in folder.iterdir() if pattern.fullmatch(entry.name)]
    except OSError:
        return []


def _stats(entry: Path) -> Iterator[os.stat_result]:
    """Yields the status of each of an entry's files. A run may be replacing them meanwhile."""
    inside = (Path(root, name) for root, _, names in os.walk(entry) for name in names)
    for file in inside if _is_folder(entry) else [entry]:
        with suppress(OSError):
            yield file.lstat()


def _is_folder(entry: Path) -> bool:
    return entry.is_dir() and not entry.is_symlink()


def _remove(entry: Path) -> None:
    if _is_folder(entry):
        shutil.rmtree(entry)
    else:
        entry.unlink(missing_ok=True)
