"""The method "finetune": a quantized model learns to give the float model's outputs on the calibration inputs."""

import math
import random
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.activations.switches import disable_quantization
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.methods.calibration import Batch, calibrating, read_batches, run_batch
from qbench_quantizers.methods.replay import tensors_in
from qbench_quantizers.simulated_weight import SimulatedWeight
from qbench_quantizers.training.freezing import freeze, thaw

# The loss is compared before and after training on this many inputs.
_PROBES = 4


def distil(model: nn.Module, inputs: Iterable[Any], *, steps: int, lr: float, scale_lr: float) -> list[str]:
    """Trains a model that was packed with its floats kept, and packs it again. Returns any notices.

    Only packed weights and scales learn, so the model with quantization switched off is still the teacher.
    """
    batches, known = read_batches(model, inputs), set(model.parameters())
    thaw(model, keep_float=True, grids_only=True)
    latents = [module.latent for module in model.modules() if isinstance(module, SimulatedWeight)]
    known.update(latents)
    scales = [parameter for parameter in model.parameters() if parameter not in known and parameter.requires_grad]
    with _training(model):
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


@contextmanager
def _training(model: nn.Module) -> Iterator[None]:
    """A context with gradients but in eval mode: dropout would be noise between the two models."""
    with calibrating(model), torch.inference_mode(False), torch.enable_grad():
        yield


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
    return torch.stack(
        [(_unpadded(own, batch) - _unpadded(target, batch)).square().mean() for own, target in pairs]
    ).sum()


def _unpadded(output: Tensor, batch: Batch) -> Tensor:
    if batch.mask is None or output.shape[:2] != batch.mask.shape:
        return output
    return output[batch.mask.to(output.device)]


def _floats(output: Any) -> list[Tensor]:
    return [one.float() for one in tensors_in(output) if one.is_floating_point() and one.numel()]
