"""Makes `save_pretrained` refuse a quantized model, before it writes anything.

`from_pretrained` would load the result with random layers, and it may have replaced the only float checkpoint. A part
of a model does not know what holds it, so the refusal is put on the libraries' base classes. Float models save as ever.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from qbench_quantizers.common.errors import QbenchError

_SAVERS = {
    "transformers.modeling_utils": "PreTrainedModel",
    "huggingface_hub.hub_mixin": "ModelHubMixin",
    "diffusers.models.modeling_utils": "ModelMixin",
    "peft.peft_model": "PeftModel",
}
_MARK = "_qbench_quantized"


class _Mark:
    """Sits on a quantized module. Making one, as unpickling does too, guards the libraries that are in use."""

    def __init__(self) -> None:
        for name, kind in _SAVERS.items():
            saver: Any = getattr(sys.modules.get(name), kind, None)
            if saver is not None and not hasattr(saver.save_pretrained, _MARK):
                saver.save_pretrained = _checking(saver.save_pretrained, adapters_only=kind == "PeftModel")

    def __reduce__(self) -> tuple[Any, ...]:
        return _Mark, ()


def mark_quantized(module: nn.Module) -> None:
    """From now on the libraries save no model that holds this module."""
    vars(module)[_MARK] = _Mark()


def guard_saving(model: nn.Module) -> None:
    """Also guards the model and its parts whose classes have a `save_pretrained` of their own."""
    for module in model.modules():
        if hasattr(module, "save_pretrained") and _marked(module):
            vars(module)["save_pretrained"] = refuse_to_save


def refuse_to_save(*args: Any, **kwargs: Any) -> NoReturn:
    raise QbenchError(
        "save_pretrained: from_pretrained would load this quantized model without its packed weights and quantizers. "
        "Use qbench.save(model, folder), which qbench.load reads back."
    )


def _checking(save: Callable[..., Any], *, adapters_only: bool) -> Callable[..., Any]:
    @functools.wraps(save)
    def checked(model: Any, *args: Any, **kwargs: Any) -> Any:
        names = _marked(model) if isinstance(model, nn.Module) else []
        # Float adapters on a quantized model are saved without it.
        if any(not adapters_only or model.peft_config.keys() & name.split(".") for name in names):
            refuse_to_save()
        return save(model, *args, **kwargs)

    vars(checked)[_MARK] = True
    return checked


def _marked(model: nn.Module) -> list[str]:
    return [name for name, module in model.named_modules() if _MARK in vars(module)]
