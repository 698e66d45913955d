"""Reads the activation quantizers of a plan or a model, and refuses those that no export has a place for."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from torch import nn

from qbench_quantizers.activations.formats import activation_format
from qbench_quantizers.activations.places import ACTIVATIONS, INPUT, KV_CACHE, placed
from qbench_quantizers.activations.rounding import Scales
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.plan import PlanEntry, PlannedQuantizer

# By the module, and then "input", "k" or "v".
Ranges = dict[tuple[str, str], Scales]

_SIDES = {"": "input", "keys": "k", "values": "v"}


def sort_quantizers(
    skeleton: nn.Module, entries: Iterable[PlanEntry], quantizers: Iterable[PlannedQuantizer]
) -> tuple[tuple[PlanEntry, ...], dict[str, str]]:
    """An entry for each name of each parameter, with the format of its input; and that of each layer's KV cache."""
    by_name = {name: replace(one, name=name, aliases=()) for one in entries for name in (one.name, *one.aliases)}
    modules, caches = dict(skeleton.named_modules()), {}
    for module, kind, format in quantizers:
        weight = by_name.get(f"{module}.weight") if isinstance(modules.get(module), nn.Linear) else None
        if kind == KV_CACHE:
            caches[module] = format
        elif kind == INPUT and weight and not weight.activations and not _has_own_axis(format):
            by_name[weight.name] = replace(weight, activations=format)
        else:
            raise QbenchError(
                f"{module or 'the model'} ({kind}): an export quantizes only the inputs of Linear layers, once each, "
                "and the KV cache. Export without this quantizer."
            )
    return tuple(by_name.values()), caches


def _has_own_axis(format: str) -> bool:
    return "axis=" in format and activation_format(format).axis != -1


def quantizers_of(model: nn.Module) -> Iterator[PlannedQuantizer]:
    """Apart from those that packed weights hold."""
    for place, quantizing in placed(model):
        if not quantizing.calibrated:
            raise QbenchError(f"{place}: its static quantizer has no range. Run the model under estimate_ranges first.")
        if place.kind != ACTIVATIONS:
            yield PlannedQuantizer(place.name, place.kind, place.format)


def ranges_of(model: nn.Module) -> Ranges:
    return {
        (place.name, _SIDES[name]): part.scales()
        for place, quantizing in placed(model)
        for name, part in quantizing.parts().items()
        if place.kind in (INPUT, KV_CACHE) and part.static
    }
