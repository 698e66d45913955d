"""The product with many tokens, on tensor cores. Weights are decoded in registers, and rounded to the input's dtype.

The weights are the left operand, the only one that Hopper's tensor cores take from registers. There the four threads
of a quad hold alternate pairs of a row's columns, while a decoder leaves each with runs of 16. A sum's terms may come
in any order, so the weights stay where they are, and the activations' columns are shuffled to match first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from qbench_kernels.gpu.decoding.operands import Operands
from qbench_kernels.gpu.decoding.tiles import quick_weights
from qbench_kernels.gpu.launch import Bound, Launch
from qbench_kernels.gpu.registers import INTERPRETED, narrow, widen


@triton.jit(do_not_specialize=["tokens"])
def _shuffle(
    out: tl.tensor, x: tl.tensor, tokens: tl.tensor, cols: tl.tensor, GAP: tl.constexpr, TOKENS: tl.constexpr
) -> None:
    """out: [steps, tokens, 128], padded with zeros."""
    steps = tl.cdiv(cols, 128)
    step, token = tl.program_id(0) % steps, tl.program_id(0) // steps * TOKENS + tl.arange(0, TOKENS)[:, None]
    slot = tl.arange(0, 128)[None, :]
    col = step * 128 + slot
    values = tl.load(x + token.to(tl.int64) * cols + col, (token < tokens) & (col < cols), 0)
    # From (unit's upper bits, run, unit's lower bits, pair, element) to (run, pair, unit, element).
    values = values.reshape(TOKENS, 64 // GAP, 2, GAP // 16, 8, 2).permute(0, 2, 4, 1, 3, 5).reshape(TOKENS, 128)
    tl.store(out + (step.to(tl.int64) * tokens + token) * 128 + slot, values, token < tokens)


@triton.jit(do_not_specialize=["tokens", "height", "span"])
def _matmul(
    out: tl.tensor,
    x: tl.tensor,
    bias: tl.tensor,
    tokens: tl.tensor,
    span: tl.tensor,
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
    WARPS: tl.constexpr,
    TMA: tl.constexpr,
) -> None:
    token_tiles = tl.cdiv(tokens, TOKENS)
    first_row, first_token = tl.program_id(0) // token_tiles * ROWS, tl.program_id(0) % token_tiles * TOKENS
    # A warp multiplies 16 rows at a time, and a quad of its threads holds rows q and q + 8 of those.
    REPEATS: tl.constexpr = ROWS // (16 * WARPS)
    place = tl.arange(0, 4 * ROWS)
    repeat, half, warp, quad = place // (64 * WARPS), place // (32 * WARPS) % 2, place // 32 % WARPS, place // 4 % 8
    row = tl.minimum(first_row + (repeat * WARPS + warp) * 16 + half * 8 + quad, rows - 1).to(tl.uint32)
    token = first_token + tl.arange(0, TOKENS)
    if TMA:
        DTYPE: tl.constexpr = x.dtype
    else:
        DTYPE: tl.constexpr = x.dtype.element_ty  # type: ignore[no-redef]
        slots = tl.minimum(token, tokens - 1)[:, None] * 128 + tl.arange(0, 128)[None, :]

    total = tl.zeros((ROWS, TOKENS), tl.float32)
    first_step = tl.program_id(1) * span
    for step in range(first_step, tl.minimum(first_step + span, tl.cdiv(cols, 128))):
        unit = tl.minimum(4 * step + place % 4, tl.cdiv(cols, 32) - 1).to(tl.uint32)
        weights = narrow(quick_weights(DECODER((data, scales, third, cols, height), row, unit, ALIGN, OPTION)), DTYPE)
        weights = weights.reshape(REPEATS, 2, WARPS, 8, 4, 16, 2).permute(0, 2, 1, 3, 5, 4, 6).reshape(ROWS, 128)
        if TMA:
            values = x.load([step * tokens + first_token, 0])
        else:
            values = tl.load(x + tokens.to(tl.int64) * step * 128 + slots)
        if INTERPRETED:
            weights, values = widen(weights), widen(values)
        total = tl.dot(weights, values.T, total, input_precision="tf32x3")
        if not INTERPRETED:
            # On Hopper, Triton lets the next step's decoding overwrite registers that a tensor-core instruction has
            # yet to read. Any other use of the sum inside the loop makes it wait first.
            total = tl.inline_asm_elementwise("", "=f,0", [total], tl.float32, is_pure=False, pack=1)

    out_row = first_row + tl.arange(0, ROWS)
    if bias is not None:
        total += widen(tl.load(bias + out_row, out_row < rows))[:, None]
    where = out + (tl.program_id(1).to(tl.int64) * tokens + token)[:, None] * rows + out_row[None, :]
    tl.store(where, narrow(total, out.dtype.element_ty).T, (token < tokens)[:, None] & (out_row < rows)[None, :])


@triton.jit(do_not_specialize=["rows", "parts"])
def _add_parts(
    out: tl.tensor,
    partial: tl.tensor,
    bias: tl.tensor,
    size: tl.tensor,
    rows: tl.tensor,
    parts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    if bias is not None:
        total += widen(tl.load(bias + at % rows))
    for part in range(parts):
        total += tl.load(partial + size.to(tl.int64) * part + at, at < size)
    tl.store(out + at, narrow(total, out.dtype.element_ty), at < size)


def adding_parts(weight: Operands, count: int, parts: int) -> Launch:
    """Called with (out, partial, bias), it adds float32 [parts, count, rows] in order, so that the result never depends
    on which program ended first."""
    size = count * weight.rows
    return Launch(_add_parts, weight.device, (triton.cdiv(size, 512),), size, weight.rows, parts, 512)


def matmul(
    weight: Operands,
    shape: torch.Size,
    *,
    rows: int,
    tokens: int,
    warps: int,
    stages: int,
    parts: int = 1,
    tma: bool = False,
) -> Bound:
    """The product for inputs of `shape`. Each program takes `rows` by `tokens` results, over one of `parts` of the
    columns. With `tma`, Hopper's copy engine fetches the activations."""
    count, steps, device = shape[:-1].numel(), triton.cdiv(weight.cols, 128), weight.device
    result, span = (*shape[:-1], weight.rows), triton.cdiv(steps, parts)
    parts = triton.cdiv(steps, span)
    pieces = (steps * triton.cdiv(count, 16),)
    shuffle = Launch(_shuffle, device, pieces, count, weight.cols, weight.gap, 16)
    grid = triton.cdiv(weight.rows, rows) * triton.cdiv(count, tokens), parts
    fixed = count, span, *weight.arguments, tokens, rows, warps, tma
    multiply = Launch(_matmul, device, grid, *fixed, num_warps=warps, num_stages=stages)
    add_parts = adding_parts(weight, count, parts)

    def product(x: Tensor, bias: Tensor | None) -> Tensor:
        shuffled, out = x.new_empty(steps * count, 128), x.new_empty(result)
        shuffle(shuffled, x)
        values = TensorDescriptor.from_tensor(shuffled, [tokens, 128]) if tma else shuffled
        if parts == 1:
            multiply(out, values, bias)
        else:
            partial = x.new_empty(parts, count, weight.rows, dtype=torch.float32)
            multiply(partial, values, None)
            add_parts(out, partial, bias)
        return out

    return product
