"""Writes a saved folder so that it holds the old model or the new one, whenever the writer is stopped."""

import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qbench_quantizers.checkpoint.files import ADAPTER_WEIGHTS
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.saving.manifest import MANIFEST, Manifest, is_saved, present_files, read_manifest

# transformers would load these, beside our config.json, as if they were the saved model.
_CHECKPOINT_FILES = ("model*.safetensors", "pytorch_model*.bin", "*.index.json", *ADAPTER_WEIGHTS)


def as_path(given: object, argument: str) -> Path:
    text = os.fspath(given) if isinstance(given, os.PathLike) else given
    if not isinstance(text, str) or not text.strip() or "\0" in text:
        found = repr(text) if isinstance(text, str) else f"a {type(given).__name__}"
        raise QbenchError(f"{argument}: expected the path of a folder, not {found}.")
    path = Path(os.path.expanduser(text))  # noqa: PTH111 - Path.expanduser raises on an unknown user
    if any(len(os.fsencode(part)) > 255 for part in path.parts):
        raise QbenchError(f'{argument}: "{text[:40]}..." is too long to be a path. Name a folder.')
    return path


def check_destination(folder: Path, content: str, overwrite: bool) -> Manifest | None:
    """What an earlier save left there. Raises if the folder cannot be written without harm."""
    if not folder.is_dir():
        if os.path.lexists(folder):
            raise QbenchError(f"{folder}: this is a file. Name a folder, which need not exist.")
        return None
    if taken := next((path for pattern in _CHECKPOINT_FILES for path in sorted(folder.glob(pattern))), None):
        raise QbenchError(f"{folder}: it holds another checkpoint ({taken.name}). Save to a new folder.")
    if not is_saved(folder):
        return None
    if not overwrite:
        raise QbenchError(f"{folder}: it already holds a saved model. Save to a new folder, or pass overwrite=True.")
    try:
        old = read_manifest(folder)
    except QbenchError as error:
        raise QbenchError(f"{error} It is not replaced: remove it yourself, or save to a new folder.") from None
    if old.content == "model" and content == "calibration":
        raise QbenchError(f"{folder}: calibration alone would replace the whole model there. Save it to a new folder.")
    return old


@contextmanager
def writing(folder: Path, content: str, overwrite: bool) -> Iterator[Path]:
    """Yields a scratch folder. Its files, of which one is the manifest, reach `folder` once all are on disk."""
    try:
        old = check_destination(folder, content, overwrite)
        exists = folder.is_dir()
        scratch = (folder if exists else folder.parent) / f".qbench-{uuid.uuid4().hex}.partial"
        scratch.mkdir(parents=True)
        try:
            yield scratch
            new = read_manifest(scratch)
            for path in (*scratch.rglob("*"), scratch):
                _flush(path)
            if exists:
                _move_in(scratch, folder, old, new)
            else:
                scratch.rename(folder)
                _flush(folder.parent)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
    except OSError as error:
        raise QbenchError(f"{folder}: cannot write there: {error.strerror or error}. Choose another folder.") from None


def _move_in(scratch: Path, folder: Path, old: Manifest | None, new: Manifest) -> None:
    """Weights are named by their content, so the manifest's rename alone switches from one model to the other.

    The other files have fixed names. They are away during the switch, and never stand beside the wrong manifest.
    """
    old_files = [] if old is None else present_files(folder, old)
    for name in new.other_files:
        there = folder / name
        if name not in old_files and os.path.lexists(there) and there.read_bytes() != (scratch / name).read_bytes():
            raise QbenchError(f"{there}: qbench.save did not write this file, and would replace it. Use a new folder.")
    for name in new.weights:
        (scratch / name).replace(folder / name)
    _flush(folder)
    for name in old_files:
        (folder / name).unlink(missing_ok=True)
    for name in (MANIFEST, *new.other_files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).replace(folder / name)
    _flush(folder)
    for name in set(old.weights if old else ()) - set(new.weights):
        (folder / name).unlink(missing_ok=True)


def _flush(path: Path) -> None:
    if path.is_file():
        with path.open("rb+") as file:
            os.fsync(file.fileno())
        return
    with suppress(OSError):  # Windows and some network file systems cannot open or flush a folder.
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
