"""`qbench.save`."""

import os
import warnings
from pathlib import Path
from typing import Any, Literal

from torch import nn

from qbench_quantizers.checkpoint.companions import UnknownRevisionError, copy_companions, tokenizer_folder
from qbench_quantizers.checkpoint.sources import source_folders
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.files import folder_argument
from qbench_quantizers.compat.model_building import is_transformers
from qbench_quantizers.export.api import as_arguments, export_model
from qbench_quantizers.saving import architecture, loading
from qbench_quantizers.saving.contents import calibration_contents, check_at_rest, model_contents
from qbench_quantizers.saving.folder import saving_into, write_weights
from qbench_quantizers.saving.loading import checked_model
from qbench_quantizers.saving.manifest import MANIFEST, Architecture, Manifest, is_saved
from qbench_quantizers.saving.rest import find_rest, lost_rest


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
    model = checked_model(model)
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
    """Write qbench's own format, and return the notices."""
    if tokenizer not in (None, False) and not hasattr(tokenizer, "save_pretrained"):
        raise QbenchError(f"tokenizer: expected a transformers tokenizer, not a {type(tokenizer).__name__}.")
    path = folder_argument(folder, "folder")
    check_at_rest(model)
    manifest, tensors = calibration_contents(model) if only_ranges else model_contents(model)
    broken = (name for name, one in model.named_parameters() if one.is_floating_point() and one.isnan().any())
    if is_saved(path) and (name := next(broken, None)):
        raise QbenchError(f"{path}: {name} holds NaN, so the model does not replace this one. Save it to a new folder.")
    notices: tuple[str, ...] = ()
    with saving_into(path, manifest.content, overwrite) as scratch:
        if tokenizer not in (None, False):
            tokenizer.save_pretrained(scratch)
        if not only_ranges and is_transformers(model):
            manifest = _with_architecture(manifest, model, architecture.write_architecture(model, scratch))
            notices = _copy_from_checkpoint(model, scratch, tokenizer is None, partial)
        others = sorted(file.relative_to(scratch).as_posix() for file in scratch.rglob("*") if file.is_file())
        changes = {"other_files": others, "weights": write_weights(scratch, tensors)}
        (scratch / MANIFEST).write_bytes(manifest.model_copy(update=changes).text().encode())
    if manifest.transformers and manifest.transformers.edited:
        notices += (f"{path}: {architecture.needs_skeleton(manifest.transformers.edited)}",)
    return notices


def _copy_from_checkpoint(model: Any, folder: Path, with_tokenizer: bool, partial: bool) -> tuple[str, ...]:
    """Copies what an export of the saved model will need of its checkpoint. Returns the notices."""
    if not (sources := source_folders(model)):
        return (f"{lost}, so the model is saved without them",) if not partial and (lost := lost_rest(model)) else ()
    if not partial and (rest := find_rest(model, sources[0])):
        rest.save(folder)
    try:
        with tokenizer_folder(None if with_tokenizer else False, model.config.name_or_path, sources) as tokenizer:
            copy_companions(tokenizer, sources[0], folder)
    except UnknownRevisionError as error:  # The weights may have taken hours, and are right without it.
        return (f"the model is saved without its {error}",)
    return ()


def _with_architecture(manifest: Manifest, model: nn.Module, built: Architecture) -> Manifest:
    """Record the architecture, and what was edited since loading, which a model built from the config would lack."""
    if built.model_class is None:
        return manifest.model_copy(update={"transformers": built})
    settings = {}
    try:
        rebuilt = architecture.rebuilt(model)
    except Exception as error:  # an edited config can fail in any way
        edit: str | None = f"it fails with {error!r}"
    else:
        settings = {name: value for name, (value, _) in architecture.edited_settings(model, rebuilt).items()}
        try:
            if (edit := architecture.edited_structure(model, rebuilt)) is None:
                loading.check_fit(rebuilt, manifest)
        except loading.MisfitError as error:
            edit = f"what it builds does not fit: {error.cause}"
    built = built.model_copy(update={"edited": edit})
    return manifest.model_copy(update={"transformers": built, "state": settings | manifest.state})
