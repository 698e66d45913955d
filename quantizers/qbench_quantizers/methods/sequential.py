"""Takes `qronos` and `yaqa` through a model: the float model runs beside the quantized one, one stage ahead."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import torch
from torch import Tensor, nn

from qbench_quantizers.layers.blocks import find_stacks
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.methods.calibration import Batch, CalibrationResult, Inputs
from qbench_quantizers.methods.curvature import Curvature
from qbench_quantizers.methods.matching import FloatValues, Sum, collect, find_sums
from qbench_quantizers.methods.stages import Group, Recording, Stage, plan_stages

# An expert's Hessian starts from its stack's mean, which counts as this many tokens for each column.
_POOLED_TOKENS = 0.25
T = {"match": True, "lookups": 1.0}


class Sequential:
    """Finds what each group of weights should be rounded to, given all that was rounded before it."""

    def __init__(
        self, model: nn.Module, refs: Mapping[str, ParameterRef], batches: Sequence[Batch], has_curvature: bool
    ) -> None:
        """Runs the float model over the batches, and changes nothing."""
        self._refs, self._curvature = refs, Curvature(model, refs) if has_curvature else None
        stacks = find_stacks(model, {layer for ref in refs.values() for layer in ref.layers})
        inside = {module for stack in stacks for block in stack for module in block.modules()}
        outside = {name for name, ref in refs.items() if inside.isdisjoint(ref.layers)}
        # The float model is gone by the time that the weights outside its blocks are reached.
        self._outer, self._inner = FloatValues(model), FloatValues(model)

        def see(batch: int, name: str, rows: Tensor, matrix: int | None) -> None:
            if name in outside and matrix is None:
                self._outer.add(name, batch, rows)

        self.stages = plan_stages(model, refs, batches, see, self._curvature and self._curvature.run)
        self._streams: dict[Recording, Recording] = {}  # the float twin of each
        self._sums: dict[Group, Sum] = {}

    def of_table(self, name: str) -> CalibrationResult:
        """For a head that is tied to the embedding. It is rounded first, so that the blocks see its errors."""
        ref, inputs = self._refs[name], None
        for batch, number, stored in self._outer.batches(name):
            rows = stored.to(ref.weight().device, torch.float32)
            weights = self._curvature and self._curvature.token_weights((name,), batch, None, number)
            inputs = inputs or Inputs(rows, keeps_hessian=True)
            inputs.add(rows if weights is None else rows * weights.sqrt()[:, None])
        if inputs and self._curvature and (size := self._curvature.mean_size(name)) and name in self._curvature.lookups:
            # A row's errors cost where it is looked up too, and that curvature lies along the same axis.
            inputs.prior = self._curvature.lookups.pop(name).hessian * (T["lookups"] * inputs.tokens / size)
        return CalibrationResult(inputs={None: inputs} if inputs else {})

    def enter(self, stage: Stage, *, records: bool) -> None:
        """Runs a stage while it is still float. With `records`, it keeps what the stage's weights will be held to."""
        if stage.scope is stage.model:
            return
        self._inner.clear()
        if (recording := stage.recording) is not None and recording not in self._streams:
            self._streams[recording] = recording.twin()
            recording.restart(stage.model, stage.batches)
        self._sums = find_sums(stage, self._refs) if records else {}
        for index in range(len(stage.batches)):
            with ExitStack() as stack:
                if records:
                    self._inner.watch(stack, stage, self._refs, self._sums, index)
                if recording is not None:
                    self._streams[recording].advance(stage.scope, [index])
                elif records:
                    stage.run(index)

    def results(
        self, stage: Stage, group: Group, results: Mapping[str, CalibrationResult]
    ) -> dict[str, CalibrationResult]:
        """The group's `results`, with their inputs, their corrected weights and their curvatures."""
        refs, is_outer = [self._refs[name] for name in group], stage.scope is stage.model
        floats, place = (self._outer, None) if is_outer else (self._inner, self._sums.get(group))
        inputs, misses = collect(stage, group, refs[0], place, floats, self._curvature)
        targets: Sequence[Tensor | None] = [None] * len(group)
        if None in inputs and inputs[None].peaks.isfinite().all() and T["match"]:
            with torch.autocast(inputs[None].peaks.device.type, enabled=False):
                targets = misses.corrected([ref.weight() for ref in refs], inputs[None])
        elif len(inputs) > 1:
            pooled = sum(one.hessian * one.tokens for one in inputs.values())
            pooled *= _POOLED_TOKENS * refs[0].shape[-1] / sum(one.tokens for one in inputs.values())
            for one in inputs.values():
                one.prior = pooled
        return {
            name: replace(
                results[name], inputs=inputs, target=target, curvature=self._curvature and self._curvature.take(name)
            )
            for name, target in zip(group, targets, strict=True)
        }
