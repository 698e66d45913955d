"""Packed weights as torch tensors: encode one, decode it, or multiply by it."""

import math
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any

import torch
from torch import Tensor

from qbench_kernels import w8a8
from qbench_kernels.decoding import check_indices
from qbench_kernels.encoding import largest_magnitude
from qbench_kernels.float16_range import OVERFLOW, overflow_error
from qbench_kernels.gpu.trust import capturing
from qbench_kernels.matmul import BoundWeight
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.formats import Format, get_format
from qbench_quantizers.layers import user_kernels
from qbench_quantizers.layers.encoding import Array, encode_weight, row_chunks
from qbench_quantizers.layers.user_kernels import KERNELS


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
        self._rows = math.prod(self.shape[:-1])
        self._cols = cols = self.shape[-1]
        layout, matrices = self.format.layout, math.prod(self.shape[:-2])
        shared = layout and layout.shared_plane
        leading = {name: (3, matrices) if name == shared else (2, self._rows) for name in planes}
        fits = all(p.dtype == torch.uint8 and (p.ndim, *p.shape[:1]) == leading[name] for name, p in planes.items())
        nbytes = matrices * self.format.nbytes(*self.shape[-2:]) if shared else self.format.nbytes(self._rows, cols)
        if not (planes and fits and self.nbytes == nbytes):
            found = {name: (plane.dtype, *plane.shape) for name, plane in planes.items()}
            raise QbenchError(
                f"{self.format.name}: the planes {found} do not hold a weight of shape {list(self.shape)}. It takes "
                f"uint8 planes of {self._rows} rows, with {nbytes} bytes in all."
            )
        user_kernels.load_plug_ins()
        self._kernel = _Decoder(self.format, planes, cols) if layout is None else BoundWeight(layout, planes, cols)

    def __reduce__(self) -> tuple[Any, ...]:
        return PackedTensor, (self.format, tuple(self.shape), self._planes)

    def __repr__(self) -> str:
        return f"PackedTensor({self.format.name}, shape={list(self.shape)}, nbytes={self.nbytes})"

    @property
    def planes(self) -> Mapping[str, Tensor]:
        """The planes, in a read-only mapping because the kernel is bound to them. Writes into their bytes are seen."""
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
    """The result of a user's kernel, or None. Faulty operands are left for the built-in kernel to explain."""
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
    with at(name or "weight"):
        planes = encode_weight(weight, format, importance, name or "weight")
    return PackedTensor(format, weight.shape, planes)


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
        for rows in row_chunks(self.rows, self.cols):
            out[rows] = self._decode(rows, dtype)
        return out

    def decode_rows(self, indices: Tensor, dtype: torch.dtype) -> Tensor:
        check_indices(indices.cpu().numpy(), self.rows)
        rows = indices.flatten().to(self.first_plane.device, torch.int64)
        return self._decode(rows, dtype).view(*indices.shape, self.cols)

    def linear(self, x: Tensor, bias: Tensor | None) -> Tensor:
        if x.shape[-1:] != (self.cols,) or not x.is_floating_point():
            raise QbenchError(f"linear: the input is {x.dtype} {list(x.shape)}. Pass floats [..., {self.cols}].")
        if bias is not None and bias.shape != (self.rows,):
            raise QbenchError(f"linear: the bias's shape is {list(bias.shape)}. Pass [{self.rows}], one for each row.")
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        out = wide.new_empty(*x.shape[:-1], self.rows)
        for rows in row_chunks(self.rows, self.cols):
            out[..., rows] = wide @ self._decode(rows, wide.dtype).T
        return (out if bias is None else out + bias).to(x.dtype)

    def _decode(self, rows: slice | Tensor, dtype: torch.dtype) -> Tensor:
        planes = {name: plane[rows].cpu().numpy() for name, plane in self.planes.items()}
        weights = self.format.decode(planes, self.cols)
        if dtype is torch.float16 and largest_magnitude(weights) >= OVERFLOW:
            raise overflow_error(self.format.name)
        return torch.tensor(weights, dtype=dtype, device=self.first_plane.device)
