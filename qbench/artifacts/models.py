"""Finds a model's files, in a folder or on the hub, and identifies their content."""

import glob
import importlib
import importlib.metadata
import json
import os
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import cache as once
from pathlib import Path
from typing import Any

from qbench.artifacts.gguf_listing import ListedFile
from qbench.artifacts.merging import keep_merged, write_merged
from qbench.artifacts.model_files import (
    first_of,
    has_checkpoint,
    hub_files,
    listing,
    model_files,
    processor_files,
    weights_named,
)
from qbench.data.hub import Hub, HubError, bars_only_on_a_terminal, describe_failure, is_offline
from qbench.store.cache import Cache, digest
from qbench.store.results import LLAMA_CPP, SEQ2SEQ, TORCH
from qbench.store.suite_schema import Data
from qbench_quantizers.checkpoint import files as checkpoint_files
from qbench_quantizers.checkpoint.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, CONFIG, has_adapter, is_hub_id
from qbench_quantizers.common.atomic import write_text
from qbench_quantizers.common.errors import QbenchError, at, did_you_mean
from qbench_quantizers.common.files import user_path
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.planning.third_party import Checkpoint
from qbench_quantizers.saving.manifest import MANIFEST

# A model has at least one of these.
_DESCRIPTIONS = (CONFIG, ADAPTER_CONFIG, MANIFEST)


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
    file: str | None = None  # where the model is one file, such as an ONNX graph: its name in `folder`
    backend: str = TORCH  # which runs its baseline
    function: str | None = None  # "module:function", which is run in `folder`
    weightless: bool = False  # only its tokenizer or image processor is wanted
    origin: Path | None = field(default=None, compare=False)  # the folder that `path` is relative to
    listed: ListedFile | None = None  # where it is a GGUF file on the hub

    @property
    def generates(self) -> bool:
        return self.workload in (None, SEQ2SEQ)

    @property
    def is_gguf(self) -> bool:
        """Whether it is a GGUF file, with no checkpoint."""
        return self.backend == LLAMA_CPP


@dataclass(frozen=True)
class ModelSource:
    """A model pinned to its content."""

    ref: ModelRef
    fingerprint: str
    commit: str | None = None
    files: tuple[str, ...] = ()  # on the hub, without the shards, which only its index names
    digests: tuple[str, ...] = ()  # of a folder's `files`
    on_hub: tuple[str, ...] = ()  # all that the repository holds
    base: "ModelSource | None" = None  # an adapter's, where its weights are not beside the adapter
    notices: tuple[str, ...] = ()
    is_unconfirmed: bool = False  # the hub did not say which commit is current, so a downloaded copy serves

    @property
    def has_adapter(self) -> bool:
        return ADAPTER_CONFIG in self.files and not (self.ref.random or self.ref.weightless or self.ref.file)

    def fetch(self, *, weights: bool = True, trust_remote_code: bool = False) -> Path:
        """The folder of a plain checkpoint, after downloading what is missing and merging any adapter."""
        if not self.has_adapter:
            return self._own_folder(weights)

        def write(out: Path) -> None:
            adapter = self._own_folder(True)
            write_merged(adapter, self.base.fetch() if self.base else adapter, out, trust_remote_code)
            check_unchanged(self, cache)

        return keep_merged(self.ref.name, self.fingerprint, cache := Cache(), write)

    def plain(self, cache: Cache, trust_remote_code: bool) -> "ModelSource":
        """Returns the model with any adapter merged in, so that a worker or a node needs neither it nor its base."""
        if not self.has_adapter:
            return self
        return _locate(replace(self.ref, folder=self.fetch(trust_remote_code=trust_remote_code)), cache, Hub())

    def _own_folder(self, weights: bool) -> Path:
        if self.ref.folder is not None:
            return self.ref.folder
        if self.ref.listed is not None:  # the one file holds the tokenizer too
            with self.ref.listed.on_disk(Cache()) as paths:
                return paths[0].parents[self.files[0].count("/")]
        folder = self._download([one for one in self.files if "/" in one or not one.endswith((".safetensors", ".bin"))])
        if weights and not (self.ref.random or self.ref.weightless):
            return self._download([name for name in weights_named(folder, self.on_hub) if name in self.on_hub])
        return folder

    def _download(self, wanted: list[str]) -> Path:
        snapshot = _snapshot(self.ref.path, self.ref.revision)
        if snapshot and snapshot.name == self.commit and all((snapshot / name).is_file() for name in wanted):
            return snapshot
        from huggingface_hub import snapshot_download

        patterns = list(map(glob.escape, wanted))
        try:
            # By the user's revision, not the commit, so that the hub's cache can answer for it when offline.
            with bars_only_on_a_terminal():
                folder = Path(snapshot_download(self.ref.path, revision=self.ref.revision, allow_patterns=patterns))
        except Exception as error:  # the client raises its HTTP library's errors as well as its own
            raise QbenchError(f'cannot download "{self.ref.path}": {describe_failure(error)}. Try again.') from None
        if folder.name != self.commit:
            raise QbenchError(
                f'"{self.ref.path}" changed on the hub during the run, or the hub stopped answering. Run again, or '
                "pin a revision."
            )
        return folder


