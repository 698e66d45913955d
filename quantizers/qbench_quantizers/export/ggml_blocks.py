"""Moves a packed weight's codes and scales into the GGML type that holds them exactly."""

import torch
from torch import Tensor

from qbench_kernels.elements import E2M1
from qbench_kernels.reference.encode_elements import element_codes
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.export.bits import exponent_bytes, pack_bits
from qbench_quantizers.formats import Format
from qbench_quantizers.formats.base import GGUF
from qbench_quantizers.formats.registry import export_format
from qbench_quantizers.gguf.container.tensors import TENSOR_TYPES, ggml_name
from qbench_quantizers.grids import Grid, for_export, grid_of
from qbench_quantizers.packed import PackedTensor

NVFP4, _MXFP4 = "nvfp4", "ggml_mxfp4"

_BLOCK = 32
_SIGNED_TYPES = {"q4_0": 4, "q5_0": 5, "q8_0": 8}  # bits
_OTHERS = 'Use a GGML type or mix such as "q4_k_m", integers in groups such as "int4:symmetric=true", or "mxfp4".'


def ggml_type(format: Format, cols: int) -> str:
    """The smallest type that holds rows of `cols` weights in `format`. If there is none, the error says why."""
    stored = export_format(format, GGUF)
    if stored is not None and stored.name in TENSOR_TYPES:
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
    """Uint8 [rows, bytes] on the CPU. NVFP4's rows are without its `tensor_scale`."""
    packed, stored = for_export(packed, GGUF), export_format(packed.format, GGUF)
    assert stored is not None
    if stored.name == type != NVFP4:
        return packed.planes["data"].cpu()
    grid = grid_of(stored)
    assert grid is not None
    codes, scales = grid.unpack(packed.to("cpu"))
    rows, cols = codes.shape
    if type == NVFP4:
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


def tensor_scale(packed: PackedTensor) -> Tensor:
    """The factor over the whole of an NVFP4 matrix, which a file keeps in a tensor of its own."""
    return for_export(packed, GGUF).planes["tensor_scale"].cpu().flatten().clone().view(torch.float32)


def _nibbles(blocks: Tensor) -> Tensor:
    """A block's first half goes in the low nibbles, and its second half in the high ones."""
    low, high = blocks.chunk(2, 1)
    return low | high << 4
