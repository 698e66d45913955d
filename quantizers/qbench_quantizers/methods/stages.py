"""Cuts a model into stages that are calibrated one after another, and finds which weights share an input.

Where a model has a stack of blocks that feed each other, a stage is one block, run alone on the outputs of the block
before it. Everything else is reached by running the whole model.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass, field, is_dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.common import progress
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.layers.blocks import blocks_of, find_stacks
from qbench_quantizers.layers.mapped import Read, Scratch
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.layers.passes import for_this_pass
from qbench_quantizers.methods import calibration
from qbench_quantizers.methods.calibration import Batch, run_batch

Group = tuple[str, ...]  # weights that always multiply the same input

_BATCH = ContextVar[int]("batch")  # the one that is being surveyed. In a split model, several are under way at once


@dataclass(frozen=True)
class _Link:
    """Stands for an argument that is one of the previous block's outputs."""

    index: int


@dataclass(frozen=True)
class _OnDisk:
    """Stands for a tensor that was moved to a scratch file."""

    read: Read
    device: torch.device


_Call = tuple[tuple[Any, ...], dict[str, Any]]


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

    def __init__(self, blocks: Sequence[nn.Module], scratch: Scratch | None = None) -> None:
        """With `scratch`, the hidden states wait there, and not in memory."""
        self.blocks, self._scratch = list(blocks), scratch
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
            return value if calls else self._kept(_copy(value), None)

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
                hook = for_this_pass(partial(before, position))
                hooks.enter_context(block.register_forward_pre_hook(hook, with_kwargs=True, prepend=True))
                hooks.enter_context(block.register_forward_hook(for_this_pass(after)))
            yield
        self._broken |= len(calls) not in (0, len(self.blocks))
        if self._broken:
            self._calls.clear()
        elif calls:
            self._calls[batch] = calls
            self._sample = self._sample or (batch, tensors_in([copy for _, copy in outputs]))

    def twin(self) -> "Recording":
        """A second recording of the same inputs, which advances by itself."""
        twin = Recording(self.blocks, self._scratch)
        twin._calls = {batch: list(calls) for batch, calls in self._calls.items()}
        return twin

    def restart(self, model: nn.Module, batches: Sequence[Batch]) -> None:
        """Records the first block's inputs again, as the model now gives them."""

        def noted(value: Any) -> Any:
            return self._kept(_copy(value), None) if torch.is_tensor(value) else value

        def before(batch: int, _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            self._calls[batch][0] = tuple(map(noted, args)), {key: noted(value) for key, value in kwargs.items()}
            raise FinishedError

        for batch in self._calls:
            hook = self.blocks[0].register_forward_pre_hook(partial(before, batch), with_kwargs=True, prepend=True)
            with hook, suppress(FinishedError):
                run_batch(model, batches[batch], whole_head=False)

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
                parts = enumerate(_parts(self.run(block, batch)))
                self._carried[batch] = [self._kept(part, (id(self), batch, index)) for index, part in parts]
            if batches is None:
                self._calls[batch][self.blocks.index(block)] = (), {}

    def _kept(self, value: Any, slot: Hashable) -> Any:
        if self._scratch is None or not (torch.is_tensor(value) and value.is_contiguous() and value.numel()):
            return value
        return _OnDisk(self._scratch.put(value, slot), value.device)


def _parts(output: Any) -> list[Any]:
    if isinstance(output, Mapping):
        return list(output.values())
    return list(output) if isinstance(output, tuple | list) else [output]


def _copy(value: Any) -> Any:
    if isinstance(value, _OnDisk):
        return value.read().to(value.device, copy=True)
    return value.detach().clone() if torch.is_tensor(value) else value


class FinishedError(Exception):
    """Ends a run of the model once all that is being watched has been seen."""


@dataclass(eq=False)
class Stage:
    model: nn.Module
    batches: Sequence[Batch]
    scope: nn.Module  # a block, or the model
    recording: Recording | None = None  # with one, the block runs alone
    calls: Counter[int] | None = None  # without one, how often the block runs in each batch
    whole_head: bool = False
    groups: list[Group] = field(default_factory=list)
    first_batch: int = 0  # the first that reaches it
    products: Mapping[str, Counter[int]] = field(default_factory=dict)  # how often each weight is used, by batch

    @property
    def names(self) -> list[str]:
        return [name for group in self.groups for name in group]

    def outputs(self, index: int) -> Any:
        """Runs one batch, and returns all that this stage's weights can affect."""
        if self.recording is not None:
            return self.recording.run(self.scope, index)
        return run_batch(self.model, self.batches[index], whole_head=self.whole_head)

    def run(self, index: int) -> None:
        """Runs just enough of the model for this stage's layers to see one batch."""
        if self.calls is None:
            self.outputs(index)
            return
        left = self.calls[index]

        def count(*_: Any) -> None:
            nonlocal left
            if not (left := left - 1):
                raise FinishedError

        if left:
            with self.scope.register_forward_hook(count), suppress(FinishedError):
                self.outputs(index)


def plan_stages(
    model: nn.Module,
    refs: Mapping[str, ParameterRef],
    batches: Sequence[Batch],
    see: Callable[[int, str, Tensor, int | None], None] | None = None,
    run_model: Callable[[int, Batch], None] | None = None,
) -> list[Stage]:
    """Runs the float model over every batch, so that faulty ones are found before anything changes.

    A weight that no token reaches is in no stage. `see` gets a batch's index and what `calibration.watching` gives.
    `run_model` takes the place of a plain run.
    """
    stacks = list(find_stacks(model, {layer for ref in refs.values() for layer in ref.layers}))
    recordings = [Recording(blocks, split.scratch if (split := blocks_of(model)) else None) for blocks in stacks]
    survey, whole_head = _Survey(see), calibration.watches_head(model, refs)

    def run(index: int, batch: Batch) -> None:
        _BATCH.set(index)
        with ExitStack() as stack:
            for recording in recordings:
                stack.enter_context(recording.recording(index))
            if run_model is None:
                run_batch(model, batch, whole_head=whole_head)
            else:
                run_model(index, batch)
        progress.report("calibrating", (index + 1) / len(batches))

    with ExitStack() as hooks:
        for recording in recordings:
            for block in recording.blocks:
                hooks.enter_context(block.register_forward_pre_hook(survey.enter))
                hooks.enter_context(block.register_forward_hook(survey.leave))
        calibration.run_watched(model, refs, batches, survey.see, run)
    if not survey.histories:
        raise QbenchError(calibration.NOTHING_REACHED)

    new = partial(Stage, model, batches, whole_head=whole_head, products=survey.products)
    stages: dict[nn.Module | None, Stage] = {}
    for recording in recordings:
        alone = recording.verify()
        stages |= {one: new(one, recording) if alone else new(one, calls=survey.calls[one]) for one in recording.blocks}
    stages[None] = new(model)
    alike = defaultdict(list)
    for name, history in survey.histories.items():
        [only] = survey.blocks[name] if len(survey.blocks[name]) == 1 else [None]
        alike[only, history].append(name)
    used: dict[Stage, None] = {}
    for (only, _), names in alike.items():
        stage = stages[only]
        stage.groups.append(tuple(names))
        stage.first_batch = max(stage.first_batch, survey.first_batches[names[0]])
        used[stage] = None
    return list(_in_order(list(stages.values()), list(used)))


def _in_order(stages: Sequence[Stage], used: Sequence[Stage]) -> Iterator[Stage]:
    """Orders stages by first use. A recorded stack stays whole and in order, and what is in no block comes last."""
    done = {stages[-1]}
    for first in used:
        for stage in (one for one in stages if one is first or (first.recording and one.recording is first.recording)):
            if stage not in done:
                done.add(stage)
                yield stage
    if stages[-1].groups:
        yield stages[-1]


class _Survey:
    def __init__(self, also: Callable[[int, str, Tensor, int | None], None] | None) -> None:
        self._also = also
        self.products: dict[str, Counter[int]] = defaultdict(Counter)
        self.histories: dict[str, int] = {}  # by first use: a hash of the serial numbers of a weight's inputs
        self.blocks: dict[str, set[nn.Module | None]] = defaultdict(set)  # those in which it ran
        self.first_batches: dict[str, int] = {}
        self.calls: dict[nn.Module, Counter[int]] = defaultdict(Counter)
        self._open: list[nn.Module] = []
        self._last, self._serial = torch.empty(0), 0

    def enter(self, block: nn.Module, *_: Any) -> None:
        self._open.append(block)
        self.calls[block][_BATCH.get()] += 1

    def leave(self, *_: Any) -> None:
        self._open.pop()

    def see(self, name: str, rows: Tensor, matrix: int | None) -> None:
        last = self._last
        if matrix is not None or (last.device, last.dtype) != (rows.device, rows.dtype) or not torch.equal(last, rows):
            if not rows.float().square().sum().isfinite():
                raise calibration.overflow_error(name)
            self._last, self._serial = rows.clone() if matrix is None else rows[:0], self._serial + 1
        self.histories[name] = hash((self.histories.get(name, 0), self._serial))
        self.blocks[name].add(self._open[0] if self._open else None)
        self.first_batches.setdefault(name, _BATCH.get())
        self.products[name][_BATCH.get()] += 1
        if self._also is not None:
            self._also(_BATCH.get(), name, rows, matrix)
