"""Encoders of eight-bit codes under float32 scales: one for each row or token, for each tile, or for the matrix."""

import functools
from collections.abc import Mapping

import torch
import triton
import triton.language as tl
from torch import Tensor

from qbench_kernels.elements import E4M3
from qbench_kernels.gpu.encoding.minifloat import (
    in_units,
    minifloat_codes,
    nearest_integer,
    scale_of,
    size_bits,
    widened,
)
from qbench_kernels.gpu.launch import Launch, follow, forms
from qbench_kernels.layouts import TILE, Layout

# (exponent bits, mantissa bits, largest value)
_INT8 = (0, 7, 127.0)
_TOKEN_ELEMENTS = {"int8": _INT8, "fp8": (E4M3.exponent_bits, E4M3.mantissa_bits, E4M3.largest)}
_RUN = 4096
_PEAK_RUN = 16384


@triton.jit
def _codes(
    x: tl.tensor, scale: tl.tensor, EXPONENT: tl.constexpr, MANTISSA: tl.constexpr, TOP: tl.constexpr
) -> tl.tensor:
    units = in_units(x, scale)
    if EXPONENT == 0:
        codes = nearest_integer(tl.minimum(tl.maximum(units, -TOP), TOP))
    else:
        codes = minifloat_codes(units, EXPONENT, MANTISSA, TOP)
    return codes.to(tl.uint8)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["scales"])
def _by_row(
    values: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    rows: int,
    cols: int,
    EXPONENT: tl.constexpr,
    MANTISSA: tl.constexpr,
    TOP: tl.constexpr,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    col = tl.arange(0, COLS)[None, :]
    peaks = tl.zeros((ROWS, COLS), tl.int32)
    follow()
    for start in range(0, cols, COLS):
        x = tl.load(values + row * cols + start + col, (row < rows) & (col < cols - start), other=0.0)
        peaks = tl.maximum(peaks, size_bits(widened(x)))
    scale = scale_of(tl.max(peaks, 1, keep_dims=True), TOP)
    tl.store(scales + row, scale, row < rows)
    # The second reading comes from the cache. It pads with ones, as a GPU divides zero by a slower routine.
    for start in range(0, cols, COLS):
        inside = (row < rows) & (col < cols - start)
        x = tl.load(values + row * cols + start + col, inside, other=1.0, eviction_policy="evict_first")
        tl.store(data + row * cols + start + col, _codes(widened(x), scale, EXPONENT, MANTISSA, TOP), inside)


@triton.jit(do_not_specialize=["rows"], do_not_specialize_on_alignment=["scales"])
def _by_tile(
    values: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    rows: int,
    cols: int,
    EXPONENT: tl.constexpr,
    MANTISSA: tl.constexpr,
    TOP: tl.constexpr,
    SIDE: tl.constexpr,
) -> None:
    tile, across = tl.program_id(0), tl.cdiv(cols, SIDE)
    row = (tile // across).to(tl.int64) * SIDE + tl.arange(0, SIDE)[:, None]
    col = (tile % across).to(tl.int64) * SIDE + tl.arange(0, SIDE)[None, :]
    inside = (row < rows) & (col < cols)
    x = widened(tl.load(values + row * cols + col, inside, other=0.0))
    scale = scale_of(tl.max(tl.max(size_bits(x), 1, keep_dims=True), 0, keep_dims=True), TOP)
    tl.store(scales + tile + tl.zeros((1, 1), tl.int32), scale)
    tl.store(data + row * cols + col, _codes(x, scale, EXPONENT, MANTISSA, TOP), inside)


@triton.jit(do_not_specialize_on_alignment=["scales", "peak"])
def _by_matrix(
    values: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    peak: tl.tensor,
    count: tl.int64,
    EXPONENT: tl.constexpr,
    MANTISSA: tl.constexpr,
    TOP: tl.constexpr,
    RUN: tl.constexpr,
) -> None:
    place = tl.program_id(0).to(tl.int64) * RUN + tl.arange(0, RUN)
    x = widened(tl.load(values + place, place < count, other=1.0))
    scale = scale_of(tl.load(peak + tl.arange(0, 1)), TOP)
    if tl.program_id(0) == 0:
        tl.store(scales + tl.arange(0, 1), scale)
    tl.store(data + place, _codes(x, scale, EXPONENT, MANTISSA, TOP), place < count)


@triton.jit(do_not_specialize_on_alignment=["peak"])
def _raise_peak(values: tl.tensor, peak: tl.tensor, count: tl.int64, RUN: tl.constexpr) -> None:
    place = tl.program_id(0).to(tl.int64) * RUN + tl.arange(0, RUN)
    x = widened(tl.load(values + place, place < count, other=0.0))
    tl.atomic_max(peak, tl.max(size_bits(x), 0), sem="relaxed")


def raise_peak(values: Tensor, peak: Tensor) -> None:
    """Raises `peak`, one int32, to the float32 bits of the largest magnitude in the contiguous `values`."""
    _raise_peak[(-(-values.numel() // _PEAK_RUN),)](values, peak, values.numel(), _PEAK_RUN, num_warps=8)


def encode_tokens(x: Tensor, kind: str) -> tuple[Tensor, Tensor]:
    """As the W8A8 reference's, for a contiguous x on the current device. Nothing waits for the device."""
    data, scales = x.new_empty(x.shape, dtype=torch.uint8), x.new_empty(x.shape[0], dtype=torch.float32)
    _launch_by_row(x, data, scales, _TOKEN_ELEMENTS[kind])
    return data, scales


def launch(layout: Layout, values: Tensor, planes: Mapping[str, Tensor], peak: Tensor | None) -> None:
    """Fills the planes of contiguous values [rows, cols]. A scale is NaN where its values are not all finite."""
    (rows, cols), data, scales = values.shape, planes["data"], planes["scales"].view(torch.float32)
    element = _INT8 if layout.kind == "int8" else bits_and_top(layout)
    if layout.family == "fp8_block":
        tiles = -(-rows // TILE) * -(-cols // TILE)
        _by_tile[(tiles,)](values, data, scales, rows, cols, *element, TILE, num_warps=16, enable_fp_fusion=False)
    elif layout.family == "fp8_tensor":
        runs = -(-rows * cols // _RUN)
        _by_matrix[(runs,)](values, data, scales, peak, rows * cols, *element, _RUN, enable_fp_fusion=False)
    else:
        _launch_by_row(values, data, scales, element)


def bits_and_top(layout: Layout) -> tuple[int, int, float]:
    """The layout's element, as `minifloat_codes` takes it."""
    return layout.element.exponent_bits, layout.element.mantissa_bits, layout.element.largest


def row_tile(cols: int) -> tuple[int, int, int]:
    """The rows, columns and warps of one step through rows of `cols` values that each have a scale."""
    return (8, 256, 4) if cols < 2048 else (1, 2048, 4) if cols < 8192 else (1, 8192, 16)


def _launch_by_row(values: Tensor, data: Tensor, scales: Tensor, element: tuple[int, int, float]) -> None:
    _bound(values.device, *values.shape, element, forms(values, data, scales))(values, data, scales)


@functools.lru_cache(maxsize=1024)
def _bound(device: torch.device, rows: int, cols: int, element: tuple[int, int, float], _: object) -> Launch:
    height, width, warps = row_tile(cols)
    grid, fixed = (-(-rows // height),), (rows, cols, *element, height, width)
    return Launch(_by_row, device, grid, *fixed, overlap=True, num_warps=warps, enable_fp_fusion=False)