def model_ref(
    path: str, base: Path, *, name: str | None = None, revision: str | None = None, dtype: str | None = None
) -> ModelRef:
    """Returns the model at `path`, which is a folder relative to `base`, or else a hub id."""
    folder = base / user_path(path)
    if folder.is_dir():
        if not ((folder / CONFIG).is_file() or has_adapter(folder)):
            raise QbenchError(f"{folder} has no config.json. Name a folder written by `save_pretrained`.")
        if revision is not None:
            raise QbenchError(f'"{path}" is a folder, so it has no revision. Remove `revision`.')
        last = Path(path).name
        name = name or (last if last not in ("", "..") else folder.resolve().name)
        return ModelRef(name, path, folder, None, dtype, origin=base)
    if folder.exists():
        raise QbenchError(f"{folder} is a file. Name the folder that holds config.json and the weights.")
    if not is_hub_id(path):
        beside = [entry.name for entry in folder.parent.iterdir() if entry.is_dir()] if folder.parent.is_dir() else []
        raise QbenchError(
            f'no such folder: "{path}" (looked in {base}).{did_you_mean(folder.name, beside)} '
            'Name a model folder, or a hub id such as "openai-community/gpt2".'
        )
    return ModelRef(name or path.rpartition("/")[2], path, None, revision, dtype, origin=base)


def checkpoint_ref(checkpoint: Checkpoint) -> ModelRef:
    return model_ref(checkpoint.path, checkpoint.folder, revision=checkpoint.revision)


def inline_ref(config: dict[str, Any], *, name: str | None, dtype: str | None) -> ModelRef:
    return ModelRef(name or config["model_type"], "", None, None, dtype, True, json.dumps(config, sort_keys=True))


def fetcher(ref: ModelRef, trust_remote_code: bool = False) -> Callable[[bool], Path]:
    """Returns a function that gives the model's folder, with the weights if it is passed True. It asks the hub once."""
    source = once(lambda: locate(ref, Cache(), Hub()))

    def fetch(weights: bool) -> Path:
        # Locating a plain folder would hash every weight in it.
        if ref.folder is not None and (ref.function or not has_adapter(ref.folder)):
            return ref.folder.absolute()
        return source().fetch(weights=weights, trust_remote_code=trust_remote_code).absolute()

    return fetch


