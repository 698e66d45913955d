"""The grids of int2 to int8."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields

import torch
from torch import Tensor

from qbench_kernels.reference import integers
from qbench_kernels.reference.tiles import tile_ranges
from qbench_quantizers.formats.base import Format, KernelFormat
from qbench_quantizers.grids.base import LayoutGrid, Scales
from qbench_quantizers.packed import PackedTensor


@dataclass(frozen=True, kw_only=True)
class Clipped(KernelFormat):
    """An integer format for one matrix, whose grid fits its scales to only a share of each tile's range."""

    shares: Tensor = field(compare=False, repr=False)  # [bands, groups, 2]: of the least value, and of the largest

    @classmethod
    def of(cls, format: Format, shares: Tensor) -> "Clipped":
        return cls(**{one.name: getattr(format, one.name) for one in fields(KernelFormat)}, shares=shares)

    def nearest(self, weight: Tensor) -> PackedTensor:
        grid = IntegerGrid(self)
        scales = grid.fit(weight)
        return grid.pack(grid.round(weight, scales), scales)


class IntegerGrid(LayoutGrid):
    def __init__(self, format: KernelFormat) -> None:
        super().__init__(format)
        spec = self._spec = format.layout.integers
        self.bits, self.symmetric, self.lowest, self.highest = spec.bits, spec.symmetric, spec.lowest, spec.highest
        self.scale_dtype = torch.float16 if spec.grouped else torch.float32

    def fit_scales(self, weight: Tensor) -> Scales:
        low, high = tile_ranges(weight, self._sides)
        if isinstance(self.format, Clipped):
            low, high = low * self.format.shares[..., 0], high * self.format.shares[..., 1]
        return Scales(*integers.fit(self._spec, low, high))

    def round_codes(self, weight: Tensor, scales: Scales, first_column: int) -> Tensor:
        rows, cols = weight.shape[-2:]
        zero = None if scales.zero is None else self.spread(scales.zero, rows, cols)
        return integers.nearest_codes(self._spec, weight, self.spread(scales.scale, rows, cols), zero)

    def to_planes(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        return integers.pack(self._spec, codes, scales.scale, scales.zero)

    def from_planes(self, planes: Mapping[str, Tensor], cols: int) -> tuple[Tensor, Scales]:
        codes, scale, zero = integers.unpack(self._spec, planes, cols)
        return codes, Scales(scale, zero)
