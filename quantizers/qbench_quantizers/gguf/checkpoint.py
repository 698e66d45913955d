"""Reads a transformers checkpoint: its structure with no weights, and its weights a few rows at a time."""

import json
import math
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from qbench_quantizers.errors import QbenchError
from qbench_quantizers.gguf.architectures import architecture_of
from qbench_quantizers.gguf.files import check_output

_CHUNK_WEIGHTS = 1 << 22
# In transformers' order of preference.
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
_FLOAT_DTYPES = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_REMEDY = "Download or save the checkpoint again."


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (QbenchError, MemoryError):
        raise
    except Exception as error:  # json, safetensors, pickle and transformers each have their own
        cause = " ".join(str(error).split())[:200].rstrip(".") or type(error).__name__
        raise QbenchError(f"{path.name} cannot be read: {cause}. {_REMEDY}") from None


def load_skeleton(folder: Path) -> Any:
    """The model on the meta device, if its architecture has a GGUF form. Runs none of the checkpoint's own code."""
    from transformers import AutoConfig, AutoModelForCausalLM

    if (folder / "adapter_config.json").exists():
        raise QbenchError("the folder holds an adapter, which the file would lack. Merge it into the weights first.")
    with _reading(folder / "config.json"):
        # transformers would ask for the code of an architecture that it does not know.
        architecture_of(json.loads((folder / "config.json").read_bytes()).get("model_type"))
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        if getattr(config, "quantization_config", None):
            raise QbenchError("the checkpoint is already quantized. Name its float original.")
        with torch.device("meta"):
            return AutoModelForCausalLM.from_config(config, trust_remote_code=False)


def check_apart(out: Path, folder: Path) -> None:
    """Refuses an output that is one of the checkpoint's files. An earlier output may lie among them."""
    check_output(out, [path for path in folder.iterdir() if path.suffix != ".gguf"])


class Checkpoint:
    """Holds no file open between chunks, since the pages of a mapping count as resident until it is closed."""

    def __init__(self, folder: Path, config: Any) -> None:
        named = getattr(config, "transformers_weights", None)
        first = next(
            (folder / name for name in ([named] if named else _WEIGHT_FILES) if (folder / name).exists()), None
        )
        if first is None:
            raise QbenchError(f"it has no weights: there is no {named or _WEIGHT_FILES[0]}. {_REMEDY}")
        self.paths = [first]
        if first.suffix == ".json":
            with _reading(first):
                shards = json.loads(first.read_bytes())["weight_map"].values()
                self.paths = [folder / name for name in sorted(set(shards))]
        self._unmappable: tuple[Path, dict[str, Tensor]] | None = None
        self.shapes: dict[str, tuple[int, ...]] = {}
        self._homes: dict[str, Path] = {}
        for path in self.paths:
            with _reading(path):
                shapes = self._list(path)
            self.shapes |= shapes
            self._homes |= dict.fromkeys(shapes, path)

    def chunks(self, name: str, multiple: int = 1, *, transposed: bool = False) -> Iterator[Tensor]:
        """A tensor's rows, a `multiple` at a time or more. With `transposed`, its columns as rows."""
        rows, *rest = self.shapes[name][:: -1 if transposed else 1]
        step = max(1, _CHUNK_WEIGHTS // (math.prod(rest) * multiple)) * multiple
        for start in range(0, rows, step):
            part = slice(start, min(start + step, rows))
            with _reading(self._homes[name]):
                chunk = self._read(name, (slice(None), part) if transposed else (part,))
            if chunk.dtype not in _FLOAT_DTYPES:
                raise QbenchError(f"{name} is stored as {chunk.dtype}, so it is quantized. Name the float original.")
            yield chunk.T if transposed else chunk

    def _list(self, path: Path) -> dict[str, tuple[int, ...]]:
        if path.suffix != ".safetensors":
            return {name: tuple(one.shape) for name, one in self._unpickle(path).items() if torch.is_tensor(one)}
        with safe_open(path, "pt") as file:
            return {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118 - no dict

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
