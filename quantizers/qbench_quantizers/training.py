"""Quantization-aware training: makes packed weights trainable and packs them again, and the method "finetune"."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from qbench_quantizers.activations.attaching import disable_quantization
from qbench_quantizers.activations.quantizer import Quantizer
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.layers.parameters import check_model, install, packed_names, use_at
from qbench_quantizers.methods.calibration import Batch, calibrating, read_batches, run_batch
from qbench_quantizers.methods.distilling.descent import Descent
from qbench_quantizers.methods.distilling.losses import Mode, distance, loss_for
from qbench_quantizers.methods.distilling.student import Codes, StudentWeight
from qbench_quantizers.methods.distilling.vectors import Vectors
from qbench_quantizers.modules import PackedEmbedding, packed_weights
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.planning.methods import Steps
from qbench_quantizers.simulated_weight import SimulatedWeight

_MOST_HELD_OUT = 4

_Weights = Mapping[PackedWeight, PackedWeight]
_Gains = Mapping[Quantizer, nn.Parameter]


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
    names, quantizers = packed_names(model), static_quantizers(model)
    # In eval mode, since dropout would be noise between the two models.
    with torch.inference_mode(False), calibrating(model):
        learned_from, held_out = _split(read_batches(model, inputs))
        vectors = Vectors(model)
        weights, gains = _train(model, learned_from, steps, vectors)
        values = vectors.values(as_stored=True)

        @contextmanager
        def as_learned() -> Iterator[None]:
            with _installed(model, weights, gains), vectors.standing_in(values):
                yield

        before, after = _held_out_losses(model, held_out, [nullcontext, as_learned]) if weights else (math.nan,) * 2
        if not after < before:
            found = f"{before:.3g} before, {after:.3g} after" if weights else "it became NaN or Inf"
            remedy = "Try more calibration inputs, more steps or lower rates"
            notice = f"finetune did not lower its loss on held-out inputs ({found}), and was undone. {remedy}"
            return [notice] if before else []
        for old, new in weights.items():
            install(model, names[old], new, use_at(model, names[old][0]))
        for quantizer in quantizers:
            quantizer.log_gain = gains[quantizer]
            quantizer.settle()
        vectors.settle(values, keep_float=keep_float)
    return ["finetune was judged on its only calibration input. Give it several"] if held_out is learned_from else []


def _train(model: Any, batches: list[Batch], steps: Steps, vectors: Vectors) -> tuple[_Weights, _Gains]:
    """What the weights and static ranges have become, or nothing if it failed. The model itself is left as it was."""
    options, head = steps.finetune, model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    assert options is not None
    heads = [] if head is None else list(packed_weights(head).values())
    stride = 2 if any(options.serves(one.format) for one in heads) else 4
    loss = loss_for(model, partial(disable_quantization, model), batches, stride, keeps=options.steps > len(batches))
    # A rounder's codes cancel each other's errors. Moving one costs more than a few hundred steps' gradients can gain.
    codes = Codes.FROM_FLOATS if steps.rounder is None else Codes.FROM_LEVELS if options.lr else Codes.FIXED
    students = {
        weight: StudentWeight(weight, codes, is_head=weight in heads)
        for weight in packed_names(model)
        if options.serves(weight.format) and weight.shape.numel()
    }
    gains = {one: nn.Parameter(one.low.new_zeros((), dtype=torch.float32)) for one in static_quantizers(model)}
    matrices = [matrix for student in students.values() for matrix in student.matrices]
    with _installed(model, students, gains), torch.enable_grad():
        if not Descent(matrices, vectors, list(gains.values()), options).run(loss, batches):
            return {}, {}
    return {weight: student.frozen() for weight, student in students.items()}, gains


@contextmanager
def _installed(model: nn.Module, weights: _Weights, gains: _Gains) -> Iterator[None]:
    """A context in which each weight gives way to its entry, and each static range has its gain."""
    names = packed_names(model)
    with ExitStack() as undo:
        for old, new in weights.items():
            use = use_at(model, names[old][0])
            undo.callback(install, model, names[old], old, use)
            install(model, names[old], new, use)
        for quantizer, gain in gains.items():
            undo.callback(setattr, quantizer, "log_gain", None)
            quantizer.log_gain = gain
        yield


def _split(batches: list[Batch]) -> tuple[list[Batch], list[Batch]]:
    """The inputs to learn from, and a few from all parts of the data that are held out. A single one serves as both."""
    if len(batches) == 1:
        return batches, batches
    gap = len(batches) // min(max(len(batches) // 16, 1), _MOST_HELD_OUT)
    held = range(gap - 1, len(batches), gap)[:_MOST_HELD_OUT]
    return [one for index, one in enumerate(batches) if index not in held], [batches[index] for index in held]


def _held_out_losses(model: nn.Module, batches: list[Batch], modes: Sequence[Mode]) -> list[float]:
    """The mean distance to the teacher in each mode, as the packed weights' own kernels give it."""
    totals = [0.0] * len(modes)
    for batch in batches:
        with disable_quantization(model):
            wanted = run_batch(model, batch)
        for index, mode in enumerate(modes):
            with mode():
                totals[index] += float(distance(run_batch(model, batch), wanted, batch)) / len(batches)
    return totals
