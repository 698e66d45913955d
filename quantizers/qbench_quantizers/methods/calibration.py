"""Runs a float model on calibration inputs, and shows a method what enters each layer."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from qbench_quantizers.errors import QbenchError
from qbench_quantizers.methods.base import Layers

_REMEDY = "Pass an iterable of model inputs: each a tensor, a tuple of arguments, or a dict of keyword arguments."


def watch_inputs(model: nn.Module, layers: Layers, inputs: Iterable[Any], see: Callable[[str, Tensor], None]) -> None:
    """Calls `see(name, rows)` with each input of each layer, as [tokens, in] and without padding."""
    if isinstance(inputs, str | bytes | Mapping) or not (isinstance(inputs, Iterable) or hasattr(inputs, "__len__")):
        raise QbenchError(f"calibration: got a {type(inputs).__name__}. {_REMEDY}")
    mask: Any = None

    def hook(name: str, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        value = (*args, *kwargs.values())[0]
        rows = value.reshape(-1, value.shape[-1])
        # Some models flatten the batch before a layer.
        if torch.is_tensor(mask) and mask.ndim == 2 and value.shape[:-1] in (mask.shape, (mask.numel(),)):
            rows = rows[mask.flatten().to(rows.device) != 0]
        see(name, rows)

    watched = {layer for some in layers.values() for layer in some}
    device = next(model.parameters()).device
    accepted, count = inspect.signature(model.forward).parameters, 0
    with ExitStack() as stack, torch.no_grad():
        for module in model.modules():
            stack.callback(setattr, module, "training", module.training)
            module.training = False
        for name, some in layers.items():
            for layer in some:
                stack.enter_context(layer.register_forward_pre_hook(partial(hook, name), with_kwargs=True))
        for count, given in enumerate(inputs, 1):
            try:
                args, kwargs = _arguments(model, given, device)
                named = dict(zip(accepted, args, strict=False)) | kwargs
                mask = named.get("attention_mask")
                spared = {key: value for key, value in _economies(model, watched, named).items() if key in accepted}
                model(*args, **spared, **kwargs)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, TypeError, IndexError, AttributeError) as error:
                cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(".")
                raise QbenchError(f"calibration[{count - 1}]: the model fails on it: {cause}. {_REMEDY}") from error
    if not count:
        raise QbenchError(f"calibration: it is empty, or an iterator that was already used. {_REMEDY}")


def _arguments(model: nn.Module, given: Any, device: torch.device) -> tuple[tuple[Any, ...], dict[str, Any]]:
    def placed(value: Any) -> Any:
        return torch.as_tensor(value, device=device) if isinstance(value, Tensor | np.ndarray) else value

    def batched(value: Any) -> Any:
        """A tokenizer gives lists, and iterating over a batch gives rows. transformers takes neither."""
        if not hasattr(model, "main_input_name"):
            return placed(value)
        value = placed(torch.tensor(value) if _is_ids(value) else value)
        return value[None] if torch.is_tensor(value) and value.ndim == 1 else value

    if isinstance(given, str):
        raise TypeError("it is text, which must be tokenized first")
    if isinstance(given, Mapping):
        sequences = ("input_ids", "attention_mask", "position_ids", "token_type_ids", "labels")
        return (), {key: batched(value) if key in sequences else placed(value) for key, value in given.items()}
    if isinstance(given, tuple | list) and not _is_ids(given):
        return tuple(map(placed, given)), {}
    return (batched(given),), {}


def _is_ids(value: object) -> bool:
    return isinstance(value, list) and bool(value) and (isinstance(value[0], int) or _is_ids(value[0]))


def _economies(model: Any, watched: set[nn.Module], given: Mapping[str, Any]) -> dict[str, Any]:
    """Nothing reads a language model's cache or its logits here, and they are most of its memory."""
    if not hasattr(model, "main_input_name"):
        return {}
    wanted: dict[str, Any] = {"use_cache": False}
    if "labels" not in given and model.get_output_embeddings() not in watched:
        wanted["logits_to_keep"] = 1
    return {key: value for key, value in wanted.items() if key not in given}
