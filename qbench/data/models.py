"""Finds a model's files, in a folder or on the hub, and identifies their content."""

import importlib
import json
import os
import re
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from qbench.data.hub import Hub, HubError, describe_failure
from qbench.store.cache import Cache, digest
from qbench.store.files import user_path, write_text
from qbench.store.results import SEQ2SEQ
from qbench.suite.schema import Data
from qbench_quantizers.errors import QbenchError, did_you_mean
from qbench_quantizers.export.folders import COMPANIONS
from qbench_quantizers.outside import Checkpoint

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)
_SMALL_FILES = ("*.json", "*.txt", "*.model", "*.tiktoken", "*.spm", "*.codes", "*.jinja", "*.py")


@dataclass(frozen=True)
class ModelRef:
    """A model as the user named it."""

    name: str
    path: str  # empty for an inline config
    folder: Path | None  # None: it is on the hub, or an inline config that `locate` has not yet written out
    revision: str | None = None
    dtype: str | None = None
    random: bool = False  # it is built from its config alone
    config: str | None = None  # the text of a config.json, where the suite holds it
    device_map: str | None = None  # as JSON
    workload: str | None = None  # None: a causal language model
    data: Data | None = None
    processor: "ModelRef | None" = None
    onnx: str | None = None  # the file's name in `folder`
    function: str | None = None  # "module:function", which is run in `folder`
    weightless: bool = False  # only its tokenizer or image processor is wanted

    @property
    def generates(self) -> bool:
        return self.workload in (None, SEQ2SEQ)


@dataclass(frozen=True)
class ModelSource:
    """A model pinned to its content."""

    ref: ModelRef
    fingerprint: str
    commit: str | None = None
    files: tuple[str, ...] = ()

    def fetch(self, *, weights: bool = True) -> Path:
        """The folder that holds the files, downloading what is missing."""
        if self.ref.folder is not None:
            return self.ref.folder
        wanted = [name for name in self.files if weights or not _is_weights(name)]
        snapshot = _snapshot(self.ref.path, self.ref.revision)
        if snapshot and snapshot.name == self.commit and all((snapshot / name).is_file() for name in wanted):
            return snapshot
        from huggingface_hub import snapshot_download

        try:
            # By the user's revision, not the commit, so that the hub's cache can answer for it when offline.
            with _bars_only_on_a_terminal():
                folder = Path(snapshot_download(self.ref.path, revision=self.ref.revision, allow_patterns=wanted))
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            raise QbenchError(f'cannot download "{self.ref.path}": {describe_failure(error)}. Try again.') from None
        if folder.name != self.commit:
            raise QbenchError(f'"{self.ref.path}" changed on the hub during the run. Run again, or pin a revision.')
        return folder


@contextmanager
def _bars_only_on_a_terminal() -> Iterator[None]:
    utils = importlib.import_module("huggingface_hub.utils")
    hide = not (
        sys.stderr.isatty() or utils.are_progress_bars_disabled() or "HF_HUB_DISABLE_PROGRESS_BARS" in os.environ
    )
    if hide:
        utils.disable_progress_bars()
    try:
        yield
    finally:
        if hide:
            utils.enable_progress_bars()


def model_ref(
    path: str, base: Path, *, name: str | None = None, revision: str | None = None, dtype: str | None = None
) -> ModelRef:
    """`path` is a folder, relative to `base`, or else a hub id."""
    folder = base / user_path(path)
    if folder.is_dir():
        if not (folder / "config.json").is_file():
            raise QbenchError(f"{folder} has no config.json. Name a folder written by `save_pretrained`.")
        if revision is not None:
            raise QbenchError(f'"{path}" is a folder, so it has no revision. Remove `revision`.')
        last = Path(path).name
        return ModelRef(name or (last if last not in ("", "..") else folder.resolve().name), path, folder, None, dtype)
    if folder.exists():
        raise QbenchError(f"{folder} is a file. Name the folder that holds config.json and the weights.")
    if not _HUB_ID.fullmatch(path):
        beside = [entry.name for entry in folder.parent.iterdir() if entry.is_dir()] if folder.parent.is_dir() else []
        raise QbenchError(
            f'no such folder: "{path}" (looked in {base}).{did_you_mean(folder.name, beside)} '
            'Name a model folder, or a hub id such as "openai-community/gpt2".'
        )
    return ModelRef(name or path.rpartition("/")[2], path, None, revision, dtype)


def checkpoint_ref(checkpoint: Checkpoint) -> ModelRef:
    return model_ref(checkpoint.path, checkpoint.folder, revision=checkpoint.revision)


def inline_ref(config: dict[str, Any], *, name: str | None, dtype: str | None) -> ModelRef:
    return ModelRef(name or config["model_type"], "", None, None, dtype, True, json.dumps(config, sort_keys=True))


