"""Writes tensors as the safetensors files of a transformers checkpoint."""

import json
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

_SHARD_BYTES = 2 << 30


def write_shards(folder: Path, tensors: Iterator[tuple[str, Tensor]]) -> None:
    """Holds one file's tensors in memory at a time."""
    shards: list[list[str]] = []
    waiting: dict[str, Tensor] = {}
    storages: set[int] = set()
    held = total = 0

    def flush() -> None:
        (path := folder / str(len(shards))).touch()
        mode = path.stat().st_mode
        try:
            save_file(waiting, path, {"format": "pt"})
        except SafetensorError as error:  # which is what it makes of a full disk
            if number := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(number[1]), os.strerror(int(number[1]))) from None
            raise
        path.chmod(mode)  # safetensors makes its files private, whatever the umask
        shards.append(list(waiting))
        waiting.clear()
        storages.clear()

    for name, tensor in tensors:
        if waiting and held + tensor.nbytes > _SHARD_BYTES:
            flush()
            held = 0
        # safetensors refuses tensors that share memory.
        shared = tensor.untyped_storage().data_ptr() in storages or tensor.untyped_storage().nbytes() != tensor.nbytes
        waiting[name] = tensor.clone(memory_format=torch.contiguous_format) if shared else tensor.contiguous()
        storages.add(waiting[name].untyped_storage().data_ptr())
        held, total = held + tensor.nbytes, total + tensor.nbytes
    flush()
    count = len(shards)
    files = [f"model-{index + 1:05}-of-{count:05}.safetensors" for index in range(count)]
    for index, file in enumerate(files if count > 1 else ["model.safetensors"]):
        (folder / str(index)).rename(folder / file)
    if count > 1:
        homes = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": homes})


def write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n", encoding="utf-8")
