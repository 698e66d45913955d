"""Lays out and writes GGUF files. Every offset is known before the first byte, so parts may arrive in any order."""

import struct
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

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


class Destination(NamedTuple):
    """Where one tensor's bytes go."""

    file: PartialFile
    offset: int

    def write(self, start: int, data: Any) -> None:
        self.file.write(self.offset + start, data)


def lay_out(metadata: Mapping[str, Any], tensors: Sequence[TensorInfo]) -> FileLayout:
    """Encode the header, and give each tensor its offset. A metadata value is a `Value`, or what `Value.of` takes."""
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


@contextmanager
def writing_files(layouts: Mapping[Path, FileLayout]) -> Iterator[dict[str, Destination]]:
    """Write the files' headers, and yield each tensor's destination. The files appear together, or not at all."""
    with sized_files({path: layout.size for path, layout in layouts.items()}) as files:
        destinations: dict[str, Destination] = {}
        for file, layout in zip(files, layouts.values(), strict=True):
            for offset, piece in zip(accumulate(map(len, layout.header), initial=0), layout.header, strict=False):
                file.write(offset, piece)
            destinations |= {name: Destination(file, offset) for name, offset in layout.offsets.items()}
        yield destinations


def write_file(
    path: Path, metadata: dict[str, Any], tensors: Sequence[TensorInfo], content: Callable[[TensorInfo], Iterable[Any]]
) -> int:
    """Writes a whole file or none, and returns its size.

    `content` is asked for each tensor in turn, and gives its bytes as one or more contiguous arrays.
    """
    layout = lay_out(metadata, tensors)
    with writing_files({path: layout}) as destinations:
        for tensor in tensors:
            written = 0
            for piece in content(tensor):
                destinations[tensor.name].write(written, piece)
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
