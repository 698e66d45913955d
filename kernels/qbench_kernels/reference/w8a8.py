"""Matmul with eight-bit weights and activations, in plain torch."""

import torch
from torch import Tensor

from qbench_kernels.layouts import layout
from qbench_kernels.reference.decode_ggml import reinterpret
from qbench_kernels.reference.encode import byte_codes, encode

CODE_DTYPES = {"int8": torch.int8, "fp8": torch.float8_e4m3fn}

# Weights widened at a time, so that no float copy of a whole weight exists.
_CHUNK = 1 << 21
# Columns summed at a time. So many products of two int8 values stay within 2^24, where float32 is exact.
_SPAN = 1024


def encode_tokens(x: Tensor, kind: str, scale: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """The uint8 codes [tokens, cols] and float32 scales [tokens] of x: a token is encoded as a weight's row is.

    Under a given `scale`, values saturate. A token that holds NaN or Inf gets zeros, and the scale NaN.
    """
    x = x.float()
    finite = x.isfinite().all(1, keepdim=True)
    x = torch.where(finite, x, 0.0).contiguous()
    if scale is None:
        planes, _ = encode(layout(kind), x)
        codes, scales = planes["data"], reinterpret(planes["scales"], torch.float32)
    else:
        scales = scale.reshape(1, 1)
        codes = byte_codes(layout(kind), x, scales)
    return codes, torch.where(finite, scales, torch.nan).flatten()


def linear(
    x: Tensor, kind: str, data: Tensor, scales: Tensor, bias: Tensor | None, scale: Tensor | None = None
) -> Tensor:
    """`x @ weights.T + bias` for a non-empty x [tokens, cols], rounded to `kind` first. The result has x's dtype."""
    codes, token_scales = encode_tokens(x, kind, scale)
    tokens = codes.view(CODE_DTYPES[kind]).float()
    out = x.new_empty(len(x), len(data))
    step = max(1, _CHUNK // x.shape[1])
    for start in range(0, len(data), step):
        rows = slice(start, start + step)
        sums = _sums(tokens, data[rows].view(CODE_DTYPES[kind]).float(), exact=kind == "int8")
        scaled = sums * reinterpret(scales[rows], torch.float32).T * token_scales[:, None]
        out[:, rows] = scaled if bias is None else scaled + bias[rows].float()
    return out


def _sums(tokens: Tensor, weights: Tensor, *, exact: bool) -> Tensor:
    total = tokens.new_zeros(len(tokens), len(weights), dtype=torch.int64 if exact else torch.float32)
    with torch.autocast(tokens.device.type, enabled=False):
        for left, right in zip(tokens.split(_SPAN, 1), weights.split(_SPAN, 1), strict=True):
            total += (left @ right.T).to(total.dtype)
    return total.float()
