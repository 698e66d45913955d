"""Importance matrices, in llama-imatrix's GGUF files and in its legacy ones.

That of a large MoE model takes gigabytes, so a file is only indexed, and an entry is read when it is wanted.
"""

import os
import struct
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qbench_kernels.encoding import Floats, require_valid_importance
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import read_into, reading
from qbench_quantizers.gguf.container.header import MAGIC, MAX_TENSORS, StoredTensor, open_file
from qbench_quantizers.gguf.container.tensors import TensorInfo
from qbench_quantizers.gguf.container.values import unpack_text
from qbench_quantizers.gguf.container.writer import write_file

_SUMS, _COUNTS = ".in_sum2", ".counts"
_MAX_TEXT_BYTES = 4096
_SLICE = 1 << 20  # values checked at a time
_REMEDY = "Make it again with `qbench gguf imatrix` or llama-imatrix."
# A weight's sums of squared inputs, [cols] or [experts, cols], and the tokens that each matrix saw.
_Sums = tuple[ArrayLike, ArrayLike]


@dataclass(frozen=True, slots=True)
class Entry:
    """The sums of one weight's squared inputs, for each column of each of its matrices."""

    path: Path
    offset: int
    size: int
    counts: StoredTensor | int  # the tokens that each matrix saw, or a legacy file's one divisor

    def read(self, start: int = 0, stop: int | None = None) -> Floats:
        """The mean squares, flat. They are 1 throughout a matrix that no token reached."""
        wanted = range(self.size)[start:stop]
        sums = np.empty(len(wanted), np.float32)
        read_into(self.path, self.offset + 4 * wanted.start, sums)
        if isinstance(self.counts, int):
            counts = np.array([max(self.counts, 1)], np.float32)
        else:
            cols, counts = self.size // self.counts.numel, self._read_counts()
            first, last = wanted.start // cols, (wanted.stop - 1) // cols
            counts = counts[[first] if first == last else np.arange(wanted.start, wanted.stop) // cols]
        with np.errstate(all="ignore"):
            # A count that is NaN or infinite must not pass for a good one, nor for an idle expert's.
            return np.where(counts == 0, 1, sums / np.where(np.isfinite(counts), counts, np.nan)).astype(np.float32)

    def unreached(self) -> int:
        """How many of its matrices no token reached."""
        return 0 if isinstance(self.counts, int) else int((self._read_counts() == 0).sum())

    def _read_counts(self) -> NDArray[np.float32]:
        assert isinstance(self.counts, StoredTensor)
        return self.counts.read().view(np.float32).reshape(-1)


@dataclass(frozen=True)
class Imatrix:
    path: Path
    entries: Mapping[str, Entry]  # by the name of the weight
    dataset: str | None  # the first, if there are several
    chunks: int


def read_imatrix(path: str | os.PathLike[str]) -> Imatrix:
    """Index a GGUF or legacy imatrix file, and check that every value in it is a valid importance."""
    path = Path(path)
    with reading(path) as file:
        imatrix = _index_gguf(path) if file.read(len(MAGIC)) == MAGIC else _index_legacy(path, file)
    for name, entry in imatrix.entries.items():
        for start in range(0, entry.size, _SLICE):
            values = entry.read(start, start + _SLICE)
            with at(path, name):
                require_valid_importance(values)
    return imatrix


def write_imatrix(
    path: Path, entries: Mapping[str, _Sums], *, datasets: Sequence[str], chunk_count: int, chunk_size: int
) -> int:
    """Writes a GGUF imatrix, and returns its size."""
    arrays = {}
    for name, (sums, counts) in sorted(entries.items()):
        arrays[name + _SUMS] = matrices = np.atleast_2d(np.ascontiguousarray(sums, np.float32))
        if np.ndim(counts) == 0 and len(matrices) > 1:  # one count for all the experts that some token reached
            counts = np.where(matrices.any(1), counts, 0)
        arrays[name + _COUNTS] = np.array(counts, np.float32).reshape(len(matrices), 1)
    metadata = {
        "general.type": "imatrix",
        "imatrix.datasets": list(datasets),
        "imatrix.chunk_count": chunk_count,
        "imatrix.chunk_size": chunk_size,
    }
    tensors = [TensorInfo(name, array.shape, "f32") for name, array in arrays.items()]
    return write_file(path, metadata, tensors, lambda tensor: [arrays[tensor.name]])


def _index_gguf(path: Path) -> Imatrix:
    file = open_file(path)
    names = sorted({name.rpartition(".")[0] for name in file.tensors if name.endswith((_SUMS, _COUNTS))})
    if not names:
        raise QbenchError(f"{path}: this GGUF file is not an imatrix: no tensor's name ends in {_SUMS}. {_REMEDY}")
    entries = {}
    for name in names:
        sums, counts = file.tensors.get(name + _SUMS), file.tensors.get(name + _COUNTS)
        if not sums or not counts or {sums.type, counts.type} != {"f32"} or not sums.numel or sums.rows != counts.numel:
            raise QbenchError(f"{path}: {name} lacks float32 sums with one count for each row of them. {_REMEDY}")
        if counts.numel > _SLICE:
            raise QbenchError(f"{path}: {name} claims {counts.numel:,} experts. {_REMEDY}")
        entries[name] = Entry(path, sums.offset, sums.numel, counts)

    datasets, chunks = (file.metadata.raw.get(f"imatrix.{key}") for key in ("datasets", "chunk_count"))
    if not (datasets and chunks) or (datasets.type, datasets.item_type, chunks.type) != ("array", "string", "uint32"):
        raise QbenchError(f"{path}: imatrix.datasets or imatrix.chunk_count is missing or damaged. {_REMEDY}")
    return Imatrix(path, entries, next(iter(datasets.decode(limit=1)), None), chunks.decode())


def _index_legacy(path: Path, file: BinaryIO) -> Imatrix:
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    damaged = QbenchError(f"{path}: this is not an imatrix, or it is truncated or corrupt. {_REMEDY}")

    def number(low: int = 0, high: int = 2**31) -> int:
        raw = file.read(4)
        if len(raw) < 4 or not low <= (value := struct.unpack("<i", raw)[0]) <= high:
            raise damaged
        return int(value)

    def text() -> str:
        length = number(0, min(_MAX_TEXT_BYTES, size - file.tell() - 4))
        return unpack_text(file.read(length))

    entries = {}
    for _ in range(number(1, MAX_TENSORS)):
        name, calls = text(), number()
        values = number(1, (size - file.tell() - 4) // 4)
        entries[name] = Entry(path, file.tell(), values, calls)
        file.seek(4 * values, os.SEEK_CUR)
    # The oldest files end here.
    chunks, dataset = (number(), text()) if file.tell() < size else (0, None)
    return Imatrix(path, entries, dataset, chunks)
