"""Packs a weight on its GPU: by Triton, or for the GGML types by the CUDA encoders."""

import math
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from qbench_kernels.elements import E2M1, E4M3
from qbench_kernels.encoding import Floats
from qbench_kernels.gpu.encoding import encode_bytes, encode_groups, ggml
from qbench_kernels.gpu.encoding.encode_sample import sample
from qbench_kernels.gpu.trust import trusted
from qbench_kernels.layouts import GGML_BLOCKS, TILE, Layout
from qbench_kernels.reference.encode import encode as encode_reference
from qbench_kernels.reference.encode_elements import Encoded
from qbench_kernels.rounding import Rounding, resolve

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
# A weight that the kernels cannot read where it lies is copied about this many values at a time.
CHUNK_WEIGHTS = 1 << 22

_GROUPED = ("int4", "ocp", "mx4", "nvfp4")


def encode(
    layout: Layout, weight: Tensor, importances: Floats | None = None, rounding: Rounding | str | None = None
) -> Encoded | None:
    """The planes of a non-empty weight [..., out, in], and whether it and every stored number are finite.

    None where no trusted kernel serves. `importances` [..., in] has a checked row for each matrix.
    """
    weight, rounding = weight.detach(), resolve(layout, rounding)
    with torch.cuda.device_of(weight):
        if layout.kind in GGML_BLOCKS:
            return _encode_ggml(layout, weight, importances)
        if layout.family == "intn":
            return None
        if not _trusted(layout, rounding, _read_as(weight), weight.shape[-1], weight.device):
            return None
        planes, finite = launch(layout, weight, rounding)
        return planes, bool(finite)


def launch(layout: Layout, weight: Tensor, rounding: Rounding) -> tuple[dict[str, Tensor], Tensor]:
    """`encode` by Triton, unchecked and without waiting for the device. `rounding` is resolved."""
    *stack, out, cols = weight.shape
    planes = _empty_planes(layout, weight)
    if not layout.shared_plane and weight.is_contiguous():
        weight, stack, out = weight.view(-1, cols), [], math.prod(stack) * out
    fault = weight.new_zeros(1, dtype=torch.int32)
    for number, index in enumerate(np.ndindex(*stack)):
        matrix, peak = weight[index], None
        if layout.family in ("fp8_tensor", "nvfp4"):
            peak = torch.zeros_like(fault)
            for rows in _parts(layout, matrix):
                encode_bytes.raise_peak(_readable(matrix[rows]), peak)
        for rows in _parts(layout, matrix):
            first = number * out + rows.start
            band = rows.start // TILE if layout.family == "fp8_block" else 0
            targets = {
                name: plane[number, band:] if name == layout.shared_plane else plane[first:]
                for name, plane in planes.items()
            }
            if layout.family in _GROUPED:
                here = replace(rounding, first_row=rounding.first_row + first)
                encode_groups.launch(layout, here, _readable(matrix[rows]), targets, peak, fault)
            else:
                encode_bytes.launch(layout, _readable(matrix[rows]), targets, peak)
    return planes, _finite(layout, planes, fault)


def _finite(layout: Layout, planes: dict[str, Tensor], fault: Tensor) -> Tensor:
    if layout.family == "nvfp4":
        return (planes["tensor_scale"].view(torch.float32) * E4M3.largest * E2M1.largest).amax() < math.inf
    if layout.family in _GROUPED:
        return fault == 0
    top = 127 if layout.kind == "int8" else layout.element.largest
    return planes["scales"].view(torch.float32).amax() * top < math.inf


def _encode_ggml(layout: Layout, weight: Tensor, importances: Floats | None) -> Encoded | None:
    *stack, out, _ = weight.shape
    if ggml.encoder(layout.kind, weight.device) is None:
        return None
    planes: dict[str, Tensor] = {}
    for number, index in enumerate(np.ndindex(*stack)):
        importance = None if importances is None else torch.tensor(importances[index], device=weight.device)
        for rows in _parts(layout, weight[index]):
            part = ggml.encode(layout, _readable(weight[index][rows]), importance)
            if part is None or not part[1] or (not stack and rows == slice(0, out)):
                return part
            planes = planes or _empty_planes(layout, weight)
            planes["data"][number * out : (number + 1) * out][rows] = part[0]["data"]
    return planes, True


def _empty_planes(layout: Layout, weight: Tensor) -> dict[str, Tensor]:
    *stack, out, cols = weight.shape
    shapes = layout.plane_shapes(out, cols, math.prod(stack))
    return {name: torch.empty(shape, dtype=torch.uint8, device=weight.device) for name, shape in shapes.items()}


def _read_as(weight: Tensor) -> torch.dtype:
    return weight.dtype if weight.dtype in DTYPES else torch.float32


def _in_place(values: Tensor) -> bool:
    """Whether the kernels can read `values` where they lie, in whole vectors."""
    return values.dtype in DTYPES and values.is_contiguous() and not values.is_neg() and values.data_ptr() % 16 == 0


def _readable(values: Tensor) -> Tensor:
    if _in_place(values):
        return values
    return torch.empty(values.shape, dtype=_read_as(values), device=values.device).copy_(values)


def _parts(layout: Layout, matrix: Tensor) -> Iterator[slice]:
    rows, cols = matrix.shape
    multiple = TILE if layout.family == "fp8_block" else 16
    step = rows if _in_place(matrix) else max(1, CHUNK_WEIGHTS // (cols * multiple)) * multiple
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))


def _trusted(layout: Layout, rounding: Rounding, dtype: torch.dtype, cols: int, device: torch.device) -> bool:
    """The sample's width is small, but leads to the same compiled kernel as `cols`."""
    period = math.lcm(layout.block, 16)
    least = encode_bytes.row_tile(cols)[1] if layout.family in ("int8", "fp8") else 512
    width = (least // period + 1) * period + cols % period
    details = [f"groups of {layout.block}" if layout.family in _GROUPED else f"steps of {least}"]
    details += [f"scales by {rounding.scale}"] * (layout.family in ("ocp", "mx4"))
    details += ["stochastic casting"] * rounding.stochastic_casting + ["unaligned rows"] * (cols % 16 != 0)
    name = f"encoding {dtype} as {layout.kind} ({', '.join(details)})"
    return trusted(name, device, lambda: _matches(layout, rounding, sample(width, dtype), device))


def _matches(layout: Layout, rounding: Rounding, values: Tensor, device: torch.device) -> bool:
    expected, _ = encode_reference(layout, values.float(), None, rounding)
    found, finite = launch(layout, values.to(device), rounding)
    return bool(finite) and all(torch.equal(found[name].cpu(), plane) for name, plane in expected.items())
