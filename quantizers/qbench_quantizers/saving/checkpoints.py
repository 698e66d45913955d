"""Finds what `load` was given, in a folder or on the hub, and opens a float checkpoint through transformers."""

import copy
import re
from pathlib import Path
from typing import Any

import torch

from qbench_quantizers.errors import QbenchError, did_you_mean
from qbench_quantizers.saving.architecture import CONFIG, meta_model
from qbench_quantizers.saving.folder import as_path
from qbench_quantizers.saving.manifest import MANIFEST, is_saved, read_json, read_manifest
from qbench_quantizers.saving.streaming import check_complete

_HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?", re.ASCII)


def local_folder(source: object, revision: str | None) -> Path | None:
    """None for a hub id."""
    folder = as_path(source, "folder")
    if folder.is_dir():
        if revision is not None:
            raise QbenchError(f"revision: {folder} is a folder, so it has no revision. Leave it out.")
        return folder
    if folder.exists():
        raise QbenchError(f"{folder}: this is a file. Name the folder that holds it.")
    # A misspelt "out/model" is not looked for on the hub.
    if isinstance(source, str) and _HUB_ID.fullmatch(source) and not ("/" in source and folder.parent.is_dir()):
        return None
    raise QbenchError(f"{folder}: no such folder.{_hint(folder)} Name a folder, or a model on the hub.")


def saved_folder(source: object, revision: str | None) -> Path:
    folder = local_folder(source, revision) or _download(str(source), revision)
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

    def __init__(self, source: object, revision: str | None, trust_remote_code: bool) -> None:
        from transformers import AutoConfig

        folder = local_folder(source, revision)
        self._name = str(folder or source)
        self._options = {"revision": revision, "trust_remote_code": trust_remote_code}
        if folder is not None and is_saved(folder):
            raise QbenchError(f"scheme: {folder} is already quantized. Leave scheme out to load it as it was saved.")
        if folder is not None and not (folder / CONFIG).is_file():
            raise QbenchError(f"{folder}: it has no {CONFIG}. Name a folder written by `save_pretrained`.")
        try:
            self._config = AutoConfig.from_pretrained(self._name, **self._options)
            self._kind = self._model_class()
        except QbenchError:
            raise
        except Exception as error:  # the hub's client and the config classes each have their own
            raise self._refusal(error, f"its {CONFIG} cannot be read") from None
        if getattr(self._config, "quantization_config", None):
            raise QbenchError(f"{self._name}: the checkpoint is already quantized. Name its float original.")

    def skeleton(self, dtype: torch.dtype | None) -> Any:
        try:
            return meta_model(self._kind, copy.deepcopy(self._config), dtype or self._config.dtype or torch.float32)
        except Exception as error:  # a size that makes no sense can fail in any way
            raise self._refusal(error, f"no {self._kind.__name__} can be built from its {CONFIG}") from error

    def read(self, dtype: torch.dtype | None) -> Any:
        try:
            model, report = self._kind.from_pretrained(
                self._name, dtype=dtype or "auto", output_loading_info=True, **self._options
            )
            check_complete(report)
        except QbenchError as error:
            raise QbenchError(f"{self._name}: {error}") from None
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # safetensors, pickle and transformers each have their own
            raise self._refusal(error, "its weights cannot be loaded") from error
        return model

    def _model_class(self) -> Any:
        import transformers
        from transformers.dynamic_module_utils import get_class_from_dynamic_module

        config = self._config
        named = (getattr(config, "architectures", None) or [""])[0]
        own = {key: one for key, one in getattr(config, "auto_map", {}).items() if key.startswith("AutoModel")}
        reference = next((one for one in own.values() if one.endswith(f".{named}")), own.get("AutoModelForCausalLM"))
        if reference and self._options["trust_remote_code"]:
            return get_class_from_dynamic_module(reference, self._name, revision=self._options["revision"])
        found = getattr(transformers, named, None) if named else None
        if isinstance(found, type) and issubclass(found, transformers.PreTrainedModel):
            return found
        for mapping in (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.MODEL_MAPPING):
            if not reference and type(config) in mapping and isinstance(mapping[type(config)], type):
                return mapping[type(config)]
        raise ValueError("trust_remote_code" if reference else f'transformers has no model "{named}"')

    def _refusal(self, error: Exception, what: str) -> QbenchError:
        if "trust_remote_code" in str(error):
            return QbenchError(
                f"{self._name}: the model comes with its own code. Pass trust_remote_code=True if you trust it."
            )
        return QbenchError(f"{self._name}: {what}: {(str(error).strip() or type(error).__name__).splitlines()[0]}")


def _hint(folder: Path) -> str:
    beside = [entry.name for entry in folder.parent.iterdir() if entry.is_dir()] if folder.parent.is_dir() else []
    return did_you_mean(folder.name, beside)


def _download(repo: str, revision: str | None) -> Path:
    from huggingface_hub import hf_hub_download, snapshot_download

    try:
        folder = Path(hf_hub_download(repo, MANIFEST, revision=revision)).parent
        manifest = read_manifest(folder)
        wanted = [MANIFEST, *manifest.weights, *manifest.other_files]
        return Path(snapshot_download(repo, revision=folder.name, allow_patterns=wanted))
    except QbenchError:
        raise
    except Exception as error:  # the client raises its HTTP library's errors as well as its own
        raise QbenchError(
            f'"{repo}" is not a folder, and the hub gave no {MANIFEST} for it ({type(error).__name__}).'
            f'{_hint(Path(repo))} To quantize a float checkpoint as it loads, pass scheme="int8", say.'
        ) from None
