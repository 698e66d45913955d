"""Exports to GGUF, with each weight in the GGML type that holds its codes and scales exactly."""

import math
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from qbench_kernels.elements import E2M1
from qbench_kernels.reference.encode_elements import element_codes
from qbench_quantizers.checkpoint.quantized.matrices import exponent_bytes, pack_bits
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.export.bits import narrowest
from qbench_quantizers.export.contents import Contents, Outline, refusal
from qbench_quantizers.formats import Format, get_format
from qbench_quantizers.formats.base import GGUF
from qbench_quantizers.formats.registry import export_format
from qbench_quantizers.gguf.container.file_types import FILE_TYPES, MOSTLY
from qbench_quantizers.gguf.container.tensors import FLOAT_TYPES, TENSOR_TYPES, TensorInfo, ggml_name
from qbench_quantizers.gguf.conversion import architectures
from qbench_quantizers.gguf.conversion.architectures import EMBEDDING, HEAD, TensorMapping
from qbench_quantizers.gguf.conversion.convert import ModelFile
from qbench_quantizers.gguf.conversion.families import family_of
from qbench_quantizers.gguf.conversion.hyperparameters import hyperparameters
from qbench_quantizers.grids import Grid, for_export, grid_of
from qbench_quantizers.layers.stored_dtypes import HALF_FORMATS
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.planning.mixes import is_quantizable

_NVFP4, _MXFP4 = "ggml_nvfp4", "ggml_mxfp4"
_SCALED = "nvfp4"  # the format whose blocks are GGML's NVFP4, under one more scale for the matrix
# general.file_type for a file that is mostly one type, where the type has no mix of its own name.
_MOSTLY = {"ggml_mxfp4": FILE_TYPES["mxfp4_moe"], **MOSTLY}
_BLOCK = 32
_SIGNED_TYPES = {"q4_0": 4, "q5_0": 5, "q8_0": 8}  # bits
_OTHERS = 'Use a GGML type or mix such as "q4_k_m", integers in groups such as "int4:symmetric=true", or "mxfp4".'


class GgufWriter:
    """Writes a GGUF file. Its constructor makes every check that needs no weights."""

    def __init__(self, outline: Outline, tokenizer: Path | None) -> None:
        skeleton = outline.skeleton
        self._mappings = architectures.tensor_mappings(skeleton)
        hyperparameters(skeleton.config)  # No scheme can mend a config that it refuses.
        rounded = next((entry.name for entry in outline.entries if entry.activations), None)
        if rounded or outline.caches:
            what, key = ("activations", "activations") if rounded else ("its cache", "kv_cache")
            raise QbenchError(
                f"{rounded or key}: a GGUF file holds only weights, and llama.cpp chooses how to round {what}. "
                f"Export a scheme without {key}, or use compressed-tensors."
            )
        entries = {entry.name: entry for entry in outline.entries if entry.format}
        self._types: dict[TensorMapping, str] = {}  # of the packed weights
        self._scaled: set[TensorMapping] = set()
        moves: dict[tuple[str, str], str] = {}
        for mapping in self._mappings:
            if (entry := entries.get(mapping.parameter)) is None:
                continue
            format = get_format(str(entry.format))
            try:
                type = self._types[mapping] = _type_at(mapping, format, skeleton.config)
            except QbenchError as error:
                raise refusal(entry, "GGUF", str(error)) from None
            if _is_scaled(format):
                self._scaled.add(mapping)
            tensor = TensorInfo(mapping.tensor, mapping.shape, type)
            ours, theirs = tensor.matrices * format.nbytes(*mapping.shape[-2:]), tensor.nbytes
            if theirs > ours:
                bits = (f"{8 * nbytes / tensor.numel:.4g}" for nbytes in (theirs, ours))
                moves.setdefault((format.name, type), "{} bits per weight, against {}".format(*bits))
        generation = outline.generation_config if isinstance(outline, Contents) else None
        self._file = ModelFile(skeleton.config, tokenizer, outline.name, generation)
        self.notices = self._file.notices + [
            f"{name} is written as {ggml_name(type)}, with the same values in {bits}"
            for (name, type), bits in moves.items()
        ]

    def size(self, tied: bool) -> int:
        """Returns the size that the file will have, if the matrices that stay float need 32 bits and none is NVFP4."""
        mappings = (one for one in self._mappings if not (tied and one.tensor == HEAD))
        return self._file.size({one: self._types.get(one, "f32") for one in mappings})

    def write(self, contents: Contents, path: Path) -> int:
        """Returns the file's size."""
        mappings = {mapping.tensor: mapping for mapping in self._mappings}
        if contents.shared(mappings[HEAD].parameter, mappings[EMBEDDING].parameter):
            del mappings[HEAD]
        types = {
            one: self._types.get(one) or _float_type(one, contents.floats[one.parameter]) for one in mappings.values()
        }
        for mapping in (one for one in mappings.values() if one in self._scaled):
            # The factor over the whole of an NVFP4 matrix has a tensor of its own.
            plane = for_export(contents.packed[mapping.parameter].tensor(), GGUF).planes["tensor_scale"].cpu()
            scale = plane.flatten().clone().view(torch.float32)
            self._file.vectors[mapping.tensor.removesuffix("weight") + "scale"] = scale

        def rows(mapping: TensorMapping) -> Iterator[Tensor]:
            if mapping in self._types:
                weight = contents.packed[mapping.parameter]
                for expert in range(mapping.shape[0]) if len(mapping.shape) == 3 else [None]:
                    yield mapping.part(ggml_rows(weight.tensor(expert), types[mapping]))
            else:
                values = mapping.part(contents.floats[mapping.parameter]).to(
                    "cpu", getattr(torch, FLOAT_TYPES[types[mapping]])
                )
                yield values.T if mapping.transposed else values

        return self._file.write(path, self._file_type(contents.mix), types, rows)

    def _file_type(self, mix: str | None) -> int:
        if mix in FILE_TYPES:
            return FILE_TYPES[str(mix)]
        weights: Counter[str] = Counter()
        for mapping, type in self._types.items():
            weights[type] += math.prod(mapping.shape)
        return (FILE_TYPES | _MOSTLY)[max(weights, key=weights.__getitem__, default="f32")]


