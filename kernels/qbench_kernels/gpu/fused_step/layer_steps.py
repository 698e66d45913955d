"""The small steps between a decode step's products, a launch each: residual and RMSNorm, SwiGLU, argmax.

They round to the model's dtype wherever transformers' own modules do.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from qbench_kernels.gpu.launch import Launch, follow
from qbench_kernels.gpu.registers import narrow, widen

_SWIGLU_BLOCK = 1024


@triton.jit
def rounded(values: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Float32 values, rounded to DTYPE and widened again."""
    return widen(narrow(values, DTYPE))


@triton.jit
def normalized(values: tl.tensor, gains: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """RMSNorm of float32 rows that hold zeros past WIDTH, rounded to the gains' dtype."""
    unit = values * tl.rsqrt(tl.sum(values * values, 1, keep_dims=True) / WIDTH + eps)
    return rounded(rounded(unit, gains.dtype) * widen(gains), gains.dtype)


@triton.jit
def _add_and_normalize(
    out: tl.tensor,
    hidden: tl.tensor,
    update: tl.tensor,
    gain: tl.tensor,
    eps: tl.tensor,
    WIDTH: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    col = tl.arange(0, PADDED)[None, :]
    at, inside = tl.program_id(0).to(tl.int64) * WIDTH + col, col < WIDTH
    gains = tl.load(gain + col, inside, 0)
    follow()
    values = widen(tl.load(hidden + at, inside, 0))
    if update is not None:
        values = rounded(values + widen(tl.load(update + at, inside, 0)), DTYPE)
        tl.store(hidden + at, narrow(values, DTYPE), inside)
    tl.store(out + at, narrow(normalized(values, gains, eps, WIDTH), DTYPE), inside)


@triton.jit
def _swiglu(
    out: tl.tensor,
    gate: tl.tensor,
    up: tl.tensor,
    gate_stride: tl.tensor,
    up_stride: tl.tensor,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    token, col = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    follow()
    gates = widen(tl.load(gate + token * gate_stride + col, col < WIDTH, 0))
    ups = widen(tl.load(up + token * up_stride + col, col < WIDTH, 0))
    tl.store(out + token * WIDTH + col, narrow(rounded(gates * tl.sigmoid(gates), DTYPE) * ups, DTYPE), col < WIDTH)


@triton.jit
def _advance(
    tokens: tl.tensor, position: tl.tensor, logits: tl.tensor, WIDTH: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, col = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    tops, places = tl.full((BLOCK,), -float("inf"), tl.float32), tl.zeros((BLOCK,), tl.int32)
    follow()
    for start in tl.range(0, WIDTH, BLOCK, loop_unroll_factor=4):
        values = widen(tl.load(logits + row * WIDTH + start + col, start + col < WIDTH, 0))
        higher = (values > tops) & (start + col < WIDTH)
        tops, places = tl.where(higher, values, tops), tl.where(higher, start + col, places)
    tl.store(tokens + row, tl.min(tl.where(tops == tl.max(tops, 0), places, WIDTH), 0))
    if row == 0:
        tl.store(position, tl.load(position) + 1)


def add_and_normalize(hidden: Tensor, update: Tensor | None, gain: Tensor, eps: float) -> Tensor:
    """Adds `update` to contiguous `hidden` [tokens, width] in place, and returns the sum's RMSNorm."""
    out, (tokens, width) = torch.empty_like(hidden), hidden.shape
    fixed = gain, eps, width, triton.next_power_of_2(width)
    launch = Launch(_add_and_normalize, hidden.device, (tokens,), *fixed, overlap=True, num_warps=8)
    launch(out, hidden, None if update is None else update.contiguous())
    return out


def swiglu(gate: Tensor, up: Tensor) -> Tensor:
    """`silu(gate) * up`, for [tokens, width] whose rows are contiguous."""
    out, (tokens, width) = gate.new_empty(gate.shape), gate.shape
    grid, fixed = (tokens, triton.cdiv(width, _SWIGLU_BLOCK)), (gate.stride(0), up.stride(0), width, _SWIGLU_BLOCK)
    Launch(_swiglu, gate.device, grid, *fixed, overlap=True)(out, gate, up)
    return out


def advance(tokens: Tensor, position: Tensor, logits: Tensor) -> None:
    """Writes the first largest of each row of `logits` [batch, vocabulary] to `tokens`, and adds one to `position`."""
    launch = Launch(_advance, logits.device, (len(logits),), logits.shape[1], 8192, overlap=True, num_warps=32)
    launch(tokens, position, logits.contiguous())
