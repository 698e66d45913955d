"""Fine-tuning under quantization: `simulate` makes a model's weights trainable, and `freeze` packs them."""

import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import nn

from qbench_quantizers.activations.quantizer import Quantizer
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import get_format, needs_importance
from qbench_quantizers.grids import grid_of
from qbench_quantizers.modules import PackedEmbedding, packed_weights
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import parse_scheme
from qbench_quantizers.quantize import plan_model, quantize
from qbench_quantizers.saving.contents import current_plan, install, packed_names, use_at
from qbench_quantizers.simulated_weight import SimulatedWeight


def simulate(
    model: nn.Module,
    scheme: str | Mapping[str, Any] | None = None,
    *,
    calibration: Iterable[Any] | None = None,
    keep_float: bool = False,
) -> Plan:
    """Quantizes the model in place as `quantize` does, but leaves its weights and scales trainable until `freeze`.

    Gradients pass straight through the rounding. Make the optimizer afterwards, as the parameters are new.
    With no scheme, the model is one that is already packed.
    """
    _check_model(model)
    if scheme is None:
        if calibration is not None:
            raise QbenchError("calibration: with no scheme, the data would go unused. Pass a scheme, or leave it out.")
        if not packed_names(model) and not _static_quantizers(model):
            raise QbenchError('scheme: the model has no packed weights to start from. Pass one, such as "int4".')
        if any(isinstance(weight, SimulatedWeight) for weight in packed_names(model)):
            raise QbenchError("model: it is simulated already. Train it, then call qbench.freeze(model).")
        plan = current_plan(model)
        _check_formats(plan, is_packed=True)
    else:
        parsed = parse_scheme(scheme)
        if parsed.runtime or parsed.outside or parsed.file:
            raise QbenchError("scheme: a runtime, a file or another library cannot be simulated. Name formats instead.")
        _check_formats(plan_model(model, parsed), is_packed=parsed.needs_calibration)
        plan = quantize(model, parsed, calibration=calibration, keep_float=True)
        for notice in plan.notices:
            warnings.warn(notice, stacklevel=2)
    thaw(model, keep_float=keep_float or scheme is None)
    return plan


def freeze(model: nn.Module) -> None:
    """Packs each simulated weight in place. It then decodes to exactly the values that it had."""
    _check_model(model)
    frozen: dict[PackedWeight, PackedWeight] = {}
    for weight, names in packed_names(model).items():
        if isinstance(weight, SimulatedWeight):
            try:
                frozen[weight] = weight.frozen()
            except QbenchError as error:
                raise QbenchError(f"{names[0]}: {error}") from None
    learners = [one for one in _static_quantizers(model) if one.log_gain is not None]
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
        for quantizer in _static_quantizers(model):
            quantizer.learn()


def _replace(model: nn.Module, change: Callable[[PackedWeight], PackedWeight]) -> None:
    for old, names in packed_names(model).items():
        install(model, names, change(old), use_at(model, names[0]))


def _static_quantizers(model: nn.Module) -> list[Quantizer]:
    return [module for module in model.modules() if isinstance(module, Quantizer) and module.static]


def _check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise QbenchError(f"model: expected a torch.nn.Module, not a {type(model).__name__}. Load the model first.")
    # The context would switch the old weight back on, and leave the one that replaces it off for good.
    if name := next((names[0] for weight, names in packed_names(model).items() if not weight.enabled), None):
        raise QbenchError(f"{name}: its quantization is switched off. Make this call outside disable_quantization.")


def _check_formats(plan: Plan, *, is_packed: bool) -> None:
    """A format with no grid is encoded again from the floats, which would lose what calibration or a file chose."""
    for entry in plan.entries:
        if entry.format and grid_of(entry.format) is None and (is_packed or needs_importance(get_format(entry.format))):
            raise QbenchError(
                f"{entry.name}: {entry.format} can be simulated only from float weights, and with no calibrated "
                "method. Pass the float model and such a scheme, or use an integer, FP8 or MX format."
            )