def _is_scaled(format: Format) -> bool:
    return (stored := export_format(format, GGUF)) is not None and stored.name == _SCALED


def _type_at(mapping: TensorMapping, format: Format, config: Any) -> str:
    if len(mapping.shape) < 2:
        raise QbenchError("llama.cpp takes vectors only as floats. Remove the rule that packs it.")
    type = ggml_type(format, mapping.shape[-1])
    if _is_scaled(format) and not family_of(config.model_type).scales_matrices:
        raise QbenchError(f'llama.cpp\'s {config.model_type} ignores the scale of some matrices. Use "mxfp4".')
    if _is_scaled(format) and (any(getattr(config, key, False) for key in ("attention_bias", "mlp_bias"))):
        raise QbenchError('llama.cpp would scale this model\'s biases with their matrices. Use "mxfp4".')
    if _is_scaled(format) and not mapping.tensor.startswith("blk."):
        raise QbenchError('llama.cpp applies a scale for the matrix only within the layers. Use head = "q8_0".')
    return type


def _float_type(mapping: TensorMapping, values: Tensor) -> str:
    if not is_quantizable(mapping.tensor, mapping.shape):
        return "f32"
    return HALF_FORMATS.get(narrowest(values, (torch.float16, torch.bfloat16)).dtype, "f32")


def ggml_type(format: Format, cols: int) -> str:
    """Return the smallest GGML type that holds rows of `cols` weights in `format`, or raise if there is none."""
    stored = export_format(format, GGUF)
    if _is_scaled(format):
        type = _NVFP4
    elif stored is not None and stored.name in TENSOR_TYPES:
        type = stored.name
    elif stored is not None and (grid := grid_of(stored)) is not None:
        type = _type_of(grid)
    else:
        raise QbenchError(f"GGUF has no type for it. {_OTHERS}")
    if cols % TENSOR_TYPES[type].block:
        raise QbenchError(
            f"{ggml_name(type)} needs rows of whole blocks of {TENSOR_TYPES[type].block}, and these hold {cols} "
            'weights. Give it a rule with weights = "keep".'
        )
    return type


def _type_of(grid: Grid) -> str:
    if grid.element not in (None, E2M1):
        raise QbenchError(f"GGUF has no type for {grid.element.name.upper()} floats. {_OTHERS}")
    if grid.element is None and grid.scale_dtype != torch.float16:
        raise QbenchError(
            f"its scales are float32 ({grid.format.granularity}), and GGML's are float16, one for each {_BLOCK} "
            f'weights. Use "int{grid.bits}:group={_BLOCK}", or a GGML type such as "q8_0".'
        )
    if (grid.tile.cols or 0) % _BLOCK:
        raise QbenchError(
            f"GGML has one scale for each {_BLOCK} weights, and it has {grid.format.granularity}. "
            f"Use groups of a multiple of {_BLOCK}."
        )
    if grid.element is not None:
        return _MXFP4
    # GGML's zero points are floats, which would round these. A code less its zero point is exact, in one more bit.
    needed = grid.bits + (not grid.symmetric)
    if type := next((type for type, bits in _SIGNED_TYPES.items() if bits >= needed), None):
        return type
    raise QbenchError('8-bit codes less their zero points overflow Q8_0. Use "int8:group=32", which is symmetric.')


def ggml_rows(packed: PackedTensor, type: str) -> Tensor:
    """Return the blocks as uint8 [rows, bytes] on the CPU. NVFP4's leave out its `tensor_scale`."""
    packed, stored = for_export(packed, GGUF), export_format(packed.format, GGUF)
    assert stored is not None
    if stored.name == type:
        return packed.planes["data"].cpu()
    grid = grid_of(stored)
    assert grid is not None
    codes, scales = grid.unpack(packed.to("cpu"))
    rows, cols = codes.shape
    if type == _NVFP4:
        sizes = scales.scale.to(torch.float8_e4m3fn).view(torch.uint8).reshape(-1, 4)
        data = _nibbles(element_codes(E2M1, codes).reshape(-1, 16)).reshape(len(sizes), -1)
        return torch.cat([sizes, data], 1).reshape(rows, -1)

    def for_each_block(values: Tensor) -> Tensor:
        return values.repeat_interleave(cols // _BLOCK // values.shape[1], 1).reshape(-1, 1)

    blocks, sizes = codes.reshape(-1, _BLOCK), for_each_block(scales.scale)
    if type == _MXFP4:
        return torch.cat([exponent_bytes(sizes), _nibbles(element_codes(E2M1, blocks))], 1).reshape(rows, -1)
    signed = (blocks if scales.zero is None else blocks - for_each_block(scales.zero)).to(torch.int8)
    if type == "q8_0":
        fields = [signed.view(torch.uint8)]
    elif type == "q4_0":
        fields = [_nibbles((signed + 8).view(torch.uint8))]
    else:
        raised = (signed + 16).view(torch.uint8)
        fields = [pack_bits(raised >> 4, 1), _nibbles(raised & 15)]
    return torch.cat([sizes.half().view(torch.uint8), *fields], 1).reshape(rows, -1)


def _nibbles(blocks: Tensor) -> Tensor:
    """Pack each block's first half into the low nibbles, and its second half into the high ones."""
    low, high = blocks.chunk(2, 1)
    return low | high << 4
