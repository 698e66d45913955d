"""Where quantizers sit in a model: puts one in, lists them, and saves and restores them as JSON and tensors."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn
from torch.jit import ScriptModule

from qbench_quantizers.activations.edges import EdgeQuantizer
from qbench_quantizers.activations.formats import UPSTREAM, activation_format
from qbench_quantizers.activations.kv_cache import CacheQuantizer, cache_argument
from qbench_quantizers.activations.matmuls import MatmulQuantizer
from qbench_quantizers.activations.quantizer import ATTRIBUTE, ENDS, BaseQuantizer, Quantizer
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.compat.save_pretrained import mark_quantized
from qbench_quantizers.layers.discovery import mentions
from qbench_quantizers.modules import float_class, packed_weights

ACTIVATIONS, INPUT, OUTPUT, KV_CACHE, MATMULS = KINDS = ("activations", "input", "output", "kv_cache", "matmuls")

_LISTS = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)
Described = Sequence[Mapping[str, Any]]
_Ranges = dict[str, tuple[Tensor, Tensor]]  # by the name of a part

_OPERAND = re.compile(r"\d[a-z0-9_]+")
_DAMAGED = "The saved state is damaged: save it again."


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


def is_quantizer(module: nn.Module) -> bool:
    return isinstance(module, BaseQuantizer)


def describe_activations(model: nn.Module) -> tuple[list[dict[str, Any]], dict[str, Tensor]]:
    """A record for each quantizer, and the calibrated ranges, under keys such as "attn:kv_cache:keys.low"."""
    records = []
    tensors: dict[str, Tensor] = {}
    for place, quantizer in placed(model):
        record = {"at": place.name, "kind": place.kind, "format": place.format}
        records.append(record | ({"strict": False} if place.lenient else {}))
        for name, part in quantizer.parts().items():
            if part.static and part.calibrated:
                ends = zip(ENDS, part.range(), strict=True)
                tensors |= {f"{_prefix(place)}{name}.{end}": value.detach().clone() for end, value in ends}
    return records, tensors


def restore_activations(model: nn.Module, described: Described, tensors: Mapping[str, Tensor]) -> None:
    """Puts in the quantizers that the model lacks, and sets the ranges. Its weights must be in place."""
    saved = _read(described, tensors)
    there = {place: existing(model, place) for place in saved}
    for place, quantizer in there.items():
        if quantizer is not None and quantizer.format_name != place.format:
            raise QbenchError(f"{place}: the model has {quantizer.format_name} here, not {place.format}.")
    for place, quantizer in there.items():
        _set(put(model, place) if quantizer is None else quantizer, saved[place])


def load_ranges(model: nn.Module, described: Described, tensors: Mapping[str, Tensor]) -> None:
    """Sets the ranges of a model that has the same quantizers. If anything does not fit, nothing changes."""
    saved = {place[:3]: (place, ranges) for place, ranges in _read(described, tensors).items()}
    there = {place[:3]: (place, quantizer) for place, quantizer in placed(model)}
    remedy = "Give the model the same scheme and attached quantizers as the one that was calibrated."
    for key, (place, _) in saved.items():
        if key not in there:
            raise QbenchError(f"{place}: the model has no {place.format} quantizer here. {remedy}")
    for key, (place, quantizer) in there.items():
        if key not in saved and quantizer.static:
            raise QbenchError(f"{place}: no range was saved for this quantizer. {remedy}")
    for key, (_, ranges) in saved.items():
        _set(there[key][1], ranges)


def quantizer_paths(model: nn.Module) -> dict[str, str]:
    """The code that runs for each kind and format of quantizer, apart from those of packed weights."""
    paths = {KV_CACHE: "packed bytes, decoded in torch"}
    return {
        f"{place.kind} {place.format}": paths.get(place.kind, "rounding in torch + float ops")
        for place, _ in placed(model)
        if place.kind != ACTIVATIONS and place.format != UPSTREAM
    }


def _prefix(place: QuantizerLocation) -> str:
    return f"{place.name}:{place.kind}:"


def _read(described: Described, tensors: Mapping[str, Tensor]) -> dict[QuantizerLocation, _Ranges]:
    places = [_place(index, record) for index, record in enumerate(described)]
    by_prefix = {_prefix(place): place for place in places}
    if len(by_prefix) < len(places):
        raise QbenchError(f"quantizers: two are at the same place. {_DAMAGED}")
    saved: dict[QuantizerLocation, _Ranges] = {place: {} for place in places}
    for stem in sorted({key.rpartition(".")[0] for key in tensors}):
        head, colon, name = stem.rpartition(":")
        place = by_prefix.get(head + colon)
        if place is None or not _has_part(make(place), name):
            raise QbenchError(f'quantizers: the range "{stem}" belongs to no static quantizer. {_DAMAGED}')
        low, high = (tensors.get(f"{stem}.{end}") for end in ENDS)
        if low is None or high is None or not _is_range(low, high, place):
            raise QbenchError(f"{place}: its range is not two finite float32 vectors, with low <= high. {_DAMAGED}")
        saved[place][name] = low, high
    return saved


def _place(index: int, record: Mapping[str, Any]) -> QuantizerLocation:
    name, kind, format, strict = (*map(record.get, ("at", "kind", "format")), record.get("strict", True))
    known = record.keys() <= {"at", "kind", "format", "strict"}
    if not (known and isinstance(name, str) and kind in KINDS and isinstance(strict, bool)):
        raise QbenchError(f"quantizers[{index}]: this is not a quantizer that this qbench knows. {_DAMAGED}")
    with at(f"quantizers[{index}].format"):
        format = format if format == UPSTREAM and kind in (ACTIVATIONS, INPUT) else activation_format(format).name
    return QuantizerLocation(name, str(kind), str(format), not strict)


def _has_part(quantizer: BaseQuantizer, name: str) -> bool:
    known = _OPERAND.fullmatch(name) if isinstance(quantizer, MatmulQuantizer) else name in quantizer.parts()
    return quantizer.static and bool(known)


def _is_range(low: Tensor, high: Tensor, place: QuantizerLocation) -> bool:
    if not all(end.dtype == torch.float32 and end.ndim == 1 and end.shape == low.shape for end in (low, high)):
        return False
    fits = len(low) == 1 if activation_format(place.format).tile.cols is None else len(low) > 0
    return fits and bool((low.isfinite() & high.isfinite() & (low <= high)).all())


def _set(quantizer: BaseQuantizer, ranges: _Ranges) -> None:
    for name, (low, high) in ranges.items():
        part = quantizer.operand(name) if isinstance(quantizer, MatmulQuantizer) else quantizer.parts()[name]
        part.set_range(low, high)
