"""A convolution as a matmul over patches, which is how quantized inputs and calibration see it."""

from collections.abc import Sequence

from torch import Tensor, nn

from qbench_quantizers.layers.weight_source import Source

Sizes = int | Sequence[int]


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
    """As torch's conv1d, conv2d and conv3d, for a weight [out, in / groups * prod(kernel)]."""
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
