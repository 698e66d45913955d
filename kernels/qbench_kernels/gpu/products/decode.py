"""Packed rows to floats, and the product that decodes a whole weight for cuBLAS."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qbench_kernels.gpu.decoding.operands import Operands
from qbench_kernels.gpu.decoding.tiles import exact_weights, in_column_order
from qbench_kernels.gpu.launch import Bound, Launch
from qbench_kernels.gpu.registers import narrow

# A warp for each row, and a thread for each unit.
_ROWS, _UNITS = 4, 32


@triton.jit(do_not_specialize=["rows", "height", "count"])
def _decode(
    out: tl.tensor,
    indices: tl.tensor,
    count: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    third: tl.tensor,
    rows: tl.tensor,
    cols: tl.tensor,
    height: tl.tensor,
    DECODER: tl.constexpr,
    ALIGN: tl.constexpr,
    OPTION: tl.constexpr,
    GAP: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    across = tl.cdiv(cols, 32 * UNITS)
    first_row, first_unit = tl.program_id(0) // across * ROWS, tl.program_id(0) % across * UNITS
    thread = tl.arange(0, ROWS * UNITS)
    row = tl.minimum(first_row + thread // UNITS, count - 1)
    unit = tl.minimum(first_unit + thread % UNITS, tl.cdiv(cols, 32) - 1).to(tl.uint32)
    if indices is not None:
        chosen = tl.load(indices + row)
        row = tl.minimum(tl.maximum(chosen, 0), rows - 1)
    weights = exact_weights(DECODER((data, scales, third, cols, height), row.to(tl.uint32), unit, ALIGN, OPTION))
    if indices is not None:
        weights = tl.where((chosen == row)[:, None, None], weights, float("nan"))

    weights = in_column_order(narrow(weights, out.dtype.element_ty), GAP, 32 * UNITS)
    out_row, col = first_row + tl.arange(0, ROWS)[:, None], first_unit * 32 + tl.arange(0, 32 * UNITS)[None, :]
    tl.store(out + out_row.to(tl.int64) * cols + col, weights, (out_row < count) & (col < cols))


def _launch(weight: Operands, count: int) -> Launch:
    grid = (triton.cdiv(count, _ROWS) * triton.cdiv(weight.cols, 32 * _UNITS),)
    return Launch(_decode, weight.device, grid, count, *weight.arguments, _ROWS, _UNITS, num_warps=_ROWS)


def decode(weight: Operands, dtype: torch.dtype, indices: Tensor | None = None) -> Tensor:
    """All rows, or those at int64 `indices` [n]. The host cannot see an index out of range, so its row is NaN."""
    count = weight.rows if indices is None else len(indices)
    out = torch.empty(count, weight.cols, dtype=dtype, device=weight.device)
    _launch(weight, count)(out, indices)
    return out


def through_cublas(weight: Operands, shape: torch.Size) -> Bound:
    """The product for many tokens, where decoding the weight once costs little beside the multiplying."""
    launch, rows, cols, kind = _launch(weight, weight.rows), weight.rows, weight.cols, weight.device.type

    def product(x: Tensor, bias: Tensor | None) -> Tensor:
        if torch.is_autocast_enabled(kind):
            with torch.autocast(kind, enabled=False):
                return product(x, bias)
        dense = x.new_empty(rows, cols)
        launch(dense, None)
        return torch.nn.functional.linear(x, dense, None if bias is None else bias.to(x.dtype))

    return product
