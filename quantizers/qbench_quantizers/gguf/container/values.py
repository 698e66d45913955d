"""Metadata values, kept as the bytes that a file holds. A vocabulary is decoded only when someone asks for it."""

import struct
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

# In the order of their numbers in a file.
VALUE_TYPES = (
    *("uint8", "int8", "uint16", "int16", "uint32", "int32", "float32"),
    *("bool", "string", "array", "uint64", "int64", "float64"),
)
STRUCT_CODES = {name: code for name, code in zip(VALUE_TYPES, "BbHhIif?--Qqd", strict=True) if code != "-"}
LENGTH = struct.Struct("<Q")
ARRAY_HEAD = struct.Struct("<IQ")  # the items' type, and their count

_USUAL_TYPES = {bool: "bool", int: "uint32", float: "float32", str: "string", bytes: "string"}


def pack_string(text: str | bytes) -> bytes:
    raw = text if isinstance(text, bytes) else text.encode(errors="surrogateescape")
    return LENGTH.pack(len(raw)) + raw


def unpack_text(raw: bytes | bytearray | memoryview) -> str:
    """Decode UTF-8. Invalid bytes, which vocabularies do hold, come back unchanged from `pack_string`."""
    return str(raw, "utf-8", "surrogateescape")


@dataclass(frozen=True, slots=True)
class Value:
    """One metadata value, still encoded."""

    type: str  # one of VALUE_TYPES
    raw: bytes | memoryview  # all that follows the type's number

    @classmethod
    def of(cls, value: Any, type: str | None = None) -> "Value":
        """Encode a number, a text, or a list of either. `type` is that of the value, or of a list's items.

        Without it an int is uint32, but int32 in a list, and a float is float32: what llama.cpp expects of most keys.
        """
        if isinstance(value, Value):
            return value
        if not isinstance(value, list | tuple):
            type = type or _USUAL_TYPES[value.__class__]
            return cls(type, _pack_items([value], type))
        type = type or (_USUAL_TYPES[value[0].__class__].removeprefix("u") if value else "string")
        return cls("array", ARRAY_HEAD.pack(VALUE_TYPES.index(type), len(value)) + _pack_items(value, type))

    @property
    def item_type(self) -> str:
        return VALUE_TYPES[ARRAY_HEAD.unpack_from(self.raw)[0]] if self.type == "array" else self.type

    @property
    def count(self) -> int:
        return int(ARRAY_HEAD.unpack_from(self.raw)[1]) if self.type == "array" else 1

    def decode(self, limit: int | None = None) -> Any:
        """Return a Python number, text or list. A list is cut to its first `limit` items."""
        if self.type != "array":
            return _unpack_items(self.raw, 0, self.type, 1)[0]
        count = self.count if limit is None else min(self.count, limit)
        return _unpack_items(self.raw, ARRAY_HEAD.size, self.item_type, count)


class Metadata(Mapping[str, Any]):
    """A file's metadata, in its order. Each look-up decodes its value; `raw` has them as stored."""

    def __init__(self, raw: Mapping[str, Value]) -> None:
        self.raw = raw

    def __getitem__(self, key: str) -> Any:
        return self.raw[key].decode()

    def __contains__(self, key: object) -> bool:
        return key in self.raw

    def __iter__(self) -> Iterator[str]:
        return iter(self.raw)

    def __len__(self) -> int:
        return len(self.raw)


def _pack_items(items: Sequence[Any], type: str) -> bytes:
    if type == "string":
        return b"".join(map(pack_string, items))
    return struct.pack(f"<{len(items)}{STRUCT_CODES[type]}", *items)


def _unpack_items(raw: bytes | memoryview, position: int, type: str, count: int) -> list[Any]:
    if type != "string":
        return list(struct.unpack_from(f"<{count}{STRUCT_CODES[type]}", raw, position))
    texts = []
    for _ in range(count):
        start = position + LENGTH.size
        position = start + LENGTH.unpack_from(raw, position)[0]
        texts.append(unpack_text(raw[start:position]))
    return texts
