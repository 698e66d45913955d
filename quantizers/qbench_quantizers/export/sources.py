"""Finds the files that go beside the weights: the tokenizer, and a checkpoint's own code."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from qbench_quantizers.errors import QbenchError
from qbench_quantizers.export.folders import COMPANIONS

_VOCABULARIES = ("tokenizer.json", "tokenizer.model*", "tekken.json", "vocab.*", "*piece*.model", "*.tiktoken", "*.spm")


def source_folder(config: Any) -> Path | None:
    """The folder that the model was loaded from, or its snapshot in the hub's cache."""
    from huggingface_hub import try_to_load_from_cache

    name = str(config.name_or_path or "")
    if not name or Path(name).is_dir():
        return Path(name) if name else None
    with suppress(ValueError):  # not a hub id
        found = try_to_load_from_cache(name, "config.json", revision=getattr(config, "_commit_hash", None))
        return Path(found).parent if isinstance(found, str) else None
    return None


def has_tokenizer(folder: Path) -> bool:
    return any(fnmatch(entry.name, pattern) for entry in folder.iterdir() for pattern in _VOCABULARIES)


@contextmanager
def tokenizer_folder(tokenizer: object, config: Any) -> Iterator[Path | None]:
    """`tokenizer` is one of transformers', a folder, False for none, or None for that of the model's checkpoint."""
    if tokenizer is False:
        yield None
    elif tokenizer is None:
        folder = source_folder(config)
        if folder is not None and not has_tokenizer(folder) and not Path(config.name_or_path).is_dir():
            _download_tokenizer(config.name_or_path, folder.name)
        yield folder if folder is not None and has_tokenizer(folder) else None
    elif isinstance(tokenizer, str | os.PathLike):
        folder = Path(os.path.expanduser(tokenizer))  # noqa: PTH111 - Path.expanduser raises on an unknown user
        if not (folder.is_dir() and has_tokenizer(folder)):
            raise QbenchError(f"tokenizer: {folder} is not a folder with a tokenizer. Pass one, or a loaded tokenizer.")
        yield folder
    elif callable(save := getattr(tokenizer, "save_pretrained", None)):
        with tempfile.TemporaryDirectory() as scratch:
            save(scratch)
            yield Path(scratch)
    else:
        raise QbenchError(
            f"tokenizer: expected one of transformers', a folder or False, not a {type(tokenizer).__name__}."
        )


def _download_tokenizer(repository: str, commit: str) -> None:
    """Loading a model fetches only its config and weights."""
    from huggingface_hub import snapshot_download

    with suppress(Exception):  # the client raises its HTTP library's errors too, and a notice will say what is missing
        snapshot_download(repository, revision=commit, allow_patterns=list(COMPANIONS))


def copy_companions(tokenizer: Path | None, source: Path | None, config: Any, folder: Path) -> None:
    """As they are: transformers would save a tokenizer as it has rebuilt it, which may split text differently."""
    found = [entry for pattern in COMPANIONS for entry in tokenizer.glob(pattern)] if tokenizer else []
    if source is not None and getattr(config, "auto_map", None):
        found += source.glob("*.py")
    settings = [entry for entry in found if entry.name.endswith("_config.json")]
    if tokenizer is not None and any(b'"auto_map"' in entry.read_bytes() for entry in settings):
        found += tokenizer.glob("*.py")
    for entry in dict.fromkeys(found):
        if entry.is_dir():
            shutil.copytree(entry, folder / entry.name)
        else:
            shutil.copyfile(entry, folder / entry.name)
