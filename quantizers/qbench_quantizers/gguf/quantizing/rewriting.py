"""The names and the metadata of a quantized file, from those of its source."""

import re
from collections.abc import Collection, Iterable, Mapping

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.file_types import COPY, FILE_TYPES, QUANTIZATION_VERSION, guess_file_type
from qbench_quantizers.gguf.container.header import GgufFile
from qbench_quantizers.gguf.container.importance import Imatrix
from qbench_quantizers.gguf.container.values import Value
from qbench_quantizers.gguf.quantizing.request import Request, stored_value
from qbench_quantizers.planning.mixes import ModelFacts, tensor_order

_SPLIT_KEYS = {"split.no": "uint16", "split.count": "uint16", "split.tensors.count": "int32"}
_RECORDED_BYTES = 127  # llama-quantize keeps no more of the imatrix's path and data set
_LAYER = re.compile(r"(?<=blk\.)[0-9]+(?=\.)")
# Hybrid models give these as a list with one item for each layer.
_PER_LAYER_KEYS = (
    "feed_forward_length",
    "attention.head_count",
    "attention.head_count_kv",
    "attention.sliding_window_pattern",
)


def model_facts(model: GgufFile, request: Request, *, has_importance: bool) -> ModelFacts:
    """Read what the mixes depend on. The first --override-kv of a key wins over the file, if its type is right."""
    given = dict(reversed(request.metadata))

    def lacks(key: str, type: str) -> QbenchError:
        return QbenchError(
            f"{model.path}: {key} is missing or damaged, so this is not a model that llama.cpp can load. "
            f"Convert it again, or add --override-kv {key}={type}:VALUE."
        )

    stored = model.metadata.raw.get("general.architecture")
    architecture = given.get("general.architecture")
    if not isinstance(architecture, str):
        if stored is None or stored.type != "string":
            raise lacks("general.architecture", "str")
        architecture = str(stored.decode())

    def count(name: str, default: int | None = None) -> int:
        key = f"{architecture}.{name}"
        value = model.metadata.raw.get(key)
        if type(given.get(key)) is int:
            return abs(int(given[key]))
        if value is None and default is not None:
            return default
        if value is None or "int" not in value.item_type or not value.count:
            raise lacks(key, "int")
        return int(value.decode(limit=1)[0] if value.type == "array" else value.decode())

    if architecture == "clip":
        raise QbenchError(
            f"{model.path}: this is a multimodal projector, for which there are no mixes. Use it as it is."
        )
    heads = count("attention.head_count", 0)
    kv_heads, experts = count("attention.head_count_kv", heads), count("expert_count", 0)
    return ModelFacts(architecture, count("block_count"), heads, kv_heads, experts, has_importance)


def layers_in(names: Iterable[str]) -> set[int]:
    return {int(found[0]) for name in names if (found := _LAYER.search(name))}


def names_after_pruning(names: Collection[str], pruned: Collection[int]) -> dict[str, str]:
    """Each remaining tensor's new name. From the first pruned layer on, the numbers close up."""
    if not pruned:
        return {name: name for name in names}
    numbers: dict[int, int] = {}
    last = -1
    for layer in sorted(layers_in(names).difference(pruned)):
        numbers[layer] = last = layer if layer < min(pruned) else last + 1
    return {
        name: _LAYER.sub(lambda found: str(numbers[int(found[0])]), name, count=1)
        for name in names
        if layers_in([name]).isdisjoint(pruned)
    }


def output_metadata(
    model: GgufFile, request: Request, facts: ModelFacts, imatrix: Imatrix | None, names: Iterable[str]
) -> dict[str, Value]:
    """Return the source's metadata with the keys that llama-quantize sets, which it moves to the end."""
    metadata = {key: value for key, value in model.metadata.raw.items() if key not in _SPLIT_KEYS}
    changes = [
        ("general.quantization_version", Value.of(QUANTIZATION_VERSION)),
        ("general.file_type", _file_type(model, request)),
        *((key, stored_value(value)) for key, value in request.metadata),
        *(_imatrix_keys(imatrix, str(request.imatrix)).items() if imatrix else ()),
    ]
    if request.prune_layers:
        changes.append((f"{facts.architecture}.block_count", Value.of(max(layers_in(names), default=-1) + 1)))
        for key in (f"{facts.architecture}.{name}" for name in _PER_LAYER_KEYS):
            if (value := metadata.get(key)) and value.type == "array" and value.count == facts.layers:
                metadata[key] = _without_items(value, request.prune_layers)
    for key, value in changes:
        metadata.pop(key, None)
        metadata[key] = value
    alignment = metadata.get("general.alignment")
    if alignment and (alignment.type != "uint32" or alignment.decode().bit_count() != 1):
        raise QbenchError("--override-kv: general.alignment must be a power of two. Give one, as in int:32.")
    return metadata


def shard_metadata(whole: Mapping[str, Value], index: int, count: int, tensors: int) -> dict[str, Value]:
    """Return one shard's metadata. The first has all the keys, and the others only their number."""
    if count == 1:
        return dict(whole)
    place = {
        key: Value.of(n, type) for (key, type), n in zip(_SPLIT_KEYS.items(), (index, count, tensors), strict=True)
    }
    return {key: value for key, value in whole.items() if index == 0 and key not in place} | place


def _file_type(model: GgufFile, request: Request) -> Value:
    if request.mix != COPY:
        return Value.of(FILE_TYPES[request.mix])
    stated = model.metadata.raw.get("general.file_type")
    if stated and stated.type == "uint32":
        return stated
    return Value.of(guess_file_type(model.tensors[name] for name in sorted(model.tensors, key=tensor_order)))


def _imatrix_keys(imatrix: Imatrix, typed_path: str) -> dict[str, Value]:
    def cut(text: str) -> bytes:
        return text.encode(errors="surrogateescape").partition(b"\0")[0][:_RECORDED_BYTES]

    values = {
        "file": cut(typed_path),
        "dataset": None if imatrix.dataset is None else cut(imatrix.dataset),
        "entries_count": len(imatrix.entries),
        "chunks_count": imatrix.chunks or None,
    }
    return {f"quantize.imatrix.{key}": Value.of(value) for key, value in values.items() if value is not None}


def _without_items(value: Value, pruned: Collection[int]) -> Value:
    return Value.of([item for layer, item in enumerate(value.decode()) if layer not in pruned], value.item_type)
