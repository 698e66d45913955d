"""Opens the folder that `load` was given: one that `save` wrote, or a float checkpoint."""

import copy
from pathlib import Path
from typing import Any

import torch

from qbench_quantizers.checkpoint.files import CONFIG, has_adapter, is_hub_id
from qbench_quantizers.checkpoint.models import read_config, read_model, refusal, saved_class
from qbench_quantizers.common.errors import QbenchError, at, did_you_mean
from qbench_quantizers.common.files import folder_argument
from qbench_quantizers.saving.architecture import meta_model
from qbench_quantizers.saving.manifest import MANIFEST, is_saved, read_json

_CONSENT = "trust_remote_code=True"


def local_folder(source: object, revision: str | None) -> Path | None:
    """None for a hub id."""
    folder = folder_argument(source, "folder")
    if folder.is_dir():
        if revision is not None:
            raise QbenchError(f"revision: {folder} is a folder, so it has no revision. Leave it out.")
        return folder
    if folder.exists():
        raise QbenchError(f"{folder}: this is a file. Name the folder that holds it.")
    # A misspelt "out/model" is not looked for on the hub.
    if isinstance(source, str) and is_hub_id(source) and not ("/" in source and folder.parent.is_dir()):
        return None
    raise QbenchError(f"{folder}: no such folder.{folder_hint(folder)} Name a folder, or a model on the hub.")


def saved_folder(source: object) -> Path:
    folder = folder_argument(source, "folder")
    if has_adapter(folder):
        remedy = 'To merge and quantize an adapter of a float model, pass scheme="int8", say.'
        raise QbenchError(f"{folder}: it holds an adapter, which cannot be merged into packed weights. {remedy}")
    if is_saved(folder):
        return folder
    if (folder / CONFIG).is_file() and not any(folder.glob("weights-*.safetensors")):
        remedy = 'To quantize it, pass scheme="int8", say.'
        if isinstance(config := read_json(folder / CONFIG), dict) and config.get("quantization_config"):
            remedy = "It is quantized for transformers, so load it with from_pretrained."
        raise QbenchError(f"{folder}: qbench.save did not write it, as it has no {MANIFEST}. {remedy}")
    raise QbenchError(f"{folder}: it has no {MANIFEST}. Name a folder that qbench.save wrote, with all of its files.")


class Checkpoint:
    """A float checkpoint, as the class that its config names."""

    def __init__(self, source: object, *, trust_remote_code: bool) -> None:
        self._folder, self._trust_remote_code = (folder := folder_argument(source, "folder")), trust_remote_code
        if is_saved(folder):
            raise QbenchError(f"scheme: {folder} is already quantized. Leave scheme out to load it as it was saved.")
        if not (folder / CONFIG).is_file():
            raise QbenchError(f"{folder}: it has no {CONFIG}. Name a folder written by `save_pretrained`.")
        with at(folder):
            self._config = read_config(folder, trust_remote_code, _CONSENT)
            try:
                self._kind = saved_class(folder, self._config, trust_remote_code)
            except Exception as error:  # a checkpoint's own code can fail in any way
                raise refusal(error, f"its {CONFIG} cannot be read", _CONSENT) from None

    def skeleton(self, dtype: torch.dtype | None) -> Any:
        try:
            return meta_model(self._kind, copy.deepcopy(self._config), dtype or self._config.dtype or torch.float32)
        except Exception as error:  # a size that makes no sense can fail in any way
            what = f"{self._folder}: no {self._kind.__name__} can be built from its {CONFIG}"
            raise refusal(error, what, _CONSENT) from error

    def read(self, dtype: torch.dtype | None) -> Any:
        options: dict[str, Any] = {"dtype": dtype or "auto", "trust_remote_code": self._trust_remote_code}
        with at(self._folder):
            try:
                return read_model(self._kind, self._folder, **options)
            except (QbenchError, MemoryError, torch.OutOfMemoryError):
                raise
            except Exception as error:  # safetensors, pickle and transformers each have their own
                raise refusal(error, "its weights cannot be loaded", _CONSENT) from error


def folder_hint(folder: Path) -> str:
    beside = [entry.name for entry in folder.parent.iterdir() if entry.is_dir()] if folder.parent.is_dir() else []
    return did_you_mean(folder.name, beside)
