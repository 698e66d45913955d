"""`qbench gguf info`."""

import json
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from qbench.cli.output import aligned, print_lines
from qbench.report import text
from qbench_quantizers.gguf.container.header import GgufFile, open_file, open_model
from qbench_quantizers.gguf.container.tensors import TensorInfo, ggml_name
from qbench_quantizers.gguf.container.values import Value

_SHOWN_ITEMS, _SHOWN_CHARACTERS = 6, 100


def show_info(path: Path, *, as_json: bool) -> None:
    model = open_file(path)
    # Any shard but the first is listed alone.
    if "split.count" in model.metadata and model.metadata.get("split.no") == 0:
        model = open_model(path)
    if as_json:
        print(json.dumps(_as_json(model), allow_nan=False))
    else:
        print_lines(_as_lines(model))


def shape_text(tensor: TensorInfo) -> str:
    """Returns the shape in GGML's order, as llama.cpp prints it: a row's width comes first."""
    return " x ".join(map(str, reversed(tensor.shape)))


def bits_per_weight(tensors: Sequence[TensorInfo]) -> float | None:
    weights = sum(tensor.numel for tensor in tensors)
    return 8 * sum(tensor.nbytes for tensor in tensors) / weights if weights else None


def size_text(tensors: Sequence[TensorInfo]) -> str:
    size, bits = text.size(sum(tensor.nbytes for tensor in tensors)), bits_per_weight(tensors)
    return size if bits is None else f"{size}, {bits:.2f} bits per weight"


def type_totals(tensors: Sequence[TensorInfo]) -> Iterator[str]:
    by_type = defaultdict(list)
    for tensor in tensors:
        by_type[tensor.type].append(tensor)
    rows = [("type", "tensors", "weights", "size")]
    for type, group in sorted(by_type.items(), key=lambda item: -sum(tensor.nbytes for tensor in item[1])):
        weights, size = sum(tensor.numel for tensor in group), sum(tensor.nbytes for tensor in group)
        rows.append((ggml_name(type), str(len(group)), f"{weights:,}", text.size(size)))
    return aligned(rows, right=(1, 2, 3))


def _as_lines(model: GgufFile) -> Iterator[str]:
    tensors = list(model.tensors.values())
    shards = f", in {len(model.paths)} shards" if len(model.paths) > 1 else ""
    yield f"{model.path}: GGUF version {model.version}{shards}"
    yield ""
    keys = [(key, _type_text(value), _value_text(value)) for key, value in model.metadata.raw.items()]
    yield from aligned([("key", "type", "value"), *keys])
    if tensors:
        yield ""
        rows = [(one.name, ggml_name(one.type), shape_text(one), text.size(one.nbytes)) for one in tensors]
        yield from aligned([("tensor", "type", "shape", "size"), *rows], right=(3,))
        yield ""
        yield from type_totals(tensors)
    yield ""
    weights = text.counted(sum(tensor.numel for tensor in tensors), "weight")
    yield f"{text.counted(len(tensors), 'tensor')}, {weights}, {size_text(tensors)}"


def _type_text(value: Value) -> str:
    return f"{value.item_type}[{value.count}]" if value.type == "array" else value.type


def _value_text(value: Value) -> str:
    def show(item: Any) -> str:
        if isinstance(item, str):
            return json.dumps(item[:_SHOWN_CHARACTERS], ensure_ascii=False) + "..." * (len(item) > _SHOWN_CHARACTERS)
        return f"{item:.7g}" if value.item_type == "float32" else str(item).lower()

    if value.type != "array":
        return show(value.decode())
    return f"[{', '.join([*map(show, value.decode(_SHOWN_ITEMS)), *['...'] * (value.count > _SHOWN_ITEMS)])}]"


def _as_json(model: GgufFile) -> dict[str, Any]:
    tensors = list(model.tensors.values())
    return {
        "files": [_json_value(str(path)) for path in model.paths],
        "version": model.version,
        "parameters": sum(tensor.numel for tensor in tensors),
        "tensor_bytes": sum(tensor.nbytes for tensor in tensors),
        "bits_per_weight": bits_per_weight(tensors),
        "metadata": {_json_value(key): _json_value(value) for key, value in model.metadata.items()},
        "metadata_types": {_json_value(key): _type_text(value) for key, value in model.metadata.raw.items()},
        "tensors": [
            {
                "name": _json_value(tensor.name),
                "type": ggml_name(tensor.type),
                "shape": tensor.shape[::-1],
                "bytes": tensor.nbytes,
                "file": tensor.shard,
                "offset": tensor.offset,
            }
            for tensor in tensors
        ],
    }


def _json_value(value: Any) -> Any:
    """Returns the value without NaN, and without the lone surrogates that stand for bytes outside UTF-8."""
    if isinstance(value, list):
        return [_json_value(item) for item in value]
    if isinstance(value, str):
        return value.encode(errors="surrogateescape").decode(errors="backslashreplace")
    return None if isinstance(value, float) and not math.isfinite(value) else value
