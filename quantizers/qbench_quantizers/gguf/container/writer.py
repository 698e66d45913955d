"""Lays out and writes GGUF files. Every offset is known before the first byte, so parts may arrive in any order."""

import struct
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qbench_quantizers.common.atomic import PartialFile, sized_files
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.header import ALIGNMENT, MAGIC, MAX_NAME_BYTES
from qbench_quantizers.gguf.container.tensors import TENSOR_TYPES, TensorInfo, ggml_name
from qbench_quantizers.gguf.container.values import LENGTH, VALUE_TYPES, Value, pack_string

_VERSION = 3


@dataclass(frozen=True)
class FileLayout:
    header: Sequence[bytes | memoryview]  # in pieces, so that a vocabulary is not copied
    offsets: Mapping[str, int]  # of each tensor, from the start of the file
    size: int

    def write_header(self, file: PartialFile) -> None:
        offset = 0
        for piece in self.header:
            file.write(offset, piece)
            offset += len(piece)


def lay_out(metadata: Mapping[str, Any], tensors: Sequence[TensorInfo]) -> FileLayout:
    """Where everything goes, in the order given. A metadata value is a `Value`, or what `Value.of` takes."""
    values = {key: Value.of(value) for key, value in metadata.items()}
    alignment = values.get("general.alignment", Value.of(ALIGNMENT)).decode()
    header: list[bytes | memoryview] = [MAGIC + struct.pack("<IQQ", _VERSION, len(tensors), len(values))]
    for key, value in values.items():
        header += [pack_string(key) + struct.pack("<I", VALUE_TYPES.index(value.type)), value.raw]

    offsets, end = {}, 0
    for tensor in tensors:
        offsets[tensor.name] = end
        end += tensor.nbytes + -tensor.nbytes % alignment
    header.append(b"".join(_describe(tensor, offsets[tensor.name]) for tensor in tensors))
    start = sum(map(len, header))
    start += -start % alignment
    return FileLayout(header, {name: start + offset for name, offset in offsets.items()}, start + end)


def write_file(
    path: Path,
    metadata: Mapping[str, Any],
    tensors: Sequence[TensorInfo],
    content: Callable[[TensorInfo], Iterable[Any]],
) -> int:
    """Writes a whole file or none, and returns its size.

    `content` is asked for each tensor in turn, and gives its bytes as one or more contiguous arrays.
    """
    layout = lay_out(metadata, tensors)
    with sized_files({path: layout.size}) as (file,):
        layout.write_header(file)
        for tensor in tensors:
            written = 0
            for piece in content(tensor):
                file.write(layout.offsets[tensor.name] + written, piece)
                written += memoryview(piece).nbytes
            if written != tensor.nbytes:
                raise ValueError(f"{tensor} takes {tensor.nbytes} bytes, but was given {written}")
    return layout.size


def _describe(tensor: TensorInfo, offset: int) -> bytes:
    name, type = pack_string(tensor.name), TENSOR_TYPES[tensor.type]
    if len(name) - LENGTH.size > MAX_NAME_BYTES:
        raise QbenchError(f'"{tensor.name}": GGUF allows {MAX_NAME_BYTES} bytes in a tensor\'s name. Shorten it.')
    if tensor.cols % type.block:
        raise QbenchError(
            f'"{tensor.name}": rows of {tensor.cols} weights are not whole {ggml_name(tensor.type)} blocks of '
            f"{type.block}. Choose another type."
        )
    sizes = list(reversed(tensor.shape))
    while len(sizes) > 1 and sizes[-1] == 1:  # as ggml writes them
        sizes.pop()
    return name + struct.pack(f"<I{len(sizes)}QIQ", len(sizes), *sizes, type.number, offset)
