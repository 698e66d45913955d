"""Quantization-aware training: makes packed weights trainable and packs them again, and the method "finetune"."""

import math
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.activations.attaching import disable_quantization
from qbench_quantizers.activations.quantizer import Quantizer
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.grids import grid_of
from qbench_quantizers.layers.parameters import check_model, install, packed_names, use_at
from qbench_quantizers.methods.calibration import Batch, calibrating, read_batches, run_batch
from qbench_quantizers.methods.stages import tensors_in
from qbench_quantizers.modules import PackedEmbedding, packed_weights
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.simulated_weight import SimulatedWeight

# The loss is compared before and after training on this many inputs.
_PROBES = 4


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


def thaw(model: nn.Module, *, keep_float: bool, grids_only: bool = False) -> None:
    """Makes every packed weight and static range trainable."""

    def simulated(weight: PackedWeight) -> PackedWeight:
        if grids_only and grid_of(weight.format) is None:
            return weight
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


def distil(model: nn.Module, inputs: Iterable[Any], *, steps: int, lr: float, scale_lr: float) -> list[str]:
    """Trains a model that was packed with its floats kept, and packs it again. Returns any notices.

    Only packed weights and scales learn, so the model with quantization switched off is still the teacher.
    """
    batches, known = read_batches(model, inputs), set(model.parameters())
    thaw(model, keep_float=True, grids_only=True)
    latents = [module.latent for module in model.modules() if isinstance(module, SimulatedWeight)]
    known.update(latents)
    scales = [parameter for parameter in model.parameters() if parameter not in known and parameter.requires_grad]
    # In eval mode, since dropout would be noise between the two models.
    with calibrating(model), torch.inference_mode(False), torch.enable_grad():
        before = _probe(model, batches)
        optimizer = torch.optim.Adam([{"params": latents, "lr": lr}, {"params": scales, "lr": scale_lr}])
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: (1 + math.cos(math.pi * step / steps)) / 2)
        for step, batch in zip(range(steps), _shuffled(batches), strict=False):
            loss = _loss(model, batch)
            if not loss.isfinite():
                raise QbenchError(f"method: the loss is {float(loss)} at step {step + 1}. Lower finetune's lr.")
            if loss.requires_grad:
                loss.backward(inputs=[*latents, *scales])
                optimizer.step()
                optimizer.zero_grad()
                schedule.step()
        after = _probe(model, batches)
    freeze(model)
    if after < before or not before:
        return []
    return [f"finetune did not lower its loss ({before:.3g} before, {after:.3g} after). Try another lr, or more steps"]


def _shuffled(batches: list[Batch]) -> Iterator[Batch]:
    order = random.Random(0)
    while batches:
        yield from order.sample(batches, len(batches))


@torch.no_grad()
def _probe(model: nn.Module, batches: list[Batch]) -> float:
    losses = [float(_loss(model, batch)) for batch in batches[:_PROBES]]
    return sum(losses) / max(len(losses), 1)


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    """The KL divergence of logits, or the squared error of any other output."""
    with torch.no_grad(), disable_quantization(model):
        wanted = run_batch(model, batch)
    got = run_batch(model, batch)
    logits = getattr(wanted, "logits", None)
    if torch.is_tensor(logits) and logits.shape[-1] > 1:
        target, own = (_unpadded(one.logits, batch).float().log_softmax(-1) for one in (wanted, got))
        return torch.where(target.isneginf(), 0, target.exp() * (target - own)).sum(-1).mean()
    pairs = list(zip(_floats(got), _floats(wanted), strict=True))
    if not pairs:
        raise QbenchError("method: finetune needs a model that returns float tensors. Remove it, or use simulate.")
    errors = [(_unpadded(own, batch) - _unpadded(target, batch)).square().mean() for own, target in pairs]
    return torch.stack(errors).sum()


def _unpadded(output: Tensor, batch: Batch) -> Tensor:
    if batch.mask is None or output.shape[:2] != batch.mask.shape:
        return output
    return output[batch.mask.to(output.device)]


def _floats(output: Any) -> list[Tensor]:
    return [one.float() for one in tensors_in(output) if one.is_floating_point() and one.numel()]
