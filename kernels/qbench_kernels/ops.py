"""The kernels as torch operators, which is how `torch.compile` sees them. Eager calls go around the dispatcher.

A packed weight travels as its planes, in the order of `Layout.plane_bytes`, and then kind, block and cols. This module
says what the operators take and return. `matmul` says how they run.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

_WEIGHT = "Tensor[] planes, str kind, int block, int cols"

library = torch.library.Library("qbench", "DEF")


def define(signature: str, result: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """A new operator that returns one tensor. `result` makes an empty one of the right shape, for the compiler."""
    # Without the second tag, the compiler would copy a strided input that the kernels take as it is.
    name = library.define(f"{signature} -> Tensor", tags=(torch.Tag.pt2_compliant_tag, torch.Tag.flexible_layout))
    torch.library.register_fake(f"qbench::{name}", result, lib=library)
    operator: Callable[..., Tensor] = getattr(torch.ops.qbench, name).default
    return operator


def _linear_result(
    x: Tensor, bias: Tensor | None, planes: Sequence[Tensor], kind: str, block: int, cols: int
) -> Tensor:
    return x.new_empty(*x.shape[:-1], planes[0].shape[0])


def _input_gradient_result(grad: Tensor, planes: Sequence[Tensor], kind: str, block: int, cols: int) -> Tensor:
    return grad.new_empty(*grad.shape[:-1], cols)


def _decode_result(
    indices: Tensor | None, dtype: torch.dtype, planes: Sequence[Tensor], kind: str, block: int, cols: int
) -> Tensor:
    rows = planes[0].shape[:1] if indices is None else indices.shape
    return planes[0].new_empty(*rows, cols, dtype=dtype)


def _remember_weight(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, _, planes, *ctx.layout = inputs
    ctx.save_for_backward(*planes)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    planes = list(ctx.saved_tensors)
    for_x, for_bias, *_ = ctx.needs_input_grad
    return (
        input_gradient(grad, planes, *ctx.layout) if for_x else None,
        grad.sum_to_size(grad.shape[-1]) if for_bias else None,
        [None] * len(planes),
        *[None] * len(ctx.layout),
    )


linear = define(f"linear(Tensor x, Tensor? bias, {_WEIGHT})", _linear_result)
input_gradient = define(f"input_gradient(Tensor grad, {_WEIGHT})", _input_gradient_result)
decode = define(f"decode(Tensor? indices, ScalarType dtype, {_WEIGHT})", _decode_result)
torch.library.register_autograd("qbench::linear", _linear_backward, setup_context=_remember_weight, lib=library)
