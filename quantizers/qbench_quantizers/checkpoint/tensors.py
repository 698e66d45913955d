"""Describes, reads and writes a checkpoint's tensors, without holding all of them in memory."""

import json
import math
import os
import re
import zipfile
from collections import Counter
from collections.abc import Container, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from qbench_quantizers.checkpoint.files import WEIGHTS, reading, weight_files
from qbench_quantizers.checkpoint.quantized.folder import QuantizedFolder, layout_of
from qbench_quantizers.common.devices import dtype_name
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.compat.checkpoint_loading import open_unmapped
from qbench_quantizers.layers.mapped import MappedFile, Read

FLOATS = {"F64": torch.float64, "F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_DTYPES = FLOATS | {"U8": torch.uint8}  # those of weights, float or packed
UNLOADABLE = "the weights cannot be loaded"

# Masks, position tables and counters that older code saved. They follow from the config.
_BUFFER = re.compile(
    r"(^|\.)((attn|attention|crossattention)\.bias|masked_bias|causal_mask|attn_mask|\w*inv_freq|(cos|sin)_cached"
    r"|rope\.freqs|position_ids|token_type_ids|relative_position_index|num_batches_tracked|_float_tensor|version"
    r"|embed_positions(\.weights)?|_extra_state|EncDecAttention\.relative_attention_bias\.weight)$"
)
_WEIGHT = re.compile(r"weight|proj|packed|blocks")
_CODES = {"INT8": "I8", "UINT8": "U8", "INT32": "I32", "INT64": "I64", "FLOAT8_E4M3FN": "F8_E4M3"}  # as safetensors
_SPELLED = {"I": "int", "U": "uint", "F": "float"}

SHARD_BYTES = 1 << 31  # the most that is held, or copied from a GPU, at a time, unless one tensor is larger
_SMALLER_SHARDS: ContextVar[int | None] = ContextVar("shard bytes", default=None)

_CHUNK_WEIGHTS = 1 << 22


class Stored(NamedTuple):
    """A tensor as its file's header describes it."""

    dtype: str  # as safetensors spells it
    numel: int
    nbytes: int
    shape: tuple[int, ...] = ()
    format: str | None = None  # of the codes that it is decoded from, whose bytes `nbytes` then counts

    @property
    def is_codes(self) -> bool:
        return self.dtype not in (*FLOATS, "BOOL")


def describe(tensor: torch.Tensor) -> Stored:
    other = dtype_name(tensor.dtype).upper()
    dtype = next((name for name, kind in FLOATS.items() if kind == tensor.dtype), other)
    return Stored(dtype, tensor.numel(), tensor.nbytes, tuple(tensor.shape))


def read_header(path: Path) -> dict[str, Stored]:
    """Describe the tensors in one weights file, without reading their values."""
    with reading(path):
        if path.suffix != ".safetensors":
            state = torch.load(path, map_location="meta", weights_only=True)
            return {name: describe(one) for name, one in state.items() if torch.is_tensor(one)}
        header, _ = _safetensors_header(path)
    found = {}
    for name, one in header.items():
        start, end = one["data_offsets"]
        found[name] = Stored(one["dtype"], math.prod(one["shape"]), end - start, tuple(one["shape"]))
    return found


def _safetensors_header(path: Path) -> tuple[dict[str, Any], int]:
    """Each tensor's entry, and the offset in the file from which the entries count."""
    with open_unmapped(path, "pt"), path.open("rb") as file:  # the first checks the header against the file
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return header, file.tell()


def mapped_tensors(paths: Iterable[Path]) -> dict[str, Read]:
    """For each tensor in the safetensors files among `paths`, a function that gives it without copying it."""
    found: dict[str, Read] = {}
    for path in (one for one in paths if one.suffix == ".safetensors"):
        with reading(path):
            (header, start), file = _safetensors_header(path), MappedFile(path)
        for name, one in header.items():
            if (dtype := _DTYPES.get(one["dtype"])) is not None:
                found[name] = partial(file.tensor, start + one["data_offsets"][0], dtype, one["shape"])
            else:
                found[name] = partial(_read_one, path, name)
    return found


def _read_one(path: Path, name: str) -> Tensor:
    with reading(path), open_unmapped(path, "pt") as file:
        tensor: Tensor = file.get_tensor(name)
        return tensor


def stored_tensors(folder: Path) -> dict[str, Stored]:
    """Describe a checkpoint's tensors. Codes that qbench can decode appear as the floats that they stand for."""
    files = weight_files(folder)
    with at(UNLOADABLE):
        if coded := quantized_folder(folder):
            return as_floats(coded)
        return {name: one for path in files for name, one in read_header(path).items()}


def quantized_folder(folder: Path) -> QuantizedFolder | None:
    """The decoder of a checkpoint's weights. None unless they are quantized in a layout that qbench reads."""
    if layout_of(folder) is None:
        return None
    headers, homes = dict[str, Stored](), dict[str, Path]()
    for path in weight_files(folder):
        own = read_header(path)
        headers |= {name: one._replace(dtype=_CODES.get(one.dtype, one.dtype)) for name, one in own.items()}
        homes |= dict.fromkeys(own, path)
    opened = cache(lambda path: open_unmapped(path, "pt"))  # a header may describe thousands of experts
    unpickled = lru_cache(1)(_unpickle)

    def read(name: str) -> Tensor:
        with reading(path := homes[name]):
            tensor: Tensor = opened(path).get_tensor(name) if path.suffix == ".safetensors" else unpickled(path)[name]
            return tensor

    layout = layout_of(folder, headers, read)
    return None if layout is None else QuantizedFolder(folder, layout)


def as_floats(coded: QuantizedFolder) -> dict[str, Stored]:
    """Describe the tensors of the float checkpoint that a quantized one stands for."""
    headers = coded.layout.headers.items()
    found = {name: one for name, one in headers if name not in coded.hidden and isinstance(one, Stored)}
    for name in coded.weights:
        dtype, shape = next(key for key in FLOATS if FLOATS[key] == coded.dtype(name)), coded.shape(name)
        found[name] = Stored(dtype, math.prod(shape), coded.nbytes(name), shape, coded.format(name))
    return found


def _unpickle(path: Path) -> dict[str, Tensor]:
    """Files from before torch 1.6 cannot be mapped, and are read whole."""
    tensors: dict[str, Tensor] = torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    return tensors


def float_tensors(folder: Path) -> dict[str, Stored]:
    """Describe all of a float checkpoint's tensors. Refuse one that holds integer or FP8 codes for weights."""
    check_floats(tensors := stored_tensors(folder))
    return tensors


def check_floats(tensors: Mapping[str, Stored]) -> None:
    """Refuse integer or FP8 weights, which transformers would cast to floats without their scales."""
    for name, one in tensors.items():
        # Wide integers and booleans also make tables of indices, and masks.
        is_weight = (one.is_codes and one.nbytes <= one.numel) or _WEIGHT.search(name.rpartition(".")[2])
        if one.dtype not in FLOATS and is_weight and not is_buffer(name):
            kind = re.sub(r"^(I|U|F)(?=\d)", lambda found: _SPELLED[found[0]], one.dtype).lower()
            raise QbenchError(
                f"{name} is stored as {kind}, so the checkpoint is quantized, and config.json has no "
                "quantization_config that says how. Name its float original."
            )


def stored_dtype(tensors: Mapping[str, Stored]) -> torch.dtype | None:
    """The dtype of most of the weights that are stored as floats. A config often names none, or a wrong one."""
    elements: Counter[torch.dtype] = Counter()
    for name, one in tensors.items():
        if one.dtype in FLOATS and not (one.format or is_buffer(name)):
            elements[FLOATS[one.dtype]] += one.numel
    return elements.most_common(1)[0][0] if elements else None


def is_buffer(name: str) -> bool:
    return _BUFFER.search(name) is not None


def read_tensors(folder: Path, wanted: Container[str]) -> Iterator[tuple[str, Tensor]]:
    """Yield the wanted tensors one at a time, as `stored_tensors` describes them."""
    if coded := quantized_folder(folder):
        yield from ((name, coded.decode(name)) for name in coded.weights if name in wanted)
    for path in weight_files(folder):
        if not (
            names := [name for name in read_header(path) if name in wanted and not (coded and name in coded.hidden)]
        ):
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
        self._homes = {name: path for path in weight_files(folder) for name in read_header(path)}
        self.shapes = {name: one.shape for name, one in float_tensors(folder).items()}
        self._coded = quantized_folder(folder)

    def chunks(self, name: str, multiple: int = 1, *, transposed: bool = False) -> Iterator[Tensor]:
        """Yield a tensor's rows, a `multiple` at a time or more. With `transposed`, its columns as rows."""
        rows, *rest = self.shapes[name][:: -1 if transposed else 1]
        step = max(1, _CHUNK_WEIGHTS // (math.prod(rest) * multiple)) * multiple
        if self._coded and name in self._coded.weights:
            yield from (self._coded.decode(name).T if transposed else self._coded.decode(name)).split(step)
            return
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
        """The last file that could not be mapped is kept."""
        if self._unmappable and self._unmappable[0] == path:
            return self._unmappable[1]
        self._unmappable = None
        tensors = _unpickle(path)
        if not zipfile.is_zipfile(path):
            self._unmappable = path, tensors
        return tensors


@contextmanager
def shards_within(nbytes: int | None) -> Iterator[None]:
    """A context in which no shard is larger than this, since each is gathered in memory."""
    token = _SMALLER_SHARDS.set(nbytes)
    try:
        yield
    finally:
        _SMALLER_SHARDS.reset(token)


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
        if batch and size + given.nbytes > min(SHARD_BYTES, _SMALLER_SHARDS.get() or SHARD_BYTES):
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
