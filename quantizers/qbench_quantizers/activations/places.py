"""Where quantizers sit in a model: puts one in, and lists those that are there."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

from torch import nn
from torch.jit import ScriptModule

from qbench_quantizers.activations.edges import EdgeQuantizer
from qbench_quantizers.activations.kv_cache import CacheQuantizer, cache_argument
from qbench_quantizers.activations.matmuls import MatmulQuantizer
from qbench_quantizers.activations.quantizer import ATTRIBUTE, BaseQuantizer, Quantizer
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.save_pretrained import mark_quantized
from qbench_quantizers.layers.discovery import mentions
from qbench_quantizers.modules import float_class, packed_weights

ACTIVATIONS, INPUT, OUTPUT, KV_CACHE, MATMULS = KINDS = ("activations", "input", "output", "kv_cache", "matmuls")

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


class QuantizerLocation(NamedTuple):
    name: str  # of a module; for ACTIVATIONS, of a packed parameter
    kind: str
    format: str
    lenient: bool = False

    def __str__(self) -> str:
        if self.kind == ACTIVATIONS:
            return f"{self.name.removesuffix('.weight')} (input)"
        return f"{self.name or 'the model'} ({self.kind})"


def placed(
    model: nn.Module, covers: Callable[[str], bool] = lambda _: True
) -> Iterator[tuple[QuantizerLocation, BaseQuantizer]]:
    """Each quantizer once, in the model's order. A shared one has the first of its names that `covers` accepts."""
    seen = set()
    for path, module in model.named_modules(remove_duplicate=False):
        weights = packed_weights(module).items()
        found = [(f"{path}.{name}".removeprefix("."), ACTIVATIONS, weight.activations) for name, weight in weights]
        found += [(path, kind, one) for kind, one in module.__dict__.get(ATTRIBUTE, {}).items()]
        for name, kind, one in found:
            if one is not None and one not in seen and covers(name):
                seen.add(one)
                yield QuantizerLocation(name, kind, one.format_name, one.lenient), one


def existing(model: nn.Module, place: QuantizerLocation) -> BaseQuantizer | None:
    """The quantizer that is already there. Raises if there can be none."""
    host = _host(model, place)
    found = host.activations if place.kind == ACTIVATIONS else host.__dict__.get(ATTRIBUTE, {}).get(place.kind)
    return cast("BaseQuantizer | None", found)


def make(place: QuantizerLocation) -> BaseQuantizer:
    kinds = {ACTIVATIONS: Quantizer, KV_CACHE: CacheQuantizer, MATMULS: MatmulQuantizer}
    made: BaseQuantizer = kinds.get(place.kind, EdgeQuantizer)(place.format, str(place), lenient=place.lenient)
    return made


def put(model: nn.Module, place: QuantizerLocation, quantizer: Any = None) -> Any:
    """Installs `quantizer`, or a new one, at a place that is free."""
    host = _host(model, place)
    quantizer = (make(_as_known(model, place)) if quantizer is None else quantizer).train(host.training)
    if place.kind == ACTIVATIONS:
        host.activations = quantizer
        return quantizer
    mark_quantized(host)
    _adopt(host, place.kind, quantizer)
    quantizer.hook_into(host, *([place.kind] if place.kind in (INPUT, OUTPUT) else []))
    host.__dict__[ATTRIBUTE] = {**host.__dict__.get(ATTRIBUTE, {}), place.kind: quantizer}
    return quantizer


def adopt_orphans(model: nn.Module) -> None:
    """Gives a container's quantizers a new parent, after the end layers that held them were replaced."""
    inside = set(model.modules())
    for place, quantizer in list(placed(model)):
        if quantizer not in inside:
            _adopt(model.get_submodule(place.name), place.kind, quantizer)


def is_called(module: nn.Module) -> bool:
    """Whether the module has a forward to put a quantizer on. A list of modules has none."""
    return type(module).forward is not nn.Module.forward or "forward" in module.__dict__


def _adopt(host: nn.Module, kind: str, quantizer: BaseQuantizer) -> None:
    home = _home(host, kind)
    name = {KV_CACHE: "kv_quantizer", MATMULS: "matmul_quantizer"}.get(kind, f"{kind}_quantizer")
    name = name if home is host else f"outer_{name}"
    while hasattr(home, name):
        name += "_"
    home.add_module(name, quantizer)


def _as_known(model: nn.Module, place: QuantizerLocation) -> QuantizerLocation:
    """The location to name in messages: for a tied weight, the head that has the input and not the embedding."""

    def is_embedding(module: nn.Module) -> bool:
        return issubclass(float_class(module), nn.Embedding)

    if place.kind != ACTIVATIONS or not is_embedding(model.get_submodule(place.name.rpartition(".")[0])):
        return place
    weight = _host(model, place)
    holders = ((path, one) for path, one in model.named_modules() if weight in packed_weights(one).values())
    return next((place._replace(name=f"{path}.weight") for path, one in holders if not is_embedding(one)), place)


def _host(model: nn.Module, place: QuantizerLocation) -> Any:
    path, _, attribute = place.name.rpartition(".") if place.kind == ACTIVATIONS else (place.name, "", "")
    try:
        module = model.get_submodule(path)
    except AttributeError:
        raise QbenchError(f"{place}: the model has no such module. Pass the model that this was made for.") from None
    if place.kind == ACTIVATIONS:
        if attribute not in packed_weights(module):
            raise QbenchError(f"{place}: this weight is not packed. Quantize the model with the same scheme first.")
        return packed_weights(module)[attribute]
    if isinstance(module, ScriptModule) or not is_called(module):
        raise QbenchError(f"{place}: a {type(module).__name__} has no Python forward. Choose the modules inside it.")
    if place.kind == KV_CACHE and cache_argument(module) is None:
        raise QbenchError(f"{place}: a {type(module).__name__} fills no KV cache. Choose an attention layer.")
    _home(module, place.kind, str(place))
    return module


def _home(module: nn.Module, kind: str, place: str = "") -> nn.Module:
    """The module that holds the quantizer as a child. A Sequential would run it as a layer, so an end layer does."""
    while isinstance(module, (nn.Sequential, *_LISTS)) or mentions(module, "children") or mentions(module, "_modules"):
        if not (children := [child for child in module.children() if not isinstance(child, BaseQuantizer)]):
            raise QbenchError(f"{place}: this {type(module).__name__} is empty. Attach the quantizer elsewhere.")
        module = children[-1 if kind == OUTPUT else 0]
    return module
