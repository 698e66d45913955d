"""The small kernels between the matmuls of a fused decode step: residual and RMSNorm, SwiGLU, argmax and attention.

They round to the model's dtype wherever transformers' own modules do.

Attention from one new position normalizes and rotates, appends to the cache, and attends. A program serves one
sequence, the query heads of one key head, and one span of the cached positions. A second kernel combines several spans.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from qbench_kernels.gpu.launch import Launch, follow, hardware
from qbench_kernels.gpu.registers import INTERPRETED, narrow, widen

_SWIGLU_BLOCK = 1024
_MOST_SPANS = 16
_TILE_BYTES = 16384  # of keys, in one step through the cache
_PROGRAMS_PER_PROCESSOR = 5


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


@triton.jit
def _rotated(head: tl.tensor, cos: tl.tensor, sin: tl.tensor, gain: tl.tensor, eps: tl.tensor) -> tl.tensor:
    """Heads at the pointers [n, 1], after their norm and the rotary embedding, which pairs their two halves."""
    DIM: tl.constexpr = cos.shape[1]
    DTYPE: tl.constexpr = head.dtype.element_ty
    dim = tl.arange(0, DIM)[None, :]
    opposite = (dim + DIM // 2) % DIM
    own, other = widen(tl.load(head + dim)), widen(tl.load(head + opposite))
    if gain is not None:
        own, other = (
            normalized(own, tl.load(gain + dim), eps, DIM),
            normalized(other, tl.load(gain + opposite), eps, DIM),
        )
    turned = tl.where(dim < DIM // 2, -other, other)
    return narrow(rounded(own * cos, DTYPE) + rounded(turned * sin, DTYPE), DTYPE)


@triton.jit
def _dot(left: tl.tensor, right: tl.tensor) -> tl.tensor:
    if INTERPRETED:
        left, right = widen(left), widen(right)
    return tl.dot(left, right, input_precision="tf32x3")


@triton.jit
def _cached(cache: tl.tuple, start: tl.tensor, seen: tl.tuple, BLOCK: tl.constexpr) -> tl.tuple:
    """BLOCK positions' keys and values, and which of them lie in the range `seen`."""
    keys, values = cache
    past = start + tl.arange(0, BLOCK)
    inside, at = (past >= seen[0]) & (past < seen[1]), past[:, None] * keys.shape[1]
    return tl.load(keys + at, inside[:, None], 0), tl.load(values + at, inside[:, None], 0), inside


@triton.jit
def _absorb(softmax: tl.tuple, query: tl.tensor, scale: tl.tensor, cached: tl.tuple) -> tl.tuple:
    """Adds positions to a running softmax: the top score, the sum of the shares, and of the values times theirs."""
    top, mass, total = softmax
    keys, values, inside = cached
    scores = tl.where(inside[None, :], _dot(query, keys.T) * scale, -float("inf"))
    new_top = tl.maximum(top, tl.max(scores, 1))
    shares, fade = tl.exp(scores - new_top[:, None]), tl.exp(top - new_top)
    total = total * fade[:, None] + _dot(narrow(shares, values.dtype), values)
    return new_top, mass * fade + tl.sum(shares, 1), total


@triton.jit
def _combine(out: tl.tensor, partial: tl.tensor, SPANS: tl.constexpr, DIM: tl.constexpr) -> None:
    """One query head's result, from its spans' running softmaxes."""
    head, dim = tl.program_id(0).to(tl.int64), tl.arange(0, DIM)
    span = tl.arange(0, triton.next_power_of_2(SPANS))[:, None]
    at = partial + (head * SPANS + tl.minimum(span, SPANS - 1)) * (DIM + 4)
    follow()
    top, mass, total = tl.load(at + DIM), tl.load(at + DIM + 1), tl.load(at + dim[None, :])
    share = tl.where(span < SPANS, tl.exp(top - tl.max(top, 0, keep_dims=True)), 0.0)
    tl.store(out + head * DIM + dim, narrow(tl.sum(total * share, 0) / tl.sum(mass * share, 0), out.dtype.element_ty))


