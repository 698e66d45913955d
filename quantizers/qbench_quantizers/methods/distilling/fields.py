"""Opens a packed matrix's bytes into levels and scales that can be changed, and packs them again.

A row is runs of `size` weights, and weight = level * step - drop, with a step and a drop for each run.
"""

import math
from abc import ABC, abstractmethod

import numpy as np
import torch
from torch import Tensor

from qbench_kernels.ggml.blocks import BlockType
from qbench_kernels.ggml.codebook_types import CodebookType
from qbench_kernels.reference.decode import element_values
from qbench_quantizers.formats.ggml import block_type_of, codebook_type_of
from qbench_quantizers.grids import Grid, Scales, grid_of
from qbench_quantizers.packed import PackedTensor

_LARGEST_HALF = torch.finfo(torch.float16).max


class Fields(ABC):
    """What one format stores about one matrix. `gains` are what learns: the logarithms of factors on its scales."""

    size: int
    gains: list[Tensor]
    table: Tensor | None = None  # every level, in rising order. None if a weight's code cannot be chosen on its own
    zeros: Tensor | None = None  # [rows, runs]: a run's levels are the table's less this

    def __init__(self, packed: PackedTensor) -> None:
        self._format, self._shape, self._device = packed.format, packed.shape, packed.device

    @abstractmethod
    def levels(self, packed: PackedTensor) -> Tensor:
        """[rows, cols]. Each is exact in bfloat16."""

    @abstractmethod
    def scales(self) -> tuple[Tensor, Tensor | None]:
        """The steps and any drops, [rows, runs], as they would be stored. Gradients pass through that rounding."""

    @abstractmethod
    def pack(self, levels: Tensor) -> PackedTensor: ...

    def _from_blocks(self, blocks: np.ndarray) -> PackedTensor:
        data = torch.from_numpy(blocks).view(self._shape[0], -1).to(self._device)
        return PackedTensor(self._format, self._shape, {"data": data})


def fields_of(packed: PackedTensor) -> Fields:
    """For a format that `Finetune.serves`."""
    if blocks := block_type_of(packed.format):
        return _BlockFields(packed, blocks)
    if codebook := codebook_type_of(packed.format):
        return _CodebookFields(packed, codebook)
    grid = grid_of(packed.format)
    assert grid is not None
    return _GridFields(packed, grid)


def _through(free: Tensor, stored: Tensor) -> Tensor:
    """The values of `stored`, with the gradient of `free`."""
    return stored.detach() + (free - free.detach())


def _as_half(free: Tensor) -> Tensor:
    return _through(free, free.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().float())


def _gain(like: Tensor) -> Tensor:
    return torch.zeros_like(like, requires_grad=True)


class _BlockFields(Fields):
    """A GGML type whose codes are independent. A block's float16 units learn."""

    def __init__(self, packed: PackedTensor, type: BlockType) -> None:
        super().__init__(packed)
        self._type, self.size = type, type.size
        self._stored = torch.from_numpy(type.read_scales(packed.planes["data"].cpu().numpy())).to(self._device)
        self.gains = [_gain(self._stored[:, :1].contiguous()) for _ in range(1 + type.is_affine)]
        evenly = torch.arange(type.levels[0], type.levels[1] + 1)
        self.table = (evenly if type.table is None else torch.tensor(type.table)).to(self._device, torch.float32)

    def levels(self, packed: PackedTensor) -> Tensor:
        # With its scales replaced by steps of 1 and no drops, a block decodes to its levels.
        type, plain = self._type, np.ones((1, self._stored.shape[1]), np.float32)
        plain[:, 1] = 0
        least, most = (type.write(plain, np.full(type.count * type.size, code, np.uint8)) for code in (0, 255))
        of_codes, blocks = least ^ most, packed.planes["data"].cpu().numpy().reshape(len(self._stored), -1)
        return self._from_blocks(blocks & of_codes | least & ~of_codes).decode()

    def scales(self) -> tuple[Tensor, Tensor | None]:
        units, parts = self._fields().split([2, 2 * self._type.count], 1)
        steps, drops = (units[..., None] * parts.view(-1, 2, self._type.count)).unbind(1)
        rows = self._shape[0]
        return steps.reshape(rows, -1), drops.reshape(rows, -1) if self._type.is_affine else None

    def pack(self, levels: Tensor) -> PackedTensor:
        assert self.table is not None
        lowest, highest = self._type.levels
        places = torch.searchsorted(self.table, torch.arange(lowest, highest + 1, device=self._device)).byte()
        codes = places.cpu().numpy()[(levels - lowest).byte().cpu().numpy()]
        return self._from_blocks(self._type.write(self._fields().detach().cpu().numpy(), codes))

    def _fields(self) -> Tensor:
        """As `read_scales` gives them. The first gain scales a whole block about 0, and the second shifts it."""
        unit, depth_unit, parts = self._stored.split([1, 1, 2 * self._type.count], 1)
        if self._type.is_affine:
            depth_unit = _as_half(depth_unit * (self.gains[0] + self.gains[1] / 2).exp())
        return torch.cat([_as_half(unit * self.gains[0].exp()), depth_unit, parts], 1)


