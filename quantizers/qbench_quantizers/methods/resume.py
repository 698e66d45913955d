"""Keeps a method's finished work on disk, so that a run that was killed redoes only the rest.

Nothing is kept unless a caller names a folder. That caller answers for it: the folder must be used only for the same
model, calibration inputs and scheme, since a name says nothing of those.
"""

import hashlib
import pickle
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import torch

from qbench_quantizers.common.atomic import atomic_file
from qbench_quantizers.packed import PackedTensor

_FOLDER: ContextVar[Path | None] = ContextVar("resume", default=None)


@contextmanager
def resuming(folder: Path | None) -> Iterator[None]:
    """A context in which `keep` writes to the folder, and `recall` reads from it."""
    token = _FOLDER.set(folder)
    try:
        yield
    finally:
        _FOLDER.reset(token)


def is_resuming() -> bool:
    return _FOLDER.get() is not None


def keep(name: str, state: Any) -> None:
    """Stores tensors, numbers, text, and lists and dicts of those. It replaces what had the name, whole or not."""
    if (path := _path(name)) is not None:
        with atomic_file(path) as partial, partial.open("wb") as file:
            torch.save(state, file)


def recall(name: str) -> Any:
    """Returns what was kept under the name, on the CPU. None if nothing was, or if it cannot be read."""
    if (path := _path(name)) is None or not path.is_file():
        return None
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        return None


def keep_packed(name: str, weights: Mapping[str, PackedTensor]) -> None:
    keep(name, {key: (one.format.name, list(one.shape), dict(one.planes)) for key, one in weights.items()})


def recall_packed(name: str) -> dict[str, PackedTensor] | None:
    stored = recall(name)
    return None if stored is None else {key: PackedTensor(*parts) for key, parts in stored.items()}


def _path(name: str) -> Path | None:
    folder = _FOLDER.get()
    return folder and folder / f"{hashlib.sha256(name.encode()).hexdigest()[:32]}.pt"
