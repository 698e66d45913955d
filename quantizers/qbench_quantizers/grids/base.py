"""What every grid does. A weight [..., rows, cols] is (code - zero) * step, with a zero and a step for each tile.

Codes are float32 tensors of the numbers on the grid: whole numbers, or the values of a small float.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from qbench_kernels.elements import Element
from qbench_kernels.reference import tiles
from qbench_kernels.rounding import resolve
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats.base import Format, KernelFormat
from qbench_quantizers.formats.sweep import Swept
from qbench_quantizers.granularity import ROW, Tile
from qbench_quantizers.packed import PackedTensor, encode


@dataclass(frozen=True, eq=False)
class Scales:
    """The numbers that are stored beside the codes, in float32."""

    scale: Tensor  # [..., bands, groups]
    zero: Tensor | None = None  # likewise, where the grid is not symmetric
    matrix: Tensor | None = None  # [..., 1, 1]: nvfp4's scale for the whole matrix

    @property
    def step(self) -> Tensor:
        return self.scale if self.matrix is None else self.scale * self.matrix

    def map(self, change: Callable[[Tensor], Tensor]) -> "Scales":
        zero, matrix = (None if part is None else change(part) for part in (self.zero, self.matrix))
        return Scales(change(self.scale), zero, matrix)


class Grid(ABC):
    """The values that a format can store. A subclass sets the attributes below and writes the abstract methods."""

    bits: int
    lowest: float
    highest: float
    scale_dtype: torch.dtype
    element: Element | None = None
    symmetric = True
    has_matrix_scale = False  # one more scale, above those of the tiles

    def __init__(self, format: Format, tile: Tile = ROW) -> None:
        """`tile` is what shares a scale."""
        self.format, self.tile, self._sides = format, tile, (tile.rows, tile.cols)

    def __repr__(self) -> str:
        return f"Grid({self.format.name})"

    def fit(self, weight: Tensor, importance: Tensor | None = None) -> Scales:
        """The scales that `encode` would store. `importance` [..., cols] is for a format that searches for them."""
        if isinstance(self.format, Swept) and weight.numel():
            return self.unpack(encode(weight, self.format, importance))[1]
        return self.fit_scales(weight.detach().float())

    def storable(self, step: Tensor, zero: Tensor | None = None, matrix: Tensor | None = None) -> Scales:
        """The nearest scales that the format can hold, for steps and zero points of any value."""
        scale = step.detach().clamp(min=0).to(self.scale_dtype).float()
        return Scales(scale, None if zero is None else zero.detach().float().round().clamp(0, self.highest).abs())

    def round(self, weight: Tensor, scales: Scales, *, first_column: int = 0) -> Tensor:
        """The codes of a weight, saturating. Only stochastic casting needs to know a slice's `first_column`."""
        return self.round_codes(weight.detach().float(), scales, first_column)

    def values(self, codes: Tensor, scales: Scales) -> Tensor:
        rows, cols = codes.shape[-2:]
        centred = codes if scales.zero is None else codes - self.spread(scales.zero, rows, cols)
        return centred * self.spread(scales.step, rows, cols)

    def at(self, scales: Scales, column: int) -> Scales:
        """The scales of the group that holds one column."""
        if self.tile.cols is None:
            return scales
        group = column // self.tile.cols
        zero = None if scales.zero is None else scales.zero.narrow(-1, group, 1)
        return Scales(scales.scale.narrow(-1, group, 1), zero, scales.matrix)

    def spread(self, per_tile: Tensor, rows: int, cols: int) -> Tensor:
        """One number for each tile, in a shape that broadcasts against [..., rows, cols]."""
        return tiles.spread(per_tile, self._sides, rows, cols)

    def pack(self, codes: Tensor, scales: Scales) -> PackedTensor:
        """Refuses what it would not give back exactly."""
        codes, scales = codes.detach().float(), scales.map(lambda part: part.detach().float())
        *stack, rows, cols = codes.shape
        self._check(codes, scales)
        layout = self.format.layout
        shapes = layout.plane_shapes(rows, cols, math.prod(stack)) if layout else {}
        if layout and codes.numel() == 0:
            planes = {name: codes.new_zeros(shape, dtype=torch.uint8) for name, shape in shapes.items()}
        else:
            flat = self.to_planes(codes.flatten(0, -2), scales.map(lambda part: part.flatten(0, -2)))
            planes = {name: flat[name].contiguous().view(shapes.get(name, flat[name].shape)) for name in shapes or flat}
        return PackedTensor(self.format, codes.shape, planes)

    def unpack(self, packed: PackedTensor) -> tuple[Tensor, Scales]:
        if (packed.format.layout or packed.format.name) != (self.format.layout or self.format.name):
            raise QbenchError(f"{self.format.name} cannot read a weight in {packed.format.name}. Use that one's grid.")
        if 0 in packed.shape:
            codes = torch.zeros(packed.shape, device=packed.device)
            return codes, self.fit(codes)
        planes = {name: plane.flatten(0, -2) for name, plane in packed.planes.items()}
        codes, scales = self.from_planes(planes, packed.shape[-1])
        return codes.reshape(packed.shape), scales.map(lambda part: part.reshape(*packed.shape[:-2], -1, part.shape[1]))

    def _check(self, codes: Tensor, scales: Scales) -> None:
        name, stack = self.format.name, codes.shape[:-2]
        counts = (*stack, *tiles.tile_counts(self._sides, *codes.shape[-2:]))
        wanted = [counts, None if self.symmetric else counts, (*stack, 1, 1) if self.has_matrix_scale else None]
        parts = scales.scale, scales.zero, scales.matrix
        found = [None if part is None else tuple(part.shape) for part in parts]
        if found != wanted:
            raise QbenchError(
                f"{name}: codes {list(codes.shape)} take a scale, zero and matrix scale of shapes {wanted}, "
                f"not {found}. Pass scales as `fit` gives them."
            )
        if not self.values(codes, scales).isfinite().all():
            raise QbenchError(
                f"a weight is NaN, or too large for {name}. Use a format with more range, or keep this tensor float."
            )
        if not (self._holds_scales(scales) and self.holds(codes)):
            raise QbenchError(f"{name} cannot store these codes or scales exactly. Round them to its grid first.")

    def _holds_scales(self, scales: Scales) -> bool:
        exact = torch.equal(self.storable(scales.scale, scales.zero).scale, scales.scale)
        return exact and (scales.zero is None or self.holds(scales.zero))

    def holds(self, codes: Tensor) -> bool:
        """Whether every code is on the grid."""
        return torch.equal(codes.round().clamp(self.lowest, self.highest), codes)

    @abstractmethod
    def fit_scales(self, weight: Tensor) -> Scales:
        """`fit`, for a float32 weight."""

    @abstractmethod
    def round_codes(self, weight: Tensor, scales: Scales, first_column: int) -> Tensor:
        """`round`, for a float32 weight."""

    @abstractmethod
    def to_planes(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        """The format's uint8 planes. Every tensor here is a matrix: a stack's matrices lie under each other."""

    @abstractmethod
    def from_planes(self, planes: Mapping[str, Tensor], cols: int) -> tuple[Tensor, Scales]:
        """The inverse of `to_planes`."""


class LayoutGrid(Grid):
    """The grid of a format that the kernels encode."""

    def __init__(self, format: KernelFormat) -> None:
        super().__init__(format, Tile(*format.layout.tile))
        self.layout, self.rounding = format.layout, resolve(format.layout, format.rounding)