class _CodebookFields(Fields):
    """An IQ1, IQ2 or IQ3 type. A block's float16 unit learns, and the points stay."""

    def __init__(self, packed: PackedTensor, type: CodebookType) -> None:
        super().__init__(packed)
        self._type, self.size = type, type.size
        self._data = packed.planes["data"].cpu().numpy()
        stored = type.read(self._data)
        self._units = torch.from_numpy(stored.units).to(self._device)[:, None]
        self._odd = torch.from_numpy(2 * stored.scales + 1).to(self._device, torch.float32)
        self.gains = [_gain(self._units)]

    def levels(self, packed: PackedTensor) -> Tensor:
        return torch.from_numpy(self._type.values(self._type.read(self._data))).view(self._shape).to(self._device)

    def scales(self) -> tuple[Tensor, Tensor | None]:
        return (self._unit() * self._odd).view(self._shape[0], -1), None

    def pack(self, levels: Tensor) -> PackedTensor:
        units = self._unit().detach()[:, 0].cpu().numpy()
        return self._from_blocks(self._type.write(self._type.read(self._data)._replace(units=units)))

    def _unit(self) -> Tensor:
        return _as_half(self._units * self.gains[0].exp())


class _GridFields(Fields):
    """A format with a grid. Scales of 16 bits or more learn: the next of a smaller float is too far away."""

    def __init__(self, packed: PackedTensor, grid: Grid) -> None:
        super().__init__(packed)
        self._grid, self._start = grid, grid.unpack(packed)[1]
        self.size = math.gcd(grid.tile.cols or 0, self._shape[1])
        self.gains = [_gain(self._start.scale)] if grid.scale_dtype.itemsize > 1 else []
        self.zeros = None if self._start.zero is None else self._by_run(self._start.zero)
        if grid.element is None:
            table = torch.arange(grid.lowest, grid.highest + 1, device=self._device)
        else:
            table = element_values(grid.element, torch.arange(1 << grid.bits, device=self._device).byte()).unique()
        table = table[table.isfinite()].float()
        self.table = table if grid.holds(table) else None

    def levels(self, packed: PackedTensor) -> Tensor:
        return self._grid.unpack(packed)[0] - self._zero_of_each()

    def scales(self) -> tuple[Tensor, Tensor | None]:
        return self._by_run(self._scales().step), None

    def pack(self, levels: Tensor) -> PackedTensor:
        return self._grid.pack(levels + self._zero_of_each(), self._scales())

    def _scales(self) -> Scales:
        start = self._start
        if not self.gains:
            return start
        free = (start.scale * self.gains[0].exp()).clamp(max=torch.finfo(self._grid.scale_dtype).max)
        return Scales(
            _through(free, self._grid.storable(free, start.zero, start.matrix).scale), start.zero, start.matrix
        )

    def _zero_of_each(self) -> Tensor | float:
        return 0.0 if self.zeros is None else self.zeros.repeat_interleave(self.size, 1)

    def _by_run(self, per_tile: Tensor) -> Tensor:
        (rows, cols), tile = self._shape, self._grid.tile
        if tile.rows != 1:
            per_tile = per_tile.repeat_interleave(min(tile.rows or rows, rows), 0)[:rows]
        if (runs := (tile.cols or cols) // self.size) > 1:
            per_tile = per_tile.repeat_interleave(min(runs, cols // self.size), 1)[:, : cols // self.size]
        return per_tile
