"""One matrix of a quantized checkpoint as codes and scales, whatever its layout was, and its way into our formats."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from qbench_kernels.elements import E2M1, E4M3, Element
from qbench_kernels.layouts import TILE
from qbench_kernels.reference import integers, tiles
from qbench_kernels.reference.decode import element_values
from qbench_kernels.reference.encode_mx import code_planes
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import get_format
from qbench_quantizers.granularity import ROW, TENSOR, Tile
from qbench_quantizers.packed import PackedTensor

MX_BLOCK, NVFP4_BLOCK = Tile(1, 32), Tile(1, 16)

_FP8_TILES = (ROW, TENSOR, Tile(TILE, TILE))
_LEAST_GROUP = 8  # under this, the scales would outweigh the codes


@dataclass(frozen=True)
class Encoding:
    """What a weight's codes and scales are, as far as headers and config.json tell."""

    bits: int
    tile: Tile
    element: Element | None = None  # None: integers
    symmetric: bool = True
    is_mx: bool = False  # its scales are powers of two

    @property
    def is_nvfp4(self) -> bool:
        return self.element == E2M1 and not self.is_mx

    @property
    def name(self) -> str:
        """As a scheme would spell it. qbench need not have that format."""
        if self.element is None:
            return get_format(
                f"int{self.bits}:symmetric={str(self.symmetric).lower()},scale={self.tile.spelling()}"
            ).name
        if self.is_mx or self.is_nvfp4:
            return f"{'mx' if self.is_mx else 'nv'}fp{self.bits}"
        options = [f"element={self.element.name}"] * (self.element != E4M3)
        options += [f"scale={'block' if self.tile == Tile(TILE, TILE) else self.tile.spelling()}"] * (self.tile != ROW)
        return f"fp8:{','.join(options)}".rstrip(":")


@dataclass(frozen=True, eq=False)
class Matrix:
    """A weight [out, in], which is (code - zero) * scale * whole_scale."""

    encoding: Encoding
    codes: Tensor  # uint8: a small float's bits, or an integer counted up from the lowest
    scale: Tensor  # float32 [bands, groups]
    zero: Tensor | None = None  # likewise. Symmetric integers have none, and lie around the middle code
    whole_scale: float = 1.0  # NVFP4's
    order: Tensor | None = None  # for each column here, the weight's column that it is

    def values(self) -> Tensor:
        """The weight in float32, with its columns in their own order."""
        packed = self.packed()
        values = self._plain_values() if packed is None else packed.decode()
        if not torch.stack(torch.aminmax(values)).isfinite().all():
            raise QbenchError("its codes and scales give NaN or Inf. Download or make the checkpoint again.")
        return values if self.order is None else values[:, self.order.argsort()]

    def packed(self) -> PackedTensor | None:
        """The same codes and scales in one of our formats, or None where none holds them exactly."""
        planes = self._float_planes() if self.encoding.element else self._integer_planes()
        if planes is None:
            return None
        format, (rows, cols) = get_format(self.encoding.name), self.codes.shape
        assert format.layout is not None
        shapes = format.layout.plane_shapes(rows, cols)
        return PackedTensor(format, (rows, cols), {key: planes[key].contiguous().view(shapes[key]) for key in shapes})

    def transposed(self) -> "Matrix":
        """For codes under square tiles, which some stacks of experts store [in, out]."""
        return replace(self, codes=self.codes.T, scale=self.scale.T)

    def _plain_values(self) -> Tensor:
        element, tile = self.encoding.element, self.encoding.tile

        def spread(per_tile: Tensor) -> Tensor:
            return tiles.spread(per_tile, (tile.rows, tile.cols), *self.codes.shape)

        if element is not None:
            return element_values(element, self.codes) * spread(self.scale * self.whole_scale)
        zero = 1 << self.encoding.bits - 1 if self.zero is None else spread(self.zero)
        return (self.codes.float() - zero) * spread(self.scale)

    def _integer_planes(self) -> dict[str, Tensor] | None:
        tile, cols = self.encoding.tile, self.codes.shape[1]
        if tile.rows == 1 and tile.cols is not None:  # our groups have float16 scales
            is_whole = tile.cols >= _LEAST_GROUP and cols % tile.cols == tile.cols % 2 == 0
            if not (is_whole and torch.equal(self.scale.half().float(), self.scale)):
                return None
        layout = get_format(self.encoding.name).layout
        assert layout is not None
        codes = self.codes.short() - (1 << self.encoding.bits - 1) if self.zero is None else self.codes
        return integers.pack(layout.integers, codes, self.scale, self.zero)

    def _float_planes(self) -> dict[str, Tensor] | None:
        encoding = self.encoding
        assert encoding.element is not None
        if encoding.is_mx:
            scales = {"scales": exponent_bytes(self.scale)}
        elif encoding.is_nvfp4:
            whole = integers.as_bytes(torch.tensor([[self.whole_scale]], dtype=torch.float32))
            scales = {"scales": self.scale.to(torch.float8_e4m3fn).view(torch.uint8), "tensor_scale": whole}
        elif encoding.tile in _FP8_TILES:
            scales = {"scales": integers.as_bytes(self.scale)}
        else:
            return None
        return code_planes(encoding.element, self.codes) | scales