def locate(ref: ModelRef, cache: Cache, hub: Hub) -> ModelSource:
    """Downloads nothing. A hub's commit stands for its content; a folder's files are hashed."""
    if ref.config is not None and ref.folder is None:
        folder = cache.folder / "configs" / digest(ref.config)
        write_text(folder / "config.json", ref.config)
        ref = replace(ref, folder=folder)
    source = _locate(ref, cache, hub)
    return replace(source, fingerprint=digest("random", source.fingerprint)) if ref.random else source


def _locate(ref: ModelRef, cache: Cache, hub: Hub) -> ModelSource:
    if ref.folder is not None:
        files = _own_files(ref, ref.folder) if ref.onnx or ref.weightless else _needed(ref, _folder_files(ref.folder))
        return ModelSource(ref, cache.files_digest(ref.folder, [ref.folder / name for name in files]), None, files)
    snapshot = _snapshot(ref.path, ref.revision)
    try:
        listing = hub.listing(ref.path, "model", ref.revision, patient=snapshot is None)
        commit, files = listing.commit, _model_files(listing.files)
    except HubError as error:
        if snapshot is None:
            raise QbenchError(
                f'"{ref.path}" is not a folder, and cannot be downloaded: {error}. Check the name and the connection.'
            ) from None
        commit, files = snapshot.name, _folder_files(snapshot)
    if "config.json" not in files:
        raise QbenchError(f'"{ref.path}" has no config.json, so it is not a transformers checkpoint.')
    return ModelSource(ref, digest("commit", commit), commit, _needed(ref, files))


def processor_files(folder: Path) -> list[str]:
    """Those that a tokenizer or an image processor is read from. The folder may also hold a suite or a run's log."""
    present = sorted(one.name for one in folder.iterdir() if one.is_file())
    names = [name for name in present if any(fnmatch(name, pattern) for pattern in ("config.json", *COMPANIONS))]
    has_code = any(b'"auto_map"' in (folder / name).read_bytes() for name in names if name.endswith("config.json"))
    return names + [name for name in present if has_code and name.endswith(".py")]


def _own_files(ref: ModelRef, folder: Path) -> tuple[str, ...]:
    names = processor_files(folder)
    if ref.onnx is not None:
        from qbench_quantizers.onnx.files import read_model

        side_files = read_model(folder / ref.onnx).files[1:]
        names += [ref.onnx, *(os.path.relpath(file, folder) for file in side_files)]
    return tuple(sorted(names))


def _needed(ref: ModelRef, files: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in files if not ref.random or name == "config.json" or name.endswith(".py"))


def check_unchanged(source: ModelSource, cache: Cache) -> None:
    """Figures are stored under the content that the run began with, so they must come from it."""
    if source.ref.function is not None:
        return  # each process that calls it checks what it returned
    if source.ref.folder is not None and locate(source.ref, cache, Hub()).fingerprint != source.fingerprint:
        raise QbenchError(f"the files in {source.ref.folder} changed during the run. Run again.")


def _snapshot(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(repo, "config.json", revision=revision)
    except ValueError:  # not a valid id, which the hub's own answer reports better
        return None
    return Path(config).parent if isinstance(config, str) else None


def _is_weights(name: str) -> bool:
    return name.endswith((".safetensors", ".bin"))


def weight_files(names: list[str]) -> list[str]:
    """Those that hold the weights, by transformers' order of preference."""
    if "model.safetensors" in names:
        return ["model.safetensors"]
    pickled = {"pytorch_model.bin", "pytorch_model.bin.index.json"} & set(names)
    patterns = ["model-*.safetensors", "*.safetensors"]
    if pickled and "model.safetensors.index.json" not in names:
        patterns = ["pytorch_model*.bin"]
    return next((found for pattern in patterns if (found := [name for name in names if fnmatch(name, pattern)])), [])


def _model_files(names: Iterable[str]) -> tuple[str, ...]:
    """What transformers reads: a repository often holds the same weights in several other forms too."""
    top = sorted(name for name in names if "/" not in name and not name.startswith("."))
    return (*weight_files(top), *(name for name in top if any(fnmatch(name, pattern) for pattern in _SMALL_FILES)))


def _folder_files(folder: Path) -> tuple[str, ...]:
    present = [entry.name for entry in folder.iterdir() if entry.is_file()]
    # A config may name its weight file, and an adapter is loaded on top, so every candidate counts.
    names = {
        *_model_files(present),
        *(name for name in present if name.endswith((".safetensors", "adapter_model.bin"))),
    }
    for index in folder.glob("*.index.json"):
        try:
            shards = set(json.loads(index.read_bytes())["weight_map"].values())
            names.update(shard for shard in shards if (folder / shard).is_file())
        except (ValueError, KeyError, TypeError, AttributeError):
            continue  # loading the model reports a damaged index
    return tuple(sorted(names))
