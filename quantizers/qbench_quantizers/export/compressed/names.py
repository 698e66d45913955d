"""Checkpoints name some weights otherwise than transformers' modules do, and keep each expert's matrices apart."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from qbench_quantizers.compat.checkpoint_loading import as_stored
from qbench_quantizers.compat.model_building import initialize_again

_NUMBERS = re.compile(r"\.\d+(?=\.)")


@dataclass(frozen=True)
class Piece:
    """One Linear layer of a checkpoint, as a part of a stack of experts."""

    module: str
    expert: int
    rows: slice


class CheckpointNames:
    """The names under which `save_pretrained` would store a model's tensors."""

    def __init__(self, skeleton: Any) -> None:
        self._skeleton = skeleton
        self._needs_plain: dict[str, bool] = {}
        state = skeleton.state_dict()
        stored = {id(tensor): name for name, tensor in as_stored(self._skeleton, state).items()}
        # The tensors that are stored whole, if under another name.
        self.whole: dict[str, str] = {name: stored[id(one)] for name, one in state.items() if id(one) in stored}

    def module(self, weight: str) -> str:
        return self.whole[weight].removesuffix(".weight")

    def needs_plain_weight(self, weight: str) -> bool:
        """Whether loading fails when this layer has no `weight`, as some architectures' initializers read it."""
        kind = _NUMBERS.sub("", weight)
        if kind not in self._needs_plain:
            alike = (name for name in self.whole if _NUMBERS.sub("", name) == kind)
            owners = {self._skeleton.get_submodule(name.removesuffix(".weight")) for name in alike}
            held = {owner: dict(owner._parameters) for owner in owners}
            try:
                for owner in owners:
                    del owner._parameters["weight"]
                initialize_again(self._skeleton)
                self._needs_plain[kind] = False
            except AttributeError:
                self._needs_plain[kind] = True
            finally:
                for owner, parameters in held.items():
                    owner._parameters = parameters
        return self._needs_plain[kind]

    def pieces(self, stack: str) -> list[Piece] | None:
        """Return the layers as which a stack [experts, out, in] is stored, or None if they are not runs of its rows."""
        if stack in self.whole:
            return None
        parameter = self._skeleton.get_parameter(stack)
        experts, rows, cols = parameter.shape
        shapes = as_stored(self._skeleton, {stack: parameter.detach()})
        if not all(name.endswith(".weight") and one.shape[1:] == (cols,) for name, one in shapes.items()):
            return None
        found = []
        numbered = torch.arange(experts * rows).view(experts, rows, 1)
        for name, numbers in as_stored(self._skeleton, {stack: numbered}).items():
            expert, start = divmod(first := int(numbers[0]), rows)
            if not torch.equal(numbers.flatten(), torch.arange(first, first + len(numbers))):
                return None
            found.append(Piece(name.removesuffix(".weight"), expert, slice(start, start + len(numbers))))
        return found
