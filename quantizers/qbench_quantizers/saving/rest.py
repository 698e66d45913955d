"""The tensors of a checkpoint that the loaded model has no place for, such as a vision tower or a further predictor."""

import shutil
from collections.abc import Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qbench_quantizers.checkpoint.files import CONFIG, weight_names
from qbench_quantizers.checkpoint.sources import noted_tensors
from qbench_quantizers.checkpoint.tensors import Stored, is_buffer, read_tensors, stored_tensors, write_weights
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.checkpoint_loading import loaded_names
from qbench_quantizers.compat.model_building import meta_model
from qbench_quantizers.layers.parameters import packed_names
from qbench_quantizers.modules import float_class
from qbench_quantizers.saving.manifest import is_saved, read_manifest

# Where a folder that `qbench.save` wrote keeps them, with their checkpoint's config.
REST = "rest"


@dataclass(frozen=True)
class Rest:
    folder: Path
    tensors: Mapping[str, Stored]  # by their names in the checkpoint

    def save(self, folder: Path) -> None:
        (folder / REST).mkdir()
        write_weights(folder / REST, read_tensors(self.folder, self.tensors))
        shutil.copyfile(self.folder / CONFIG, folder / REST / CONFIG)

    def refusal(self, target: str) -> QbenchError:
        return QbenchError(
            f"the checkpoint holds {len(self.tensors)} more tensor{'s' * (len(self.tensors) > 1)}, such as "
            f"{min(self.tensors)}, for which {target} has no place. Pass --partial to export the model without them."
        )


def find_rest(model: Any, source: Path | None) -> Rest | None:
    """Return the checkpoint's tensors that the model does not hold, or None if there are none."""
    if source is None:
        return None
    try:
        if is_saved(source):
            has_rest = f"{REST}/{CONFIG}" in read_manifest(source).other_files
            source /= REST
            return Rest(source, stored_tensors(source)) if has_rest else None
        stored = stored_tensors(source) if weight_names(source) and (source / CONFIG).is_file() else {}
    except QbenchError as error:
        raise QbenchError(f"{source}: {error} Or pass --partial, to write only what was loaded.") from None
    if names := _unloaded(model, [name for name in stored if not is_buffer(name)]):
        # A layer that the user has taken out since is meant to be gone, and the checkpoint's own config has it.
        with suppress(Exception):  # a class of the user's own may be built in any way
            config = type(model.config).from_pretrained(source)
            names = _unloaded(meta_model(float_class(model), config, torch.float32), names)
    return Rest(source, {name: stored[name] for name in names}) if names else None


def lost_rest(model: Any) -> str | None:
    """If the model's checkpoint is gone, return a sentence on the tensors that only it held."""
    names = [name for name in noted_tensors(model) if not is_buffer(name)]
    if lost := names and _unloaded(model, names):
        return f"{model.config.name_or_path} is no longer there, and only it held tensors such as {min(lost)}"
    return None


def _unloaded(model: Any, names: Collection[str]) -> list[str]:
    """Return the names that transformers would load into no tensor of the model."""
    state = model.state_dict() | {name: weight for weight, own in packed_names(model).items() for name in own}
    loaded = loaded_names(model, names, state)
    return [name for name in names if name not in loaded]
