"""Every layout's encoder in plain torch. They give the compiled core's bytes, and run when it is missing."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qbench_kernels.ggml.codebooks import GRID_SHAPES
from qbench_kernels.layouts import Layout
from qbench_kernels.reference import integers
from qbench_kernels.reference.encode_elements import Encoded, element_codes, in_units, pack_fields
from qbench_kernels.reference.encode_ggml import encode_ggml
from qbench_kernels.reference.encode_grid import encode_grid
from qbench_kernels.reference.encode_mx import encode_mx4, encode_nvfp4, encode_ocp
from qbench_kernels.reference.encode_search import divide
from qbench_kernels.reference.tiles import spread, tile_peaks
from qbench_kernels.rounding import Rounding, resolve


def encode(
    layout: Layout,
    weight: Tensor,
    importance: Tensor | None = None,
    rounding: Rounding | str | None = None,
    peak: float | tuple[float, float] | None = None,
) -> Encoded:
    """Packs a finite, non-empty float32 matrix [rows, cols], on its device.

    To pack a matrix a few rows at a time, start each part at a multiple of the layout's `band`, and give
    the whole matrix's `encoding.peak_of` as `peak` if the layout `has_matrix_scale`.
    """
    rounding = resolve(layout, rounding)
    if layout.family == "intn":
        return integers.encode(layout.integers, weight, peak if isinstance(peak, tuple) else None)
    assert not isinstance(peak, tuple)
    match layout.family:
        case "f16" | "bf16":
            halves = weight.half() if layout.kind == "f16" else weight.bfloat16()
            return {"data": halves.view(torch.uint8)}, bool(halves.isfinite().all())
        case "int8" | "fp8":
            return _scaled_bytes(layout, weight, weight.abs().amax(1, keepdim=True))
        case "fp8_tensor":
            return _scaled_bytes(layout, weight, _peak(weight, peak).reshape(1, 1))
        case "fp8_block":
            return _scaled_bytes(layout, weight, tile_peaks(weight, layout.tile))
        case "int4":
            return _int4(_groups(layout, weight))
        case "ocp":
            return encode_ocp(layout.element, _groups(layout, weight), rounding.scale)
        case "nvfp4":
            return encode_nvfp4(_groups(layout, weight), _peak(weight, peak))
        case "mx4":
            padded = pad(weight, (0, -weight.shape[1] % layout.block))
            return encode_mx4(layout.element, _groups(layout, padded), rounding)
    blocks, finite = (encode_grid if layout.kind in GRID_SHAPES else encode_ggml)(layout.kind, weight, importance)
    return {"data": blocks}, finite


def _groups(layout: Layout, weight: Tensor) -> Tensor:
    return torch.unflatten(weight, 1, (-1, layout.block))


def _peak(weight: Tensor, given: float | None) -> Tensor:
    return weight.abs().amax() if given is None else weight.new_tensor(given)


def byte_codes(layout: Layout, weight: Tensor, scales: Tensor) -> Tensor:
    """The saturating uint8 codes of an int8 or FP8 layout, under scales that broadcast against the weight."""
    if layout.kind == "int8":
        return in_units(weight, scales).clamp(-127, 127).round().to(torch.int8).view(torch.uint8)
    return element_codes(layout.element, in_units(weight, scales))


def _scaled_bytes(layout: Layout, weight: Tensor, peaks: Tensor) -> Encoded:
    """`peaks` is [rows, 1], [1, 1], or one for each tile."""
    top = 127 if layout.kind == "int8" else layout.element.largest
    scales = divide(peaks, top)
    codes, stored = byte_codes(layout, weight, spread(scales, layout.tile, *weight.shape)), integers.as_bytes(scales)
    planes = {"data": codes, "scales": stored[None] if layout.shared_plane else stored}
    return planes, bool((scales * top).isfinite().all())


def _int4(groups: Tensor) -> Encoded:
    """The bytes of `integers.encode`, in little more than half its time."""
    low, high = groups.amin(2, keepdim=True).clamp(max=0), groups.amax(2, keepdim=True).clamp(min=0)
    stored = divide(high - low, 15).abs().half()  # abs: a group of -0 has scale +0
    zeros = in_units(-low, stored.float()).round().clamp(0, 15)
    codes = (in_units(groups, stored.float()).round() + zeros).clamp(0, 15)
    planes = {
        "data": pack_fields(codes, 4).flatten(1),
        "scales": stored.view(torch.uint8).flatten(1),
        "zeros": pack_fields(zeros.flatten(1), 4),
    }
    return planes, bool(stored.isfinite().all())
