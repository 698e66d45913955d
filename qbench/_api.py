"""`qbench.quantize`, with only its public arguments."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from qbench_kernels.errors import QbenchError
from qbench_quantizers import model as packing
from qbench_quantizers.plan import Plan
from qbench_quantizers.scheme import parse_scheme


def quantize(
    model: nn.Module,
    scheme: str | Mapping[str, Any],
    *,
    calibration: Iterable[Any] | None = None,
    keep_float: bool = False,
) -> Plan:
    """Packs the model's weights in place, and returns what was done to each parameter.

    `scheme` is a name such as "int8" or "q4_k_m", or a dict with the keys of a suite's `[scheme.*]` table.
    `calibration` is for a scheme with a `method`: each item is a tensor, a tuple of arguments or a dict of them.
    `keep_float` keeps the float weights too, for `disable_quantization`.
    """
    parsed = parse_scheme(scheme)
    if parsed.runtime:
        raise QbenchError(f"runtime: a torch model cannot run in {parsed.runtime}. Remove runtime, or use a suite.")
    plan = packing.quantize(model, parsed, calibration=calibration, keep_float=keep_float)
    for notice in plan.notices:
        warnings.warn(notice, stacklevel=2)
    return plan
