"""Which dtype a checkpoint stores each parameter in, and which one a model computes in."""

from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch
from transformers import core_model_loading
from transformers.conversion_mapping import get_model_conversion_mapping

from qbench_quantizers.checkpoint.files import CONFIG, read_table
from qbench_quantizers.checkpoint.tensors import FLOATS, Stored, check_floats, stored_dtype, stored_tensors
from qbench_quantizers.errors import QbenchError
from qbench_quantizers.plan import Plan
from qbench_quantizers.stored_dtypes import holds_exactly, note_dtypes, note_usual_dtype, usual_dtype

_UNUSUAL_BYTES = "_qbench_unusual_bytes"


def declared_dtype(folder: Path) -> torch.dtype:
    """The dtype that config.json names. A model's own config has the one that it was built in instead."""
    config = read_table(folder / CONFIG)
    names = (part.get(key) for part in (config, config.get("text_config") or {}) for key in ("dtype", "torch_dtype"))
    return next((one for name in names for one in FLOATS.values() if str(one) == f"torch.{name}"), torch.float32)


def keeps_stored_dtypes(requested: str | None, device: torch.device) -> bool:
    """Whether a model computes in float32, while its unquantized weights stay as the checkpoint stores them."""
    return requested is None and device.type == "cpu"


def choose_dtype(requested: str | None, stored: torch.dtype, device: torch.device) -> torch.dtype:
    """The dtype of activations."""
    if keeps_stored_dtypes(requested, device):
        return torch.float32
    return getattr(torch, requested) if requested else stored


def checkpoint_dtype(folder: Path) -> torch.dtype:
    """The dtype of most stored weights. Where they are not at hand, the config's."""
    return stored_dtype(_tensors(folder)) or declared_dtype(folder)


def parameter_dtypes(model: Any, tensors: Mapping[str, Stored]) -> dict[str, torch.dtype]:
    """The stored dtype of each parameter that float `tensors` fill, by the name that transformers gives it."""
    changes = get_model_conversion_mapping(model)
    renamings = [one for one in changes if isinstance(one, core_model_loading.WeightRenaming)]
    converters = [one for one in changes if isinstance(one, core_model_loading.WeightConverter)]
    parameters = dict(model.named_parameters(remove_duplicate=False))
    parts: dict[str, set[torch.dtype]] = {}
    for key, tensor in tensors.items():
        name, _ = core_model_loading.rename_source_key(key, renamings, converters, model.base_model_prefix, parameters)
        if tensor.dtype in FLOATS and (name := name if name in parameters else key) in parameters:
            parts.setdefault(name, set()).add(FLOATS[tensor.dtype])
    return {name: reduce(torch.promote_types, dtypes) for name, dtypes in parts.items()}


def checkpoint_dtypes(model: Any, folder: Path) -> dict[str, torch.dtype]:
    """The stored dtype of every parameter, by its first name. Where the weights are not at hand, the config's."""
    tensors, usual = _tensors(folder), checkpoint_dtype(folder)
    names = dict(model.named_parameters())
    if len({one.dtype for one in tensors.values()} & FLOATS.keys()) < 2:
        return dict.fromkeys(names, usual)
    found = {id(model.get_parameter(name)): dtype for name, dtype in parameter_dtypes(model, tensors).items()}

    def dtype_of(parameter: torch.Tensor) -> torch.dtype:
        if id(parameter) in found:
            return found[id(parameter)]
        return usual if parameter.is_meta or holds_exactly(usual, parameter) else parameter.dtype

    return {name: dtype_of(parameter) for name, parameter in names.items()}


def note_checkpoint(model: Any, folder: Path, *, label: bool = True) -> None:
    """Records what the model's parameters take in the checkpoint. With `label`, plans count them so."""
    stored = checkpoint_dtypes(model, folder)
    # A difference, and no total, since a workload may remove a part of the model that it does not run.
    usual = checkpoint_dtype(folder)
    vars(model)[_UNUSUAL_BYTES] = sum(
        one.numel() * (stored[name].itemsize - usual.itemsize) for name, one in model.named_parameters()
    )
    if label:
        note_dtypes(model, stored)
        note_usual_dtype(model, usual)


def kept_dtype(model: Any) -> str | None:
    """The name of the model's `usual_dtype`, if it has one."""
    return str(dtype).removeprefix("torch.") if (dtype := usual_dtype(model)) else None


def note_quantized(model: Any, tensors: Mapping[str, Stored]) -> None:
    """Labels the floats that another library's quantized checkpoint holds among its `tensors`."""
    note_dtypes(model, parameter_dtypes(model, tensors))


def note_plan(model: Any, plan: Plan) -> None:
    """Labels what stays float in a model that was loaded from a folder with this plan."""
    floats = (entry for entry in plan.entries if not entry.format)
    note_dtypes(model, {entry.name: getattr(torch, entry.dtype) for entry in floats})


def checkpoint_bytes(model: Any, parameters: int, usual: torch.dtype) -> int:
    """What a float model with so many parameters takes in its checkpoint, most of which is in the `usual` dtype."""
    return parameters * usual.itemsize + int(vars(model).get(_UNUSUAL_BYTES, 0))


def _tensors(folder: Path) -> dict[str, Stored]:
    """Empty where the weights are not downloaded or cannot be read, which loading them reports."""
    try:
        tensors = stored_tensors(folder)
    except QbenchError:
        return {}
    check_floats(tensors)
    return tensors
