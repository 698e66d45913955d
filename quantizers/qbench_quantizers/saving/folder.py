"""Writes a saved folder so that it holds the old model or the new one, whenever the writer is stopped."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from qbench_quantizers.checkpoint.files import ADAPTER_WEIGHTS
from qbench_quantizers.common.atomic import atomic_folder, scratch_folder, sync
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.files import writing
from qbench_quantizers.saving.manifest import MANIFEST, Manifest, is_saved, present_files, read_manifest

# transformers would load these, beside our config.json, as if they were the saved model.
_CHECKPOINT_FILES = ("model*.safetensors", "pytorch_model*.bin", "*.index.json", *ADAPTER_WEIGHTS)


def _earlier_manifest(folder: Path, content: str, overwrite: bool) -> Manifest | None:
    """Return the manifest of an earlier save, if any. Raise if the folder cannot be written without harm."""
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
def saving_into(folder: Path, content: str, overwrite: bool) -> Iterator[Path]:
    """Yield a scratch folder. Its files, of which one is the manifest, reach `folder` once all are on disk."""
    with writing(folder, "there"):
        old = _earlier_manifest(folder, content, overwrite)
        exists = folder.is_dir()
        with scratch_folder(folder) if exists else atomic_folder(folder, replace=False) as scratch:
            yield scratch
            new = read_manifest(scratch)  # a model that could not be loaded again replaces nothing
            if exists:
                sync(*scratch.rglob("*"))
                _move_in(scratch, folder, old, new)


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
    sync(folder)
    for name in old_files:
        (folder / name).unlink(missing_ok=True)
    for name in (MANIFEST, *new.other_files):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (scratch / name).replace(folder / name)
    sync(folder)
    for name in set(old.weights if old else ()) - set(new.weights):
        (folder / name).unlink(missing_ok=True)
