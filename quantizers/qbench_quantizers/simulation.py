"""`qbench.simulate`: quantizes a model for quantization-aware training."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.formats import get_format, needs_importance
from qbench_quantizers.grids import grid_of
from qbench_quantizers.layers.parameters import packed_names
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import parse_scheme
from qbench_quantizers.saving.contents import current_plan
from qbench_quantizers.simulated_weight import SimulatedWeight
from qbench_quantizers.training import check_enabled, static_quantizers, thaw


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
    check_enabled(model)
    if scheme is None:
        if calibration is not None:
            raise QbenchError("calibration: with no scheme, the data would go unused. Pass a scheme, or leave it out.")
        if not packed_names(model) and not static_quantizers(model):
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


def _check_formats(plan: Plan, *, is_packed: bool) -> None:
    """Refuses a format with no grid if encoding it again would lose what calibration or a file chose."""
    for entry in plan.entries:
        if entry.format and grid_of(entry.format) is None and (is_packed or needs_importance(get_format(entry.format))):
            raise QbenchError(
                f"{entry.name}: {entry.format} can be simulated only from float weights, and with no calibrated "
                "method. Pass the float model and such a scheme, or use an integer, FP8 or MX format."
            )
