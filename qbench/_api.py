"""`qbench.quantize`, with only its public arguments."""

from collections.abc import Mapping
from typing import Any

from torch import nn

from qbench_quantizers import model as packing
from qbench_quantizers.plan import Plan


def quantize(model: nn.Module, scheme: str | Mapping[str, Any]) -> Plan:
    """Packs the model's weights in place, and returns what was done to each parameter.

    `scheme` is a name such as "int8" or "q4_k_m", or a dict with the keys of a suite's `[scheme.*]` table.
    """
    return packing.quantize(model, scheme)