def exponent_bytes(scales: Tensor) -> Tensor:
    """Encode float32 powers of two as E8M0, which is float32's own exponent field, down to the subnormal 2^-127."""
    return (scales.contiguous().view(torch.int32) >> 23).to(torch.uint8)


def pack_bits(codes: Tensor, bits: int, multiple: int = 1) -> Tensor:
    """Pack each row of uint8 `codes` into a stream of bits, the lowest first, padded to a `multiple` of bytes."""
    stream = integers.to_stream(codes, bits)
    return torch.nn.functional.pad(stream, (0, -stream.shape[1] % multiple))


def unpack_bits(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes in each row of `words`, which are bytes or wider integers. It undoes `pack_bits`."""
    stream = integers.as_bytes(words)[:, : -(-count * bits // 8)]
    return integers.from_stream(stream, bits, count)


def grouped_by(matrix: Matrix, groups: Tensor) -> Matrix:
    """The matrix whose column i has the scales of group `groups[i]`, with each group's columns side by side.

    Groups of unequal sizes, such as a short last one, are cut into the largest that they all can be made of.
    """
    count = matrix.scale.shape[1]
    if groups.min() < 0 or groups.max() >= count:
        raise QbenchError(f"its g_idx names a group beyond its {count}. Download or make the checkpoint again.")
    if count == 1:
        return matrix
    ordered, order = groups.long().sort(stable=True)
    size = math.gcd(*ordered.bincount().tolist())
    own, is_moved = ordered[::size], not torch.equal(ordered, groups.long())
    return Matrix(
        replace(matrix.encoding, tile=Tile(1, size)),
        matrix.codes[:, order] if is_moved else matrix.codes,
        matrix.scale[:, own],
        None if matrix.zero is None else matrix.zero[:, own],
        order=order if is_moved else None,
    )


def joined(parts: Sequence[Matrix]) -> Matrix | None:
    """The matrices under each other, as an expert's gate and up projections lie. None if no scales serve that."""
    if len(parts) == 1:
        return parts[0]
    first, *others = (_by_row(part) if part.encoding.tile == TENSOR else part for part in parts)

    def traits(part: Matrix) -> object:
        return part.encoding, part.whole_scale, part.codes.shape, None if part.order is None else part.order.tolist()

    if len(first.codes) % (first.encoding.tile.rows or 1) or any(traits(one) != traits(first) for one in others):
        return None
    codes, scale, zero = (
        None if getattr(first, key) is None else torch.cat([getattr(one, key) for one in (first, *others)])
        for key in ("codes", "scale", "zero")
    )
    assert codes is not None
    assert scale is not None
    return replace(first, codes=codes, scale=scale, zero=zero)


def _by_row(matrix: Matrix) -> Matrix:
    shape = len(matrix.codes), 1
    zero = None if matrix.zero is None else matrix.zero.expand(shape)
    return replace(matrix, encoding=replace(matrix.encoding, tile=ROW), scale=matrix.scale.expand(shape), zero=zero)
