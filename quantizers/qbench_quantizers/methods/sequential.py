"""Takes `qronos` and `yaqa` through a model: the float model runs beside the quantized one, one stage ahead."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce

import torch
from torch import Tensor, nn

from qbench_quantizers.layers.blocks import find_stacks
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.methods.calibration import Batch, CalibrationResult, Inputs, ids_of
from qbench_quantizers.methods.curvature import Curvature
from qbench_quantizers.methods.matching import Factors, FloatValues, Sum, collect, find_sums
from qbench_quantizers.methods.stages import Group, Recording, Stage, plan_stages
from qbench_quantizers.planning.methods import is_lookup
from qbench_quantizers.planning.roles import Role

# An expert's Hessian starts from its stack's mean, which counts as this many tokens for each column.
_POOLED_TOKENS = 0.25
# Of the float model's values, for the weights outside its blocks and for one block. Later batches are not matched.
_OUTER_BYTES, _INNER_BYTES = 1 << 30, 4 << 30
# Against chance ties between columns: for each column, so many tokens of white noise.
_NOISE_TOKENS = 4
_ATTENDED, _FIRST_TOKEN = (Role.ATTN_K, Role.ATTN_V, Role.ATTN_QKV), 32


class Sequential:
    """Finds what each group of weights should be rounded to, given all that was rounded before it."""

    def __init__(
        self, model: nn.Module, refs: Mapping[str, ParameterRef], batches: Sequence[Batch], has_curvature: bool
    ) -> None:
        """Runs the float model over the batches, and changes nothing."""
        self._refs, self._curvature = refs, Curvature(model, refs) if has_curvature else None
        refs = {name: ref for name, ref in refs.items() if not is_lookup(ref.entry)}
        stacks = find_stacks(model, {layer for ref in refs.values() for layer in ref.layers})
        inside = {module for stack in stacks for block in stack for module in block.modules()}
        outside = {name for name, ref in refs.items() if inside.isdisjoint(ref.layers)}
        # The float model is gone by the time that the weights outside its blocks are reached.
        self._outer, self._inner = FloatValues(model, _OUTER_BYTES), FloatValues(model, _INNER_BYTES)

        def see(batch: int, name: str, rows: Tensor, matrix: int | None) -> None:
            if name in outside and matrix is None:
                self._outer.add(name, batch, rows)

        run = self._curvature.run if self._curvature else None
        self.stages = plan_stages(model, refs, batches, see, run) if refs else []
        if run is not None and not refs:  # only tables are packed
            for index, batch in enumerate(batches):
                run(index, batch)
        self._streams: dict[Recording, Recording] = {}  # the float twin of each
        self._sums: dict[Group, Sum] = {}

    def of_table(self, name: str) -> CalibrationResult:
        """For a table that is looked up, and may be the head too. It is rounded first, so the blocks see its errors."""
        weight, curvature = self._refs[name].weight(), self._curvature
        inputs = Inputs(weight, keeps_hessian=True)
        for batch, number, stored in self._outer.batches(name):
            rows = stored.to(weight.device, torch.float32)
            weights = curvature.token_weights((name,), batch, None, number) if curvature else None
            inputs.add(rows if weights is None else rows * weights.sqrt()[:, None])
        # The curvature where a row is looked up lies along the same axis as the Hessian of a head.
        lookups = curvature and curvature.lookups.pop(name, None)
        if curvature and lookups and inputs.tokens and (size := curvature.mean_size(name)):
            inputs.prior = lookups.hessian * (inputs.tokens / size)
        elif lookups and lookups.peaks.any():
            inputs = lookups
        elif not inputs.tokens:
            inputs.add(torch.eye(weight.shape[-1], dtype=torch.float32, device=weight.device))
        with torch.autocast(weight.device.type, enabled=False):
            inputs.ridge = _ridge(Factors.of(inputs.hessian))
        return CalibrationResult(inputs={None: inputs})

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
        weigh = partial(self._curvature.token_weights, group) if self._curvature else partial(_by_place, stage, refs)
        inputs, misses = collect(stage, group, refs[0], place, floats, weigh)
        targets: Sequence[Tensor | None] = [None] * len(group)
        if inputs and all(one.peaks.isfinite().all() for one in inputs.values()):
            tokens = sum(one.tokens for one in inputs.values())
            pooled = reduce(Tensor.add_, (one.hessian.mul_(one.tokens / tokens) for one in inputs.values()))
            with torch.autocast(pooled.device.type, enabled=False):
                factors = Factors.of(pooled)
                if None in inputs:
                    targets = misses.corrected([ref.weight() for ref in refs], factors)
            prior = None if None in inputs else pooled * (_POOLED_TOKENS * len(pooled))
            for one in inputs.values():
                one.prior, one.ridge = prior, _ridge(factors)
        curvatures = [self._curvature.take(name) if self._curvature else None for name in group]
        return {
            name: replace(results[name], inputs=inputs, target=target, curvature=curvature)
            for name, target, curvature in zip(group, targets, curvatures, strict=True)
        }


def _ridge(factors: Factors) -> float:
    """What is added to the diagonal of the sum of x xᵀ. The noise is as strong as a typical column's own part."""
    return _NOISE_TOKENS * len(factors.pivots) * float(factors.pivots.log().mean().exp())


def _by_place(stage: Stage, refs: Sequence[ParameterRef], index: int, *_: object) -> Tensor | None:
    """Without gradients, tokens count alike, but for the key and value of a sequence's first, which all attend to."""
    if (ids := ids_of(stage.batches[index])) is None or not any(ref.entry.role in _ATTENDED for ref in refs):
        return None
    weights = torch.ones(ids.shape, dtype=torch.float32)
    weights[:, 0] = _FIRST_TOKEN
    return weights.flatten()