def has_chat_template(ref: ModelRef) -> bool:
    """Whether the model's tokenizer has one, or else that of an adapter's base. Of weights, it downloads only GGUF."""
    if ref.is_gguf:
        folder = ref.folder or locate(ref, Cache(), Hub()).fetch()
        return "tokenizer.chat_template" in open_model(folder / str(ref.file), any_type=True).metadata
    if ref.folder is not None and not has_adapter(ref.folder):  # locating it would hash every weight
        folders = [ref.folder]
    else:
        source = locate(ref, Cache(), Hub())
        folders = [one._own_folder(False) for one in (source, source.base) if one]
    configs = filter(Path.is_file, (folder / "tokenizer_config.json" for folder in folders))
    has_file = any((folder / "chat_template.jinja").is_file() for folder in folders)
    return has_file or any(checkpoint_files.read_table(one).get("chat_template") for one in configs)


def locate(ref: ModelRef, cache: Cache, hub: Hub) -> ModelSource:
    """Downloads no weights. A hub's commit stands for its content; a folder's files are hashed."""
    if ref.config is not None and ref.folder is None:
        folder = cache.folder / "configs" / digest(ref.config)
        write_text(folder / CONFIG, ref.config)
        ref = replace(ref, folder=folder)
    source = _locate(ref, cache, hub)
    if ref.random and CONFIG not in source.files:
        raise QbenchError(f'"{ref.path}" has no {CONFIG} to build random weights from. Name its base model.')
    if source.has_adapter:
        return _with_base(source, cache, hub)
    if not (ref.weightless or ref.file) and (stray := first_of(ADAPTER_WEIGHTS, source.files)):
        raise QbenchError(
            f'"{ref.path}" holds {stray[0]}, and no {ADAPTER_CONFIG} to apply it by. Add that, or remove the adapter.'
        )
    return replace(source, fingerprint=digest("random", source.fingerprint)) if ref.random else source


def _locate(ref: ModelRef, cache: Cache, hub: Hub) -> ModelSource:
    if ref.listed is not None and (repository := ref.listed.repository):
        notices = tuple(filter(None, [repository.notice]))
        source = ModelSource(ref, ref.listed.fingerprint(cache), repository.commit, ref.listed.shards)
        return replace(source, notices=notices, is_unconfirmed=bool(notices))
    if ref.folder is None:
        return _on_the_hub(ref, hub)
    files = _own_files(ref, ref.folder) if ref.file or ref.weightless else _needed(ref, model_files(ref.folder))
    digests = tuple(cache.file_digest(ref.folder / name) for name in files)
    content = list(digests) if ref.is_gguf else sorted(zip(files, digests, strict=True))  # as on the hub, by no name
    return ModelSource(ref, digest(content), None, files, digests)


def _on_the_hub(ref: ModelRef, hub: Hub) -> ModelSource:
    snapshot, notices = _snapshot(ref.path, ref.revision), []
    is_pinned = snapshot is not None and snapshot.name == ref.revision
    try:
        found = hub.listing(ref.path, "model", ref.revision, patient=not is_pinned)
        commit, names = found.commit, found.files
    except HubError as error:
        if snapshot is None:
            raise QbenchError(
                f'"{ref.path}" is not a folder, and cannot be downloaded: {error}. Check the name and the connection.'
            ) from None
        commit, names = snapshot.name, tuple(listing(snapshot))
        if not (is_pinned or is_offline()):
            notices.append(
                f'"{ref.path}" is the copy that was downloaded earlier, at commit {commit[:7]}, and may be out of '
                f"date: {error}. Pin a revision, or set HF_HUB_OFFLINE=1, to use a copy on purpose."
            )
            print(f"warning: {notices[0]}", file=sys.stderr)
    if not (ref.random or ref.weightless or has_checkpoint(names)) and any(name.endswith(".gguf") for name in names):
        raise QbenchError(f'"{ref.path}" holds GGUF files, and no checkpoint. Write "{ref.path}:*.gguf".')
    if not first_of(_DESCRIPTIONS, names):
        raise QbenchError(f'"{ref.path}" has no {CONFIG}, so it is not a transformers checkpoint.')
    files = _needed(ref, hub_files(names))
    source = ModelSource(ref, digest("commit", commit), commit, files, on_hub=names)
    return replace(source, notices=tuple(notices), is_unconfirmed=bool(notices))


