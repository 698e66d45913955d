"""Decoding and matmul for every layout, in plain torch."""

import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from qbench_kernels.layouts import GGML_BLOCKS, Layout
from qbench_kernels.reference import decode_ggml, decode_iq
from qbench_kernels.reference.decode_ggml import fields, reinterpret
from qbench_kernels.reference.decode_iq import look_up

_BLOCK_DECODERS = decode_ggml.DECODERS | decode_iq.DECODERS

# Weights decoded at a time, so that no float copy of a whole weight exists.
_CHUNK = 1 << 21
# Columns summed at a time. Some BLAS kernels keep one running sum, whose rounding error grows with the width.
_SPAN = 4096

_E2M1 = [sign * value for sign in (1.0, -1.0) for value in (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)]
# A table, as `exp2` is not exact on every device.
_E8M0 = [2.0 ** (byte - 127) for byte in range(255)] + [math.nan]


def _microscaled(data: Tensor, exponents: Tensor) -> Tensor:
    """data: [groups, group / 2]; exponents: [groups, 1]."""
    return look_up(_E2M1, fields(data, 4, 1)) * look_up(_E8M0, exponents)


def _decode(layout: Layout, planes: Mapping[str, Tensor]) -> Tensor:
    """Float32 weights in row-major order, in whatever shape suits the layout."""
    data = planes["data"]
    match layout.kind:
        case "int8" | "fp8":
            codes = data.view(torch.int8 if layout.kind == "int8" else torch.float8_e4m3fn)
            return codes.float() * reinterpret(planes["scales"], torch.float32)
        case "int4":
            scales = reinterpret(planes["scales"], torch.float16)
            zeros = fields(planes["zeros"], 4, 1)[:, : scales.shape[1]]
            codes = fields(data, 4, 1).reshape(*scales.shape, layout.block)
            return (codes.float() - zeros[..., None]) * scales[..., None]
        case "mxfp4":
            return _microscaled(data.reshape(-1, layout.block // 2), planes["scales"].reshape(-1, 1))
        case "mx4":
            groups = data.reshape(-1, layout.block // 2 + 1)
            return _microscaled(groups[:, :-1], groups[:, -1:])
        case kind:
            return _BLOCK_DECODERS[kind](data.reshape(-1, GGML_BLOCKS[kind][1]))


def decode_chunks(layout: Layout, planes: Mapping[str, Tensor], cols: int) -> Iterator[tuple[slice, Tensor]]:
    """A few rows at a time: which they are, and their float32 weights [n, cols]."""
    step = max(1, _CHUNK // max(cols, 1))
    for start in range(0, len(planes["data"]), step):
        rows = slice(start, start + step)
        chunk = {name: plane[rows] for name, plane in planes.items()}
        yield rows, _decode(layout, chunk).reshape(-1, cols) if cols else chunk["data"].float()


def decode(layout: Layout, planes: Mapping[str, Tensor], cols: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weights [rows, cols], on the planes' device."""
    out = planes["data"].new_empty((len(planes["data"]), cols), dtype=dtype)
    for rows, weights in decode_chunks(layout, planes, cols):
        out[rows] = weights
    return out


def linear(x: Tensor, layout: Layout, planes: Mapping[str, Tensor], bias: Tensor | None = None) -> Tensor:
    """`x @ weights.T + bias`, computed in at least float32 and narrowed to x's dtype last."""
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    out = x.new_empty((*x.shape[:-1], len(planes["data"])))
    for rows, weights in decode_chunks(layout, planes, x.shape[-1]):
        total = 0 if bias is None else bias[rows].to(wide.dtype)
        for start in range(0, max(x.shape[-1], 1), _SPAN):
            span = slice(start, start + _SPAN)
            total = total + wide[..., span] @ weights[:, span].to(wide.dtype).T
        out[..., rows] = total
    return out


def input_gradient(grad: Tensor, layout: Layout, planes: Mapping[str, Tensor], cols: int) -> Tensor:
    """`grad @ weights`, the gradient of `linear` with respect to x."""
    wide = grad.to(torch.promote_types(grad.dtype, torch.float32))
    total = wide.new_zeros((*grad.shape[:-1], cols))
    for rows, weights in decode_chunks(layout, planes, cols):
        total = total + wide[..., rows] @ weights.to(wide.dtype)
    return total.to(grad.dtype)
