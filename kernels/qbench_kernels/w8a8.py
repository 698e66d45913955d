"""Matmul with eight-bit weights and activations (W8A8), by the best kernel for the device."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from qbench_kernels import core, gpu, ops
from qbench_kernels.compat import in_forward_mode, is_tracing
from qbench_kernels.errors import QbenchError
from qbench_kernels.layouts import layout
from qbench_kernels.matmul import KERNEL_DTYPES, TRACING_REFUSED, BoundWeight, float32_array, from_operands
from qbench_kernels.reference import w8a8 as reference
from qbench_kernels.reference.decode import input_gradient

if TYPE_CHECKING:
    from qbench_kernels._core import Weight
    from qbench_kernels.gpu.launch import BoundProducts

KINDS = ("int8", "fp8")

_LAYOUTS = {kind: layout(kind) for kind in KINDS}
# The core sums in int32, which holds this many products of a weight of -128 and an activation of 127.
_WIDEST_ON_CPU = 1 << 17


def checked(weight: object, format_name: str, activations: object) -> BoundWeight:
    """`weight`, once it is seen to go with `activations`."""
    if not isinstance(activations, str) or activations.lower() not in KINDS:
        raise QbenchError(f'linear: unknown activations {activations!r}. Pass "int8", "fp8" or None.')
    kind = activations.lower()
    if not isinstance(weight, BoundWeight) or weight.layout != _LAYOUTS[kind]:
        raise QbenchError(
            f"linear: {kind} activations need a weight in {kind}, not {format_name}. "
            f'Encode it as "{kind}", or leave `activations` out.'
        )
    return weight


def path(weight: BoundWeight, dtype: torch.dtype = torch.float32) -> str:
    """What `linear` runs for activations of `dtype`."""
    device = weight.planes["data"].device
    if dtype in KERNEL_DTYPES and gpu.serves(device):
        from qbench_kernels.gpu.products import w8a8

        if name := w8a8.path(weight.layout.kind, dtype, weight.cols, device):
            return name
    return "w8a8 torch reference" if _on_cpu(weight, dtype) is None else f"w8a8 fused {core.isa()}"


def _on_cpu(weight: BoundWeight, dtype: torch.dtype) -> "Weight | None":
    return weight.fused(dtype) if weight.layout.kind == "int8" and weight.cols <= _WIDEST_ON_CPU else None


def linear(x: Tensor, weight: BoundWeight, bias: Tensor | None = None, scale: Tensor | None = None) -> Tensor:
    """`x @ weights.T + bias` in x's dtype, with x first rounded to the weight's format.

    Each token gets the scale that its largest magnitude asks for, unless one `scale` is given for all.
    """
    data, scales = weight.planes["data"], weight.planes["scales"]
    if scale is not None:
        if not (isinstance(scale, Tensor) and scale.is_floating_point() and scale.numel() == 1):
            raise QbenchError("linear: the activations' scale is not a float tensor of one element. Pass one, or None.")
        scale = scale.detach().float()
    weight.check_operands(x, bias, scale)
    if bias is not None and bias.dtype not in KERNEL_DTYPES:
        bias = bias.float()

    tracked = torch.is_grad_enabled() and (x.requires_grad or (bias is not None and bias.requires_grad))
    if not is_dynamo_compiling():
        if is_tracing():
            raise QbenchError(TRACING_REFUSED)
        if in_forward_mode():
            raise QbenchError("linear: rounded activations have no forward-mode derivative. Leave `activations` out.")
        if not tracked:
            kept = on_gpu.bound_w8a8 if scale is None and (on_gpu := weight.on_gpu()) else None
            if kept and (product := kept.find(x, bias)):
                return product(x, bias)
            return _multiply(x, bias, data, scales, weight.layout.kind, scale, _on_cpu(weight, x.dtype), kept)
    return _operator(x, bias, data, scales, weight.layout.kind, scale)


def _run(
    x: Tensor, bias: Tensor | None, data: Tensor, scales: Tensor, kind: str, scale: Tensor | None = None
) -> Tensor:
    handle = _on_cpu(from_operands([data, scales], kind, 1, data.shape[1]), x.dtype) if data.is_cpu else None
    return _multiply(x, bias, data, scales, kind, scale, handle)


def _multiply(
    x: Tensor,
    bias: Tensor | None,
    data: Tensor,
    scales: Tensor,
    kind: str,
    scale: Tensor | None,
    handle: "Weight | None",
    kept: "BoundProducts | None" = None,
) -> Tensor:
    rows, cols = data.shape
    shape = (*x.shape[:-1], rows)
    # Reading it from a GPU would wait for the device.
    step = scale.item() if scale is not None and scale.is_cpu else None
    if step is not None and not 0 <= step < math.inf:
        raise QbenchError(f"linear: the activations' scale is {step}. Pass a finite one that is not negative.")
    if not (x.numel() and rows):
        return x.new_zeros(shape) if bias is None else x.new_zeros(shape) + bias.to(x.dtype)
    if handle is not None:
        sums = np.empty(shape, np.float32)
        handle.linear_w8a8(sums, float32_array(x), None if bias is None else float32_array(bias), step)
        return torch.from_numpy(sums) if x.dtype is torch.float32 else torch.from_numpy(sums).to(x.dtype)
    if x.dtype in KERNEL_DTYPES and gpu.serves(x.device):
        from qbench_kernels.gpu.products import w8a8

        if product := w8a8.bind(x, kind, data, scales, bias, scale):
            with torch.cuda.device_of(x):
                return (kept.keep(x, bias, product) if kept else product)(x, bias)
    return reference.linear(x.reshape(-1, cols), kind, data, scales, bias, scale).view(shape)


def _result(
    x: Tensor, bias: Tensor | None, data: Tensor, scales: Tensor, kind: str, scale: Tensor | None = None
) -> Tensor:
    return x.new_empty(*x.shape[:-1], data.shape[0])


def _remember_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, data, scales, ctx.kind, _ = inputs
    ctx.save_for_backward(data, scales)


def _backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Straight through: the rounding of the activations counts as the identity."""
    data, scales = ctx.saved_tensors
    for_x, for_bias, *_ = ctx.needs_input_grad
    return (
        input_gradient(grad, _LAYOUTS[ctx.kind], {"data": data, "scales": scales}, data.shape[1]) if for_x else None,
        grad.sum_to_size(grad.shape[-1]) if for_bias else None,
        *[None] * (len(ctx.needs_input_grad) - 2),
    )


# How `torch.compile` and autograd see the kernels. Other calls go around the dispatcher.
_operator = ops.define(
    "w8a8(Tensor x, Tensor? bias, Tensor data, Tensor scales, str kind, Tensor? scale=None)", _result
)
ops.library.impl("w8a8", _run, "CompositeExplicitAutograd")
torch.library.register_autograd("qbench::w8a8", _backward, setup_context=_remember_weight, lib=ops.library)
