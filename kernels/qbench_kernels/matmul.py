"""Matmul and decoding on torch tensors, by the best kernel for the device."""

import functools
import weakref
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qbench_kernels import core, decoding, float16_range, gpu, ops
from qbench_kernels.compat import in_forward_mode, is_tracing
from qbench_kernels.errors import QbenchError
from qbench_kernels.gpu.trust import capturing
from qbench_kernels.layouts import Layout
from qbench_kernels.reference import decode as reference

if TYPE_CHECKING:
    from qbench_kernels._core import Weight
    from qbench_kernels.gpu.products.weight import GpuWeight

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
TRACING_REFUSED = "torch.jit.trace would record a packed weight's results as constants. Run it eagerly."


class BoundWeight:
    """A packed [rows, cols] weight, checked once so that each call costs a few microseconds. Keep it between calls.

    It shares the planes' memory, so writes to them in place are seen. Bind again after replacing a plane.
    """

    def __init__(self, layout: Layout, planes: Mapping[str, Tensor], cols: int) -> None:
        self.layout = layout
        self.planes = dict(planes)
        self.cols = cols
        self.rows = layout.check(planes, cols)
        if len({plane.device for plane in planes.values()}) > 1:
            raise QbenchError(f"{layout.kind}: the planes are on different devices. Move them all to one.")
        self._device, self._on_cuda = planes["data"].device, planes["data"].is_cuda
        # What stands for this weight in a call of one of `ops`.
        self.operands = [planes[name] for name in layout.plane_bytes(cols)], layout.kind, layout.block, cols
        self._handle: Weight | None = None
        self._addresses: list[int] = []
        self._gpu_weight: GpuWeight | None = None
        self._gpu_addresses: list[int] = []
        self.check_range()

    def __reduce__(self) -> tuple[Any, ...]:
        return BoundWeight, (self.layout, self.planes, self.cols)

    @functools.cached_property
    def fits_float16(self) -> bool:
        """Whether it can decode to float16, as the planes were at the last `check_range`."""
        return float16_range.fits_float16(self.layout, self.planes, self.cols)

    def check_range(self) -> None:
        """Settles `fits_float16` now, so that no call waits for a device. On the CPU, the first use of it does."""
        self.__dict__.pop("fits_float16", None)
        self._gpu_weight, self._gpu_addresses = None, []  # Its float16 products rest on the old answer.
        if not self.planes["data"].is_cpu:
            _ = self.fits_float16

    def path(self, dtype: torch.dtype = torch.float32) -> str:
        """What `linear` runs for activations of `dtype`: "fused avx512", say, "triton" or "torch reference"."""
        if dtype in KERNEL_DTYPES and (on_gpu := self.on_gpu()):
            return on_gpu.path()
        return "torch reference" if self.fused(dtype) is None else f"fused {core.isa()}"

    def fused(self, dtype: torch.dtype) -> "Weight | None":
        """The core's handle on the planes as they are now, if it serves activations of `dtype`."""
        return self._bound() if dtype in KERNEL_DTYPES else None

    def linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        """`x @ weights.T + bias` for x [..., cols], in x's dtype. Differentiable in x and bias."""
        if is_dynamo_compiling():
            return ops.linear(x, bias, *self.operands)
        shape = x.shape
        if not shape or shape[-1] != self.cols or (bias is not None and bias.shape != (self.rows,)):
            self.check_operands(x, bias)  # It raises. A valid call on the CPU does without its other checks.
        if in_forward_mode():
            # Forward-mode tangents ride on the tensors, and only torch's own operators carry them on.
            self.check_operands(x, bias)
            return reference.linear(x, self.layout, self.planes, bias)
        if torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad)):
            tracked: Tensor = _Linear.apply(x, bias, self)  # type: ignore[no-untyped-call]
            return tracked

        # A call like an earlier one on a GPU skips the checks below, which would outlast its kernel.
        if (on_gpu := self._gpu_weight) and (product := on_gpu.bound.find(x, bias)) and self._unmoved():
            return product(x, bias)
        handle, dtype = self._bound(), x.dtype
        if handle is None or dtype not in KERNEL_DTYPES or not x.is_cpu or not (bias is None or bias.is_cpu):
            self.check_operands(x, bias)
            result = self._gpu_linear(x, bias)
            return reference.linear(x, self.layout, self.planes, bias) if result is None else result
        out = np.empty((*shape[:-1], self.rows), np.float32)
        handle.linear(out, float32_array(x), None if bias is None else float32_array(bias))
        return torch.from_numpy(out) if dtype is torch.float32 else torch.from_numpy(out).to(dtype)

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        """All the weights, [rows, cols]."""
        if is_dynamo_compiling():
            return ops.decode(None, dtype, *self.operands)
        self._require_range(dtype)
        handle = self._bound()
        if handle is not None:
            return self._decode_on_cpu(handle, None, dtype)
        values = self._gpu_decode(dtype, None)
        return reference.decode(self.layout, self.planes, self.cols, dtype) if values is None else values

    def decode_rows(self, indices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        """The rows at `indices`, as [*indices.shape, cols]: an embedding lookup."""
        if is_dynamo_compiling():
            return ops.decode(indices, dtype, *self.operands)
        if indices.is_floating_point():
            raise QbenchError(f"decode: the row indices are {indices.dtype}. Pass integers.")
        self._require_range(dtype)
        handle = self._bound()
        if handle is not None:
            return self._decode_on_cpu(handle, indices.cpu().numpy(), dtype)
        # A graph cannot stop to look. There the kernel gives NaN for an index out of range.
        if not capturing(indices.device):
            decoding.check_indices(indices.cpu().numpy(), self.rows)
        flat = indices.flatten().to(self.planes["data"].device, torch.int64).contiguous()
        values = self._gpu_decode(dtype, flat) if len(flat) else None
        if values is None:
            values = reference.decode(self.layout, self.layout.take_rows(self.planes, flat), self.cols, dtype)
        return values.reshape(*indices.shape, self.cols)

    def _require_range(self, dtype: torch.dtype) -> None:
        if dtype is torch.float16 and not self.fits_float16:
            raise float16_range.overflow_error(self.layout.kind)

    def _decode_on_cpu(self, handle: "Weight", indices: np.ndarray[Any, Any] | None, dtype: torch.dtype) -> Tensor:
        if dtype in (torch.bfloat16, torch.float16):
            bits = decoding.decode_bound(handle, self.rows, self.cols, indices, str(dtype).removeprefix("torch."))
            return torch.from_numpy(bits).view(dtype)
        return torch.from_numpy(decoding.decode_bound(handle, self.rows, self.cols, indices)).to(dtype)

    def _bound(self) -> "Weight | None":
        """The core's handle on the planes, or None where it does not serve them."""
        if is_tracing():
            raise QbenchError(TRACING_REFUSED)
        if core.compiled() is None or gpu.serves(self._device):
            return None
        planes = self.planes.values()
        # `share_memory_` and `set_` move a tensor's bytes, which would leave the handle reading freed memory.
        addresses = list(map(Tensor.data_ptr, planes))
        if addresses != self._addresses:
            self._handle = None
            if all(plane.is_cpu for plane in planes):
                arrays = {name: plane.numpy() for name, plane in self.planes.items()}
                self._handle = decoding.bind(self.layout, arrays, self.cols)
            # A strided plane is bound as a copy, which would miss later writes, so it is bound anew each time.
            self._addresses = addresses if all(plane.is_contiguous() for plane in planes) else []
        return self._handle

    def on_gpu(self) -> "GpuWeight | None":
        """The planes as the GPU kernels take them, or None where they do not serve them."""
        planes = self.planes.values()
        if not (gpu.serves(self._device) and self.rows and self.cols and all(map(Tensor.is_contiguous, planes))):
            return None
        addresses = list(map(Tensor.data_ptr, planes))
        if addresses != self._gpu_addresses:
            from qbench_kernels.gpu.products.weight import GpuWeight

            self._gpu_weight, self._gpu_addresses = GpuWeight(self.layout, self.planes, self.cols), addresses
        return self._gpu_weight

    def _unmoved(self) -> bool:
        """Whether the planes still lie where `on_gpu` last found them, and the GPU kernels may be called."""
        served = self._on_cuda or gpu.serves(self._device)
        return served and list(map(Tensor.data_ptr, self.planes.values())) == self._gpu_addresses and not is_tracing()

    def _gpu_decode(self, dtype: torch.dtype, indices: Tensor | None) -> Tensor | None:
        on_gpu = self.on_gpu() if dtype in KERNEL_DTYPES else None
        return on_gpu.decode(dtype, indices) if on_gpu else None

    def _gpu_linear(self, x: Tensor, bias: Tensor | None) -> Tensor | None:
        on_gpu = self.on_gpu() if x.dtype in KERNEL_DTYPES and x.numel() else None
        if on_gpu is None:
            return None
        # The tensor cores take the weights in the input's dtype.
        tokens = x.float() if x.dtype is torch.float16 and not self.fits_float16 else x
        if bias is not None and bias.dtype not in KERNEL_DTYPES:
            bias = bias.float()
        out = on_gpu.linear(tokens, bias)
        return None if out is None else out.to(x.dtype)

    def check_operands(self, x: Tensor, bias: Tensor | None, scale: Tensor | None = None) -> None:
        """Raises unless the operands of a matmul have shapes, a dtype and a device that go with this weight."""
        if x.shape[-1:] != (self.cols,):
            raise QbenchError(
                f"linear: the input's shape is {list(x.shape)}, but the weight takes {self.cols} features. "
                f"Pass [..., {self.cols}]."
            )
        if bias is not None and bias.shape != (self.rows,):
            raise QbenchError(f"linear: the bias's shape is {list(bias.shape)}. Pass [{self.rows}], one for each row.")
        if x.dtype not in (*KERNEL_DTYPES, torch.float64):
            raise QbenchError(f"linear: the input is {x.dtype}. Pass float32, bfloat16, float16 or float64.")
        device = self.planes["data"].device
        for name, tensor in (("input", x), ("bias", bias), ("scale", scale)):
            if tensor is not None and tensor.device != device:
                raise QbenchError(f"linear: the {name} is on {tensor.device}, the weight on {device}. Move one.")


def float32_array(tensor: Tensor) -> np.ndarray[Any, Any]:
    return (tensor if tensor.dtype is torch.float32 else tensor.float()).contiguous().numpy()


class _Linear(torch.autograd.Function):
    """The packed weight is a constant, and the backward pass decodes it again rather than keep a float copy."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, weight: BoundWeight) -> Tensor:
        ctx.weight = weight
        return weight.linear(x, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None, None]:
        weight: BoundWeight = ctx.weight
        for_x, for_bias, _ = ctx.needs_input_grad
        return (
            reference.input_gradient(grad, weight.layout, weight.planes, weight.cols) if for_x else None,
            grad.sum_to_size(weight.rows) if for_bias else None,
            None,
        )


# By the id of the first plane. Each holds aliases of the planes, so that it goes when that plane does.
_operands: dict[int, tuple[tuple[Any, ...], BoundWeight]] = {}


def from_operands(planes: Sequence[Tensor], kind: str, block: int, cols: int) -> BoundWeight:
    """The weight that an operator's last four arguments describe, bound once for all calls."""
    key, signature = id(planes[0]), (kind, block, cols, planes[0].shape, *map(Tensor.data_ptr, planes))
    known = _operands.get(key)
    if known is not None and known[0] == signature:
        return known[1]
    layout = Layout(kind, block)
    named = dict(zip(layout.plane_bytes(cols), map(Tensor.detach, planes), strict=True))
    weight = BoundWeight(layout, named, cols)
    if known is None:
        weakref.finalize(planes[0], _operands.pop, key, None)
    _operands[key] = signature, weight
    return weight


def planes_rewritten(data: Tensor) -> None:
    """Call with a weight's first plane after writing other values into its planes, if operators may have bound them."""
    if known := _operands.get(id(data)):
        known[1].check_range()


def _run_linear(x: Tensor, bias: Tensor | None, *weight: Any) -> Tensor:
    return from_operands(*weight).linear(x, bias).contiguous()


def _run_input_gradient(grad: Tensor, *operands: Any) -> Tensor:
    weight = from_operands(*operands)
    return reference.input_gradient(grad, weight.layout, weight.planes, weight.cols).contiguous()


def _run_decode(indices: Tensor | None, dtype: torch.dtype, *operands: Any) -> Tensor:
    weight = from_operands(*operands)
    return weight.decode(dtype) if indices is None else weight.decode_rows(indices, dtype)


ops.library.impl("linear", _run_linear, "CompositeExplicitAutograd")
ops.library.impl("input_gradient", _run_input_gradient, "CompositeExplicitAutograd")
ops.library.impl("decode", _run_decode, "CompositeExplicitAutograd")
