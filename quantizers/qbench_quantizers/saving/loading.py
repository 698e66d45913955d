"""Loads the folder that `qbench.load` was given: a saved model, or a float checkpoint to quantize as it is read."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qbench_quantizers.activations.places import load_ranges
from qbench_quantizers.checkpoint.files import CONFIG, has_adapter, is_hub_id
from qbench_quantizers.checkpoint.models import read_config, read_model, refusing, saved_class
from qbench_quantizers.common.errors import QbenchError, at, did_you_mean
from qbench_quantizers.common.files import folder_argument
from qbench_quantizers.compat.model_building import compute_buffers, meta_model
from qbench_quantizers.compat.torch_private import uncompiled
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving import architecture, restoring, streaming
from qbench_quantizers.saving.contents import QUANTIZERS, weights_digest
from qbench_quantizers.saving.folder import reading_shards
from qbench_quantizers.saving.manifest import MANIFEST, Manifest, is_saved, read_json, read_manifest
from qbench_quantizers.saving.origin import origin_of
from qbench_quantizers.saving.placement import Placement

_DTYPES = {"float64": torch.float64, "float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}

_CONSENT = "trust_remote_code=True"


def load_saved(folder: Path, model: nn.Module | None, dtype: object, trust_remote_code: bool, **placing: Any) -> Any:
    """Load the model, or the calibration, that `save` wrote. `placing` has the options of `Placement`."""
    chosen = _parse_dtype(dtype)
    given = None if model is None else checked_model(model)
    _check_saved(folder)
    manifest = read_manifest(folder)
    if manifest.content == "calibration":
        if any(option is not None for option in (chosen, *placing.values())):
            raise QbenchError(f"{folder}: it holds calibration alone, which follows the model. Pass only model=.")
        _load_calibration(folder, manifest, given)
        return model
    if given is not None:
        restoring.check_fit(given, manifest)
    filled = _skeleton(folder, manifest, chosen, trust_remote_code) if given is None else given
    saved = manifest.transformers
    generation = saved and hasattr(filled, "generation_config") and architecture.generation_config(folder, saved)
    placement = Placement(filled, restoring.packed_bytes(manifest), **placing)
    with reading_shards(folder, manifest.weights) as shards:
        restoring.restore(filled, folder, manifest, shards, placement, chosen)
    if generation:
        filled.generation_config = generation
    if model is None and saved is not None:
        architecture.choose_kernels(filled.eval(), saved)
    return filled if model is None else model


def load_quantizing(
    folder: Path, scheme: Scheme, dtype: object, trust_remote_code: bool, **placing: Any
) -> streaming.Streamed:
    """Load a float checkpoint, and pack each weight as it is read."""
    if is_saved(folder):
        raise QbenchError(f"scheme: {folder} is already quantized. Leave scheme out to load it as it was saved.")
    if not (folder / CONFIG).is_file():
        raise QbenchError(f"{folder}: it has no {CONFIG}. Name a folder written by `save_pretrained`.")
    chosen = _parse_dtype(dtype)
    with at(folder):
        config = read_config(folder, trust_remote_code, _CONSENT)
        with refusing(f"its {CONFIG} cannot be read", _CONSENT):
            kind = saved_class(folder, config, trust_remote_code)
        with refusing(f"no {kind.__name__} can be built from its {CONFIG}", _CONSENT):
            skeleton = meta_model(kind, config, chosen or config.dtype or torch.float32)

    def read() -> Any:
        with at(folder), refusing("its weights cannot be loaded", _CONSENT):
            return read_model(kind, folder, dtype=chosen or "auto", trust_remote_code=trust_remote_code)

    placement = Placement(skeleton, streaming.packed_bytes(plan_model(skeleton, scheme)), **placing)
    return streaming.stream(read, skeleton, scheme, placement)


def checked_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        order = " The order is save(model, folder), and load(folder, model)." * isinstance(model, str | os.PathLike)
        raise QbenchError(f"model: expected a torch.nn.Module, not a {type(model).__name__}.{order}")
    if isinstance(model, torch.jit.ScriptModule):
        raise QbenchError("model: a TorchScript module's layers are fixed. Pass the eager model.")
    return uncompiled(model)


def _parse_dtype(dtype: object) -> torch.dtype | None:
    name = str(dtype).strip().lower().removeprefix("torch.")
    if dtype is None or name == "auto":
        return None
    if name not in _DTYPES:
        raise QbenchError(f'dtype: "{dtype}" is not one of {", ".join(_DTYPES)}.{did_you_mean(name, _DTYPES)}')
    return _DTYPES[name]


def _skeleton(folder: Path, manifest: Manifest, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    if manifest.transformers is None:
        raise QbenchError(
            f"{folder}: the saved model is not from transformers, so only you can build it. "
            "Pass one as model=, on the meta device if you like."
        )
    architecture.check_config(folder, manifest.transformers)
    skeleton = architecture.build_skeleton(folder, manifest.transformers, dtype, trust_remote_code)
    compute_buffers(skeleton, {name for one in manifest.tensors for name in one.names})
    try:
        restoring.check_fit(skeleton, manifest)
    except restoring.MisfitError as error:
        remedy = architecture.version_note(manifest.transformers) or "Build it yourself, and pass it as model=."
        raise QbenchError(f"{folder}: the model that its config builds does not fit: {error.cause}. {remedy}") from None
    return skeleton


def _load_calibration(folder: Path, manifest: Manifest, model: nn.Module | None) -> None:
    if model is None:
        raise QbenchError(f"{folder}: it holds calibration alone. Quantize the model as before, and pass it as model=.")
    origin = origin_of(model)
    if origin and origin.scheme and manifest.scheme and _packing(origin.scheme) != _packing(manifest.scheme):
        raise QbenchError(
            f"{folder}: it was calibrated under the scheme {manifest.scheme}, and the model has {origin.scheme}. "
            "Quantize the model with the first."
        )
    with reading_shards(folder, manifest.weights) as shards:
        ranges = shards.under(QUANTIZERS)
    with at(folder):
        load_ranges(model, manifest.quantizers, ranges)
    if manifest.ranges_of and manifest.ranges_of != weights_digest(model):
        warnings.warn(
            f"{folder}: the ranges were estimated on other packed weights. The method's scales change what reaches "
            "each quantizer, so they fit only if it had the same calibration data. Otherwise run estimate_ranges "
            "again.",
            stacklevel=4,
        )


def _packing(scheme: Mapping[str, Any]) -> dict[str, Any]:
    """Return the scheme without the keys that do not change what reaches a quantizer."""
    return {key: value for key, value in scheme.items() if key not in ("ranges", "strict")}


def local_folder(source: object, revision: str | None) -> Path | None:
    """Return the folder that `source` names, or None if it is a hub id."""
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


def _check_saved(folder: Path) -> None:
    if has_adapter(folder):
        remedy = 'To merge and quantize an adapter of a float model, pass scheme="int8", say.'
        raise QbenchError(f"{folder}: it holds an adapter, which cannot be merged into packed weights. {remedy}")
    if is_saved(folder):
        return
    if (folder / CONFIG).is_file() and not any(folder.glob("weights-*.safetensors")):
        remedy = 'To quantize it, pass scheme="int8", say.'
        if isinstance(config := read_json(folder / CONFIG), dict) and config.get("quantization_config"):
            remedy = "It is quantized for transformers, so load it with from_pretrained."
        raise QbenchError(f"{folder}: qbench.save did not write it, as it has no {MANIFEST}. {remedy}")
    raise QbenchError(f"{folder}: it has no {MANIFEST}. Name a folder that qbench.save wrote, with all of its files.")


def folder_hint(folder: Path) -> str:
    beside = [entry.name for entry in folder.parent.iterdir() if entry.is_dir()] if folder.parent.is_dir() else []
    return did_you_mean(folder.name, beside)
