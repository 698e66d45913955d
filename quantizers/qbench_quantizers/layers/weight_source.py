"""The interface through which a `WeightView` computes with the weight behind it, and convolutions on top of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from qbench_quantizers.forms import Form

# (an input [..., in], the index of the matrix in a stack that takes it, or None)
See = Callable[[Tensor, int | None], None]
# (a product [..., out], the matrix) -> what takes its place
Change = Callable[[Tensor, int | None], Tensor]
Sizes = int | Sequence[int]


class Source(Protocol):
    """The weight behind a view, [out, in] or [matrices, out, in]. `matrix` picks one of a stack."""

    @property
    def enabled(self) -> bool: ...

    @property
    def reads_inputs(self) -> bool:
        """Whether it quantizes or records its inputs, so that multiplying by `decode()` would not be the same."""

    def decode(self, dtype: torch.dtype | None = None, matrix: int | None = None) -> Tensor: ...

    def multiply(self, x: Tensor, bias: Tensor | None = None, matrix: int | None = None) -> Tensor: ...

    def multiply_groups(self, x: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def lookup(self, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor: ...


@dataclass(frozen=True)
class RowSlice:
    """A part of a weight, such as the Q of a fused QKV, whose inputs must still go through the whole."""

    whole: Source
    rows: slice

    @property
    def enabled(self) -> bool:
        return self.whole.enabled

    @property
    def reads_inputs(self) -> bool:
        return self.whole.reads_inputs

    def decode(self, dtype: torch.dtype | None = None, matrix: int | None = None) -> Tensor:
        return self.whole.decode(dtype, matrix)[self.rows]

    def multiply(self, x: Tensor, bias: Tensor | None = None, matrix: int | None = None) -> Tensor:
        product = self.whole.multiply(x, None, matrix)[..., self.rows]
        return product.contiguous() if bias is None else product + bias

    def multiply_groups(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        raise NotImplementedError("a convolution's weight is never cut into rows")

    def lookup(self, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.decode(dtype)[indices]


class FloatWeight:
    """A float parameter behind this interface, so that calibration sees what it is multiplied by."""

    enabled = True
    reads_inputs = True

    def __init__(self, module: nn.Module, attribute: str, form: Form) -> None:
        self._parameters, self._attribute, self._form = module._parameters, attribute, form
        self.watchers: list[See] = []
        self.changes: list[Change] = []

    def decode(self, dtype: torch.dtype | None = None, matrix: int | None = None) -> Tensor:
        parameter = self._parameters[self._attribute]
        assert parameter is not None
        values = self._form.arrange(parameter)
        return (values if matrix is None else values[matrix]).to(dtype or values.dtype)

    def multiply(self, x: Tensor, bias: Tensor | None = None, matrix: int | None = None) -> Tensor:
        for see in self.watchers:
            see(x, matrix)
        product = nn.functional.linear(x, self.decode(x.dtype, matrix), bias)
        for change in self.changes:
            product = change(product, matrix)
        return product

    def multiply_groups(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        for see in self.watchers:
            see(x, None)
        return grouped_product(x, self.decode(x.dtype), bias)

    def lookup(self, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return nn.functional.embedding(indices, self.decode(dtype))


def convolve(
    input: Tensor,
    weight: Source,
    kernel: Sequence[int],
    bias: Tensor | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Tensor:
    """As torch's conv1d, conv2d and conv3d, by a matmul of patches and a weight [out, in / groups * prod(kernel)]."""
    if input.ndim == len(kernel) + 1:
        return convolve(input[None], weight, kernel, bias, stride, padding, dilation, groups)[0]
    rows = _patches(input, kernel, stride, padding, dilation)
    if groups == 1:
        product = weight.multiply(rows, bias)
    else:
        product = weight.multiply_groups(rows.unflatten(-1, (groups, -1)), bias)
    return product.movedim(-1, 1).contiguous()


def grouped_product(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """[..., groups, in] by [out, in], where each group has its own share of the rows, as [..., out]."""
    groups, cols = x.shape[-2:]
    product = x.reshape(-1, groups, cols).transpose(0, 1) @ weight.reshape(groups, -1, cols).mT
    product = product.transpose(0, 1).reshape(*x.shape[:-2], len(weight))
    return product if bias is None else product + bias


def _patches(x: Tensor, kernel: Sequence[int], stride: Sizes, padding: Sizes | str, dilation: Sizes) -> Tensor:
    """[batch, channels, *sizes] as [batch, *output sizes, channels * prod(kernel)]."""
    axes = len(kernel)
    gaps = _for_each_axis(dilation, axes)
    spans = [gap * (size - 1) + 1 for gap, size in zip(gaps, kernel, strict=True)]
    if isinstance(padding, str):
        margins = [((span - 1) // 2, span // 2) if padding == "same" else (0, 0) for span in spans]
    else:
        margins = [(margin, margin) for margin in _for_each_axis(padding, axes)]
    x = nn.functional.pad(x, [side for both in reversed(margins) for side in both])
    for axis, (span, step, gap) in enumerate(zip(spans, _for_each_axis(stride, axes), gaps, strict=True)):
        x = x.unfold(2 + axis, span, step)[..., ::gap]
    return x.movedim(1, 1 + axes).flatten(1 + axes)


def _for_each_axis(sizes: Sizes, axes: int) -> list[int]:
    given = [sizes] if isinstance(sizes, int) else list(sizes)
    return given * axes if len(given) == 1 else given
