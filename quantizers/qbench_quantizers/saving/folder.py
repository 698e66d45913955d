"""A saved folder's weights files, and writing it so that it holds the old model or the new one at any moment."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError
from torch import Tensor

from qbench_quantizers.checkpoint.files import ADAPTER_WEIGHTS
from qbench_quantizers.checkpoint.tensors import mapped_tensors, write_shards
from qbench_quantizers.common.atomic import atomic_folder, scratch_folder, sync
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.files import LFS_POINTER, starts_with, writing
from qbench_quantizers.compat.checkpoint_loading import open_unmapped
from qbench_quantizers.layers.mapped import Read
from qbench_quantizers.saving.manifest import AGAIN, MANIFEST, FileRecord, Manifest, is_saved, read_manifest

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
    """Replace a saved model by renames. Weights are named by their content, so the manifest's alone makes the switch.

    The other files have fixed names. They are away during the switch, and never stand beside the wrong manifest.
    """
    there = [name for name in (old.other_files if old else ()) if (folder / name).is_file()]
    # A file behind a link to another folder is not the save's to remove.
    old_files = [name for name in there if not ("/" in name and (folder / name).parent.is_symlink())]
    for name in new.other_files:
        path = folder / name
        if name not in old_files and os.path.lexists(path) and path.read_bytes() != (scratch / name).read_bytes():
            raise QbenchError(f"{path}: qbench.save did not write this file, and would replace it. Use a new folder.")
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


def write_weights(folder: Path, tensors: Mapping[str, Tensor]) -> dict[str, FileRecord]:
    """Write the weights files, each named by its content."""
    real = ((key, torch.view_as_real(one.resolve_conj()) if one.is_complex() else one) for key, one in tensors.items())
    files = {}
    for path in write_shards(folder, real):
        record = FileRecord(bytes=path.stat().st_size, sha256=_sha256(path))
        files[path.rename(folder / f"weights-{record.sha256[:16]}.safetensors").name] = record
    return files


class Shards(NamedTuple):
    folder: Path
    files: Mapping[str, Any]  # by each tensor's key, the open weights file that holds it
    mapped: Mapping[str, Read]

    def read_matrix(self, key: str) -> Tensor:
        """Read a weight or one of its planes. If the files are mapped, it stays there."""
        return self.mapped[key]() if key in self.mapped else self.read(key)

    def read(self, key: str) -> Tensor:
        """Copy a tensor into torch's own memory, which is aligned as it was before saving and keeps no file open."""
        if key not in self.files:
            raise QbenchError(f'{self.folder / MANIFEST}: no weights file has the tensor "{key}". {AGAIN}')
        tensor: Tensor = self.files[key].get_tensor(key).clone()
        return tensor

    def under(self, prefix: str) -> dict[str, Tensor]:
        return {key.removeprefix(prefix): self.read(key) for key in self.files if key.startswith(prefix)}


@contextmanager
def reading_shards(folder: Path, records: Mapping[str, FileRecord], *, mapped: bool = False) -> Iterator[Shards]:
    """Open the weights files, after checking every one's size and checksum."""
    with ExitStack() as stack:
        files: dict[str, Any] = {}
        for name, record in records.items():
            path = folder / name
            try:
                _check(path, record)
                file = stack.enter_context(open_unmapped(path, "pt"))
            except (OSError, SafetensorError) as error:
                cause = getattr(error, "strerror", None) or error
                raise QbenchError(f"{path}: cannot read the file: {cause}. {AGAIN}") from None
            files |= dict.fromkeys(file.keys(), file)
        yield Shards(folder, files, mapped_tensors(folder / name for name in records) if mapped else {})


def _check(path: Path, record: FileRecord) -> None:
    size = path.stat().st_size
    if size != record.bytes:
        remedy = "Run `git lfs pull`." if starts_with(path, LFS_POINTER) else AGAIN
        raise QbenchError(f"{path}: it has {size:,} bytes, and was saved with {record.bytes:,}. {remedy}")
    if _sha256(path) != record.sha256:
        raise QbenchError(f"{path}: it was edited or damaged after it was saved, as its checksum differs. {AGAIN}")


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
