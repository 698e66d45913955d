"""Our layers in compressed-tensors' terms: their stored names, their arguments in config.json, and their ranges."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from qbench_kernels.elements import E2M1, E4M3, Element
from qbench_quantizers.activations.formats import ActivationFormat
from qbench_quantizers.checkpoint.quantized.compressed_config import INTEGERS, MX_STORAGE, NVFP4, PACKED, PLAIN
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.checkpoint_loading import as_stored
from qbench_quantizers.compat.model_building import initialize_again
from qbench_quantizers.formats import Format
from qbench_quantizers.formats.base import COMPRESSED_TENSORS
from qbench_quantizers.formats.registry import export_format
from qbench_quantizers.granularity import ROW, TENSOR
from qbench_quantizers.grids import Grid, grid_of

_NUMBERS = re.compile(r"\.\d+(?=\.)")

# The library decodes these to bfloat16, whatever the model's dtype.
BFLOAT16_ONLY = (NVFP4, *MX_STORAGE.values())
_MX_BLOCK = 32
_MX_ARGUMENTS = {"strategy": "group", "group_size": _MX_BLOCK, "scale_dtype": "torch.uint8"}
# The GGML types that are plain symmetric integers, and the format with the same grid.
_NEAREST = {"q4_0": "int4:symmetric=true", "q5_0": "int5:symmetric=true", "q8_0": "int8:group=32"}


@dataclass(frozen=True)
class Piece:
    """One Linear layer of a checkpoint, as a part of a stack of experts."""

    module: str
    expert: int
    rows: slice


class CheckpointNames:
    """The names under which `save_pretrained` would store a model's tensors."""

    def __init__(self, skeleton: Any) -> None:
        self._skeleton = skeleton
        self._needs_plain: dict[str, bool] = {}
        state = skeleton.state_dict()
        stored = {id(tensor): name for name, tensor in as_stored(self._skeleton, state).items()}
        # The tensors that are stored whole, if under another name.
        self.whole: dict[str, str] = {name: stored[id(one)] for name, one in state.items() if id(one) in stored}

    def module(self, weight: str) -> str:
        return self.whole[weight].removesuffix(".weight")

    def needs_plain_weight(self, weight: str) -> bool:
        """Whether loading fails when this layer has no `weight`, as some architectures' initializers read it."""
        kind = _NUMBERS.sub("", weight)
        if kind not in self._needs_plain:
            alike = (name for name in self.whole if _NUMBERS.sub("", name) == kind)
            owners = {self._skeleton.get_submodule(name.removesuffix(".weight")) for name in alike}
            held = {owner: dict(owner._parameters) for owner in owners}
            try:
                for owner in owners:
                    del owner._parameters["weight"]
                initialize_again(self._skeleton)
                self._needs_plain[kind] = False
            except AttributeError:
                self._needs_plain[kind] = True
            finally:
                for owner, parameters in held.items():
                    owner._parameters = parameters
        return self._needs_plain[kind]

    def pieces(self, stack: str) -> list[Piece] | None:
        """Return the layers as which a stack [experts, out, in] is stored, or None if they are not runs of its rows."""
        if stack in self.whole:
            return None
        parameter = self._skeleton.get_parameter(stack)
        experts, rows, cols = parameter.shape
        shapes = as_stored(self._skeleton, {stack: parameter.detach()})
        if not all(name.endswith(".weight") and one.shape[1:] == (cols,) for name, one in shapes.items()):
            return None
        found = []
        numbered = torch.arange(experts * rows).view(experts, rows, 1)
        for name, numbers in as_stored(self._skeleton, {stack: numbered}).items():
            expert, start = divmod(first := int(numbers[0]), rows)
            if not torch.equal(numbers.flatten(), torch.arange(first, first + len(numbers))):
                return None
            found.append(Piece(name.removesuffix(".weight"), expert, slice(start, start + len(numbers))))
        return found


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
    if element is not None and element not in MX_STORAGE:
        raise QbenchError(f"it has no {element.name.upper()} floats. Use the format's default element.")


def _is_mx(grid: Grid) -> bool:
    return grid.scale_dtype == torch.float8_e8m0fnu


def storage_of(grid: Grid, inputs: ActivationFormat | None) -> str:
    """The library's name for how the codes are stored. vLLM chooses a kernel by it."""
    if grid.element is None:
        is_w8a8 = inputs is not None and (inputs.family, grid.bits, grid.symmetric) == ("int8", 8, True)
        return INTEGERS if inputs and is_w8a8 and {grid.tile, inputs.tile} <= {TENSOR, ROW} else PACKED
    if _is_mx(grid):
        return MX_STORAGE[grid.element]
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


def range_tensors(format: ActivationFormat, side: str, scale: Tensor, zero: Tensor | None) -> dict[str, Tensor]:
    """Return the tensors of a static range. `side` is "input", "output", "k" or "v"."""
    # The library would divide zeros by zero. This is the least that float16 holds.
    scale = scale.detach().to("cpu", torch.float32).reshape(1)
    tensors = {f"{side}_scale": torch.where(scale > 0, scale, 2.0**-24)}
    if zero is not None and not format.symmetric:
        tensors[f"{side}_zero_point"] = (zero.detach().cpu().reshape(1) - (1 << format.bits - 1)).to(torch.int8)
    return tensors
