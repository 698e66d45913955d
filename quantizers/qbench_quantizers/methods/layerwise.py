"""Calibrates and packs a model stage by stage. Each stage sees the outputs of the packed stages before it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.formats import get_format
from qbench_quantizers.layers.parameters import ParameterRef, parameter_ref
from qbench_quantizers.methods import calibration
from qbench_quantizers.methods.calibration import CalibrationResult, Inputs, calibrating
from qbench_quantizers.methods.folding import Fold, find_folds
from qbench_quantizers.methods.joined import SharedPeaks
from qbench_quantizers.methods.packing import block_of, choose_scales
from qbench_quantizers.methods.stages import Group, Stage, plan_stages
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.planning import methods
from qbench_quantizers.planning.methods import Steps

# A stage whose Hessians would take more than this is run again for each part of them that fits.
HESSIAN_BYTES = 1 << 30

Pack = Callable[[ParameterRef, CalibrationResult], PackedWeight]
_Seen = dict[Group, dict[int | None, Inputs]]


class Layerwise:
    """Calibrates and packs stage by stage. Its constructor checks the calibration data, and changes nothing."""

    def __init__(self, model: nn.Module, entries: Sequence[PlanEntry], steps: Steps, inputs: Iterable[Any]) -> None:
        self._model, self._steps = model, steps
        self._fold = getattr(steps.scaler, "fold", "auto")
        packed = {entry.name: parameter_ref(model, entry) for entry in entries}
        self._refs = {name: one for name, one in packed.items() if self._scales(one.entry) or self._rounds(one.entry)}
        self._idle: dict[str, list[str]] = defaultdict(list)
        self._folds: dict[Group, Fold] = {}
        batches = calibration.read_batches(model, inputs)
        with calibrating(model):
            self._stages = plan_stages(model, self._refs, batches)
            if steps.scaler is not None and self._fold != "never":
                layers = {layer for ref in packed.values() for layer in ref.layers}
                self._folds = find_folds(self._stages, self._refs, self._scales_all, layers)
        if self._fold == "only" and not self._folds:
            raise QbenchError(
                f'method: "{steps.name}" finds no norm or linear layer in this model that its scales fold into. '
                "Remove fold=only."
            )
        staged = {name for stage in self._stages for name in stage.names}
        self._idle["weights"] = [name for name in self._refs if name not in staged]

    def run(self, pack: Pack, peaks: SharedPeaks) -> None:
        """Installs every weight that calibration reaches."""
        with calibrating(self._model):
            for stage in self._stages:
                if stage.groups:
                    self._pack_stage(stage, pack, peaks)
                if stage.recording is not None:
                    stage.recording.advance(stage.scope)
        for ref in self._refs.values():
            if (weight := ref.installed()) is not None:
                weight.train(ref.layers[0].training)

    @property
    def notices(self) -> list[str]:
        words = {
            "weights": "calibration gave {} weights no input, such as {}: they are rounded to nearest",
            "matrices": "calibration gave {} expert matrices no input, such as {}: they are rounded to nearest",
            "columns": "calibration gave {} weights columns of only zeros, such as {}: the method cannot steer those",
            "unfolded": "{} weights, such as {}, are not scaled, as their scales cannot be folded",
        }
        found = {kind: list(dict.fromkeys(self._idle[kind])) for kind in words}
        return [words[kind].format(len(names), names[0]) for kind, names in found.items() if names]

    def _scales(self, entry: PlanEntry) -> bool:
        return self._steps.scaler is not None and methods.transforms(entry)

    def _scales_all(self, group: Group) -> bool:
        return all(self._scales(self._refs[name].entry) for name in group)

    def _rounds(self, entry: PlanEntry) -> bool:
        return self._steps.rounds_with_data and methods.rounds(entry, self._steps.name)

    def _pack_stage(self, stage: Stage, pack: Pack, peaks: SharedPeaks) -> None:
        """Packs a stage's weights. They are installed last, so every pass over the stage sees the same inputs."""
        steps, results = self._steps, {name: CalibrationResult() for name in stage.names}
        keeps_hessian = steps.rounds_with_data or bool(getattr(steps.scaler, "needs_hessian", True))
        parts = list(self._parts(stage.groups, keeps_hessian))
        seen: _Seen = {}
        folds: list[tuple[Fold, Tensor]] = []
        for part in parts if steps.scaler is not None else ():
            seen.clear()
            seen = self._collect(stage, part, keeps_hessian)
            for group in part:
                folds += self._scale(group, seen[group], results)
        by_layer = {layer: name for name in results for layer in self._refs[name].layers}
        for fold, divisors in folds:
            if fold.producer in by_layer:
                results[by_layer[fold.producer]].row_divisors = divisors

        weights = {}
        for part in reversed(parts):  # the last part's statistics are still at hand
            if steps.rounds_with_data and part[0] not in seen:
                seen.clear()
                seen = self._collect(stage, part, keeps_hessian)
            for group in part:
                for name in group:
                    results[name].peak = peaks.peak(self._model, name, results)
                    weights[name] = pack(self._refs[name], replace(results[name], inputs=seen.get(group, {})))
        for fold, divisors in folds:
            fold.apply(divisors, weight_too=fold.producer not in by_layer)
        for name, weight in weights.items():
            self._refs[name].install(weight)

    def _parts(self, groups: Sequence[Group], keeps_hessian: bool) -> Iterator[list[Group]]:
        part, total = list[Group](), 0
        for group in groups:
            shape = self._refs[group[0]].shape
            size = 4 * shape[:-2].numel() * shape[-1] ** 2 * keeps_hessian
            if part and total + size > HESSIAN_BYTES:
                yield part
                part, total = [], 0
            part.append(group)
            total += size
        yield part

    def _collect(self, stage: Stage, groups: Sequence[Group], keeps_hessian: bool) -> _Seen:
        seen: dict[str, dict[int | None, Inputs]] = {group[0]: {} for group in groups}

        def see(name: str, rows: Tensor, matrix: int | None) -> None:
            if matrix not in seen[name]:
                seen[name][matrix] = Inputs(rows, keeps_hessian)
            seen[name][matrix].add(rows)

        for index, batch in enumerate(stage.batches):
            with calibration.watching({name: self._refs[name] for name in seen}, batch, see):
                stage.run(index)
        for group in groups:
            self._note_gaps(group, seen[group[0]])
        return {group: seen[group[0]] for group in groups}

    def _note_gaps(self, group: Group, inputs: Mapping[int | None, Inputs]) -> None:
        if not all(one.peaks.isfinite().all() for one in inputs.values()):
            raise calibration.overflow_error(group[0])
        reached = {matrix: one for matrix, one in inputs.items() if one.peaks.any()}
        shape = self._refs[group[0]].shape
        if not reached:
            self._idle["weights"] += group
        elif len(shape) == 3:
            self._idle["matrices"] += [f"{group[0]}[{index}]" for index in range(shape[0]) if index not in reached]
        if not all(one.peaks.all() for one in reached.values()):
            self._idle["columns"] += group

    def _scale(
        self, group: Group, inputs: Mapping[int | None, Inputs], results: Mapping[str, CalibrationResult]
    ) -> list[tuple[Fold, Tensor]]:
        """Chooses a group's scales, and returns any fold. Without one, each weight gets scales of its own."""
        refs = [self._refs[name] for name in group if self._scales(self._refs[name].entry)]
        if not inputs or not refs:
            return []
        if (fold := self._folds.get(group)) is not None:
            divisors = fold.divisors(self._choose(refs, None, inputs[None], fold.sources))
            for name in group:
                results[name].scales, results[name].folded = divisors[fold.sources], True
            return [(fold, divisors)]
        for ref in refs:
            weight = ref.weight()
            if self._fold == "only":
                self._idle["unfolded"].append(ref.entry.name)
                continue
            scales = weight.new_ones((*weight.shape[:-2], weight.shape[-1]), dtype=torch.float32)
            for matrix, seen in inputs.items():
                (scales if matrix is None else scales[matrix]).copy_(self._choose([ref], matrix, seen, None))
            results[ref.entry.name].scales = scales
        return []

    def _choose(
        self, refs: Sequence[ParameterRef], matrix: int | None, inputs: Inputs, sources: Tensor | None
    ) -> Tensor:
        weights = [ref.weight() if matrix is None else ref.weight()[matrix] for ref in refs]
        formats = [get_format(str(ref.entry.format)) for ref in refs]
        block = block_of(self._steps, refs[0].entry, weights[0].shape[-1])
        assert self._steps.scaler is not None
        with at(refs[0].entry.name), torch.autocast(weights[0].device.type, enabled=False):
            return choose_scales(self._steps.scaler, weights, formats, inputs, sources, block)
