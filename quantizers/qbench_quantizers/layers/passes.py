"""Runs many inputs through a split model so that all of them pass a block before the next one is loaded.

Each pass is an ordinary call of the model, in a greenlet that pauses as it enters a block. So whatever a model hands
from block to block, such as masks or shared keys, needs no description here, and the arithmetic is the whole model's.
"""

import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from contextvars import copy_context
from typing import Any, Generic, TypeVar

from torch import Tensor, nn

from qbench_quantizers.compat.torch_private import first_children, tree_leaves
from qbench_quantizers.layers.blocks import PAUSE, Blocks, blocks_of

_T = TypeVar("_T")
# Of a block's arguments, which a paused pass holds: the embeddings, the hidden states, and a recording's two copies.
_COPIES = 4


def together(model: nn.Module, passes: Iterable[Callable[[], _T]]) -> Iterator[_T]:
    """Yields the result of each function, in order. Each runs the model, in the caller's grad mode.

    With a split model, as many as fit in memory are under way at once. A hook that one of them registers must be
    made by `for_this_pass`.
    """
    if (blocks := blocks_of(model)) is None:
        yield from (function() for function in passes)
        return
    waiting, group = iter(passes), deque[_Pass[_T]]()
    try:
        while _start(blocks, waiting, group):
            while group:
                for one in list(group):
                    one.resume()
                    while group and group[0].has_ended:
                        yield group.popleft().result()
    finally:
        for one in group:
            one.abandon()


def _start(blocks: Blocks, waiting: Iterator[Callable[[], _T]], group: "deque[_Pass[_T]]") -> bool:
    """Takes passes as far as the stack, until they fill the spare memory. False if none was left."""
    taken = 0
    for function in waiting:
        group.append(one := _Pass(function))
        while not one.has_ended and one.block not in blocks.stacked:
            one.resume()
        taken += (size := _COPIES * one.argument_bytes)
        if one.has_ended or taken + size > blocks.spare_bytes:
            break
    return bool(group)


class _Pass(Generic[_T]):
    def __init__(self, function: Callable[[], _T]) -> None:
        from greenlet import greenlet  # type: ignore[import-untyped]  # only a split model needs it

        self.block: nn.Module | None = None  # that it waits for
        self.argument_bytes = 0
        self._function, self._results = function, list[_T]()
        self._greenlet: Any = greenlet(self._run)
        self._greenlet.gr_context = copy_context()

    @property
    def has_ended(self) -> bool:
        return bool(self._greenlet.dead)

    def resume(self) -> None:
        if not self.has_ended:
            self._greenlet.switch()

    def result(self) -> _T:
        """It is handed over, so that it lives no longer than the caller wants."""
        return self._results.pop()

    def abandon(self) -> None:
        """Unwinds the pass, which removes its hooks."""
        self._greenlet.throw()

    def _run(self) -> None:
        PAUSE.set(self._pause)
        self._results.append(self._function())

    def _pause(self, block: nn.Module, arguments: Any) -> None:
        storages = (one.untyped_storage() for one in tree_leaves(arguments) if isinstance(one, Tensor))
        self.block, self.argument_bytes = block, sum({one.data_ptr(): one.nbytes() for one in storages}.values())
        if any(hasattr(one, "get_seq_length") for one in tree_leaves(arguments)):
            self.argument_bytes = sys.maxsize  # a KV cache, which grows with every block
        self._greenlet.parent.switch()


def for_this_pass(hook: Callable[..., Any]) -> Callable[..., Any]:
    """The hook, made to ignore the other passes that are under way."""
    if (own := PAUSE.get()) is None:
        return hook
    return lambda *arguments: hook(*arguments) if PAUSE.get() is own else None


def without_blocks(model: nn.Module, function: Callable[[], _T]) -> _T:
    """Calls a function that runs the model only for what it does at its head. A split model then loads no block."""
    if (blocks := blocks_of(model)) is None:
        return function()
    with blocks.holding():
        return with_first_blocks(model, 0, function)


def with_first_blocks(model: nn.Module, count: int, function: Callable[[], _T]) -> _T:
    """Calls a function while a split model's stacks end after so many blocks; or whole, if its forward needs that."""
    blocks = blocks_of(model)
    assert blocks is not None
    stacked = set(blocks.stacked)
    with suppress(LookupError, StopIteration, NameError, TypeError, AttributeError, ValueError), ExitStack() as stack:
        for container in [one for one in model.modules() if not stacked.isdisjoint(one.children())]:
            stack.enter_context(first_children(container, count))
        return function()
    return function()
