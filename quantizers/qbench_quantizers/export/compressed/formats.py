"""Our formats in compressed-tensors' terms: the arguments in config.json, and the tensors of one matrix."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qbench_kernels.elements import E2M1, E2M3, E4M3, Element
from qbench_kernels.reference.encode_elements import element_codes
from qbench_quantizers.activations.formats import ActivationFormat
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.export.bits import exponent_bytes, pack_bits
from qbench_quantizers.export.compressed.names import Piece
from qbench_quantizers.formats import Format
from qbench_quantizers.formats.base import COMPRESSED_TENSORS
from qbench_quantizers.formats.registry import export_format
from qbench_quantizers.granularity import ROW, TENSOR
from qbench_quantizers.grids import Grid, Scales, grid_of

PACKED, PLAIN, INTEGERS, NVFP4 = "pack-quantized", "naive-quantized", "int-quantized", "nvfp4-pack-quantized"

_MX_STORAGE = {E2M1: "mxfp4-pack-quantized", E2M3: "mxfp6-pack-quantized", E4M3: "mxfp8-quantized"}
# The library decodes these to bfloat16, whatever the model's dtype.
BFLOAT16_ONLY = (NVFP4, *_MX_STORAGE.values())
_MX_BLOCK = 32
_MX_ARGUMENTS = {"strategy": "group", "group_size": _MX_BLOCK, "scale_dtype": "torch.uint8"}
# The GGML types that are plain symmetric integers, and the format with the same grid.
_NEAREST = {"q4_0": "int4:symmetric=true", "q5_0": "int5:symmetric=true", "q8_0": "int8:group=32"}


@dataclass(frozen=True)
class Layer:
    """A module's weight, or a stack of experts, that is quantized or multiplies quantized inputs."""

    parameter: str
    grid: Grid | None  # None: the weight stays float
    storage: str
    inputs: ActivationFormat | None
    group: dict[str, Any]  # its entry in config_groups, less the targets
    pieces: list[Piece] = field(default_factory=list)  # of a stack


def exportable_grid(format: Format, cols: int) -> Grid:
    """Return the format's grid, or raise if compressed-tensors has no equivalent."""
    stored = export_format(format, COMPRESSED_TENSORS)
    grid = grid_of(stored) if stored else None
    if grid is None:
        instead = f'"{_NEAREST[format.name]}"' if format.name in _NEAREST else "an integer, FP8, MX or NVFP4 format"
        raise QbenchError(f"it has no such format. Use {instead}; GGML's types go to GGUF.")
    _check_element(grid.element)
    if _is_mx(grid) and ((grid.tile.cols or 0) % _MX_BLOCK or cols % _MX_BLOCK):
        raise QbenchError(f'its MX formats have whole blocks of {_MX_BLOCK}. Use "mxfp4".')
    return grid


def _check_element(element: Element | None) -> None:
    if element is not None and element not in _MX_STORAGE:
        raise QbenchError(f"it has no {element.name.upper()} floats. Use the format's default element.")


def _is_mx(grid: Grid) -> bool:
    return grid.scale_dtype == torch.float8_e8m0fnu


def storage_of(grid: Grid, inputs: ActivationFormat | None) -> str:
    """The library's name for how the codes are stored. vLLM chooses a kernel by it."""
    if grid.element is None:
        is_w8a8 = inputs is not None and (inputs.family, grid.bits, grid.symmetric) == ("int8", 8, True)
        return INTEGERS if inputs and is_w8a8 and {grid.tile, inputs.tile} <= {TENSOR, ROW} else PACKED
    if _is_mx(grid):
        return _MX_STORAGE[grid.element]
    if grid.element == E2M1:
        return NVFP4
    return "float-quantized" if inputs is not None and inputs.element == E4M3 else PLAIN


def weight_arguments(grid: Grid) -> dict[str, Any]:
    sharing: dict[str, Any]
    if _is_mx(grid):
        sharing = _MX_ARGUMENTS
    elif grid.element == E2M1:
        sharing = {"strategy": "tensor_group", "group_size": grid.tile.cols, "scale_dtype": "torch.float8_e4m3fn"}
    elif grid.tile in (TENSOR, ROW):
        sharing = {"strategy": "tensor" if grid.tile == TENSOR else "channel"}
    elif grid.tile.rows == 1:
        sharing = {"strategy": "group", "group_size": grid.tile.cols}
    else:
        sharing = {"strategy": "block", "block_structure": [grid.tile.rows, grid.tile.cols]}
    return _arguments(grid.bits, grid.element, grid.symmetric, False) | sharing


