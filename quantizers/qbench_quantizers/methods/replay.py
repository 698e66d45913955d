"""Records how a model calls a stack of blocks, so that each block can later be run without the rest."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class _Link:
    """Stands for an argument that is one of the previous block's outputs."""

    index: int


_Call = tuple[tuple[Any, ...], dict[str, Any]]


def find_stacks(module: nn.Module, layers: set[nn.Module]) -> Iterator[list[nn.Module]]:
    """The outermost containers in which two or more children have some of `layers` inside them."""
    children = list(module.children())
    if isinstance(module, nn.ModuleList | nn.Sequential | nn.ModuleDict):
        holders = [child for child in children if child not in layers and not layers.isdisjoint(child.modules())]
        if len(holders) > 1:
            yield children[children.index(holders[0]) : children.index(holders[-1]) + 1]
            return
    for child in children:
        yield from find_stacks(child, layers)


def tensors_in(value: Any) -> list[Tensor]:
    if torch.is_tensor(value):
        return [value]
    if isinstance(value, Mapping) or is_dataclass(value):
        value = list((value if isinstance(value, Mapping) else vars(value)).values())
    return [tensor for part in value for tensor in tensors_in(part)] if isinstance(value, tuple | list) else []


def agree(found: Sequence[Tensor], expected: Sequence[Tensor], tolerance: float) -> bool:
    """Whether each tensor is within a relative distance of its twin. With no tensors, nothing is known."""

    def near(one: Tensor, twin: Tensor) -> bool:
        if one.shape != twin.shape or torch.equal(one, twin):
            return one.shape == twin.shape
        return bool((one.float() - twin.float()).norm() <= tolerance * twin.float().norm())

    return len(found) == len(expected) > 0 and all(map(near, found, expected))


class Recording:
    """Holds one block's inputs for every batch. The other arguments, such as masks, are the model's own objects."""

    def __init__(self, blocks: Sequence[nn.Module]) -> None:
        self.blocks = list(blocks)
        self._calls: dict[int, list[_Call]] = {}  # by batch, then by block
        self._carried: dict[int, list[Any]] = {}  # by batch: the outputs of the last block that was passed
        self._sample: tuple[int, list[Tensor]] | None = None  # a batch, and the last block's outputs for it
        self._broken = False

    @contextmanager
    def recording(self, batch: int) -> Iterator[None]:
        """A context for one run of the model."""
        calls: list[_Call] = []
        outputs: list[tuple[Any, Any]] = []  # the last block's, each with a copy that the model cannot overwrite

        def noted(value: Any) -> Any:
            if hasattr(value, "get_seq_length"):  # a cache, which each run would add to
                self._broken = True
            if not torch.is_tensor(value):
                return value
            for index, (output, copy) in enumerate(outputs):
                if value is output and torch.equal(value, copy):
                    return _Link(index)
            return value if calls else value.clone()

        def before(position: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            if not self._broken:
                call = tuple(map(noted, args)), {key: noted(value) for key, value in kwargs.items()}
                linked = any(isinstance(value, _Link) for value in (*call[0], *call[1].values()))
                self._broken |= position != len(calls) or (position > 0 and not linked)
                calls.append(call)

        def after(_: nn.Module, args: Any, output: Any) -> None:
            outputs[:] = [] if self._broken else [(part, _copy(part)) for part in _parts(output)]

        with ExitStack() as hooks:
            for position, block in enumerate(self.blocks):
                hook = partial(before, position)
                hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
                hooks.enter_context(block.register_forward_hook(after))
            yield
        self._broken |= len(calls) not in (0, len(self.blocks))
        if self._broken:
            self._calls.clear()
        elif calls:
            self._calls[batch] = calls
            self._sample = self._sample or (batch, tensors_in([copy for _, copy in outputs]))

    def verify(self) -> bool:
        """Whether the blocks, run alone, give what they gave inside the model."""
        if self._broken or self._sample is None:
            return False
        batch, expected = self._sample
        try:
            for block in self.blocks:
                self._carried[batch] = _parts(self.run(block, batch))
            # Some GPU kernels add in no fixed order.
            tolerance = 4 * max((torch.finfo(one.dtype).eps for one in expected if one.is_floating_point()), default=0)
            self._broken = not agree(tensors_in(self._carried[batch]), expected, tolerance)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # They need something that the model sets up around them.
            self._broken = True
        self._sample, self._carried, self._calls = None, {}, {} if self._broken else self._calls
        return not self._broken

    def run(self, block: nn.Module, batch: int) -> Any:
        """Runs one block on its recorded inputs. Returns None for a batch that never enters the stack."""
        if batch not in self._calls:
            return None
        args, kwargs = self._calls[batch][self.blocks.index(block)]

        def given(value: Any) -> Any:
            """A copy, as a block may write to its input."""
            return _copy(self._carried[batch][value.index] if isinstance(value, _Link) else value)

        return block(*map(given, args), **{key: given(value) for key, value in kwargs.items()})

    def advance(self, block: nn.Module, batches: Sequence[int] | None = None) -> None:
        """Replaces the inputs of `block` with its outputs. With `batches`, only theirs, and it can be done again."""
        for batch in self._calls if batches is None else self._calls.keys() & batches:
            if block is self.blocks[-1]:
                self._carried.pop(batch, None)
            else:
                self._carried[batch] = _parts(self.run(block, batch))
            if batches is None:
                self._calls[batch][self.blocks.index(block)] = (), {}


def _parts(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]


def _copy(value: Any) -> Any:
    return value.clone() if torch.is_tensor(value) else value
