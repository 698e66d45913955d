"""Cuts a model into stages that are calibrated one after another, and finds which weights share an input.

Where a model has a stack of blocks that feed each other, a stage is one block, run alone on the outputs of the block
before it. Everything else is reached by running the whole model.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.methods.calibration import (
    NOTHING_REACHED,
    Batch,
    overflow_error,
    run_batch,
    watches_head,
    watching,
)
from qbench_quantizers.methods.replay import Recording, find_stacks

Group = tuple[str, ...]  # weights that always multiply the same input


class _FinishedError(Exception):
    """Ends a run of the model once the block that is being watched has run."""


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
                raise _FinishedError

        if left:
            with self.scope.register_forward_hook(count), suppress(_FinishedError):
                self.outputs(index)


def plan_stages(model: nn.Module, refs: Mapping[str, ParameterRef], batches: Sequence[Batch]) -> list[Stage]:
    """Runs the float model over every batch, so that faulty ones are found before anything changes.

    A weight that no token reaches is in no stage.
    """
    stacks = list(find_stacks(model, {layer for ref in refs.values() for layer in ref.layers}))
    recordings = [Recording(blocks) for blocks in stacks]
    survey, whole_head = _Survey(), watches_head(model, refs)
    with ExitStack() as hooks:
        for recording in recordings:
            for block in recording.blocks:
                hooks.enter_context(block.register_forward_pre_hook(survey.enter))
                hooks.enter_context(block.register_forward_hook(survey.leave))
        for index, batch in enumerate(batches):
            survey.batch = index
            with ExitStack() as stack:
                for recording in recordings:
                    stack.enter_context(recording.recording(index))
                stack.enter_context(watching(refs, batch, survey.see))
                run_batch(model, batch, whole_head=whole_head)
    if not survey.histories:
        raise QbenchError(NOTHING_REACHED)

    new = partial(Stage, model, batches, whole_head=whole_head)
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
    def __init__(self) -> None:
        self.batch = 0
        self.histories: dict[str, int] = {}  # by first use: a hash of the serial numbers of a weight's inputs
        self.blocks: dict[str, set[nn.Module | None]] = defaultdict(set)  # those in which it ran
        self.first_batches: dict[str, int] = {}
        self.calls: dict[nn.Module, Counter[int]] = defaultdict(Counter)
        self._open: list[nn.Module] = []
        self._last, self._serial = torch.empty(0), 0

    def enter(self, block: nn.Module, *_: Any) -> None:
        self._open.append(block)
        self.calls[block][self.batch] += 1

    def leave(self, *_: Any) -> None:
        self._open.pop()

    def see(self, name: str, rows: Tensor, matrix: int | None) -> None:
        last = self._last
        if matrix is not None or (last.device, last.dtype) != (rows.device, rows.dtype) or not torch.equal(last, rows):
            if not rows.float().square().sum().isfinite():
                raise overflow_error(name)
            self._last, self._serial = rows.clone() if matrix is None else rows[:0], self._serial + 1
        self.histories[name] = hash((self.histories.get(name, 0), self._serial))
        self.blocks[name].add(self._open[0] if self._open else None)
        self.first_batches.setdefault(name, self.batch)
