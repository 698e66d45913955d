"""Reads a transformers checkpoint: its structure with no weights, and its weights a few rows at a time."""

import math
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from qbench_quantizers.checkpoint.files import CONFIG, read_table, reading, weight_files
from qbench_quantizers.checkpoint.models import read_config
from qbench_quantizers.checkpoint.tensors import check_floats, read_header
from qbench_quantizers.common.files import check_output
from qbench_quantizers.gguf.conversion.architectures import architecture_of

_CHUNK_WEIGHTS = 1 << 22


def load_skeleton(folder: Path) -> Any:
    """The model on the meta device, if its architecture has a GGUF form. Runs none of the checkpoint's own code."""
    from transformers import AutoModelForCausalLM

    # transformers would ask for the code of an architecture that it does not know.
    architecture_of(read_table(folder / CONFIG).get("model_type"))
    config = read_config(folder, False)
    with reading(folder / CONFIG), torch.device("meta"):
        return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def check_apart(out: Path, folder: Path) -> None:
    """Refuses an output that is one of the checkpoint's files. An earlier output may lie among them."""
    check_output(out, [path for path in folder.iterdir() if path.suffix != ".gguf"])


class Checkpoint:
    """Holds no file open between chunks, since the pages of a mapping count as resident until it is closed."""

    def __init__(self, folder: Path) -> None:
        self.paths = weight_files(folder)
        self._unmappable: tuple[Path, dict[str, Tensor]] | None = None
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._homes: dict[str, Path] = {}
        for path in self.paths:
            check_floats(tensors := read_header(path))
            self.shapes |= {name: one.shape for name, one in tensors.items()}
            self._homes |= dict.fromkeys(tensors, path)

    def chunks(self, name: str, multiple: int = 1, *, transposed: bool = False) -> Iterator[Tensor]:
        """A tensor's rows, a `multiple` at a time or more. With `transposed`, its columns as rows."""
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
