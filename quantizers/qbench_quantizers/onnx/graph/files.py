"""An ONNX model whose large tensors are held apart from its graph, so that protobuf's limit of 2 GB never applies."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError
from numpy.typing import NDArray
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import check_output, read_into, reading, real_path
from qbench_quantizers.onnx.graph.graphs import all_tensors

ONE_FILE_BYTES = 2**31 - 2**20

# Shape inference reads small tensors, so they stay in the graph.
_SMALL_BYTES = 1024
# A runtime can map a tensor that starts on a page.
_ALIGNMENT = 4096
_SUB_BYTE = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}
_VALUE_FIELDS = ("raw_data", "float_data", "int32_data", "int64_data", "double_data", "uint64_data")

MAX_MESSAGES = 1 << 20  # nodes, attributes, tensors and the like
MAX_FIELDS = 1 << 23

_VARINT, _DELIMITED = 0, 2
_FIXED_BYTES = {1: 8, 5: 4}


class Model:
    """An ONNX model. In `proto` a large tensor is a stub: external data whose offset is its index among those held."""

    def __init__(self, proto: ModelProto) -> None:
        self.proto = proto
        self.files: list[Path] = []  # the one that it was read from, then its side files
        self._held: list[Callable[[], bytes]] = []

    @property
    def file_bytes(self) -> int:
        return sum(file.stat().st_size for file in self.files)

    def array(self, tensor: TensorProto) -> NDArray[Any]:
        if tensor.data_location == TensorProto.EXTERNAL:
            tensor = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=self._bytes(tensor))
        try:
            return numpy_helper.to_array(tensor)
        except ValueError as error:
            raise QbenchError(f"its data does not fit its shape ({error}). Export the model again.") from None

    def tensor(self, name: str, data_type: int, shape: Sequence[int], raw: bytes) -> TensorProto:
        """A new tensor, for the caller to put in the graph."""
        tensor = TensorProto(name=name, data_type=data_type, dims=shape)
        self._hold(tensor, lambda: raw)
        return tensor

    def tensor_of(self, name: str, values: NDArray[Any]) -> TensorProto:
        return self.tensor(name, helper.np_dtype_to_tensor_dtype(values.dtype), values.shape, values.tobytes())

    def copy(self) -> "Model":
        twin = Model(ModelProto.FromString(self.proto.SerializeToString()))
        twin.files, twin._held = list(self.files), list(self._held)
        return twin

    def save(self, path: Path) -> None:
        """Write the model, with a side file only if one file cannot hold it."""
        proto = self.copy().proto
        stubs = [tensor for tensor in all_tensors(proto) if tensor.data_location == TensorProto.EXTERNAL]
        if proto.ByteSize() + sum(map(nbytes, stubs)) < ONE_FILE_BYTES:
            for tensor in stubs:
                tensor.raw_data = self._bytes(tensor)
                tensor.ClearField("external_data")
                tensor.ClearField("data_location")
        else:
            with side_file(path).open("wb") as side:
                for tensor in stubs:
                    offset = side.seek(-side.tell() % _ALIGNMENT, os.SEEK_CUR)
                    length = side.write(self._bytes(tensor))
                    _point(tensor, location=side_file(path).name, offset=offset, length=length)
        path.write_bytes(proto.SerializeToString())

    def _bytes(self, stub: TensorProto) -> bytes:
        return self._held[int(_place(stub)["offset"])]()

    def _hold(self, tensor: TensorProto, load: Callable[[], bytes]) -> None:
        for field in (*_VALUE_FIELDS, "external_data", "data_location"):
            tensor.ClearField(field)
        if nbytes(tensor) < _SMALL_BYTES:
            tensor.raw_data = load()
        else:
            _point(tensor, location="held", offset=len(self._held))
            self._held.append(load)


def read_model(path: Path) -> Model:
    """Read a model. Side files are checked here, and read when a tensor is asked for."""
    with reading(path) as file, at(path):
        if (size := os.fstat(file.fileno()).st_size) >= 2**31:  # protobuf's own limit
            cause = "it is over 2 GiB, which no ONNX file can be"
            raise QbenchError(f"{cause}. Export it with its weights as external data.")
        _check_fields(data := file.read(size))
    try:
        model = Model(ModelProto.FromString(data))
    except DecodeError:
        model = Model(ModelProto())
    del data
    if not model.proto.HasField("graph") or not model.proto.ir_version:
        raise QbenchError(f"{path}: this is not an ONNX model, or it is cut short. Name a whole .onnx file.")
    model.files.append(path)
    for tensor in all_tensors(model.proto):
        with at(path, f'tensor "{tensor.name}"'):
            if tensor.data_type == TensorProto.STRING or not tensor.ByteSize():
                continue
            if tensor.data_location == TensorProto.EXTERNAL:
                model._hold(tensor, _external(model, tensor))
            elif nbytes(tensor) >= _SMALL_BYTES:
                has_raw = tensor.HasField("raw_data")
                raw = tensor.raw_data if has_raw else numpy_helper.from_array(model.array(tensor)).raw_data
                _check_length(tensor, len(raw))
                model._hold(tensor, functools.partial(bytes, raw))
    return model.copy()  # protobuf frees what was cleared only with the whole message


def bytes_in_file(part: TensorProto | NodeProto) -> int:
    """What a node or an initializer adds to a graph that is saved as one file."""

    def field(length: int) -> int:  # a key, the length in digits of 7 bits, and the content
        return 1 + max(-(-length.bit_length() // 7), 1) + length

    if isinstance(part, NodeProto) or part.data_location != TensorProto.EXTERNAL:
        return field(part.ByteSize())
    return field(TensorProto(name=part.name, dims=part.dims, data_type=part.data_type).ByteSize() + field(nbytes(part)))


def nbytes(tensor: TensorProto) -> int:
    if tensor.data_type == TensorProto.STRING:
        return sum(map(len, tensor.string_data))
    try:
        bits = _SUB_BYTE.get(TensorProto.DataType.Name(tensor.data_type))
        bits = bits or 8 * helper.tensor_dtype_to_np_dtype(tensor.data_type).itemsize
    except (KeyError, ValueError):
        raise QbenchError(f"its data type, {tensor.data_type}, is unknown. Upgrade the onnx package.") from None
    return -(-math.prod(tensor.dims) * bits // 8)


def type_name(data_type: int) -> str:
    if data_type not in TensorProto.DataType.values():
        raise QbenchError(f"the model has the unknown data type {data_type}. Upgrade the onnx package.")
    name = str(TensorProto.DataType.Name(data_type)).lower()
    return {"float": "float32", "double": "float64"}.get(name, name)


def side_file(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def check_destination(path: Path, inputs: Sequence[Path]) -> None:
    check_output(path, inputs)
    check_output(side_file(real_path(path)), inputs)


def _external(model: Model, tensor: TensorProto) -> Callable[[], bytes]:
    place, size = _place(tensor), nbytes(tensor)
    file = _locate(model.files[0], place.get("location", ""))
    try:
        offset, length = int(place.get("offset", 0)), int(place.get("length", size))
    except ValueError:
        raise QbenchError("its offset or length is not a number. Export the model again.") from None
    _check_length(tensor, length)
    with reading(file) as opened:
        if not 0 <= offset <= opened.seek(0, os.SEEK_END) - size:
            raise QbenchError(f"its data lies outside {file}. Copy that file again: it may be cut short.")
    if not any(map(file.samefile, model.files)):
        model.files.append(file)

    def load() -> bytes:
        buffer = np.empty(size, np.uint8)
        read_into(file, offset, buffer)
        return buffer.tobytes()

    return load


def _locate(path: Path, location: str) -> Path:
    """Find a side file in the model's folder. In a hub's cache both are links into another folder, which is fine."""
    parts = PurePosixPath(location.replace("\\", "/"))
    if location and "\0" not in location and not parts.is_absolute() and ".." not in parts.parts:
        folders = real_path(path.parent), real_path(path).parent
        for file in (path.parent / parts, folders[1] / parts):
            if os.path.lexists(file):
                if any(map(real_path(file).is_relative_to, folders)):
                    return file
                break
        else:
            raise QbenchError(f"its side file {path.parent / parts} is missing. Keep it beside the model.")
    raise QbenchError(
        f'its side file "{location}" is outside the model\'s folder, so it is not read. '
        "Save the model again with its data beside it."
    )


def _check_length(tensor: TensorProto, length: int) -> None:
    if length != nbytes(tensor) or min(tensor.dims, default=0) < 0:
        raise QbenchError(f"it has {length:,} bytes, which do not fit its shape. Export the model again.")


def _place(tensor: TensorProto) -> dict[str, str]:
    return {entry.key: entry.value for entry in tensor.external_data}


def _point(tensor: TensorProto, **place: object) -> None:
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in place.items():
        tensor.external_data.add(key=key, value=str(value))


def _check_fields(data: bytes) -> None:
    """Bound a file's fields before protobuf parses it, since two bytes of it can become hundreds in memory.

    It skips what tensors hold. Most damage is left for the parser to report.
    """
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
