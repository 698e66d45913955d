"""Bounds on an ONNX file, checked before protobuf parses it. Two bytes of a file can become hundreds in memory."""

from typing import Any

from onnx import ModelProto

from qbench_quantizers.common.errors import QbenchError

MAX_BYTES = 2**31 - 1  # protobuf's own
MAX_MESSAGES = 1 << 20  # nodes, attributes, tensors and the like
MAX_FIELDS = 1 << 23

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


def check_size(nbytes: int) -> None:
    if nbytes > MAX_BYTES:
        raise QbenchError("it is over 2 GiB, which no ONNX file can be. Export it with its weights as external data.")


def check_fields(data: bytes) -> None:
    """Walks the fields, and skips what tensors hold. Most damage is left for the parser to report."""
    messages = fields = at = 0
    open_messages: list[tuple[int, Any]] = [(len(data), ModelProto.DESCRIPTOR.fields_by_number)]
    while at < len(data):
        while at >= open_messages[-1][0]:
            open_messages.pop()
        key, at = _varint(data, at)
        if key & 7 == _DELIMITED:
            length, at = _varint(data, at)
            field = open_messages[-1][1].get(key >> 3)
            if field is not None and field.message_type is not None:
                open_messages.append((at + length, field.message_type.fields_by_number))
                messages += 1
            else:
                if field is not None and field.type == field.TYPE_STRING and field.name != "doc_string":
                    _check_text(data[at : at + length], field.name)
                at += length
        elif key & 7 == _VARINT:
            at = _varint(data, at)[1]
        else:
            at += _FIXED_BYTES.get(key & 7, 0)
        if (fields := fields + 1) > MAX_FIELDS or messages > MAX_MESSAGES:
            count = f"{MAX_FIELDS:,} fields" if fields > MAX_FIELDS else f"{MAX_MESSAGES:,} nodes and other parts"
            raise QbenchError(f"it has over {count}, which is more than qbench reads. Name a smaller graph.")


def _check_text(raw: bytes, field: str) -> None:
    """Refuse a name that is not UTF-8, which protobuf would hand over as bytes."""
    try:
        raw.decode()
    except UnicodeDecodeError:
        raise QbenchError(f"it is not an ONNX model, or is damaged: one {field} is not UTF-8. Copy it again.") from None


def _varint(data: bytes, at: int) -> tuple[int, int]:
    if at < len(data) and data[at] < 0x80:
        return data[at], at + 1
    value = 0
    for place, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return value, at + place + 1
    return 0, len(data)
