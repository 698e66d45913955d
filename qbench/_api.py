"""`qbench.quantize`, with only its public arguments."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from qbench_kernels.errors import QbenchError
from qbench_quantizers import model as packing
from qbench_quantizers.plan import Plan


def quantize(model: nn.Module, scheme: str | Mapping[str, Any], *, calibration: Iterable[Any] | None = None) -> Plan:
    """Packs the model's weights in place, and returns what was done to each parameter.

    `scheme` is a name such as "int8" or "q4_k_m", or a dict with the keys of a suite's `[scheme.*]` table.
    """
    if calibration is not None:
        raise QbenchError("calibration: every scheme rounds to nearest, so the data would go unused. Leave it out.")
    plan = packing.quantize(model, scheme)
    for notice in plan.notices:
        warnings.warn(notice, stacklevel=2)
    return plan
