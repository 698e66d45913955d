"""Quantization-aware training: makes packed weights trainable and packs them again, and the method "finetune"."""

import math
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from qbench_quantizers.activations.attaching import disable_quantization
from qbench_quantizers.activations.quantizer import Quantizer
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.layers.parameters import check_model, install, packed_names, use_at
from qbench_quantizers.methods.calibration import Batch, calibrating, read_batches
from qbench_quantizers.methods.distilling.descent import Descent
from qbench_quantizers.methods.distilling.losses import Mode, OutputLoss, loss_for
from qbench_quantizers.methods.distilling.student import StudentWeight
from qbench_quantizers.methods.distilling.vectors import Vectors
from qbench_quantizers.modules import PackedEmbedding, packed_weights
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.planning.methods import Steps
from qbench_quantizers.simulated_weight import SimulatedWeight

_MOST_HELD_OUT = 6


def freeze(model: nn.Module) -> None:
    """Packs each simulated weight in place. It then decodes to exactly the values that it had."""
    check_enabled(model)
    frozen: dict[PackedWeight, PackedWeight] = {}
    for weight, names in packed_names(model).items():
        if isinstance(weight, SimulatedWeight):
            with at(names[0]):
                frozen[weight] = weight.frozen()
    learners = [one for one in static_quantizers(model) if one.log_gain is not None]
    if not frozen and not learners:
        raise QbenchError("model: nothing in it is simulated. Call qbench.simulate(model, scheme), and train it.")
    for quantizer in learners:
        quantizer.settle()
    _replace(model, lambda weight: frozen.get(weight, weight))


def thaw(model: nn.Module, *, keep_float: bool) -> None:
    """Makes every packed weight and static range trainable."""

    def simulated(weight: PackedWeight) -> PackedWeight:
        new = SimulatedWeight(weight)
        weight.floats = None
        new.floats = new.floats if keep_float else None
        return new

    with torch.inference_mode(False):
        _replace(model, simulated)
        for table in (one for one in model.modules() if isinstance(one, nn.Embedding | PackedEmbedding)):
            if isinstance(weight := packed_weights(table).get("weight"), SimulatedWeight):
                weight.padding_idx = getattr(table, "padding_idx", None)
        for quantizer in static_quantizers(model):
            quantizer.learn()


def _replace(model: nn.Module, change: Callable[[PackedWeight], PackedWeight]) -> None:
    for old, names in packed_names(model).items():
        install(model, names, change(old), use_at(model, names[0]))


def static_quantizers(model: nn.Module) -> list[Quantizer]:
    return [module for module in model.modules() if isinstance(module, Quantizer) and module.static]


def check_enabled(model: nn.Module) -> None:
    """Refuses a model inside `disable_quantization`, whose end would leave the replaced weights off for good."""
    check_model(model)
    if name := next((names[0] for weight, names in packed_names(model).items() if not weight.enabled), None):
        raise QbenchError(f"{name}: its quantization is switched off. Make this call outside disable_quantization.")


def distil(model: nn.Module, inputs: Iterable[Any], steps: Steps, *, keep_float: bool = False) -> list[str]:
    """Trains a model that was packed with its floats kept, and returns any notices.

    With quantization switched off, the model is its own teacher. What it learned is kept only if that brings it nearer
    to the teacher on inputs that it did not learn from.
    """
    assert steps.finetune is not None
    options, names, teacher = steps.finetune, packed_names(model), partial(disable_quantization, model)
    head = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None  # type: ignore[operator]
    heads = [] if head is None else packed_weights(head).values()
    # In eval mode, since dropout would be noise between the two models.
    with torch.inference_mode(False), calibrating(model), ExitStack() as undo:
        learned_from, held_out = _split(read_batches(model, inputs))
        before, vectors = _held_out_loss(model, held_out, nullcontext), Vectors(model)
        if not before:
            return []
        stride = 2 if any(options.serves(one.format) for one in heads) else 4
        loss = loss_for(model, teacher, learned_from, stride, keeps=options.steps > len(learned_from))
        students = {
            weight: StudentWeight(weight, is_nearest=steps.rounder is None, is_head=weight in heads)
            for weight in names
            if options.serves(weight.format) and weight.shape.numel()
        }
        undo.callback(_install, model, names, {})
        _install(model, names, students)
        quantizers = static_quantizers(model)
        for quantizer in quantizers:
            quantizer.learn()
            undo.callback(setattr, quantizer, "log_gain", None)
        gains = [one.log_gain for one in quantizers if one.log_gain is not None]
        matrices = [matrix for student in students.values() for matrix in student.matrices]
        with torch.enable_grad():
            is_finite = Descent(matrices, vectors, gains, options).run(loss, learned_from)
        after, values = math.nan, vectors.values(as_stored=True)
        if is_finite:
            _install(model, names, {weight: student.frozen() for weight, student in students.items()})
            after = _held_out_loss(model, held_out, partial(vectors.standing_in, values))
        if not after < before:
            return [
                f"finetune did not lower its loss on held-out inputs ({before:.3g} before, {after:.3g} after), and "
                "was undone. Try more calibration inputs, more steps or lower rates"
            ]
        undo.pop_all()
        for quantizer in quantizers:
            quantizer.settle()
        vectors.settle(values, keep_float=keep_float)
    return ["finetune was judged on its only input. Give it more"] if held_out is learned_from else []


def _install(
    model: nn.Module, names: Mapping[PackedWeight, list[str]], new: Mapping[PackedWeight, PackedWeight]
) -> None:
    """Puts each weight's entry of `new` in its place, or else the weight itself."""
    for weight, own in names.items():
        install(model, own, new.get(weight, weight), use_at(model, own[0]))


def _split(batches: list[Batch]) -> tuple[list[Batch], list[Batch]]:
    """The inputs to learn from, and a few from all parts of the data that are held out. A single one serves as both."""
    if len(batches) == 1:
        return batches, batches
    gap = len(batches) // min(max(len(batches) // 16, 1), _MOST_HELD_OUT)
    held = range(gap - 1, len(batches), gap)
    return [one for index, one in enumerate(batches) if index not in held], [batches[index] for index in held]


def _held_out_loss(model: nn.Module, batches: list[Batch], student: Mode) -> float:
    loss = OutputLoss(model, partial(disable_quantization, model))
    return sum(float(loss.terms(batch, 0, student)[0]) for batch in batches) / len(batches)
