"""What a tile decoder is. Decoding, the matrix-vector kernel and the matmul all read weights through one.

A thread decodes one *unit* of a row: two *runs* of 16 consecutive weights, each with a scale of its own. The second
run starts GAP columns after the first, where GAP is 16, 32 or 64, so four units always cover 128 columns.

    decoder(weight, row, unit, ALIGN, OPTION)

`weight` is (data, scales, third plane, cols, rows in one matrix of a stack). `row` and `unit` are uint32 [n], and lie
inside the weight. ALIGN is as in `loads.py`. A decoder returns what `floats` or `integers` makes, and leaves the last
multiplication to its caller, which can often do it once for a whole run.
"""

import triton
import triton.language as tl


@triton.jit
def twice(value: tl.tensor) -> tl.tensor:
    """The same number for both runs."""
    return tl.join(value, value)


@triton.jit
def floats(values: tl.tensor, gain: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """The weights `values * gain * scale`. values: [n, 32]; gain: a power of two; scale: [n, 2] or a number."""
    N: tl.constexpr = values.shape[0]
    return values.reshape(N, 2, 16), tl.full((), gain, tl.float32), _for_runs(scale, N)


@triton.jit
def integers(codes: tl.tensor, zero: tl.tensor, scale: tl.tensor, minimum: tl.tensor) -> tl.tuple:
    """The weights `(codes - zero) * scale - minimum`. codes: [n, 32]; the others: [n, 2] or numbers."""
    N: tl.constexpr = codes.shape[0]
    return codes.reshape(N, 2, 16), _for_runs(zero, N), scale, _for_runs(minimum, N)


@triton.jit
def _for_runs(value: tl.tensor, N: tl.constexpr) -> tl.tensor:
    return tl.broadcast_to(tl.cast(value, tl.float32), (N, 2))


@triton.jit
def exact_weights(tile: tl.tuple) -> tl.tensor:
    """[n, 2, 16], with the bits of the CPU's decoders."""
    if len(tile) == 3:
        weights = tile[0] * tile[1] * tile[2][:, :, None]
    else:
        weights = (tile[0] - tile[1][:, :, None]) * tile[2][:, :, None] - tile[3][:, :, None]
    return weights


@triton.jit
def quick_weights(tile: tl.tuple) -> tl.tensor:
    """[n, 2, 16] in one instruction each, to float32's precision."""
    if len(tile) == 3:
        weights = tile[0] * (tile[1] * tile[2])[:, :, None]
    else:
        weights = tile[0] * tile[2][:, :, None] - (tile[1] * tile[2] + tile[3])[:, :, None]
    return weights


@triton.jit
def first_column(unit: tl.tensor, GAP: tl.constexpr) -> tl.tensor:
    return unit // (GAP // 16) * (2 * GAP) + unit % (GAP // 16) * 16


@triton.jit
def in_column_order(weights: tl.tensor, GAP: tl.constexpr, COLS: tl.constexpr) -> tl.tensor:
    """Consecutive units [n, 2, 16] as rows of COLS weights."""
    N: tl.constexpr = weights.shape[0]
    return weights.reshape(N * 16 // GAP, GAP // 16, 2, 16).permute(0, 2, 1, 3).reshape(N * 32 // COLS, COLS)
