"""How a transformers model differs from the one that its config builds, which is the one that a loader gets."""

from contextlib import suppress
from typing import Any

import torch
from torch import nn

from qbench_quantizers.compat.model_building import compute_buffers
from qbench_quantizers.modules import float_class
from qbench_quantizers.saving import architecture
from qbench_quantizers.saving.contents import dotted, own_modules, slots

# They say how the model was loaded or is trained, and nothing of what it computes.
_BOOKKEEPING = ("training", "gradient_checkpointing", "name_or_path", "loss_type")


def is_setting(value: object) -> bool:
    return value is None or type(value) in (bool, int, float, str)


def edited_structure(model: nn.Module, rebuilt: nn.Module) -> str | None:
    """Describe the first module that was added, removed or replaced, if any."""
    ours, theirs = (
        {path: float_class(module).__name__ for path, module in own_modules(one)} for one in (model, rebuilt)
    )
    for path in ours | theirs:
        if ours.get(path) != theirs.get(path):
            return f"{path} is {ours.get(path, 'missing')} where the config gives {theirs.get(path, 'nothing')}"
    return None


def edited_settings(model: nn.Module, rebuilt: nn.Module) -> dict[str, tuple[Any, Any]]:
    """Map each plain attribute that differs, such as a norm's epsilon, to the model's value and the config's."""
    theirs, found = dict(own_modules(rebuilt)), {}
    for path, module in own_modules(model):
        for name, built in vars(theirs[path]).items() if path in theirs else ():
            value = vars(module).get(name, built)
            is_public = not name.startswith("_") and name not in _BOOKKEEPING
            if is_public and is_setting(value) and is_setting(built) and value != built:
                found[dotted(path, name)] = value, built
    return found


def edited_table(model: nn.Module) -> str | None:
    """Name the first non-persistent buffer, such as rotary frequencies, that the config computes differently."""
    built = architecture.rebuilt(model)
    with suppress(RuntimeError):  # A model's own initializer may need its weights, which are on the meta device.
        compute_buffers(built, ())
    theirs = {name: table for name, slot, table in slots(built) if slot == "non-persistent buffer"}
    for name, _, ours in slots(model):
        # One of another shape is a cache that has grown. The tolerance is for a cast of the model to half precision.
        if (table := theirs.get(name)) is None or table.is_meta or ours.is_meta or table.shape != ours.shape:
            continue
        if table.is_floating_point() and not torch.allclose(ours.cpu().float(), table.float(), 2**-7, 2**-24):
            return name
    return None
