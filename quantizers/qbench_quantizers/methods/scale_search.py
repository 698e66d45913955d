"""The scales that are worth trying for a group of weights, as each kind of format can store them."""

import functools
from abc import ABC, abstractmethod

import torch
from torch import Tensor

from qbench_kernels.ggml.blocks import BlockType
from qbench_kernels.reference.feedback import WIDEST_STRIP, Levels
from qbench_quantizers.formats import Format
from qbench_quantizers.formats.ggml import block_type_of
from qbench_quantizers.grids import Grid, Scales, grid_of
from qbench_quantizers.grids.base import LayoutGrid
from qbench_quantizers.grids.floating import OcpGrid
from qbench_quantizers.packed import PackedTensor

_CANDIDATES = 128
_GOLDEN = (5**0.5 - 1) / 2
_LARGEST_HALF = 65504.0
# How far a candidate's range may end inside the targets' own, in gaps between levels; and outside it.
_CLIPPED, _GROWN, _GROWN_GAPS = 1.2, 0.2, 0.5
_HEADROOM = 1.05  # of a k-quant's units, as feedback makes the targets larger


class ScaleSearch(ABC):
    """Offers candidates for one group of columns after another, and packs what was chosen."""

    levels: Levels
    group: int  # the columns that share a scale
    is_fine = True  # whether a group has many scales to choose from that are about as good

    @abstractmethod
    def offer(self, column: int, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Steps and drops [rows, candidates], for targets [rows, size] in the group that holds `column`."""

    @abstractmethod
    def take(self, column: int, chosen: Tensor) -> None:
        """Keeps each row's choice from the last offer."""

    @abstractmethod
    def pack(self, levels: Tensor) -> PackedTensor:
        """The weight with these levels [rows, columns], under the scales that were taken."""


def search_for(weight: Tensor, format: Format) -> ScaleSearch | None:
    """None for a format whose levels only its own code knows."""
    if (type := block_type_of(format)) is not None:
        return _InBlocks(weight, format, type)
    grid = grid_of(format)
    return _OnGrid(weight, grid) if isinstance(grid, LayoutGrid) else None


@functools.cache
def _evenly(count: int, device: torch.device) -> tuple[Tensor, Tensor]:
    """Points that cover the unit square evenly, with no two on a line along either axis."""
    index = torch.arange(count, dtype=torch.float32, device=device)
    return (index + 0.5) / count, index * _GOLDEN % 1


def _spanning(levels: Levels, targets: Tensor) -> Tensor:
    """The least step at which no target is clipped, as [..., 1]."""
    low, high = targets.aminmax(dim=-1, keepdim=True)
    return torch.maximum(high / levels.highest, low / levels.lowest)


def _symmetric(levels: Levels, gaps: float, targets: Tensor, count: int) -> Tensor:
    """Steps around that one. Those below it clip the largest target by up to a gap or so."""
    least = max(1 - 2 * _CLIPPED / gaps, 0.5)
    return _spanning(levels, targets) * (least + (1 + _GROWN - least) * _evenly(count, targets.device)[0])


def _affine(gaps: float, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    """Steps and drops, for ranges whose ends each lie a little inside or outside the targets' own."""
    gap, clip = (high - low) / gaps, min(_CLIPPED, gaps / 4)
    grow = max(_GROWN_GAPS, gaps / 30) if gaps > 3 else 0.2
    first, second = ((clip + grow) * share - grow for share in _evenly(_CANDIDATES, low.device))
    return gap * (1 - (first + second) / gaps), -(low + gap * first)


def _half(values: Tensor) -> Tensor:
    return values.clamp(-_LARGEST_HALF, _LARGEST_HALF).half().float()


class _InBlocks(ScaleSearch):
    """A GGML type. The units that a k-quant's sub-blocks share are set first, so that the widest of them just fits."""

    def __init__(self, weight: Tensor, format: Format, type: BlockType) -> None:
        self._format, self._type, self.group = format, type, type.size
        table = None if type.table is None else torch.tensor(type.table, dtype=torch.float32)
        self.levels = Levels(*type.levels, table=table)
        self._gaps = type.levels[1] - type.levels[0] if table is None else len(table) - 1
        blocks = weight.reshape(len(weight), -1, type.count, type.size)
        # As `BlockType.read_scales` gives them: the unit, the depth unit, the scales, then the depths.
        self._fields = weight.new_ones(*blocks.shape[:2], 2 + 2 * type.count)
        self._fields[..., 1] = 0
        if type.count > 1 and type.is_affine:
            low, high = self._ends(blocks)
            widest = torch.cat([(high - low) / self._gaps, -low], -1).amax(2)
            self._fields[..., :2] = _half(widest * (_HEADROOM / type.scales[1]))
        elif type.count > 1:
            widest = torch.minimum(_spanning(self.levels, blocks), _spanning(self.levels, -blocks)).amax((2, 3))
            self._fields[..., 0] = _half(widest * (_HEADROOM / type.scales[1]))
        self._offered: list[Tensor] = []

    def _ends(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        low, high = targets.aminmax(dim=-1, keepdim=True)
        return low.clamp(max=0) if self._type.count > 1 else low, high  # a k-quant's depths have no sign

    def offer(self, column: int, targets: Tensor) -> tuple[Tensor, Tensor]:
        type = self._type
        if type.is_affine:
            wanted = list(_affine(self._gaps, *self._ends(targets)))
        else:  # The levels reach further below zero than above, and a negative step mirrors them.
            both = [sign * _symmetric(self.levels, self._gaps, sign * targets, _CANDIDATES // 2) for sign in (1, -1)]
            wanted = [torch.cat(both, 1)]
        if type.count == 1:
            found = self._offered = [_half(part) for part in wanted]
        else:
            units = self._fields[:, column // (type.size * type.count), : len(wanted)].T[..., None]
            gains = torch.where(units != 0, units.reciprocal(), 0)
            self._offered = [
                (part * gain).round_().clamp_(*type.scales) for part, gain in zip(wanted, gains, strict=True)
            ]
            found = [part * unit for part, unit in zip(self._offered, units, strict=True)]
        return found[0], found[1] if type.is_affine else torch.zeros_like(found[0])

    def take(self, column: int, chosen: Tensor) -> None:
        count = self._type.count
        block, sub = divmod(column // self.group, count)
        for kind, part in enumerate(self._offered):
            self._fields[:, block, kind if count == 1 else 2 + kind * count + sub] = part.gather(1, chosen[:, None])[
                :, 0
            ]

    def pack(self, levels: Tensor) -> PackedTensor:
        table = self.levels.table
        codes = (
            levels - self.levels.lowest if table is None else torch.bucketize(levels, table.to(levels), out_int32=True)
        )
        data = self._type.write(self._fields.flatten(0, 1).cpu().numpy(), codes.byte().cpu().numpy())
        planes = {"data": torch.from_numpy(data).view(len(levels), -1).to(levels.device)}
        return PackedTensor(self._format, levels.shape, planes)


class _OnGrid(ScaleSearch):
    """An integer or small float format. A scale that spans several rows, or a long run of columns, stays as fitted."""

    def __init__(self, weight: Tensor, grid: Grid) -> None:
        self._grid, self.group = grid, grid.tile.cols or weight.shape[1]
        self._is_fixed = grid.tile.rows != 1 or grid.tile.cols is None or self.group > WIDEST_STRIP
        self.is_fine = not self._is_fixed and not isinstance(grid, OcpGrid)
        self.levels = Levels(grid.lowest, grid.highest)
        if (element := grid.element) is not None:
            gap = 2.0**-element.mantissa_bits
            self.levels = Levels(grid.lowest, grid.highest, gap * 2.0 ** (1 - element.bias), gap)
        # Joined weights must get one matrix scale, though a corrected weight may pass the peak that they share.
        peak = getattr(grid.format, "least_peak", 0.0)
        self._offered = self._scales = grid.fit(weight.clamp(-peak, peak) if peak else weight)

    def offer(self, column: int, targets: Tensor) -> tuple[Tensor, Tensor]:
        grid, gaps, zeros = self._grid, self._grid.highest - self._grid.lowest, None
        if self._is_fixed:
            own = grid.at(self._scales, column)
            found = own.map(lambda part: grid.spread(part, len(targets), 1).expand(len(targets), 1))
        else:
            if grid.element is not None:
                # A float's gaps grow with its values, so a larger step can suit a group better.
                steps = _spanning(self.levels, targets) * (0.6 + 1.4 * _evenly(32, targets.device)[0])
            elif grid.symmetric:
                steps = _symmetric(self.levels, gaps, targets, _CANDIDATES // 2)
            else:
                low, high = targets.aminmax(dim=-1, keepdim=True)
                steps, drops = _affine(gaps, low.clamp(max=0), high.clamp(min=0))
                zeros = torch.where(steps > 0, drops / steps, 0)
            found = self._offered = grid.storable(steps, zeros, self._scales.matrix)
        step = found.step
        return step, torch.zeros_like(step) if found.zero is None else found.zero * step

    def take(self, column: int, chosen: Tensor) -> None:
        own: Scales = self._grid.at(self._scales, column)
        for kept, offered in ((own.scale, self._offered.scale), (own.zero, self._offered.zero)):
            if kept is not None and offered is not None:
                kept.copy_(offered.gather(1, chosen[:, None]))

    def pack(self, levels: Tensor) -> PackedTensor:
        return self._grid.pack(levels, self._scales)
