"""Triton's side of W8A8: a matmul of eight-bit codes on tensor cores, and the scaling that ends it."""

import triton
import triton.language as tl

from qbench_kernels.gpu.encoding.minifloat import e4m3_as_half, narrowed, widened

# A weight reaches -128 and an activation 127, so an int32 holds the sum of this many products.
INT32_SPAN = 1 << 17
_INT32_SPAN = tl.constexpr(INT32_SPAN)


@triton.jit
def _finish(
    out: tl.tensor,
    scaled: tl.tensor,
    token_scales: tl.tensor,
    bias: tl.tensor | None,
    token: tl.tensor,
    row: tl.tensor,
    tokens: int,
    rows: int,
) -> None:
    """Stores a tile of sums that already carry the weight's scales. `token` and `row` broadcast to its shape."""
    result = scaled * tl.load(token_scales + token, token < tokens, other=0.0)
    if bias is not None:
        result += widened(tl.load(bias + row, row < rows, other=0.0))
    tl.store(out + token * rows + row, narrowed(result, out.dtype.element_ty), (token < tokens) & (row < rows))


@triton.jit
def _integer_sums(weight_rows: tl.tensor, token_rows: tl.tensor, count: int, COLS: tl.constexpr) -> tl.tensor:
    """The int32 products of the first `count` columns behind pointers [ROWS, 1] and [1, TOKENS]."""
    col = tl.arange(0, COLS)
    sums = tl.zeros((weight_rows.shape[0], token_rows.shape[1]), tl.int32)
    for start in range(0, count, COLS):
        left = tl.load(weight_rows + start + col[None, :], col[None, :] < count - start, other=0)
        right = tl.load(token_rows + start + col[:, None], col[:, None] < count - start, other=0)
        sums = tl.dot(left, right, sums, out_dtype=tl.int32)
    return sums


@triton.jit
def _scaled_float_sums(
    weight_rows: tl.tensor, token_rows: tl.tensor, scales: tl.tensor, count: int, COLS: tl.constexpr
) -> tl.tensor:
    """As `_integer_sums`, for E4M3, and times `scales`. Pointers to uint8 ask for float16 tensor cores."""
    col = tl.arange(0, COLS)
    total = tl.zeros((weight_rows.shape[0], token_rows.shape[1]), tl.float32)
    for start in range(0, count, COLS):
        left = tl.load(weight_rows + start + col[None, :], col[None, :] < count - start, other=0.0)
        right = tl.load(token_rows + start + col[:, None], col[:, None] < count - start, other=0.0)
        if left.dtype == tl.uint8:
            sums = tl.dot(e4m3_as_half(left), e4m3_as_half(right))
        elif COLS > 128:
            sums = tl.dot(left, right, max_num_imprecise_acc=128)
        else:
            sums = tl.dot(left, right)
        # FP8 tensor cores keep about 14 bits of a running sum, so theirs starts afresh at each step. A plain
        # addition here would be folded back into the dot by the compiler.
        total = tl.fma(sums, tl.broadcast_to(scales, sums.shape), total)
    return total


@triton.jit(do_not_specialize=["tokens"])
def multiply(
    out: tl.tensor,
    codes: tl.tensor,
    token_scales: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor | None,
    tokens: int,
    rows: int,
    cols: int,
    ROWS: tl.constexpr,
    TOKENS: tl.constexpr,
    COLS: tl.constexpr,
    WIDE: tl.constexpr,
) -> None:
    """One tile of the result. The weight is the left operand, as Hopper's instructions take 64 rows on that side."""
    # Neighbouring programs share weights, so that those are read from memory once.
    token_tiles = tl.cdiv(tokens, TOKENS)
    token = (tl.program_id(0) % token_tiles).to(tl.int64) * TOKENS + tl.arange(0, TOKENS)[None, :]
    row = (tl.program_id(0) // token_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    # Past the edge the last row is read again, which spares the loop a mask.
    weight_rows = data + tl.minimum(row, rows - 1) * cols
    token_rows = codes + tl.minimum(token, tokens - 1) * cols
    row_scales = tl.load(scales + row, row < rows, other=0.0)
    if data.dtype.element_ty != tl.int8:
        scaled = _scaled_float_sums(weight_rows, token_rows, row_scales, cols, COLS)
    elif WIDE:
        total = tl.zeros((ROWS, TOKENS), tl.int64)
        for start in range(0, cols, _INT32_SPAN):
            count = tl.minimum(cols - start, _INT32_SPAN)
            total += _integer_sums(weight_rows + start, token_rows + start, count, COLS).to(tl.int64)
        scaled = total.to(tl.float32) * row_scales
    else:
        scaled = _integer_sums(weight_rows, token_rows, cols, COLS).to(tl.float32) * row_scales
    _finish(out, scaled, token_scales, bias, token, row, tokens, rows)


@triton.jit(do_not_specialize=["tokens"])
def rescale(
    out: tl.tensor,
    sums: tl.tensor,
    token_scales: tl.tensor,
    scales: tl.tensor,
    bias: tl.tensor | None,
    tokens: int,
    rows: int,
    ROWS: tl.constexpr,
) -> None:
    """The end of `multiply`, for sums [tokens, rows] that another matmul made."""
    row_tiles = tl.cdiv(rows, ROWS)
    token = (tl.program_id(0) // row_tiles).to(tl.int64) + tl.arange(0, 1)
    row = (tl.program_id(0) % row_tiles).to(tl.int64) * ROWS + tl.arange(0, ROWS)
    tile = tl.load(sums + token * rows + row, row < rows, other=0).to(tl.float32)
    _finish(out, tile * tl.load(scales + row, row < rows, other=0.0), token_scales, bias, token, row, tokens, rows)
