"""A format's codes, scales and zero points in the types that ONNX has for them."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import TensorProto

from qbench_kernels.layouts import Layout
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import Floats, Planes, get_format
from qbench_quantizers.formats.base import ONNX
from qbench_quantizers.formats.registry import export_format

_PER_AXIS, _FLOAT8, _BLOCKS_AND_NIBBLES = 13, 19, 21


@dataclass(frozen=True)
class Codes:
    data_type: int
    values: NDArray[Any]  # [rows, cols], a byte each
    scales: Floats  # [], [rows] or [rows, blocks]
    zeros: NDArray[Any]  # as `scales`, in the type of `values`
    bits: int = 8  # that a code needs, which may be fewer than its type has
    factors: NDArray[np.float64] | None = None  # [rows], which multiply the scales: a batch norm that is folded in

    @property
    def block(self) -> int:
        """The number of weights that share a scale, or 0 if a row has only one."""
        return int(self.values.shape[1] // self.scales.shape[1]) if self.scales.ndim == 2 else 0

    def raw(self, values: NDArray[Any]) -> bytes:
        """Return the bytes to store. Two 4-bit codes share a byte, the first in its low half, with no row padding."""
        if self.data_type not in (TensorProto.INT4, TensorProto.UINT4):
            return values.tobytes()
        flat = values.reshape(-1).view(np.uint8) & 15
        flat = np.pad(flat, (0, flat.size % 2))
        return bytes((flat[::2] | flat[1::2] << 4).tobytes())

    def for_integer_kernels(self, least: Floats, matrix: Floats, kernel: int) -> "Codes":
        """Rounds `matrix` again. `least` is [rows], and each `kernel` columns are one input channel's.

        Blocks and floats are left alone.
        """
        if self.block or self.data_type == TensorProto.FLOAT8E4M3FN:
            return self
        scales = np.asarray(np.maximum(self.scales, least if self.scales.ndim else least.max()), np.float32)
        exact = (matrix / scales.reshape(-1, 1)).reshape(len(matrix), -1, kernel)
        # Neighbouring pixels are alike, and channels share a mean, so what reaches an output is mostly sums of errors.
        kernels = _adding_up_to(np.rint(exact.sum((1, 2))), exact.sum(2))
        codes = _adding_up_to(kernels, exact).reshape(matrix.shape) + self.zeros.reshape(-1, 1)
        codes = codes.clip(min(self.values.min(), self.zeros.min()), max(self.values.max(), self.zeros.max()))
        return replace(self, values=codes.astype(self.values.dtype), scales=scales)


def _adding_up_to(totals: Floats, exact: Floats) -> Floats:
    """Round to integers with those sums along the last axis. The closest calls are the ones rounded the other way."""
    codes = np.rint(exact)
    excess = (codes.sum(-1) - totals)[..., None]
    places = np.argsort(np.argsort(np.sign(excess) * (exact - codes)))
    return np.asarray(codes - np.sign(excess) * (places < np.abs(excess)))


def opset_for(format_name: str) -> int:
    """Return the least opset that can hold the format, or raise if none can."""
    layout = _layout(format_name)
    if layout.family.startswith("fp8"):
        return _FLOAT8
    return _BLOCKS_AND_NIBBLES if layout.integers.bits < 8 or layout.integers.grouped else _PER_AXIS


def codes_of(format_name: str, planes: Planes, cols: int) -> Codes:
    """Unpack a format's planes. Integers of other widths are held in the next of 4 and 8 bits."""
    layout = _layout(format_name)
    shape = () if layout.has_matrix_scale else (-1,)
    if layout.family.startswith("fp8"):
        scales = _view(planes["scales"], np.float32).reshape(shape)
        return Codes(TensorProto.FLOAT8E4M3FN, planes["data"], scales, np.zeros_like(scales, np.uint8))
    spec, values = layout.integers, _unpack(planes["data"], layout.integers.bits, cols)
    if spec.grouped:
        scales = _view(planes["scales"], np.float16).astype(np.float32)
        zeros = np.zeros_like(scales) if spec.symmetric else _unpack(planes["zeros"], spec.bits, scales.shape[1])
    else:
        stored = _view(planes["scales"], np.float32)
        scales = stored[..., 0].reshape(shape)
        zeros = np.zeros_like(scales) if spec.symmetric else stored[..., 1].reshape(shape)
    if not spec.symmetric:
        kind = TensorProto.UINT4 if spec.bits <= 4 else TensorProto.UINT8
        return Codes(kind, values, scales, zeros.astype(np.uint8), spec.bits)
    values = (values if layout.kind == "int8" else values - np.uint8(1 << spec.bits - 1)).view(np.int8)
    kind = TensorProto.INT4 if spec.bits <= 4 else TensorProto.INT8
    return Codes(kind, values, scales, zeros.astype(np.int8), spec.bits)


def any_codes(format_name: str, rows: int, cols: int) -> Codes:
    """Codes that take as many bytes to store as any weight of this shape can in the format. They take no memory."""
    row = codes_of(format_name, get_format(format_name).encode(-np.ones((1, cols), np.float32)), cols)
    shape = (rows, *row.scales.shape[1:]) if row.scales.ndim else ()
    scales, zeros = (np.broadcast_to(one.flat[0], shape) for one in (row.scales, row.zeros))
    return replace(row, values=np.broadcast_to(row.values.flat[0], (rows, cols)), scales=scales, zeros=zeros)


def _layout(format_name: str) -> Layout:
    """ONNX export reads planes without torch, so a format needs the layout of the one that it names, or names none."""
    format = get_format(format_name)
    stored = export_format(format, ONNX) if hasattr(format, "exports") else format
    layout = format.layout if stored and stored.layout == format.layout else None
    if layout and layout.kind in ("fp8", "fp8_tensor"):
        return layout
    if layout and layout.family in ("int8", "int4", "intn") and layout.band is None:
        return layout
    raise QbenchError(
        f"ONNX Runtime has no DequantizeLinear for {format_name}. Use integers with a scale for each tensor, channel "
        "or block, or fp8 with one for each tensor or channel."
    )


def _view(plane: NDArray[np.uint8], dtype: type) -> NDArray[Any]:
    return np.ascontiguousarray(plane).view(dtype)


def _unpack(stream: NDArray[np.uint8], bits: int, count: int) -> NDArray[np.uint8]:
    if bits == 8:
        return stream
    if bits == 4:
        return np.stack([stream & 15, stream >> 4], -1).reshape(len(stream), -1)[:, :count]
    each = np.unpackbits(stream, axis=1, count=count * bits, bitorder="little").reshape(len(stream), count, bits)
    return np.packbits(each, axis=2, bitorder="little")[..., 0]
