"""`qbench.save` and `qbench.load`."""

import functools
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from qbench_quantizers.activations.state import load_ranges
from qbench_quantizers.errors import QbenchError, did_you_mean
from qbench_quantizers.export.api import as_arguments, export_model
from qbench_quantizers.export.companions import UnknownRevisionError, copy_companions, tokenizer_folder
from qbench_quantizers.export.rest import find_rest
from qbench_quantizers.export.sources import source_folders
from qbench_quantizers.model import plan_model
from qbench_quantizers.saving import architecture, edits, restoring, streaming
from qbench_quantizers.saving.checkpoints import Checkpoint, saved_folder
from qbench_quantizers.saving.contents import (
    QUANTIZERS,
    calibration_contents,
    check_at_rest,
    model_contents,
    weights_digest,
)
from qbench_quantizers.saving.folder import as_path, writing
from qbench_quantizers.saving.manifest import MANIFEST, Architecture, Manifest, is_saved, read_manifest
from qbench_quantizers.saving.origin import origin_of
from qbench_quantizers.saving.placement import DeviceMap, MaxMemory, Placement
from qbench_quantizers.saving.shards import reading_shards, write_shards
from qbench_quantizers.scheme import parse_scheme

_DTYPES = {"float64": torch.float64, "float32": torch.float32, "float16": torch.float16, "bfloat16": torch.bfloat16}


def save(
    model: nn.Module,
    folder: str | os.PathLike[str],
    *,
    only: Literal["calibration"] | None = None,
    tokenizer: Any = None,
    to: str | None = None,
    overwrite: bool | None = None,
    partial: bool = False,
) -> None:
    """Writes a quantized model to a folder, as safetensors and JSON, for `load`.

    `only="calibration"` writes just the ranges of its static quantizers.
    `tokenizer` is one to save beside the model, or False for none. By default it is that of the model's checkpoint.
    `to="gguf"`, `"compressed-tensors"` or `"transformers"` exports for another runtime instead.
    `partial` leaves out the checkpoint's tensors that the model does not hold, such as a vision tower.
    By default a folder that `save` wrote before is replaced and an export is not: `overwrite` says otherwise.
    """
    model = _checked_model(model)
    if only not in (None, "calibration"):
        raise QbenchError(f'only: expected "calibration", not {only!r}. Leave it out to save the whole model.')
    if only and (to is not None or tokenizer is not None):
        raise QbenchError("only: calibration is saved alone. Remove only, or remove to and tokenizer.")
    try:
        if to is None:
            notices = _save_folder(model, folder, bool(only), tokenizer, overwrite is None or bool(overwrite), partial)
        else:
            notices = export_model(model, folder, to, tokenizer=tokenizer, overwrite=overwrite, partial=partial).notices
    except QbenchError as error:
        error.args = (as_arguments(str(error)),)
        raise
    for notice in notices:
        warnings.warn(as_arguments(notice), stacklevel=2)


def _save_folder(
    model: nn.Module, folder: object, only_ranges: bool, tokenizer: Any, overwrite: bool, partial: bool
) -> tuple[str, ...]:
    """Returns the notices."""
    if tokenizer not in (None, False) and not hasattr(tokenizer, "save_pretrained"):
        raise QbenchError(f"tokenizer: expected a transformers tokenizer, not a {type(tokenizer).__name__}.")
    path = as_path(folder, "folder")
    check_at_rest(model)
    manifest, tensors = calibration_contents(model) if only_ranges else model_contents(model)
    broken = (name for name, one in model.named_parameters() if one.is_floating_point() and one.isnan().any())
    if is_saved(path) and (name := next(broken, None)):
        raise QbenchError(f"{path}: {name} holds NaN, so the model does not replace this one. Save it to a new folder.")
    notices: tuple[str, ...] = ()
    with writing(path, manifest.content, overwrite) as scratch:
        if tokenizer not in (None, False):
            tokenizer.save_pretrained(scratch)
        if not only_ranges and architecture.is_transformers(model):
            manifest = _with_architecture(manifest, model, architecture.write_architecture(model, scratch))
            notices = _carry_checkpoint(model, scratch, tokenizer is None, partial)
        others = sorted(file.relative_to(scratch).as_posix() for file in scratch.rglob("*") if file.is_file())
        changes = {"other_files": others, "weights": write_shards(scratch, tensors)}
        (scratch / MANIFEST).write_bytes(manifest.model_copy(update=changes).text().encode())
    if manifest.transformers and manifest.transformers.edited:
        notices += (f"{path}: {architecture.needs_skeleton(manifest.transformers.edited)}",)
    return notices


