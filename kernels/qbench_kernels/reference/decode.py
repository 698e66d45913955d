"""Decoding and matmul for every layout, in plain torch."""

import functools
import math
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from qbench_kernels.elements import E4M3, Element
from qbench_kernels.layouts import GGML_BLOCKS, Layout
from qbench_kernels.reference import integers
from qbench_kernels.reference.decode_ggml import DECODERS, fields, look_up, reinterpret
from qbench_kernels.reference.tiles import spread

# Weights decoded at a time, so that no float copy of a whole weight exists.
_CHUNK = 1 << 21
# Columns summed at a time. Some BLAS kernels keep one running sum, whose rounding error grows with the width.
_SPAN = 4096

# A table, as `exp2` is not exact on every device.
_E8M0 = [2.0 ** (byte - 127) for byte in range(255)] + [math.nan]


@functools.cache
def _table(element: Element) -> list[float]:
    """The value of every code, for the elements that have neither Inf nor NaN."""
    steps = 1 << element.mantissa_bits
    sizes = [
        (mantissa / steps + (exponent > 0)) * 2.0 ** (max(exponent, 1) - element.bias)
        for exponent in range(1 << element.exponent_bits)
        for mantissa in range(steps)
    ]
    return sizes + [-size for size in sizes]


def element_values(element: Element, codes: Tensor) -> Tensor:
    """The float32 value of each uint8 code."""
    if element.bits == 8:
        return codes.view(torch.float8_e4m3fn if element == E4M3 else torch.float8_e5m2).float()
    return look_up(_table(element), codes)


def e8m0_values(exponents: Tensor) -> Tensor:
    return look_up(_E8M0, exponents)


def stored_codes(element: Element, planes: Mapping[str, Tensor]) -> Tensor:
    """The uint8 codes in the planes "data" and "high"."""
    if element.bits == 8:
        return planes["data"]
    low = fields(planes["data"], 4, 1)
    return low | fields(planes["high"], 2, 1) << 4 if element.bits == 6 else low


def _decode(layout: Layout, planes: Mapping[str, Tensor], cols: int) -> Tensor:
    """Float32 weights in row-major order, in whatever shape suits the layout. Each row has its own shared plane."""
    data = planes["data"]
    match layout.family:
        case "int8":
            return data.view(torch.int8).float() * reinterpret(planes["scales"], torch.float32)
        case "fp8" | "fp8_tensor" | "fp8_block":
            scales = spread(reinterpret(planes["scales"], torch.float32), (1, layout.tile[1]), *data.shape)
            return element_values(layout.element, data) * scales
        case "int4":
            scales = reinterpret(planes["scales"], torch.float16)
            zeros = fields(planes["zeros"], 4, 1)[:, : scales.shape[1]]
            codes = fields(data, 4, 1).reshape(*scales.shape, layout.block)
            return (codes.float() - zeros[..., None]) * scales[..., None]
        case "intn":
            return integers.decode(layout.integers, planes, cols)
        case "ocp":
            values = element_values(layout.element, stored_codes(layout.element, planes))
            return values.reshape(-1, layout.block) * e8m0_values(planes["scales"].reshape(-1, 1))
        case "nvfp4":
            scales = element_values(E4M3, planes["scales"]) * reinterpret(planes["tensor_scale"], torch.float32)
            return element_values(layout.element, fields(data, 4, 1)).reshape(-1, layout.block) * scales.reshape(-1, 1)
        case "mx4":
            groups = data.reshape(-1, layout.block // 2 + 1)
            values = element_values(layout.element, fields(groups[:, :-1], 4, 1)) * e8m0_values(groups[:, -1:])
            return values.reshape(len(data), -1)[:, :cols]
        case kind:
            return DECODERS[kind](data.reshape(-1, GGML_BLOCKS[kind][1]))


def decode_chunks(
    layout: Layout, planes: Mapping[str, Tensor], cols: int, divisor: int = 1
) -> Iterator[tuple[slice, Tensor]]:
    """A few rows at a time: which they are, and their float32 weights [n, cols]. A `divisor` makes them fewer."""
    data, step = planes["data"], max(1, _CHUNK // divisor // max(cols, 1))
    for start in range(0, len(data), step):
        rows = slice(start, min(start + step, len(data)))
        chunk = {name: plane[rows] for name, plane in planes.items()}
        if layout.shared_plane:
            chunk[layout.shared_plane] = layout.shared_by(planes, torch.arange(start, rows.stop, device=data.device))
        yield rows, _decode(layout, chunk, cols).reshape(-1, cols) if cols else chunk["data"].float()


def decode(layout: Layout, planes: Mapping[str, Tensor], cols: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weights [rows, cols], on the planes' device."""
    out = planes["data"].new_empty((len(planes["data"]), cols), dtype=dtype)
    # On a CPU a call costs little, so the temporaries can be small beside the result.
    for rows, weights in decode_chunks(layout, planes, cols, 8 if out.is_cpu else 1):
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
