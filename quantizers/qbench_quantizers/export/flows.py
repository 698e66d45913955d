"""Reads a model's activation quantizers, and refuses those that no export has a place for."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from qbench_quantizers.activations.formats import UPSTREAM
from qbench_quantizers.errors import QbenchError
from qbench_quantizers.packed_weight import PackedWeight

Range = tuple[Tensor, Tensor | None]  # a static scale, and its zero point

NO_PLACE = "an export quantizes only the inputs of weights and the KV cache"


@dataclass
class Flows:
    inputs: dict[str, str] = field(default_factory=dict)  # by weight, the format of the input that it multiplies
    input_ranges: dict[str, Range] = field(default_factory=dict)
    kv_cache: str | None = None
    cached: frozenset[str] = frozenset()
    cache_ranges: dict[tuple[str, str], Range] = field(default_factory=dict)
    modules: set[nn.Module] = field(default_factory=set)  # that the model has gained for all this


def read_flows(model: nn.Module, packed: Mapping[str, PackedWeight]) -> Flows:
    flows = Flows()
    for name, weight in packed.items():
        if (quantizer := weight.activations) is not None:
            flows.inputs[name] = quantizer.format.name if quantizer.format else UPSTREAM
            if found := _range_of(name, quantizer):
                flows.input_ranges[name] = found
    return flows


def _range_of(place: str, quantizer: Any) -> Range | None:
    if not quantizer.enabled:
        raise QbenchError(f"{place}: its quantizer is switched off. Export outside disable_quantization.")
    if quantizer.format is None or not quantizer.format.static:
        return None
    if not quantizer.calibrated:
        raise QbenchError(f"{place}: its static quantizer has no range. Run the model under estimate_ranges first.")
    scale, zero = quantizer.scales()
    return scale, zero
