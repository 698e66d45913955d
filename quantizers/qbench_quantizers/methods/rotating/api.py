"""Carries out a method's `rotate` or `spinquant` on a float model."""

from collections.abc import Iterable
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn

from qbench_quantizers.activations.formats import activation_format
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.model_building import is_transformers
from qbench_quantizers.grids import grid_of
from qbench_quantizers.layers.blocks import blocks_of
from qbench_quantizers.layers.tying import untying
from qbench_quantizers.methods import resume
from qbench_quantizers.methods.calibration import Batch, calibrating, read_batches
from qbench_quantizers.methods.rotating.changes import Choices, changes_for
from qbench_quantizers.methods.rotating.checking import Checker
from qbench_quantizers.methods.rotating.cost import Rounding
from qbench_quantizers.methods.rotating.fixed import fixed_choices
from qbench_quantizers.methods.rotating.learning import Learner
from qbench_quantizers.methods.rotating.statistics import Statistics
from qbench_quantizers.methods.rotating.structure import Structure
from qbench_quantizers.methods.stages import tensors_in
from qbench_quantizers.planning.methods import gives_importance, steps_of
from qbench_quantizers.planning.rotations import Rotate, SpinQuant
from qbench_quantizers.planning.scheme import KEEP, Scheme

_DONE = "_qbench_rotated"
_PROBE_TOKENS = 16
_USUAL_BITS = 4


def rotate_model(model: nn.Module, scheme: Scheme, inputs: Iterable[Any] | None) -> list[str]:
    """Applies the scheme's `rotate` or `spinquant` in place, if it has one, and returns any notices.

    The result depends on the weights' formats only where activations are quantized too. A model that already had this
    step is left as it is, so a caller may rotate once, study the weights, and then quantize under the whole method.
    """
    step = steps_of(scheme.method).basis
    if not isinstance(step, Rotate):
        return []
    name = str(scheme.method).partition("+")[0]
    done, notices = vars(model).get(_DONE, (None, ()))
    if done == name:
        return list(notices)
    if inputs is None and (step.needs_data or gives_importance(scheme.method)):
        raise QbenchError(f'calibration: "{scheme.method}" runs the model. Pass model inputs, not a recorded imatrix.')
    if step.needs_data and blocks_of(model):
        raise QbenchError(f'method: "{name}" takes gradients through the whole model. Raise --memory, or use "rotate".')
    batches = [] if inputs is None else read_batches(model, inputs)
    device = next(model.parameters()).device
    with (
        torch.inference_mode(False),
        calibrating(model),
        torch.autocast(device.type, enabled=False),
        untying(model) if step.untie else nullcontext(),
    ):
        checker = Checker(model, _probe(model, name, batches))
        if not checker.is_finite:
            raise QbenchError(f'method: "{name}" compares the model\'s outputs, and they are not finite. Repair it.')
        structure = checker.structure()
        if step.untie and structure.stream is None:
            raise QbenchError(f'method: "{name}" gains nothing here, as {structure.notices[-1]}. Remove untie.')
        if not (structure.norms or structure.heads or structure.hidden):
            raise QbenchError(f'method: "{name}" finds no attention or MLP in this model to act on. Remove it.')
        if isinstance(step, SpinQuant):
            choices = _learned(model, structure, step, _rounding(scheme), batches)
        else:
            choices = fixed_choices(structure)
        changes = changes_for(structure, choices)
        if not checker.holds(changes):
            raise QbenchError(f'method: "{name}" would change this model\'s outputs. Remove it.')
        changes.make(model)
    vars(model)[_DONE] = name, tuple(structure.notices)
    return list(structure.notices)


def _learned(
    model: nn.Module, structure: Structure, step: SpinQuant, rounding: Rounding, batches: list[Batch]
) -> Choices:
    """A run that resumes gets the very choices for which its kept weights were rounded."""
    choices: Choices | None = resume.recall(key := f"{step} {rounding}")
    if choices is None:
        spaced = batches[:: max(1, round(sum(map(_tokens, batches)) / step.tokens))]
        statistics = Statistics(model, structure, spaced, keeps_samples=bool(rounding.activations))
        choices = Learner(structure, statistics, rounding, step.steps).choices()
        resume.keep(key, choices)
    return choices


def _tokens(batch: Batch) -> int:
    first = next(iter(tensors_in((batch.args, batch.kwargs))), None)
    return 0 if first is None else first.shape[:2].numel()


def _rounding(scheme: Scheme) -> Rounding:
    feeds_back = steps_of(scheme.method).rounds_with_data
    if scheme.activations in (None, KEEP):
        return Rounding(feeds_back, 0.0, None)
    inputs, grid = activation_format(scheme.activations), scheme.weights not in (None, KEEP) and grid_of(scheme.weights)
    return Rounding(feeds_back, 4.0 ** ((grid.bits if grid else _USUAL_BITS) - inputs.bits), inputs.tile.cols)


def _probe(model: Any, name: str, batches: list[Batch]) -> Batch:
    """The input on which changes are checked: a few random tokens, or else the first of the calibration data."""
    table = model.get_input_embeddings() if is_transformers(model) and model.main_input_name == "input_ids" else None
    if isinstance(table, nn.Embedding):
        ids = torch.randint(table.num_embeddings, (1, _PROBE_TOKENS), generator=torch.Generator().manual_seed(0))
        return Batch(0, (ids,), {"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}, None)
    if not batches:
        raise QbenchError(
            f'method: "{name}" has to run the model, and can make inputs only for a transformers model of text. '
            'Use "spinquant", and pass calibration.'
        )
    return batches[0]
