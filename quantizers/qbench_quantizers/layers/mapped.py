"""Tensors whose bytes stay in a file. The system reads them as they are used, and can drop them again."""

import math
import mmap
import os
import shutil
import tempfile
import warnings
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from qbench_quantizers.common.errors import QbenchError

Read = Callable[[], Tensor]  # gives a tensor on the CPU, which must not be written to

ALIGNMENT = 64  # as torch aligns its own memory. Its matmuls may round otherwise on other addresses


def _view(mapping: mmap.mmap, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
    if not (count := math.prod(shape)):
        return torch.empty(tuple(shape), dtype=dtype)
    with warnings.catch_warnings(action="ignore"):  # that it is read-only
        return torch.frombuffer(mapping, dtype=dtype, count=count, offset=offset).view(tuple(shape))


def _mapping(file: IO[bytes]) -> mmap.mmap:
    """A read-only one. Linux counts any other as memory, and refuses one that is larger than the machine's."""
    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)


class MappedFile:
    """A file that holds tensors at known offsets."""

    def __init__(self, path: Path) -> None:
        self._path = path
        with path.open("rb") as file:
            self._mapping, self._stamp = _mapping(file), _stamp(os.fstat(file.fileno()))

    def tensor(self, offset: int, dtype: torch.dtype, shape: Sequence[int]) -> Tensor:
        if not self._path.exists() or _stamp(self._path.stat()) != self._stamp:
            raise QbenchError(f"{self._path} changed while it was being read. Run again.")
        return _view(self._mapping, offset, dtype, shape)


def _stamp(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns


class Scratch:
    """A nameless file in `folder`, to which tensors are moved out of memory. It goes when its process ends."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._end = folder, 0
        self._file: IO[bytes] | None = None
        self._mapping: mmap.mmap | None = None
        self._slots: dict[tuple[Hashable, int], int] = {}

    def put(self, tensor: Tensor, slot: Hashable = None) -> Read:
        """Writes a tensor. One that is as large as the last with the same `slot` is written over that."""
        data = tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        offset = self._end if slot is None else self._slots.setdefault((slot, data.nbytes), self._end)
        self._end = max(self._end, offset + data.nbytes + -data.nbytes % ALIGNMENT)
        try:
            if self._file is None:
                self._folder.mkdir(parents=True, exist_ok=True)
                self._file = tempfile.TemporaryFile(dir=self._folder)  # noqa: SIM115 - it lasts as long as this object
            self._file.seek(offset)
            self._file.write(data.data)
            self._file.flush()
        except OSError as error:
            raise self._refusal(str(error.strerror)) from None
        return partial(self._read, offset, tensor.dtype, tensor.shape)

    def check_space(self, nbytes: int) -> None:
        """Refuses at the start what would fill the disk hours later."""
        with suppress(OSError):  # the first write reports it
            if nbytes > (free := shutil.disk_usage(self._folder).free):
                raise self._refusal(f"it takes {nbytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")

    def _refusal(self, cause: str) -> QbenchError:
        return QbenchError(
            f"{self._folder}: cannot write there what does not fit in memory: {cause}. Free some space, or set "
            "QBENCH_CACHE to a folder on another disk."
        )

    def _read(self, offset: int, dtype: torch.dtype, shape: torch.Size) -> Tensor:
        assert self._file is not None
        if self._mapping is None or len(self._mapping) < offset + shape.numel() * dtype.itemsize:
            self._mapping = _mapping(self._file)  # the earlier one lasts as long as its tensors
        return _view(self._mapping, offset, dtype, shape)

    def __del__(self) -> None:
        if self._file is not None:
            self._file.close()
