"""Every layout's encoder in plain torch. They give the compiled core's bytes, and run when it is missing."""

import torch
from torch import Tensor

from qbench_kernels.layouts import Layout
from qbench_kernels.reference.encode_ggml import E2M1_MIDPOINTS, encode_ggml
from qbench_kernels.reference.encode_search import divide, rounded_once

# The planes, and whether every scale stored in them is finite.
Encoded = tuple[dict[str, Tensor], bool]


def encode(layout: Layout, weight: Tensor, importance: Tensor | None = None, rounding: str = "even") -> Encoded:
    """Packs a finite, non-empty float32 weight [rows, cols]. `rounding` chooses mx4's shared exponent."""
    match layout.kind:
        case "f16" | "bf16":
            halves = weight.half() if layout.kind == "f16" else weight.bfloat16()
            return {"data": halves.view(torch.uint8)}, bool(halves.isfinite().all())
        case "int8" | "fp8":
            return _per_channel(weight, layout.kind)
        case "int4":
            return _int4(weight.unflatten(1, (-1, layout.block)))
        case "mxfp4":
            return _mxfp4(weight.unflatten(1, (-1, layout.block)))
        case "mx4":
            return _mx4(weight.unflatten(1, (-1, layout.block)), rounding)
    blocks, finite = encode_ggml(layout.kind, weight, importance)
    return {"data": blocks}, finite


def _nibbles(codes: Tensor) -> Tensor:
    codes = torch.nn.functional.pad(codes.byte(), (0, codes.shape[-1] % 2))
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _in_units(x: Tensor, scale: Tensor) -> Tensor:
    return torch.where(scale > 0, x / scale, 0.0)


def _per_channel(weight: Tensor, kind: str) -> Encoded:
    top = 127 if kind == "int8" else 448
    scales = divide(weight.abs().amax(1, keepdim=True), top)
    scaled = _in_units(weight, scales).clamp(-top, top)
    codes = scaled.round().to(torch.int8) if kind == "int8" else scaled.to(torch.float8_e4m3fn)
    return {"data": codes.view(torch.uint8), "scales": scales.view(torch.uint8)}, bool((scales * top).isfinite().all())


def _int4(groups: Tensor) -> Encoded:
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    stored = divide(high - low, 15).abs().half()  # abs: a group of -0 has scale +0
    zeros = _in_units(-low, stored.float()).round().clamp(0, 15)
    codes = (_in_units(groups, stored.float()).round() + zeros).clamp(0, 15)
    planes = {
        "data": _nibbles(codes).flatten(1),
        "scales": stored.view(torch.uint8).flatten(1),
        "zeros": _nibbles(zeros.flatten(1)),
    }
    return planes, bool(stored.isfinite().all())


def _e2m1(groups: Tensor, exponents: Tensor, *, ties_to_even: bool) -> Tensor:
    """Packed codes of groups / 2^(exponents - 127)."""
    sizes = groups.abs() * ((254 - exponents) << 23).view(torch.float32)
    codes = groups.signbit().byte() << 3
    for below, midpoint in enumerate(E2M1_MIDPOINTS):
        codes += sizes > midpoint if ties_to_even and below % 2 == 0 else sizes >= midpoint
    return _nibbles(codes)


def _mxfp4(groups: Tensor) -> Encoded:
    exponents = ((groups.abs().amax(2, keepdim=True).view(torch.int32) >> 23) - 2).clamp(min=0)
    # torchao never divides by less than 2^-126, even where it stores 2^-127.
    data = _e2m1(groups, exponents.clamp(min=1), ties_to_even=True)
    return {"data": data.flatten(1), "scales": exponents.byte().flatten(1)}, True


def _mx4(groups: Tensor, rounding: str) -> Encoded:
    peaks = groups.abs().amax(2, keepdim=True)
    peaks = torch.where(peaks == 0, 2.0**-126, peaks)
    if rounding == "even":
        peaks = (peaks.view(torch.int32) + (2**21 - 1)).clamp(max=0x7F7FFFFF).view(torch.float32)
    # FBGEMM rounds the logarithm to float32 first, so a peak just under a power of two counts as that power.
    logs = rounded_once(torch.log2, peaks)
    powers = logs.ceil() if rounding == "ceil" else (logs + 0.5).floor() if rounding == "nearest" else logs.floor()
    exponents = (powers.int() + 125).clamp(0, 252)
    data = torch.cat([_e2m1(groups, exponents, ties_to_even=False), exponents.byte()], dim=2)
    return {"data": data.flatten(1)}, True