def activation_arguments(format: ActivationFormat, cols: int) -> dict[str, Any]:
    _check_element(format.element)
    sharing: dict[str, Any]
    if format.tile in (TENSOR, ROW):
        sharing = {"strategy": "tensor" if format.static else "token"}
    elif format.static:
        raise QbenchError(f'its static scales are one for a whole tensor. Use "{format.family}:static".')
    elif cols % (format.tile.cols or 1):
        raise QbenchError(f"its blocks must fill a row of {cols} channels. Use a block that divides it.")
    else:
        sharing = _MX_ARGUMENTS if format.rule else {"strategy": "group", "group_size": format.tile.cols}
    return _arguments(format.bits, format.element, format.symmetric, not format.static) | sharing


def _arguments(bits: int, element: Element | None, symmetric: bool, dynamic: bool) -> dict[str, Any]:
    return {"num_bits": bits, "type": "float" if element else "int", "symmetric": symmetric, "dynamic": dynamic}


def weight_tensors(grid: Grid, storage: str, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
    """Return the tensors that replace one matrix's `weight`, by the last part of each name."""
    scale = scales.scale.reshape(1) if grid.tile == TENSOR else scales.scale
    if grid.element is None:
        return _integer_tensors(grid, storage, codes, scales.zero) | {"weight_scale": scale.to(grid.scale_dtype)}
    if grid.element == E4M3:
        tensors = {"weight": codes.to(torch.float8_e4m3fn)}
    else:
        tensors = {"weight_packed": pack_bits(element_codes(grid.element, codes), grid.bits)}
    if _is_mx(grid):
        repeats = (grid.tile.cols or 0) // _MX_BLOCK
        return tensors | {"weight_scale": exponent_bytes(scale).repeat_interleave(repeats, 1)}
    if scales.matrix is not None:
        # The library divides by it. Under a scale too small to invert, every weight is zero in bfloat16 anyway.
        inverse = scales.matrix.reshape(1).reciprocal()
        tensors["weight_global_scale"] = inverse.clamp(max=torch.finfo(torch.float32).max)
    return tensors | {"weight_scale": scale.to(grid.scale_dtype)}


def _integer_tensors(grid: Grid, storage: str, codes: Tensor, zero: Tensor | None) -> dict[str, Tensor]:
    """Store codes and zero points as the library does: signed, or if packed, plus half the range."""
    half = 1 << grid.bits - 1
    unsigned = codes + half if zero is None else codes
    if storage == PACKED:
        tensors = {"weight_packed": _words(unsigned, grid.bits), "weight_shape": torch.tensor(codes.shape)}
    else:
        tensors = {"weight": (unsigned - half).to(torch.int8)}
    if zero is not None and storage == PACKED and grid.tile.rows == 1:
        tensors["weight_zero_point"] = _words(zero.T, grid.bits).T.contiguous()
    elif zero is not None:
        tensors["weight_zero_point"] = ((zero.reshape(1) if grid.tile == TENSOR else zero) - half).to(torch.int8)
    return tensors


def _words(unsigned: Tensor, bits: int) -> Tensor:
    return pack_bits(unsigned.to(torch.uint8), bits, 4).view(torch.int32)


def range_tensors(format: ActivationFormat, side: str, scale: Tensor, zero: Tensor | None) -> dict[str, Tensor]:
    """Return the tensors of a static range. `side` is "input", "output", "k" or "v"."""
    # The library would divide zeros by zero. This is the least that float16 holds.
    scale = scale.detach().to("cpu", torch.float32).reshape(1)
    tensors = {f"{side}_scale": torch.where(scale > 0, scale, 2.0**-24)}
    if zero is not None and not format.symmetric:
        tensors[f"{side}_zero_point"] = (zero.detach().cpu().reshape(1) - (1 << format.bits - 1)).to(torch.int8)
    return tensors
