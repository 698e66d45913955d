"""The tensors that stand for a weight in a compressed-tensors checkpoint, written and read."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor, nn

from qbench_kernels.elements import E4M3
from qbench_kernels.reference.encode_elements import element_codes
from qbench_kernels.reference.tiles import tile_counts
from qbench_quantizers.checkpoint.quantized.compressed_config import PACKED, Group, Groups
from qbench_quantizers.checkpoint.quantized.layout import AGAIN, WIDE_FLOATS, CodedWeight, Layout, Rounding
from qbench_quantizers.checkpoint.quantized.matrices import (
    MX_BLOCK,
    Encoding,
    Matrix,
    exponent_bytes,
    grouped_by,
    pack_bits,
    unpack_bits,
)
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.granularity import TENSOR
from qbench_quantizers.grids import Grid, Scales

PLAIN_CODES, PACKED_CODES, SHAPE, GROUPS = "weight", "weight_packed", "weight_shape", "weight_g_idx"
SCALE, ZERO, WHOLE_SCALE = "weight_scale", "weight_zero_point", "weight_global_scale"
_RANGES = ("input_scale", "input_zero_point", "input_global_scale")


def weight_tensors(grid: Grid, storage: str, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
    """Return the tensors that replace one matrix's `weight`, by the last part of each name."""
    scale = scales.scale.reshape(1) if grid.tile == TENSOR else scales.scale
    if grid.element is None:
        return _integer_tensors(grid, storage, codes, scales.zero) | {SCALE: scale.to(grid.scale_dtype)}
    if grid.element == E4M3:
        tensors = {PLAIN_CODES: codes.to(torch.float8_e4m3fn)}
    else:
        tensors = {PACKED_CODES: pack_bits(element_codes(grid.element, codes), grid.bits)}
    if grid.scale_dtype == torch.float8_e8m0fnu:
        repeats = (grid.tile.cols or 0) // (MX_BLOCK.cols or 1)
        return tensors | {SCALE: exponent_bytes(scale).repeat_interleave(repeats, 1)}
    if scales.matrix is not None:
        # The library divides by it. Under a scale too small to invert, every weight is zero in bfloat16 anyway.
        tensors[WHOLE_SCALE] = scales.matrix.reshape(1).reciprocal().clamp(max=torch.finfo(torch.float32).max)
    return tensors | {SCALE: scale.to(grid.scale_dtype)}


def _integer_tensors(grid: Grid, storage: str, codes: Tensor, zero: Tensor | None) -> dict[str, Tensor]:
    """Store codes and zero points as the library does: signed, or if packed, plus half the range."""
    half = 1 << grid.bits - 1
    unsigned = codes + half if zero is None else codes
    if storage == PACKED:
        tensors = {PACKED_CODES: _words(unsigned, grid.bits), SHAPE: torch.tensor(codes.shape)}
    else:
        tensors = {PLAIN_CODES: (unsigned - half).to(torch.int8)}
    if zero is not None and storage == PACKED and grid.tile.rows == 1:
        tensors[ZERO] = _words(zero.T, grid.bits).T.contiguous()
    elif zero is not None:
        tensors[ZERO] = ((zero.reshape(1) if grid.tile == TENSOR else zero) - half).to(torch.int8)
    return tensors


def _words(unsigned: Tensor, bits: int) -> Tensor:
    return pack_bits(unsigned.to(torch.uint8), bits, 4).view(torch.int32)