@triton.jit
def _attend(
    out: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    partial: tl.tensor,
    q_stride: tl.tensor,
    k_stride: tl.tensor,
    v_stride: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    position: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    q_gain: tl.tensor,
    k_gain: tl.tensor,
    eps: tl.tensor,
    scale: tl.tensor,
    window: tl.tensor,
    length: tl.tensor,
    GROUP: tl.constexpr,
    DIM: tl.constexpr,
    BLOCK: tl.constexpr,
    STEPS: tl.constexpr,
    SPANS: tl.constexpr,
) -> None:
    DTYPE: tl.constexpr = out.dtype.element_ty
    FEW: tl.constexpr = triton.next_power_of_2(GROUP)
    HEIGHT: tl.constexpr = max(16, FEW)  # Tensor cores take 16 rows at least, so the query heads are repeated.
    token, head, span = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.program_id(2)
    place = token * tl.num_programs(1) + head
    dim, member = tl.arange(0, DIM)[None, :], tl.arange(0, HEIGHT)[:, None]
    cache = keys + place * length * DIM + dim, values + place * length * DIM + dim

    # Earlier steps wrote all this, so it can be read while the product before this kernel still runs.
    now = tl.load(position).to(tl.int32)
    cosines, sines = widen(tl.load(cos + now * DIM + dim)), widen(tl.load(sin + now * DIM + dim))
    start, seen = span * STEPS * BLOCK, (now - window + 1, now)
    first_block = _cached(cache, start, seen, BLOCK)
    follow()

    heads = head * GROUP + tl.arange(0, FEW)[:, None] % GROUP
    query = _rotated(q + token * q_stride + heads * DIM, cosines, sines, q_gain, eps)
    key = _rotated(k + token * k_stride + head * DIM, cosines, sines, k_gain, eps)
    value = tl.load(v + token * v_stride + head * DIM + dim)
    if span == 0:
        tl.store(cache[0] + now * DIM, key)
        tl.store(cache[1] + now * DIM, value)
    # Every softmax starts from the new position's score, but only the first span counts it. It is never read back.
    own = tl.where(span == 0, 1.0, 0.0)
    top = tl.sum(widen(query) * widen(key), 1) * scale
    top = tl.broadcast_to(top[None, :], (HEIGHT // FEW, FEW)).reshape(HEIGHT)
    query = tl.broadcast_to(query[None, :, :], (HEIGHT // FEW, FEW, DIM)).reshape(HEIGHT, DIM)
    softmax = top, own + tl.zeros((HEIGHT,), tl.float32), tl.broadcast_to(widen(value) * own, (HEIGHT, DIM))
    softmax = _absorb(softmax, query, scale, first_block)
    if STEPS > 1:
        for later in range(start + BLOCK, tl.minimum(start + STEPS * BLOCK, now), BLOCK):
            softmax = _absorb(softmax, query, scale, _cached(cache, later, seen, BLOCK))

    top, mass, total = softmax
    if SPANS == 1:
        tl.store(out + (place * GROUP + member) * DIM + dim, narrow(total / mass[:, None], DTYPE), member < GROUP)
    else:
        mine = partial + ((place * GROUP + member) * SPANS + span) * (DIM + 4)
        tl.store(mine + dim, total, member < GROUP)
        tl.store(mine + DIM, top[:, None], member < GROUP)
        tl.store(mine + DIM + 1, mass[:, None], member < GROUP)


class HeadNorms(NamedTuple):
    """An RMSNorm over each query head and each key head."""

    query_gain: Tensor | None = None
    key_gain: Tensor | None = None
    eps: float = 0.0


def serves_head_dim(dim: int) -> bool:
    """Whether heads of this width can be attended to."""
    return dim in (16, 32, 64, 128, 256)


class Attention:
    """One layer's attention over its cache. Earlier positions' entries must be written before the step starts."""

    def __init__(
        self,
        cache: tuple[Tensor, Tensor],
        position: Tensor,
        rotation: tuple[Tensor, Tensor],
        norms: HeadNorms,
        scale: float,
        window: int | None,
    ) -> None:
        """`cache` holds the keys and the values, contiguous [batch, key heads, length, dim], and `rotation` the cosines
        and sines, [length, dim]. A position sees itself and `window - 1` before it."""
        self._shape, length = cache[0].shape, cache[0].shape[2]
        self._fixed = *cache, position, *rotation, *norms, scale, window or length, length

    def __call__(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        """Each is [batch, heads * dim], with contiguous rows. So is the result."""
        batch, heads, length, dim = self._shape
        group, block = q.shape[1] // (heads * dim), min(64, _TILE_BYTES // (dim * q.itemsize))
        wanted = hardware(q.device).processors * _PROGRAMS_PER_PROCESSOR // (batch * heads)
        steps = triton.cdiv(length, block * max(1, min(wanted, _MOST_SPANS)))
        spans = triton.cdiv(length, block * steps)
        out, partial = q.new_empty(q.shape), q.new_empty(batch, heads, group, spans, dim + 4, dtype=torch.float32)
        fixed = q.stride(0), k.stride(0), v.stride(0), *self._fixed, group, dim, block, steps, spans
        stages = 3 if hardware(q.device).major == 9 else 2
        Launch(_attend, q.device, (batch, heads, spans), *fixed, overlap=True, num_stages=stages)(out, q, k, v, partial)
        if spans > 1:
            Launch(_combine, q.device, (batch * heads * group,), spans, dim, overlap=True, num_warps=1)(out, partial)
        return out
