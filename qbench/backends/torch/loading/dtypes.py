"""Which dtype a checkpoint stores each parameter in, and which one a model computes in."""

from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

import torch

from qbench_quantizers.checkpoint.files import CONFIG, read_table
from qbench_quantizers.checkpoint.tensors import FLOATS, Stored, check_floats, stored_dtype, stored_tensors
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.checkpoint_loading import loaded_names
from qbench_quantizers.layers.stored_dtypes import holds_exactly, note_dtypes, note_usual_dtype, usual_dtype

_UNUSUAL_BYTES, _FORMAT = "_qbench_unusual_bytes", "_qbench_checkpoint_format"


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
    return _read(folder)[1]


def parameter_dtypes(model: Any, tensors: Mapping[str, Stored]) -> dict[str, torch.dtype]:
    """The stored dtype of each parameter that float `tensors` fill, by the name that transformers gives it."""
    floats = {key: FLOATS[tensor.dtype] for key, tensor in tensors.items() if tensor.dtype in FLOATS}
    parts: dict[str, set[torch.dtype]] = {}
    for key, name in loaded_names(model, floats, dict(model.named_parameters(remove_duplicate=False))).items():
        parts.setdefault(name, set()).add(floats[key])
    return {name: reduce(torch.promote_types, dtypes) for name, dtypes in parts.items()}


def checkpoint_dtypes(model: Any, folder: Path) -> dict[str, torch.dtype]:
    """The stored dtype of every parameter, by its first name. Where the weights are not at hand, the config's."""
    return _of_every_parameter(model, *_read(folder))


def _of_every_parameter(model: Any, tensors: Mapping[str, Stored], usual: torch.dtype) -> dict[str, torch.dtype]:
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
    tensors, usual = _read(folder)
    stored = _of_every_parameter(model, tensors, usual)
    # A difference, and no total, since a workload may remove a part of the model that it does not run.
    vars(model)[_UNUSUAL_BYTES] = sum(
        one.numel() * (stored[name].itemsize - usual.itemsize) for name, one in model.named_parameters()
    )
    if coded := {name: one for name, one in tensors.items() if one.format}:
        held = [coded[name] for name in loaded_names(model, coded, dict(model.named_parameters()))]
        vars(model)[_UNUSUAL_BYTES] += sum(one.nbytes - one.numel * FLOATS[one.dtype].itemsize for one in held)
        families = (str(one.format).split()[-1].partition(":")[0] for one in held)
        vars(model)[_FORMAT] = " and ".join(sorted(set(families))) or None
    if label:
        note_dtypes(model, stored)
        note_usual_dtype(model, usual)


def checkpoint_format(model: Any) -> str | None:
    """The format that the model's weights were decoded from, such as "fp8". None if its checkpoint is float."""
    format: str | None = vars(model).get(_FORMAT)
    return format


def exact_dtype(folder: Path) -> torch.dtype:
    """The checkpoint's dtype, unless it has codes whose values need a wider one."""
    tensors, usual = _read(folder)
    return reduce(torch.promote_types, {FLOATS[one.dtype] for one in tensors.values() if one.format}, usual)


def kept_dtype(model: Any) -> str | None:
    """The name of the model's `usual_dtype`, if it has one."""
    return dtype_name(dtype) if (dtype := usual_dtype(model)) else None


def note_quantized(model: Any, tensors: Mapping[str, Stored]) -> None:
    """Labels the floats that another library's quantized checkpoint holds among its `tensors`."""
    note_dtypes(model, parameter_dtypes(model, tensors))


def checkpoint_bytes(model: Any, parameters: int, usual: torch.dtype) -> int:
    """The checkpoint's bytes for a float model of so many parameters, most of them in the `usual` dtype."""
    return parameters * usual.itemsize + int(vars(model).get(_UNUSUAL_BYTES, 0))


def _read(folder: Path) -> tuple[dict[str, Stored], torch.dtype]:
    """The stored tensors and their usual dtype. Absent or unreadable weights are left for loading to report."""
    try:
        tensors = stored_tensors(folder)
    except QbenchError:
        tensors = {}
    check_floats(tensors)
    return tensors, stored_dtype(tensors) or declared_dtype(folder)
