"""Reads GGUF headers. No count or length in one is believed until the file is seen to have room for it."""

import itertools
import math
import os
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.files import LFS_POINTER, read_into, reading
from qbench_quantizers.gguf.container.tensors import TENSOR_TYPES, TensorInfo, ggml_name
from qbench_quantizers.gguf.container.values import LENGTH, STRUCT_CODES, VALUE_TYPES, Metadata, Value, unpack_text

MAGIC = b"GGUF"
ALIGNMENT = 32  # unless general.alignment says otherwise

# Each is well beyond what a model needs. Together they bound the time and memory of a reading.
MAX_HEADER_BYTES = 64 << 20
MAX_KEYS = 1 << 14
MAX_TENSORS = 1 << 15
MAX_STRINGS = 1 << 22
# These are the format's own.
MAX_KEY_BYTES = (1 << 16) - 1
MAX_NAME_BYTES = 63
MAX_DIMENSIONS = 4

_TYPE_NAMES = {type.number: name for name, type in TENSOR_TYPES.items()}
_SHARD_NAME = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.DOTALL)
_REMEDY = "Download or convert it again."


@dataclass(frozen=True, slots=True)
class StoredTensor(TensorInfo):
    """A tensor, and where its bytes are."""

    path: Path
    shard: int
    offset: int  # from the start of its file
    span: int = 0  # where its type is not known: the bytes up to the next tensor, padding included

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes if self.type in TENSOR_TYPES else self.span

    def read(self, start: int = 0, stop: int | None = None) -> NDArray[np.uint8]:
        """The stored bytes of all rows, or of those from `start` up to `stop`, as [rows, row bytes]."""
        rows = range(self.rows)[start:stop]
        data = np.empty((len(rows), self.row_bytes), np.uint8)
        read_into(self.path, self.offset + rows.start * self.row_bytes, data)
        return data


@dataclass(frozen=True)
class GgufFile:
    """One file, or all the shards of a model. It holds nothing open."""

    paths: tuple[Path, ...]
    version: int
    metadata: Metadata  # of the first shard
    tensors: Mapping[str, StoredTensor]  # in the order of the headers

    @property
    def path(self) -> Path:
        return self.paths[0]


def shard_path(prefix: str, index: int, count: int) -> Path:
    return Path(f"{prefix}-{index + 1:05}-of-{count:05}.gguf")


def open_model(path: str | os.PathLike[str], *, any_type: bool = False) -> GgufFile:
    """A model's metadata and tensors, from its only file or its first shard. Reads no tensor data.

    With `any_type`, a tensor may have a type that is not known here. It then has a size, and cannot be read.
    """
    path = Path(path)
    first = open_file(path, any_type=any_type)
    index, count = _place_among_shards(first)
    if count <= 1:
        return first
    named = _SHARD_NAME.fullmatch(str(path))
    if not named or (int(named[2]), int(named[3])) != (index + 1, count):
        raise QbenchError(
            f"{path}: this is shard {index + 1} of {count}, and the others are found by their names. "
            f'Rename it to end in "{shard_path("", index, count)}".'
        )
    if index:
        raise QbenchError(f"{path}: this is shard {index + 1}. Name the first, {shard_path(named[1], 0, count)}.")

    paths, tensors = [path], dict(first.tensors)
    for index in range(1, count):
        paths.append(shard_path(named[1], index, count))
        if not os.path.lexists(paths[-1]):
            raise QbenchError(f"{paths[-1]}: shard {index + 1} of {count} is missing. Put it beside the first.")
        shard = open_file(paths[-1], index, any_type=any_type)
        if _place_among_shards(shard) != (index, count) or not tensors.keys().isdisjoint(shard.tensors):
            raise QbenchError(f"{shard.path}: this is not shard {index + 1} of the model in {path.name}. {_REMEDY}")
        tensors.update(shard.tensors)
        if len(tensors) > MAX_TENSORS:
            raise QbenchError(f"{path}: its shards hold more than the limit of {MAX_TENSORS:,} tensors. {_REMEDY}")
    if (expected := _whole_number(first, "split.tensors.count", len(tensors))) != len(tensors):
        raise QbenchError(f"{path}: its shards hold {len(tensors)} tensors, and should hold {expected}. {_REMEDY}")
    return GgufFile(tuple(paths), first.version, first.metadata, tensors)