def _with_base(adapter: ModelSource, cache: Cache, hub: Hub) -> ModelSource:
    """Adds an adapter's base: the weights beside it, as in transformers, or else the model that it names."""
    folder, base, into = adapter._own_folder(False), None, "the weights beside it"
    if adapter.ref.folder is not None:
        checkpoint_files.adapter_weights(folder)
    if not (CONFIG in adapter.files and checkpoint_files.weight_names(folder, adapter.on_hub)):
        with at(ADAPTER_CONFIG, "base_model_name_or_path"):
            base = _locate(_base_ref(adapter.ref, checkpoint_files.read_table(folder / ADAPTER_CONFIG)), cache, hub)
            if base.has_adapter:
                raise QbenchError(f'"{base.ref.path}" holds an adapter too. Name a plain checkpoint.')
        into = f"{base.ref.path} at commit {base.commit[:7]}" if base.commit else base.ref.name
    fingerprint = digest(adapter.fingerprint, base and base.fingerprint, importlib.metadata.version("peft"))
    notices = (*adapter.notices, *(base.notices if base else ()), f"The adapter is merged into {into}.")
    return replace(adapter, fingerprint=fingerprint, base=base, notices=notices)


def _base_ref(adapter: ModelRef, settings: dict[str, Any]) -> ModelRef:
    path, revision = settings.get("base_model_name_or_path"), settings.get("revision")
    if not (isinstance(path, str) and path.strip()):
        raise QbenchError("the adapter does not say which model it adapts. Set it to a folder or a hub id.")
    # peft records the path as it was typed, wherever training was started.
    places = [adapter.origin or Path(), Path()]
    if adapter.folder is not None and not is_hub_id(path):
        places += [adapter.folder, *adapter.folder.absolute().parents]
    if place := next((one for one in places if (one / user_path(path) / CONFIG).is_file()), None):
        return model_ref(path, place)
    return model_ref(path, places[0], revision=revision if isinstance(revision, str) else None)


def _own_files(ref: ModelRef, folder: Path) -> tuple[str, ...]:
    if ref.is_gguf:
        return tuple(shard.name for shard in open_model(folder / str(ref.file), any_type=True).paths)
    if ref.file is not None and not ref.file.lower().endswith(".onnx"):  # only a graph has files beside it
        return (ref.file,)
    names = processor_files(folder)
    if ref.file is not None:
        from qbench_quantizers.onnx.graph.files import read_model

        side_files = read_model(folder / ref.file).files[1:]
        names += [ref.file, *(os.path.relpath(file, folder) for file in side_files)]
    return tuple(sorted(names))


def _needed(ref: ModelRef, files: Iterable[str]) -> tuple[str, ...]:
    return tuple(name for name in files if not ref.random or name == CONFIG or name.endswith(".py"))


def check_unchanged(source: ModelSource, cache: Cache) -> None:
    """Figures are stored under the content that the run began with, so they must come from it."""
    if source.base is not None:
        check_unchanged(source.base, cache)
    # Each process that calls a function checks what it returned.
    if source.ref.folder is None or source.ref.function is not None:
        return
    then, now = (set(zip(one.files, one.digests, strict=True)) for one in (source, _locate(source.ref, cache, Hub())))
    if changed := sorted({name for name, _ in then ^ now}):
        raise QbenchError(f"the files in {source.ref.folder} changed during the run: {', '.join(changed)}. Run again.")


def _snapshot(repo: str, revision: str | None) -> Path | None:
    from huggingface_hub import try_to_load_from_cache

    found = (try_to_load_from_cache(repo, name, revision=revision) for name in _DESCRIPTIONS)
    return next((Path(path).parent for path in found if isinstance(path, str)), None)
