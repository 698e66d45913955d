"""Calibrates and packs a model stage by stage. Each stage sees the outputs of the packed stages before it."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.common import progress
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.formats import get_format
from qbench_quantizers.layers.parameters import ParameterRef, parameter_ref
from qbench_quantizers.methods import calibration, resume
from qbench_quantizers.methods.calibration import CalibrationResult, Inputs, calibrating
from qbench_quantizers.methods.folding import Fold, find_folds
from qbench_quantizers.methods.joined import SharedPeaks
from qbench_quantizers.methods.packing import as_original, block_of, choose_scales
from qbench_quantizers.methods.sequential import Sequential
from qbench_quantizers.methods.stages import Group, Stage, plan_stages
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.planning import methods
from qbench_quantizers.planning.methods import Qronos, Steps, Yaqa

# A stage whose Hessians would take more than this is run again for each part of them that fits.
HESSIAN_BYTES = 1 << 30

_FINISHED = "rounded"

Pack = Callable[[ParameterRef, CalibrationResult], PackedWeight]
_Seen = dict[Group, dict[int | None, Inputs]]


def _is_table(ref: ParameterRef) -> bool:
    return methods.is_lookup(ref.entry) or any(isinstance(layer, nn.Embedding) for layer in ref.layers)


class Layerwise:
    """Calibrates and packs stage by stage. Its constructor checks the calibration data, and changes nothing."""

    def __init__(self, model: nn.Module, entries: Sequence[PlanEntry], steps: Steps, inputs: Iterable[Any]) -> None:
        self._model, self._steps = model, steps
        self._fold = getattr(steps.scaler, "fold", "auto")
        packed = {entry.name: parameter_ref(model, entry) for entry in entries}
        acts = (self._scales, self._clips, self._rounds)
        self._refs = {name: one for name, one in packed.items() if any(act(one.entry) for act in acts)}
        self._idle: dict[str, list[str]] = defaultdict(list)
        self._folds: dict[Group, Fold] = {}
        self._tables = [
            name for name, ref in self._refs.items() if isinstance(steps.rounder, Qronos) and _is_table(ref)
        ]
        self._sequential: Sequential | None = None
        self._stages: list[Stage] = []
        self._is_finished = False  # by an earlier run
        batches = calibration.read_batches(model, inputs)
        if isinstance(steps.rounder, Qronos) and steps.rounder.tokens:
            batches = calibration.first_tokens(batches, steps.rounder.tokens)
        # Scales change floats too, and those are not kept.
        self._resumes = resume.is_resuming() and steps.scaler is None
        if self._resumes and (finished := resume.recall(_FINISHED)) is not None:
            idle, names = finished
            if all(self._recall([name]) for name in names):
                self._idle, self._staged, self._is_finished = defaultdict(list, idle), list[str](names), True
                return
        with calibrating(model):
            if isinstance(steps.rounder, Qronos):
                self._sequential = Sequential(model, self._refs, batches, isinstance(steps.rounder, Yaqa))
            self._stages = self._sequential.stages if self._sequential else plan_stages(model, self._refs, batches)
            if steps.scaler is not None and self._fold != "never" and self._stages:
                layers = {layer for ref in packed.values() for layer in ref.layers}
                self._folds = find_folds(self._stages, self._refs, self._scales_all, layers)
        if self._fold == "only" and not self._folds:
            raise QbenchError(
                f'method: "{steps.name}" finds no norm or linear layer in this model that its scales fold into. '
                "Remove fold=only."
            )
        for stage in self._stages:
            rests = (tuple(name for name in group if name not in self._tables) for group in stage.groups)
            stage.groups = list(filter(None, rests))
        self._staged = [*self._tables, *(name for stage in self._stages for name in stage.names)]
        self._idle["weights"] = sorted(self._refs.keys() - self._staged, key=list(self._refs).index)

    def run(self, pack: Pack, peaks: SharedPeaks) -> None:
        """Installs every weight that calibration reaches."""
        with calibrating(self._model):
            if self._is_finished:
                for name in self._staged:
                    self._install_kept([name], pack)
            if self._sequential is not None:
                self._pack_tables(self._sequential, pack)
            for done, stage in enumerate(self._stages, start=1):
                is_due = bool(stage.groups) and not self._recall(stage.names)
                if self._sequential is not None:
                    self._sequential.enter(stage, records=is_due)
                if is_due:
                    self._pack_stage(stage, pack, peaks)
                    self._keep(stage.names)
                else:
                    self._install_kept(stage.names, pack)
                if stage.recording is not None:
                    stage.recording.advance(stage.scope)
                progress.report("rounding", done / len(self._stages))
        if self._resumes:
            resume.keep(_FINISHED, (dict(self._idle), self._staged))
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

    def _clips(self, entry: PlanEntry) -> bool:
        return methods.clips(entry, self._steps.name)

    def _rounds(self, entry: PlanEntry) -> bool:
        return self._steps.rounds_with_data and methods.rounds(entry, self._steps.name)

    def _keep(self, names: Sequence[str]) -> None:
        """Stores installed weights, and the notices so far, for a run that resumes this one."""
        for name in names if self._resumes else ():
            weight = self._refs[name].installed()
            assert weight is not None
            resume.keep(f"notices {name}", dict(self._idle))
            resume.keep_packed(f"packed {name}", {name: weight.tensor()})

    def _recall(self, names: Sequence[str]) -> dict[str, PackedTensor]:
        """What an earlier run made of these weights, or nothing unless it finished them all."""
        found = [resume.recall_packed(f"packed {name}") if self._resumes else None for name in names]
        return {name: one[name] for name, one in zip(names, found, strict=True) if one} if all(found) else {}

    def _install_kept(self, names: Sequence[str], pack: Pack) -> None:
        for name, ready in self._recall(names).items():
            self._refs[name].install(pack(self._refs[name], CalibrationResult(ready=ready)))
            if not self._is_finished:
                self._idle.update(resume.recall(f"notices {name}") or {})

    def _pack_tables(self, sequential: Sequential, pack: Pack) -> None:
        """Packs what is looked up before the blocks, which then cancel some of its errors."""
        for name in self._tables:
            if self._recall([name]):
                self._install_kept([name], pack)
                continue
            self._refs[name].install(pack(self._refs[name], sequential.of_table(name)))
            self._keep([name])

    def _pack_stage(self, stage: Stage, pack: Pack, peaks: SharedPeaks) -> None:
        """Packs a stage's weights. They are installed last, so every pass over the stage runs float layers."""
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
        if steps.clipper and (
            clipped := {one: self._refs[one] for one in results if self._clips(self._refs[one].entry)}
        ):
            steps.clipper.clip(stage, clipped, results, steps)

        weights = {}
        if self._sequential is not None:
            seen.clear()
            weights = self._pack_in_turn(self._sequential, stage, results, pack, peaks)
        for part in reversed(parts) if self._sequential is None else ():  # the last one's statistics are at hand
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

    def _pack_in_turn(
        self,
        sequential: Sequential,
        stage: Stage,
        results: Mapping[str, CalibrationResult],
        pack: Pack,
        peaks: SharedPeaks,
    ) -> dict[str, PackedWeight]:
        """Packs one group after another. Meanwhile the floats of those that are done hold their rounded values."""
        weights = {}
        for name in stage.names:
            results[name].peak = peaks.peak(self._model, name, results)
        with ExitStack() as stack:
            for group in stage.groups:
                found = sequential.results(stage, group, results)
                self._note_gaps(group, found[group[0]].inputs)
                for name, result in found.items():
                    weights[name] = pack(self._refs[name], result)
                    if group is not stage.groups[-1]:
                        values = as_original(weights[name], result).decode()
                        stack.enter_context(self._refs[name].holding(values))
                del found, result
        return weights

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
