"""Packed weights as torch tensors: encode one, decode it, or multiply by it."""

import math
import warnings
from collections.abc import Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from qbench_kernels import gpu, w8a8
from qbench_kernels.decoding import check_indices
from qbench_kernels.encoding import largest_magnitude, peak_of, require_finite, require_valid_importance
from qbench_kernels.float16_range import OVERFLOW, overflow_error
from qbench_kernels.gpu.trust import capturing
from qbench_kernels.matmul import BoundWeight
from qbench_quantizers import user_kernels
from qbench_quantizers.errors import QbenchError
from qbench_quantizers.formats import Floats, Format, Planes, fitting_format, get_format
from qbench_quantizers.formats.base import KernelFormat
from qbench_quantizers.user_kernels import KERNELS

Array = Tensor | NDArray[Any]

# A weight is widened to float32, or decoded by a format without a kernel, about this many values at a time.
CHUNK_WEIGHTS = 1 << 21
# The encoders give each SIMD lane a row, so a chunk holds a multiple of the widest register.
CHUNK_ROW_MULTIPLE = 16


class PackedTensor:
    """A weight [..., out, in] as planes of raw bytes, each uint8 [rows, n], where rows counts all but the last axis.

    A plane that rows share, such as FP8's scale for each block, is [matrices, bands, n] instead.
    """

    def __init__(self, format: str | Format, shape: Sequence[int], planes: Mapping[str, Tensor]) -> None:
        self.format = get_format(format)
        self.shape = torch.Size(shape)
        self._planes = dict(planes)
        if len(self.shape) < 2:
            raise QbenchError(f"a packed weight has the shape [..., out, in], not {list(self.shape)}.")
        self._rows, self._cols = math.prod(self.shape[:-1]), self.shape[-1]
        layout, matrices = self.format.layout, math.prod(self.shape[:-2])
        shared = layout and layout.shared_plane
        leading = {name: (3, matrices) if name == shared else (2, self._rows) for name in planes}
        fits = all(p.dtype == torch.uint8 and (p.ndim, *p.shape[:1]) == leading[name] for name, p in planes.items())
        nbytes = (
            matrices * self.format.nbytes(*self.shape[-2:]) if shared else self.format.nbytes(self._rows, self._cols)
        )
        if not (planes and fits and self.nbytes == nbytes):
            found = {name: (plane.dtype, *plane.shape) for name, plane in planes.items()}
            raise QbenchError(
                f"{self.format.name}: the planes {found} do not hold a weight of shape {list(self.shape)}. It takes "
                f"uint8 planes of {self._rows} rows, with {nbytes} bytes in all."
            )
        user_kernels.load_plug_ins()
        self._kernel = (
            _Decoder(self.format, planes, self._cols) if layout is None else BoundWeight(layout, planes, self._cols)
        )

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedTensor, (self.format, tuple(self.shape), self._planes)

    def __repr__(self) -> str:
        return f"PackedTensor({self.format.name}, shape={list(self.shape)}, nbytes={self.nbytes})"

    @property
    def planes(self) -> Mapping[str, Tensor]:
        """Read-only, because the kernel is bound to these tensors. Writes into their bytes are seen."""
        return MappingProxyType(self._planes)

    @property
    def nbytes(self) -> int:
        return sum(plane.numel() for plane in self._planes.values())

    @property
    def device(self) -> torch.device:
        return next(iter(self._planes.values())).device

    def to(self, device: torch.device | str) -> "PackedTensor":
        """The same bytes on another device."""
        if isinstance(device, torch.dtype):
            raise QbenchError(f"a packed weight holds raw bytes and cannot be cast. Call decode({device}).")
        return PackedTensor(self.format, self.shape, {name: p.to(device) for name, p in self._planes.items()})

    def to_bytes(self) -> bytes:
        """The planes in the order of their names. For the GGML types and mx4 that is the reference's layout."""
        return b"".join(self._planes[name].cpu().numpy().tobytes() for name in sorted(self._planes))

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """The weight that the bytes stand for, in its original shape."""
        if KERNELS and self.format.name in KERNELS:
            wanted = self.shape, _float_dtype(dtype), self.device
            own: Tensor | None = user_kernels.run("decode", self.format.name, (self, dtype), wanted)
            if own is not None:
                return own
        return self._kernel.decode(_float_dtype(dtype)).view(self.shape)

    def decode_rows(self, indices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The rows at `indices`, as [*indices.shape, in]: an embedding lookup."""
        if KERNELS and self.format.name in KERNELS:
            if not capturing(indices.device):
                check_indices(indices.cpu().numpy(), self._rows)
            wanted = (*indices.shape, self._cols), _float_dtype(dtype), self.device
            own: Tensor | None = user_kernels.run("embedding", self.format.name, (indices, self, dtype), wanted)
            if own is not None:
                return own
        return self._kernel.decode_rows(indices, _float_dtype(dtype))

    def kernel_path(self, *, activations: str | None = None, static: bool = False) -> str:
        """The path that `linear` takes, such as "fused avx512" or "torch reference"."""
        name = self.format.name
        if activations is None:
            return user_kernels.path("linear", name, self._kernel.path())
        return user_kernels.path("w8a8", name, w8a8.path(w8a8.checked(self._kernel, name, activations)))


def linear(
    x: Tensor,
    packed: PackedTensor,
    bias: Tensor | None = None,
    *,
    activations: str | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """`x @ weight.T + bias` in x's dtype, by the best kernel for the device.

    With `activations`, "int8" or "fp8", each token of x is first rounded to that format, which the weight has too.
    A `scale` of one element then serves all tokens, in place of one found for each.
    """
    if not isinstance(packed, PackedTensor) or len(packed.shape) != 2:
        found = repr(packed) if isinstance(packed, PackedTensor) else type(packed).__name__
        raise QbenchError(f"linear: the weight is a {found}. Pass what `encode` returns for a matrix [out, in].")
    if not isinstance(x, Tensor) or not (bias is None or isinstance(bias, Tensor)):
        raise QbenchError("linear: the input and the bias must be torch tensors. Convert them with torch.as_tensor.")
    if activations is not None:
        weight = w8a8.checked(packed._kernel, packed.format.name, activations)
        own = _by_user_kernel("w8a8", x, packed, bias, scale) if KERNELS else None
        return w8a8.linear(x, weight, bias, scale) if own is None else own
    if scale is not None:
        raise QbenchError('linear: a scale is given, but no format for the input. Add activations="int8" or "fp8".')
    own = _by_user_kernel("linear", x, packed, bias) if KERNELS else None
    return packed._kernel.linear(x, bias) if own is None else own


def _by_user_kernel(op: str, x: Tensor, packed: PackedTensor, bias: Tensor | None, *more: Any) -> Tensor | None:
    """Operands that do not fit are left to the built-in kernel, which says what is wrong with them."""
    if packed.format.name not in KERNELS or x.shape[-1:] != packed.shape[1:] or not x.is_floating_point():
        return None
    if x.device != packed.device or (bias is not None and (bias.shape, bias.device) != (packed.shape[:1], x.device)):
        return None
    wanted = (*x.shape[:-1], packed.shape[0]), x.dtype, x.device
    tracked = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    product: Tensor | None = user_kernels.run(op, packed.format.name, (x, packed, bias, *more), wanted, tracked)
    return product


def encode(
    weight: Array, format: str | Format, importance: Array | None = None, *, name: str | None = None
) -> PackedTensor:
    """Packs a float weight [..., out, in], on the device that it is on. Errors call it `name`.

    `importance` [..., in] weighs each input column's error, for the formats that use one. Its leading axes
    broadcast against the weight's, so each expert of a stack can have its own.
    """
    format = get_format(format)
    try:
        _check_weight(weight, format)
        importances = None if importance is None else _importances(importance, tuple(weight.shape))
        used = _without_gaps(importances, name or "weight", format) if format.uses_importance else None
        if planes_there := _encode_on_gpu(weight, format, used):
            return PackedTensor(format, weight.shape, planes_there)
        planes = _encode_planes(weight, format, used)
    except QbenchError as error:
        raise QbenchError(f"{name or 'weight'}: {error}") from None
    device = weight.device if isinstance(weight, Tensor) else "cpu"
    return PackedTensor(format, weight.shape, {key: torch.from_numpy(p).to(device) for key, p in planes.items()})


def _without_gaps(importances: Floats | None, name: str, format: Format) -> Floats | None:
    """An expert that calibration never reached has no importance at all, and ggml's search then stores zeros."""
    if importances is None or not importances.size or (reached := importances.any(-1, keepdims=True)).all():
        return importances
    if importances.ndim == 1:
        message = f"the importance is all zeros, so {format.name} may store zeros, as ggml does. Give ones."
        warnings.warn(f"{name}: {message}", stacklevel=3)
        return importances
    message = f"{(~reached).sum()} of {reached.size} matrices have an importance of all zeros, and get a uniform one."
    warnings.warn(f"{name}: {message}", stacklevel=3)
    return np.where(reached, importances, np.float32(1))


def _check_weight(weight: Array, format: Format) -> None:
    if not isinstance(weight, Tensor | np.ndarray):
        raise QbenchError(f"is a {type(weight).__name__}. Pass a torch tensor or a numpy array.")
    if not (weight.is_floating_point() if isinstance(weight, Tensor) else weight.dtype.kind == "f"):
        raise QbenchError(f"has the dtype {weight.dtype}. Pass float weights.")
    if isinstance(weight, Tensor) and (weight.is_meta or weight.layout != torch.strided):
        raise QbenchError("is a meta or sparse tensor. Pass a dense one that holds its values.")
    if weight.ndim < 2:
        raise QbenchError(f"has the shape {list(weight.shape)}. Pass [..., out, in], with at least two axes.")
    if weight.shape[-1] % format.block and not (isinstance(format, KernelFormat) and format.layout.pads):
        fallback = fitting_format(format, weight.shape[-1])
        remedy = f'Use its fallback, "{fallback.name}".' if fallback else "Use a format whose block divides the width."
        raise QbenchError(
            f"{format.name} needs a width that is a multiple of {format.block}, not {weight.shape[-1]}. {remedy}"
        )


def _importances(importance: Array, shape: tuple[int, ...]) -> Floats:
    """One importance [in] for each matrix of a weight [..., out, in]."""
    wanted = (*shape[:-2], shape[-1])
    try:
        values = _float32(importance)
    except (TypeError, ValueError):
        raise QbenchError("the importance is not an array of numbers. Pass a torch tensor or a numpy array.") from None
    broadcasts = values.ndim <= len(wanted) and all(
        have in (1, want) for have, want in zip(reversed(values.shape), reversed(wanted), strict=False)
    )
    if values.shape[-1:] != shape[-1:] or not broadcasts:
        raise QbenchError(
            f"the importance has the shape {list(values.shape)}. Pass {list(wanted)}, one value for each input column."
        )
    require_valid_importance(values)
    return np.broadcast_to(values, wanted)


def _float32(values: Array) -> Floats:
    if isinstance(values, Tensor):
        return np.ascontiguousarray(
            values.detach().cpu().to(torch.float32, memory_format=torch.contiguous_format).numpy()
        )
    with np.errstate(over="ignore"):  # The Inf that this leaves is refused later, in better words.
        return np.ascontiguousarray(values, np.float32)


def _row_chunks(rows: int, cols: int, multiple: int = CHUNK_ROW_MULTIPLE) -> Iterator[slice]:
    step = max(1, CHUNK_WEIGHTS // (max(cols, 1) * multiple)) * multiple
    return (slice(start, start + step) for start in range(0, rows, step))


def _encode_on_gpu(weight: Array, format: Format, importances: Floats | None) -> dict[str, Tensor] | None:
    """None leaves the weight to the CPU's encoders, which also put into words what is wrong with a faulty one."""
    if not (isinstance(weight, Tensor) and weight.numel() and gpu.serves(weight.device)):
        return None
    if not isinstance(format, KernelFormat) or type(format).encode is not KernelFormat.encode:
        return None
    from qbench_kernels.gpu.encode import encode as encode_there

    planes, finite = encode_there(format.layout, weight, importances, format.rounding) or (None, False)
    return planes if finite else None


def _encode_planes(weight: Array, format: Format, importances: Floats | None) -> Planes:
    if isinstance(format, KernelFormat):
        return _encode_built_in(weight, format, importances)
    *stack, rows, cols = weight.shape
    total_rows = math.prod(stack) * rows
    if total_rows == 0:
        return format.encode(np.zeros((0, cols), np.float32), None)
    planes: Planes = {}
    done = 0
    for index in np.ndindex(*stack):
        for chunk_rows in _row_chunks(rows, cols):
            chunk = _float32(weight[index][chunk_rows])
            importance = None if importances is None else importances[index]
            for key, part in _encode_chunk(chunk, format, importance).items():
                if key not in planes:
                    planes[key] = np.empty((total_rows, part.shape[1]), np.uint8)
                planes[key][done : done + len(chunk)] = part
            done += len(chunk)
    return planes


def _encode_built_in(weight: Array, format: KernelFormat, importances: Floats | None) -> Planes:
    *stack, rows, cols = weight.shape
    layout = format.layout
    shapes = layout.plane_shapes(rows, cols, math.prod(stack))
    planes = {key: np.zeros(shape, np.uint8) for key, shape in shapes.items()}
    chunks = list(_row_chunks(rows, cols, layout.band or CHUNK_ROW_MULTIPLE))
    for number, index in enumerate(np.ndindex(*stack)):
        matrix, importance = weight[index], None if importances is None else importances[index]
        peak = peak_of(layout, (_float32(matrix[chunk]) for chunk in chunks)) if layout.has_matrix_scale else None
        for chunk in chunks:
            first_row = number * rows + chunk.start
            for key, part in format.encode(_float32(matrix[chunk]), importance, first_row=first_row, peak=peak).items():
                if key == layout.shared_plane:
                    band = chunk.start // layout.band if layout.band else 0
                    planes[key][number, band : band + part.shape[1]] = part[0]
                else:
                    planes[key][first_row : first_row + len(part)] = part
    return planes


def _encode_chunk(chunk: Floats, format: Format, importance: Floats | None) -> Planes:
    # The chunk may be the caller's own memory.
    chunk = chunk.view()
    chunk.flags.writeable = False
    # The built-in encoders make these checks as they go. A plug-in need not.
    require_finite(chunk)
    planes = format.encode(chunk, importance)
    if not all(plane.dtype == np.uint8 and plane.ndim == 2 and len(plane) == len(chunk) for plane in planes.values()):
        raise QbenchError(
            f"the format {format.name} returned a plane that is not uint8 [rows, n]. Repair its `encode`."
        )
    if not np.isfinite(format.decode(planes, chunk.shape[1])).all():
        raise QbenchError(f"{format.name} would decode to NaN or Inf. Use another format, or keep this tensor float.")
    return planes


def _float_dtype(dtype: torch.dtype) -> torch.dtype:
    if not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise QbenchError(f"decode: {dtype!r} is not one of torch's float types. Pass torch.float32, for example.")
    return dtype


class _Decoder:
    """Stands in for the kernels, for a format that has none. A matmul decodes one chunk of rows at a time."""

    def __init__(self, format: Format, planes: Mapping[str, Tensor], cols: int) -> None:
        self.format, self.planes, self.cols = format, dict(planes), cols
        self.first_plane = next(iter(planes.values()))
        self.rows = len(self.first_plane)

    def path(self) -> str:
        return "decode + matmul (no kernel)"

    def decode(self, dtype: torch.dtype) -> Tensor:
        out = torch.empty(self.rows, self.cols, dtype=dtype, device=self.first_plane.device)
        for rows in _row_chunks(self.rows, self.cols):
            out[rows] = self._decode(rows, dtype)
        return out

    def decode_rows(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        check_indices(indices.cpu().numpy(), self.rows)
        return self._decode(indices.flatten().to(self.first_plane.device, torch.int64), dtype).view(
            *indices.shape, self.cols
        )

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[-1:] != (self.cols,) or not x.is_floating_point():
            raise QbenchError(f"linear: the input is {x.dtype} {list(x.shape)}. Pass floats [..., {self.cols}].")
        if bias is not None and bias.shape != (self.rows,):
            raise QbenchError(f"linear: the bias's shape is {list(bias.shape)}. Pass [{self.rows}], one for each row.")
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        out = wide.new_empty(*x.shape[:-1], self.rows)
        for rows in _row_chunks(self.rows, self.cols):
            out[..., rows] = wide @ self._decode(rows, wide.dtype).T
        return (out if bias is None else out + bias).to(x.dtype)

    def _decode(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        planes = {name: plane[rows].cpu().numpy() for name, plane in self.planes.items()}
        weights = self.format.decode(planes, self.cols)
        if dtype is torch.float16 and largest_magnitude(weights) >= OVERFLOW:
            raise overflow_error(self.format.name)
        return torch.tensor(weights, dtype=dtype, device=self.first_plane.device)
