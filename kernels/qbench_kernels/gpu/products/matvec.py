"""The product with a few tokens, which memory bounds. Sums are float32, of weights that were never rounded."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qbench_kernels.gpu.decoding.loads import line_of, load_words
from qbench_kernels.gpu.decoding.operands import Operands
from qbench_kernels.gpu.decoding.tiles import first_column
from qbench_kernels.gpu.launch import Bound, Launch
from qbench_kernels.gpu.registers import concatenate, narrow, unpack_floats, widen


@triton.jit
def _activations(
    x: tl.tensor, token: tl.tensor, unit: tl.tensor, cols: tl.tensor, GAP: tl.constexpr, ALIGN: tl.constexpr
) -> tl.tensor:
    """The token's values that face each unit, float32 [n, 2, 16]."""
    SIZE: tl.constexpr = x.dtype.element_ty.primitive_bitwidth // 8
    X_ALIGN: tl.constexpr = 16 if ALIGN else 0
    line = line_of(x.to(tl.pointer_type(tl.uint8)), token + tl.zeros_like(unit), cols * SIZE)
    at = first_column(unit, GAP) * SIZE
    words = concatenate(load_words(line, at, 4 * SIZE, X_ALIGN), load_words(line, at + GAP * SIZE, 4 * SIZE, X_ALIGN))
    return unpack_floats(words, x.dtype.element_ty).reshape(unit.shape[0], 2, 16)


@triton.jit
def _add_products(total: tl.tensor, tile: tl.tuple, values: tl.tensor) -> tl.tensor:
    """total: [rows, units]; values: [units, 2, 16]."""
    ROWS: tl.constexpr = total.shape[0]
    UNITS: tl.constexpr = total.shape[1]
    dots, scale = tl.sum(tile[0].reshape(ROWS, UNITS, 2, 16) * values[None], 3), tile[2].reshape(ROWS, UNITS, 2)
    if len(tile) == 3:
        runs = dots * tile[1] * scale
    else:
        sums = tl.sum(values, 2)[None]
        runs = dots * scale - (tile[1] * tile[2] + tile[3]).reshape(ROWS, UNITS, 2) * sums
    first, second = runs.split()
    return total + first + second


@triton.jit(do_not_specialize=["tokens", "rows", "cols", "height"])
def _matvec(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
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
    TOKENS: tl.constexpr,
    ROWS: tl.constexpr,
    UNITS: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    # UNITS is the number of threads. Each takes the same unit of ROWS rows, so it loads its activations once for all.
    first_row, first_token = tl.program_id(0) * ROWS, tl.program_id(1) * TOKENS
    place, thread, units = tl.arange(0, ROWS * UNITS), tl.arange(0, UNITS), tl.cdiv(cols, 32)
    row = tl.minimum(first_row + place // UNITS, rows - 1).to(tl.uint32)
    totals = (tl.zeros((ROWS, UNITS), tl.float32),) * TOKENS
    for start in tl.range(0, units, UNITS, num_stages=STAGES):
        unit = tl.minimum(start + place % UNITS, units - 1).to(tl.uint32)
        tile = DECODER((data, scales, third, cols, height), row, unit, ALIGN, OPTION)
        unit, inside, updated = tl.minimum(start + thread, units - 1).to(tl.uint32), start + thread < units, ()
        for i in tl.static_range(TOKENS):
            values = _activations(x, tl.minimum(first_token + i, tokens - 1), unit, cols, GAP, ALIGN)
            total = tl.where(inside[None, :], _add_products(totals[i], tile, values), totals[i])
            updated = updated + (total,)  # type: ignore[assignment]
        totals = updated

    out_row = first_row + tl.arange(0, ROWS)
    for i in tl.static_range(TOKENS):
        result, token = tl.sum(totals[i], 1), first_token + i
        if bias is not None:
            result += widen(tl.load(bias + out_row, out_row < rows))
        where = out + token.to(tl.int64) * rows + out_row
        tl.store(where, narrow(result, out.dtype.element_ty), out_row < tl.where(token < tokens, rows, 0))


def matvec(weight: Operands, shape: torch.Size, *, rows: int, warps: int, stages: int = 1) -> Bound:
    """The product for inputs of `shape`. Each program takes `rows` rows, and up to four tokens."""
    count, result = shape[:-1].numel(), (*shape[:-1], weight.rows)
    tokens = min(4, triton.next_power_of_2(count))
    grid = triton.cdiv(weight.rows, rows), triton.cdiv(count, tokens)
    fixed = count, *weight.arguments, tokens, rows, 32 * warps, stages
    launch = Launch(_matvec, weight.device, grid, *fixed, num_warps=warps)

    def product(x: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty(result)
        launch(out, x, bias)
        return out

    return product