def _carry_checkpoint(model: Any, folder: Path, with_tokenizer: bool, partial: bool) -> tuple[str, ...]:
    """Copies what an export of the saved model will need of its checkpoint. Returns the notices."""
    if not (sources := source_folders(model)):
        return ()
    if not partial and (rest := find_rest(model, sources[0])):
        rest.save(folder)
    try:
        with tokenizer_folder(None if with_tokenizer else False, model.config.name_or_path, sources) as tokenizer:
            copy_companions(tokenizer, sources[0], folder)
    except UnknownRevisionError as error:  # The weights may have taken hours, and are right without it.
        return (f"the model is saved without its {error}",)
    return ()


def load(
    folder: str | os.PathLike[str],
    model: nn.Module | None = None,
    *,
    scheme: str | Mapping[str, Any] | None = None,
    device_map: DeviceMap | None = None,
    dtype: torch.dtype | str | None = None,
    max_memory: MaxMemory | None = None,
    offload_folder: str | os.PathLike[str] | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """The quantized model in a folder, as `qbench.load` describes it."""
    chosen = _parse_dtype(dtype)
    place = functools.partial(Placement, device_map=device_map, max_memory=max_memory, offload_folder=offload_folder)
    if scheme is not None:
        if model is not None:
            raise QbenchError(
                "model: with a scheme, transformers builds the model. For your own, call qbench.quantize."
            )
        parsed = parse_scheme(scheme)
        if not streaming.can_stream(parsed):
            raise QbenchError(
                "scheme: a method that needs calibration, a file, a runtime or another library cannot quantize while "
                "loading. Load the float model, and call qbench.quantize."
            )
        checkpoint = Checkpoint(folder, trust_remote_code=trust_remote_code)
        skeleton = checkpoint.skeleton(chosen)
        placement = place(skeleton, streaming.packed_bytes(plan_model(skeleton, parsed)))
        streamed = streaming.stream(functools.partial(checkpoint.read, chosen), skeleton, parsed, placement)
        for notice in streamed.plan.notices:
            warnings.warn(notice, stacklevel=2)
        return streamed.model

    given = None if model is None else _checked_model(model)
    path = saved_folder(folder)
    manifest = read_manifest(path)
    if manifest.content == "calibration":
        if any(option is not None for option in (device_map, chosen, max_memory, offload_folder)):
            raise QbenchError(f"{path}: it holds calibration alone, which follows the model. Pass only model=.")
        _load_calibration(path, manifest, given)
        return model
    if given is not None:
        restoring.check_fit(given, manifest)
    filled = _skeleton(path, manifest, chosen, trust_remote_code) if given is None else given
    saved = manifest.transformers
    generation = saved and hasattr(filled, "generation_config") and architecture.generation_config(path, saved)
    placement = place(filled, restoring.packed_bytes(manifest))
    with reading_shards(path, manifest.weights) as shards:
        restoring.restore(filled, path, manifest, shards, placement, chosen)
    if generation:
        filled.generation_config = generation
    if model is None and saved is not None:
        architecture.choose_kernels(filled.eval(), saved)
    return filled if model is None else model


def _checked_model(model: object) -> nn.Module:
    if not isinstance(model, nn.Module):
        order = " The order is save(model, folder), and load(folder, model)." * isinstance(model, str | os.PathLike)
        raise QbenchError(f"model: expected a torch.nn.Module, not a {type(model).__name__}.{order}")
    if isinstance(model, torch.jit.ScriptModule):
        raise QbenchError("model: a TorchScript module's layers are fixed. Pass the eager model.")
    inner: nn.Module = model._modules.get("_orig_mod") or model  # torch.compile's wrapper
    return inner


def _parse_dtype(dtype: object) -> torch.dtype | None:
    name = str(dtype).strip().lower().removeprefix("torch.")
    if dtype is None or name == "auto":
        return None
    if name not in _DTYPES:
        raise QbenchError(f'dtype: "{dtype}" is not one of {", ".join(_DTYPES)}.{did_you_mean(name, _DTYPES)}')
    return _DTYPES[name]


def _with_architecture(manifest: Manifest, model: nn.Module, built: Architecture) -> Manifest:
    """`load` builds the model from its config, which would lose whatever was changed in either one since."""
    if built.model_class is None:
        return manifest.model_copy(update={"transformers": built})
    settings = {}
    try:
        rebuilt = architecture.rebuilt(model)
    except Exception as error:  # an edited config can fail in any way
        edit: str | None = f"it fails with {error!r}"
    else:
        settings = {name: value for name, (value, _) in edits.edited_settings(model, rebuilt).items()}
        try:
            if (edit := edits.edited_structure(model, rebuilt)) is None:
                restoring.check_fit(rebuilt, manifest)
        except restoring.MisfitError as error:
            edit = f"what it builds does not fit: {error.cause}"
    built = built.model_copy(update={"edited": edit})
    return manifest.model_copy(update={"transformers": built, "state": settings | manifest.state})


def _skeleton(path: Path, manifest: Manifest, dtype: torch.dtype | None, trust_remote_code: bool) -> Any:
    if manifest.transformers is None:
        raise QbenchError(
            f"{path}: the saved model is not from transformers, so only you can build it. "
            "Pass one as model=, on the meta device if you like."
        )
    architecture.check_config(path, manifest.transformers)
    skeleton = architecture.build_skeleton(path, manifest.transformers, dtype, trust_remote_code)
    architecture.compute_buffers(skeleton, {name for one in manifest.tensors for name in one.names})
    try:
        restoring.check_fit(skeleton, manifest)
    except restoring.MisfitError as error:
        remedy = architecture.version_note(manifest.transformers) or "Build it yourself, and pass it as model=."
        raise QbenchError(f"{path}: the model that its config builds does not fit: {error.cause}. {remedy}") from None
    return skeleton


def _load_calibration(path: Path, manifest: Manifest, model: nn.Module | None) -> None:
    if model is None:
        raise QbenchError(f"{path}: it holds calibration alone. Quantize the model as before, and pass it as model=.")
    origin = origin_of(model)
    if origin and origin.scheme and manifest.scheme and _packing(origin.scheme) != _packing(manifest.scheme):
        raise QbenchError(
            f"{path}: it was calibrated under the scheme {manifest.scheme}, and the model has {origin.scheme}. "
            "Quantize the model with the first."
        )
    with reading_shards(path, manifest.weights) as shards:
        ranges = shards.under(QUANTIZERS)
    try:
        load_ranges(model, manifest.quantizers, ranges)
    except QbenchError as error:
        raise QbenchError(f"{path}: {error}") from None
    if manifest.ranges_of and manifest.ranges_of != weights_digest(model):
        warnings.warn(
            f"{path}: the ranges were estimated on other packed weights. The method's scales change what reaches each "
            "quantizer, so they fit only if it had the same calibration data. Otherwise run estimate_ranges again.",
            stacklevel=3,
        )


def _packing(scheme: Mapping[str, Any]) -> dict[str, Any]:
    """Without the keys that do not change what reaches a quantizer."""
    return {key: value for key, value in scheme.items() if key not in ("ranges", "strict")}
