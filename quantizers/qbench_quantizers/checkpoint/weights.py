"""Reads and writes a checkpoint's weights files without holding all of them in memory."""

import json
import math
import os
import re
import zipfile
from collections.abc import Container, Iterable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from qbench_quantizers.checkpoint.files import WEIGHTS, reading, weight_files
from qbench_quantizers.checkpoint.tensors import check_floats, read_header
from qbench_quantizers.compat.checkpoint_loading import open_unmapped

SHARD_BYTES = 1 << 31  # the most that is held, or copied from a GPU, at a time, unless one tensor is larger

_CHUNK_WEIGHTS = 1 << 22


def read_tensors(folder: Path, wanted: Container[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield the wanted tensors one at a time, as they are stored."""
    for path in weight_files(folder):
        if not (names := [name for name in read_header(path) if name in wanted]):
            continue
        with reading(path):
            if path.suffix == ".safetensors":
                with open_unmapped(path, "pt") as file:
                    yield from ((name, file.get_tensor(name)) for name in names)
            else:
                state = torch.load(path, map_location="cpu", weights_only=True)
                yield from ((name, state[name]) for name in names)


class RowReader:
    """Reads a float checkpoint a few rows at a time. It keeps no file open, since mapped pages count as resident."""

    def __init__(self, folder: Path) -> None:
        self._unmappable: tuple[Path, dict[str, Tensor]] | None = None
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._homes: dict[str, Path] = {}
        for path in weight_files(folder):
            check_floats(tensors := read_header(path))
            self.shapes |= {name: one.shape for name, one in tensors.items()}
            self._homes |= dict.fromkeys(tensors, path)

    def chunks(self, name: str, multiple: int = 1, *, transposed: bool = False) -> Iterator[Tensor]:
        """Yield a tensor's rows, a `multiple` at a time or more. With `transposed`, its columns as rows."""
        rows, *rest = self.shapes[name][:: -1 if transposed else 1]
        step = max(1, _CHUNK_WEIGHTS // (math.prod(rest) * multiple)) * multiple
        for start in range(0, rows, step):
            part = slice(start, min(start + step, rows))
            with reading(self._homes[name]):
                chunk = self._read(name, (slice(None), part) if transposed else (part,))
            yield chunk.T if transposed else chunk

    def _read(self, name: str, index: tuple[slice, ...]) -> Tensor:
        if (path := self._homes[name]).suffix != ".safetensors":
            return self._unpickle(path)[name].detach()[index].clone()
        with safe_open(path, "pt") as file:
            chunk: Tensor = file.get_slice(name)[index].clone()
            return chunk

    def _unpickle(self, path: Path) -> dict[str, Tensor]:
        """Files from before torch 1.6 cannot be mapped, so the last one read is kept whole."""
        if self._unmappable and self._unmappable[0] == path:
            return self._unmappable[1]
        self._unmappable, mappable = None, zipfile.is_zipfile(path)
        tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=mappable)
        if not mappable:
            self._unmappable = path, tensors
        return tensors


def write_shards(
    folder: Path, tensors: Iterable[tuple[str, Tensor]], metadata: dict[str, str] | None = None
) -> dict[Path, dict[str, int]]:
    """Write safetensors files for the caller to rename. Return each one's path, and the bytes of its tensors."""
    shards: dict[Path, dict[str, int]] = {}
    for batch in _batches(tensors):
        (path := folder / f"shard-{len(shards)}").touch()
        mode = path.stat().st_mode
        try:
            save_file(batch, path, metadata)
        except SafetensorError as error:  # which is what it makes of a full disk
            number = re.search(r"os error (\d+)", str(error))
            raise OSError(int(number[1]), os.strerror(int(number[1]))) if number else OSError(str(error)) from None
        path.chmod(mode)  # safetensors makes its files private, whatever the umask
        shards[path] = {name: tensor.nbytes for name, tensor in batch.items()}
        batch.clear()  # before the next one is gathered
    return shards


def _batches(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    """Yield each shard's tensors as safetensors takes them: contiguous, on the CPU, and sharing no memory."""
    batch: dict[str, Tensor] = {}
    storages, size = set[int](), 0
    for name, given in tensors:
        if batch and size + given.nbytes > SHARD_BYTES:
            yield batch
            batch, storages, size = {}, set(), 0
        batch[name] = given.detach().cpu().resolve_conj().resolve_neg().contiguous()
        if batch[name].untyped_storage().data_ptr() in storages:
            batch[name] = batch[name].clone()
        storages.add(batch[name].untyped_storage().data_ptr())
        size += given.nbytes
    if batch:
        yield batch


def write_weights(folder: Path, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Write the weights of a transformers checkpoint: one file, or shards and their index."""
    shards, homes = write_shards(folder, tensors, {"format": "pt"}), dict[str, str]()
    for number, (path, sizes) in enumerate(shards.items(), 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else WEIGHTS[0]
        path.rename(folder / name)
        homes |= dict.fromkeys(sizes, name)
    if len(shards) > 1:
        total = sum(sum(sizes.values()) for sizes in shards.values())
        write_json(folder / WEIGHTS[1], {"metadata": {"total_size": total}, "weight_map": homes})


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
