"""A model's activation quantizers as plain JSON and tensors, and back."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.activations.formats import UPSTREAM, activation_format
from qbench_quantizers.activations.matmuls import MatmulQuantizer
from qbench_quantizers.activations.places import (
    ACTIVATIONS,
    INPUT,
    KINDS,
    KV_CACHE,
    QuantizerLocation,
    existing,
    make,
    placed,
    put,
)
from qbench_quantizers.activations.quantizer import ENDS, BaseQuantizer, Quantizer
from qbench_quantizers.common.errors import QbenchError, at

Described = Sequence[Mapping[str, Any]]
_Ranges = dict[str, tuple[Tensor, Tensor]]  # by the name of a part

_OPERAND = re.compile(r"\d[a-z0-9_]+")
_DAMAGED = "The saved state is damaged: save it again."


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
        part: Quantizer
        part = quantizer.operand(name) if isinstance(quantizer, MatmulQuantizer) else quantizer.parts()[name]
        part.set_range(low, high)
