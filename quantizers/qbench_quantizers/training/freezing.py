"""Turns a model's packed weights into trainable ones (`thaw`), and back (`freeze`)."""

from collections.abc import Callable

import torch
from torch import nn

from qbench_quantizers.activations.quantizer import Quantizer
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.grids import grid_of
from qbench_quantizers.layers.parameters import check_model, install, packed_names, use_at
from qbench_quantizers.modules import PackedEmbedding, packed_weights
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.simulated_weight import SimulatedWeight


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