def open_file(path: Path, shard: int = 0, *, any_type: bool = False) -> GgufFile:
    """One file alone, even if it is a shard."""
    with reading(path) as file:
        return _Parser(path, file, any_type).parse(shard)


def _place_among_shards(file: GgufFile) -> tuple[int, int]:
    return _whole_number(file, "split.no", 0), _whole_number(file, "split.count", 1)


def _whole_number(file: GgufFile, key: str, default: int) -> int:
    value = file.metadata.raw.get(key)
    if value is None:
        return default
    if "int" not in value.type or value.decode() < 0:
        raise QbenchError(f"{file.path}: {key} is not a count. {_REMEDY}")
    return int(value.decode())


class _Parser:
    def __init__(self, path: Path, file: BinaryIO, any_type: bool) -> None:
        self._path, self._file, self._any_type = path, file, any_type
        self._size = os.fstat(file.fileno()).st_size
        self._data = bytearray()
        self._position = self._strings = 0
        self._place = "the header"

    def parse(self, shard: int) -> GgufFile:
        version = self._version()
        tensor_count, key_count = self._unpack("QQ")
        self._limit(tensor_count, MAX_TENSORS, "tensors")
        self._limit(key_count, MAX_KEYS, "metadata keys")
        spans: dict[str, tuple[str, int, int]] = {}
        for index in range(key_count):
            self._place = f"metadata key {index + 1}"
            key = self._text(MAX_KEY_BYTES)
            self._place = f'the key "{key[:80]}"'
            if not key or key in spans:
                raise self._fault("appears twice" if key else "is empty")
            spans[key] = self._skip_value()
        listed = [self._tensor(index) for index in range(tensor_count)]

        view = memoryview(self._data).toreadonly()
        values = {key: Value(type, view[start:stop]) for key, (type, start, stop) in spans.items()}
        tensors = self._locate(listed, self._alignment(values), shard)
        return GgufFile((self._path,), version, Metadata(values), tensors)

    def _version(self) -> int:
        if self._file.read(len(MAGIC)) != MAGIC:
            self._file.seek(0)
            if self._file.read(64).startswith(LFS_POINTER):
                raise QbenchError(f"{self._path}: this is a Git LFS pointer, not the file. Run `git lfs pull`.")
            what = "it does not begin with GGUF" if self._size else "it is empty"
            raise QbenchError(f"{self._path}: not a GGUF file: {what}. `qbench gguf convert` makes one.")
        self._file.seek(0)
        _, version = self._unpack("4sI")
        if version in (2 << 24, 3 << 24):
            raise QbenchError(f"{self._path}: the file is big-endian. Use a little-endian copy.")
        if version not in (2, 3):
            raise QbenchError(f"{self._path}: GGUF version {version} is not supported, only 2 and 3. {_REMEDY}")
        return int(version)

    def _skip_value(self) -> tuple[str, int, int]:
        type = item_type = self._value_type()
        start, count = self._position, 1
        if type == "array":
            item_type, (count,) = self._value_type(), self._unpack("Q")
        if item_type == "array":
            raise self._fault("is an array of arrays, which llama.cpp does not read")
        if item_type == "string":
            self._skip_strings(count)
        else:
            self._advance(count * struct.calcsize(f"<{STRUCT_CODES[item_type]}"))
        return type, start, self._position

    def _value_type(self) -> str:
        (number,) = self._unpack("I")
        if number >= len(VALUE_TYPES):
            raise self._fault(f"has the unknown value type {number}")
        return str(VALUE_TYPES[number])

    def _skip_strings(self, count: int) -> None:
        self._strings += count
        self._limit(self._strings, MAX_STRINGS, "strings")
        # This loop runs for every token of a vocabulary, so it calls nothing that it need not.
        data, position, length_at = self._data, self._position, LENGTH.unpack_from
        last = len(data) - 8
        for _ in range(count):
            if position > last:
                self._load(position + 8)
                last = len(data) - 8
            position += 8 + length_at(data, position)[0]
        self._advance(position - self._position)

    def _tensor(self, index: int) -> tuple[TensorInfo, int]:
        self._place = f"tensor {index + 1}"
        name = self._text(MAX_NAME_BYTES)
        self._place = f'the tensor "{name}"'
        (rank,) = self._unpack("I")
        self._limit(rank, MAX_DIMENSIONS, "dimensions")
        *sizes, number, offset = self._unpack(f"{rank}QIQ")
        if number not in _TYPE_NAMES and not self._any_type:
            raise self._fault(f"has the type number {number}, which is damaged or newer than llama.cpp b9222")
        tensor = TensorInfo(name, tuple(reversed(sizes)) or (1,), _TYPE_NAMES.get(number, f"type_{number}"))
        # An empty tensor fits any file, whatever its other sizes.
        self._limit(math.prod(filter(None, sizes)), 1 << 48, "weights")
        if number in _TYPE_NAMES and tensor.cols % TENSOR_TYPES[tensor.type].block:
            raise self._fault(f"has rows of {tensor.cols} weights, which are not whole {ggml_name(tensor.type)} blocks")
        return tensor, offset

    def _alignment(self, values: Mapping[str, Value]) -> int:
        value = values.get("general.alignment", Value.of(ALIGNMENT))
        if value.type != "uint32" or value.decode().bit_count() != 1:
            self._place = "general.alignment"
            raise self._fault("is not a uint32 that is a power of two")
        return int(value.decode())

    def _locate(self, listed: list[tuple[TensorInfo, int]], alignment: int, shard: int) -> dict[str, StoredTensor]:
        start = self._position + -self._position % alignment
        tensors: dict[str, StoredTensor] = {}
        ends = dict(itertools.pairwise(sorted({self._size - start, *(offset for _, offset in listed)})))
        for tensor, offset in listed:
            self._place = f'the tensor "{tensor.name}"'
            if tensor.name in tensors:
                raise self._fault("appears twice")
            if offset % alignment:
                raise self._fault(f"does not start at a multiple of {alignment} bytes")
            stored = StoredTensor(tensor.name, tensor.shape, tensor.type, self._path, shard, start + offset)
            if tensor.type not in TENSOR_TYPES and tensor.numel:
                stored = replace(stored, span=ends.get(offset, offset + 1) - offset)
            self._require(stored.offset + stored.nbytes)
            tensors[tensor.name] = stored
        in_file = sorted((tensor for tensor in tensors.values() if tensor.nbytes), key=lambda tensor: tensor.offset)
        for before, after in itertools.pairwise(in_file):
            if before.offset + before.nbytes > after.offset:
                self._place = f'the tensor "{before.name}"'
                raise self._fault(f'overlaps "{after.name}"')
        return tensors

    def _text(self, limit: int) -> str:
        (length,) = self._unpack("Q")
        self._limit(length, limit, "bytes in its name")
        return unpack_text(self._data[self._advance(length) : self._position])

    def _unpack(self, codes: str) -> tuple[Any, ...]:
        return struct.unpack_from(f"<{codes}", self._data, self._advance(struct.calcsize(f"<{codes}")))

    def _advance(self, count: int) -> int:
        """Moves past `count` bytes, and returns where they start."""
        self._position += count
        self._load(self._position)
        return self._position - count

    def _load(self, end: int) -> None:
        if end <= len(self._data):
            return
        self._require(end)
        self._limit(end, MAX_HEADER_BYTES, "bytes of header")
        while len(self._data) < end:
            block = self._file.read(1 << 18)
            if not block:
                raise self._fault("was cut off while it was read")
            self._data += block

    def _require(self, end: int) -> None:
        if end > self._size:
            raise self._fault(f"needs {end:,} bytes, but the file has {self._size:,}", "truncated or corrupt")

    def _limit(self, count: int, limit: int, what: str) -> None:
        if count > limit:
            raise self._fault(f"claims {count:,} {what}, and the limit is {limit:,}")

    def _fault(self, words: str, state: str = "corrupt") -> QbenchError:
        return QbenchError(f"{self._path}: the file is {state}: {self._place} {words}. {_REMEDY}")