class CompressedTensors(Layout):
    """Reads what `weight_tensors` writes, and the act-order groups of older versions of the library."""

    def configure(self) -> None:
        self.groups = Groups(self)
        self.cache = self.groups.cache

    @property
    def has_integers(self) -> bool:
        return any(group.weights and group.weights.element is None for group in self.groups.all)

    def weights(self) -> Iterator[CodedWeight]:
        plain = [
            one for one in self.ending(f".{PLAIN_CODES}") if self.headers[f"{one}.weight"].dtype not in WIDE_FLOATS
        ]
        for module in dict.fromkeys([*self.ending(f".{PACKED_CODES}"), *plain, *self.ending(f".{SCALE}")]):
            group = self.groups.of_codes(module)
            assert group.weights is not None
            shape = self._shape(module, group.weights)
            self._check_scales(module, group, shape)
            own = (PLAIN_CODES, PACKED_CODES, SHAPE, GROUPS, SCALE, ZERO, WHOLE_SCALE, *_RANGES)
            parts = self.present(*(f"{module}.{part}" for part in own))
            read = partial(self._matrices, module, group.weights, shape)
            yield CodedWeight(f"{module}.weight", shape, group.weights, parts, read, group.rounding(module))

    def float_inputs(self, names: tuple[str, str], module: nn.Module) -> Rounding | None:
        group = self.groups.of_module(names, module)
        if group is None or group.weights is not None or group.inputs is None:
            return None
        if type(module).__name__.endswith("Attention"):
            raise self.refusal(
                f"rounded queries, keys and values of a {type(module).__name__}", "Target it by its class."
            )
        return group.rounding(names[1]) if isinstance(module, nn.Linear) else None

    def _shape(self, module: str, encoding: Encoding) -> tuple[int, ...]:
        plain, packed = f"{module}.{PLAIN_CODES}", f"{module}.{PACKED_CODES}"
        if plain in self.headers and self.headers[plain].dtype in WIDE_FLOATS:
            raise self.refusal(f"float weights beside their scales, such as {plain}", "Save it compressed.")
        if plain in self.headers and packed not in self.headers and encoding.element in (None, E4M3):
            return self.need(plain, ("F8_E4M3",) if encoding.element else ("I8",), axes=2)
        if encoding.element is not None and encoding.bits < 8:
            rows, width = self.need(packed, ("U8",), axes=2)
            return rows, 8 * width // encoding.bits
        self.need(plain if encoding.element else packed, ("I32",), axes=2)
        self.need(f"{module}.{SHAPE}", ("I64", "I32"), (2,))
        rows, cols = self.read(f"{module}.{SHAPE}").tolist()
        self.need(packed, ("I32",), (rows, -(-cols * encoding.bits // 32)))
        return rows, cols

    def _check_scales(self, module: str, group: Group, shape: tuple[int, ...]) -> None:
        encoding, zero = group.weights, f"{module}.{ZERO}"
        assert encoding is not None
        if encoding.is_mx or encoding.is_nvfp4:
            if shape[1] % (encoding.tile.cols or 1):
                raise QbenchError(f"{module}: its {shape[1]} columns are not whole blocks of {encoding.name}. {AGAIN}")
            dtypes: tuple[str, ...] = ("U8", "F8_E8M0") if encoding.is_mx else ("F8_E4M3",)
        else:
            dtypes = WIDE_FLOATS
        self.need_tiles(f"{module}.{SCALE}", dtypes, shape, encoding.tile)
        if encoding.is_nvfp4:
            self.need_tiles(f"{module}.{WHOLE_SCALE}", WIDE_FLOATS, shape, TENSOR)
        if group.has_order or self.present(f"{module}.{GROUPS}"):
            if encoding.element or encoding.tile.rows != 1:
                raise self.refusal(f"act-order groups of {encoding.name}")
            self.need(f"{module}.{GROUPS}", ("I32", "I64"), shape[1:])
        if encoding.symmetric and zero not in self.headers:
            return
        if zero in self.headers and self.headers[zero].dtype == "I32" and encoding.tile.rows == 1:
            groups = tile_counts((1, encoding.tile.cols), *shape)[1]
            self.need(zero, ("I32",), (-(-shape[0] * encoding.bits // 32), groups))
        else:
            self.need_tiles(zero, ("I8", "F8_E4M3", "U8") if encoding.symmetric else ("I8",), shape, encoding.tile)

    def _matrices(self, module: str, encoding: Encoding, shape: tuple[int, ...]) -> Iterator[Matrix]:
        (rows, cols), bits = shape, encoding.bits
        half = 0 if encoding.element else 1 << bits - 1
        if self.present(f"{module}.{PACKED_CODES}"):
            codes = unpack_bits(self.read(f"{module}.{PACKED_CODES}"), bits, cols)
        else:
            codes = self.read(f"{module}.{PLAIN_CODES}").view(torch.uint8) + half
        scale, zero, whole = self.scales(f"{module}.{SCALE}", shape, encoding.tile)[0], None, 1.0
        if self.present(f"{module}.{ZERO}"):
            stored = self.read(f"{module}.{ZERO}")
            is_packed = stored.dtype == torch.int32
            zero = unpack_bits(stored.T, bits, rows).T.float() if is_packed else stored.float().view_as(scale) + half
            if encoding.symmetric and (zero != half).any():
                raise QbenchError("it has zero points, and config.json calls it symmetric. Correct the config.")
        if int(codes.max()) >> bits or (zero is not None and (zero.min() < 0 or int(zero.max()) >> bits)):
            raise QbenchError(f"its codes take more than the {bits} bits that config.json says. Correct the config.")
        if encoding.is_nvfp4:
            whole = float(self.scales(f"{module}.{WHOLE_SCALE}", shape, TENSOR).reciprocal())
        matrix = Matrix(encoding, codes, scale, None if encoding.symmetric else zero, whole)
        if encoding.element or encoding.tile.rows != 1 or encoding.tile.cols is None:
            yield matrix
            return
        groups = self.read(f"{module}.{GROUPS}") if self.present(f"{module}.{GROUPS}") else None
        is_set = groups is not None and (groups != -1).any()  # the library starts it at -1
        yield grouped_by(matrix, groups if groups is not None and is_set else torch.arange(cols) // encoding.tile.cols)
