"""Quantizers on a module's input or output."""

import re
from collections.abc import Mapping
from copy import copy
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.activations.quantizer import ATTRIBUTE, Quantizer, mark_rounded
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.torch_private import BatchNorm

# torch's layers whose channels come before 1, 2 or 3 axes of positions.
_SPATIAL = re.compile(r"(?:Conv|ConvTranspose|InstanceNorm|\w*Pool|\w*Pad|Dropout)([123])d")
_CHANNELS_SECOND = (BatchNorm, nn.GroupNorm)


class EdgeQuantizer(Quantizer):
    """Rounds the first float tensor among a module's arguments, or among its results."""

    axis = -1  # the channels'

    def hook_into(self, module: nn.Module, side: str) -> None:
        chosen = self.format.axis if self.format else None
        self.axis = _channel_axis(module) if chosen is None else chosen
        if side == "input":
            module.register_forward_pre_hook(self._on_input, with_kwargs=True)
        else:
            # First, so that the user's hooks see what the next layer gets.
            module.register_forward_hook(self._on_output, prepend=True)

    def _on_input(self, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self._replaced((args, kwargs))

    def _on_output(self, _: nn.Module, args: tuple[Any, ...], output: Any) -> Any:
        return self._replaced(output)

    def _replaced(self, tree: Any) -> Any:
        if not self.enabled:
            return tree
        if (first := _first_float(tree)) is None:
            raise QbenchError(f"{self.place}: there is no float tensor to quantize. Attach the quantizer elsewhere.")
        if first.is_nested:
            return _with(tree, first, self._nested(first))
        x = first if first.ndim else first[None]
        if not -x.ndim <= self.axis < x.ndim:
            raise QbenchError(f"{self.place}: a tensor of {first.ndim} axes has no axis {self.axis}. Correct the axis.")
        given = x.movedim(self.axis, -1)
        result = self(given)
        if result is given:
            # While ranges are estimated, floats stand for what will be quantized.
            result = first.clone() if self.observer else first
            return _with(tree, first, mark_rounded(result)) if self.observer else tree
        return _with(tree, first, mark_rounded(result.movedim(-1, self.axis).contiguous().view(first.shape)))

    def _nested(self, x: Tensor) -> Tensor:
        """Rounds a nested tensor, which nn.TransformerEncoder passes in order to drop a batch's padding."""
        if self.format is None:
            self.admits(x)
            return x
        if self.axis not in (-1, x.dim() - 1):
            raise QbenchError(f"{self.place}: a nested tensor's channels are its last axis. Remove axis.")
        items = x.unbind()
        rows = torch.cat([item.reshape(-1, item.shape[-1]) for item in items])
        result = self(rows)
        if result is rows and not self.observer:
            return x
        pieces = result.flatten().split([item.numel() for item in items])
        shaped = [piece.view(item.shape) for piece, item in zip(pieces, items, strict=True)]
        return mark_rounded(torch.nested.as_nested_tensor(shaped, layout=x.layout))


def input_quantizer(module: nn.Module) -> EdgeQuantizer | None:
    found = module.__dict__.get(ATTRIBUTE, {}).get("input")
    return found if isinstance(found, EdgeQuantizer) else None


def _channel_axis(module: nn.Module) -> int:
    if isinstance(module, _CHANNELS_SECOND):
        return 1
    names = (base.__name__ for base in type(module).__mro__ if base.__module__.startswith("torch."))
    spatial = next(filter(None, map(_SPATIAL.fullmatch, names)), None)
    return -1 - int(spatial[1]) if spatial else -1


def _first_float(tree: Any) -> Tensor | None:
    if isinstance(tree, Tensor):
        return tree if tree.is_floating_point() else None
    if isinstance(tree, Mapping):
        # transformers' outputs begin with the loss when there are labels.
        tree = [value for key, value in tree.items() if key != "loss" and "mask" not in str(key)]
    for item in tree if isinstance(tree, tuple | list) else ():
        if (found := _first_float(item)) is not None:
            return found
    return None


def _with(tree: Any, old: Tensor, new: Tensor) -> Any:
    """Returns `tree` with `new` wherever it holds `old`. Self-attention passes one tensor as query, key and value."""
    if tree is old:
        return new
    if isinstance(tree, dict):
        tree = copy(tree)
        for key, value in list(tree.items()):
            tree[key] = _with(value, old, new)
    elif isinstance(tree, tuple | list):
        items = [_with(item, old, new) for item in tree]
        if any(item is not before for item, before in zip(items, tree, strict=True)):
            return type(tree)(*items) if hasattr(tree, "_make") else type(tree)(items)
    return tree
