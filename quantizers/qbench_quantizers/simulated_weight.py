"""A weight that is rounded to its format on every use, so that it can be trained."""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.torch_private import keeping_dtype
from qbench_quantizers.grids import Grid, Scales, grid_of
from qbench_quantizers.layers.weight_source import grouped_product
from qbench_quantizers.packed import PackedTensor, encode
from qbench_quantizers.packed_weight import PackedWeight

# The largest weight that a tile of zeros can learn before its scale grows, where no other tile suggests one.
_EMPTY_RANGE = 0.1


class TrainableWeight(PackedWeight):
    """Stands in for a packed weight, and computes with `values` that have gradients. `tensor` packs them."""

    padding_idx: int | None = None  # the row that gets no gradient from a lookup

    def __init__(self, source: PackedWeight) -> None:
        """It takes over the children and the kept floats of `source`."""
        super().__init__(source.tensor(), like=source.placeholder)
        self._buffers.clear()
        self._operand_keys = ()
        self._forget()
        _hand_over(source, self)

    def values(self, matrix: int | None = None) -> Tensor:
        """The float32 values that the packed weight would decode to."""
        raise NotImplementedError

    def rows(self, indices: Tensor) -> Tensor:
        return nn.functional.embedding(indices, self.values(), self.padding_idx)

    def product(self, x: Tensor, bias: Tensor | None, matrix: int | None) -> Tensor:
        return nn.functional.linear(x, self.values(matrix).to(x.dtype), bias)

    def frozen(self) -> PackedWeight:
        """A packed weight with exactly these values. It shares this one's children."""
        weight = PackedWeight(self.tensor(), like=self.placeholder)
        _hand_over(self, weight)
        return weight

    def multiply(self, x: Tensor, bias: Tensor | None = None, matrix: int | None = None) -> Tensor:
        if not self.enabled:
            return super().multiply(x, bias, matrix)
        return self.product(self._input(x, matrix), bias, matrix)

    def multiply_groups(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if not self.reads_inputs:
            return super().multiply_groups(x, bias)
        return grouped_product(self._input(x, None), self.values().to(x.dtype), bias)

    def decode(self, dtype: torch.dtype | None = None, matrix: int | None = None) -> Tensor:
        if not self.enabled:
            return super().decode(dtype, matrix)
        dtype = dtype or self.placeholder.dtype
        return self._restored(self.values(matrix).to(self._decoding_dtype(dtype)), dtype, matrix)

    def lookup(self, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        if not self.enabled:
            return super().lookup(indices, dtype)
        dtype = dtype or self.placeholder.dtype
        return self._restored(self.rows(indices).to(self._decoding_dtype(dtype)), dtype, None)

    def _input(self, x: Tensor, matrix: int | None) -> Tensor:
        if self.transform is not None:
            x = self.transform(x, matrix)
        return x if self.activations is None else self.activations(x, matrix)

    def _bind_on_device(self) -> None: ...


class SimulatedWeight(TrainableWeight):
    """A trainable, fake-quantized weight. It holds floats, but its values are always ones that the format can store.

    `latent` is the weight before rounding. Each scale is its starting value times exp(`log_scale`), so it stays
    positive and one learning rate suits all. `zero_point` is there if the format has one. A format with no grid
    has only `latent`, and its own encoder chooses the scales each time.
    """

    log_scale: nn.Parameter | None
    zero_point: nn.Parameter | None
    first_step: Tensor | None
    matrix_scale: Tensor | None

    def __init__(self, source: PackedWeight) -> None:
        """It starts with exactly the values of `source`, and takes over its children and its kept floats."""
        super().__init__(source)
        packed = source.tensor()
        self._grid = grid_of(packed.format)
        values = packed.decode()
        floats = values if source.floats is None else source.floats.to(values)
        if source.floats is not None and source.transform is not None:
            floats = source.transform.weight(floats)
        scales = None if self._grid is None else self._starting_scales(self._grid.unpack(packed)[1])
        self.latent = nn.Parameter(floats.clone(memory_format=torch.contiguous_format))
        self.log_scale = None if scales is None else nn.Parameter(torch.zeros_like(scales.scale))
        self.zero_point = None if scales is None or scales.zero is None else nn.Parameter(scales.zero.clone())
        self.register_buffer("first_step", None if scales is None else scales.step.clone())
        self.register_buffer("matrix_scale", None if scales is None else scales.matrix)
        if scales is not None:
            # A method such as GPTQ chooses codes that are not the nearest. Those start on their code.
            with torch.no_grad():
                self.latent.copy_(torch.where(self.values() == values, floats, values))

    def values(self, matrix: int | None = None) -> Tensor:
        """The float32 values that the packed weight would decode to, with straight-through gradients."""
        if matrix is None and len(self.shape) == 3:
            return torch.stack([self.values(index) for index in range(self.shape[0])])
        latent, grid = _part(self.latent, matrix), self._grid
        if grid is None:
            return encode(latent.detach(), self.format).decode() + (latent - latent.detach())
        size, free = latent.shape[-2:], self._free_scales(matrix)
        spread = [grid.spread(one, *size) if one is not None and one.requires_grad else None for one in free]
        values: Tensor = _StraightThrough.apply(latent, *spread, grid, *self._rounded(matrix))  # type: ignore[no-untyped-call]
        return values

    def tensor(self, matrix: int | None = None) -> PackedTensor:
        """Packs the current values, afresh on each call."""
        if not all(parameter.isfinite().all() for parameter in self.parameters(recurse=False)):
            raise QbenchError("training has made a weight or a scale NaN or Inf. Lower the learning rate.")
        if self._grid is None:
            return encode(_part(self.latent, matrix).detach(), self.format)
        codes, scales = self._rounded(matrix)
        if matrix is None and len(self.shape) == 3:  # Stochastic casting depends on a row's place in what is rounded.
            codes = torch.stack([self._rounded(index)[0] for index in range(self.shape[0])])
        return self._grid.pack(codes, scales)

    def extra_repr(self) -> str:
        return f"simulated {super().extra_repr()}"

    def _free_scales(self, matrix: int | None) -> tuple[Tensor, Tensor | None]:
        assert self.first_step is not None
        assert self.log_scale is not None
        step = _part(self.first_step, matrix) * _part(self.log_scale, matrix).exp()
        return step, None if self.zero_point is None else _part(self.zero_point, matrix)

    @torch.no_grad()
    def _rounded(self, matrix: int | None) -> tuple[Tensor, Scales]:
        assert self._grid is not None
        whole = None if self.matrix_scale is None else _part(self.matrix_scale, matrix)
        scales = self._grid.storable(*self._free_scales(matrix), whole)
        return self._grid.round(_part(self.latent, matrix), scales), scales

    def _starting_scales(self, scales: Scales) -> Scales:
        """Gives each tile of zeros the mean of the other scales. With no scale, nothing in it could learn."""
        assert self._grid is not None
        grid, step = self._grid, scales.step
        if not (empty := step < torch.finfo(torch.float32).tiny * 4).any():
            return scales
        usual = _EMPTY_RANGE / grid.highest if empty.all() else step[~empty].mean()
        zero = None if scales.zero is None else torch.where(empty, (grid.highest + 1) // 2, scales.zero)
        whole = scales.matrix if scales.matrix is None or (scales.matrix > 0).all() else None
        return grid.storable(torch.where(empty, usual, step), zero, whole)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Keeps what is trained float32 under `.half()`, where a small update would be rounded away."""
        own = (self.latent, self.log_scale, self.zero_point, self.first_step, self.matrix_scale)
        wide = [part for one in own if one is not None for part in (one, one.grad)]
        return super()._apply(keeping_dtype(fn, lambda tensor: any(tensor is one for one in wide)), recurse)


def fake_quantized(weight: Tensor, grid: Grid, step: Tensor, zero: Tensor | None) -> Tensor:
    """The nearest values under the nearest storable scales. Gradients pass straight through both roundings."""
    scales = grid.storable(step, zero)
    spread = [None if one is None else grid.spread(one, *weight.shape[-2:]) for one in (step, zero)]
    values: Tensor = _StraightThrough.apply(weight, *spread, grid, grid.round(weight, scales), scales)  # type: ignore[no-untyped-call]
    return values


class _StraightThrough(torch.autograd.Function):
    """The gradients of learned step size quantization, with a learned zero point. Only the result is kept for them."""

    @staticmethod
    def forward(
        ctx: Any, latent: Tensor, step: Tensor | None, zero: Tensor | None, grid: Grid, codes: Tensor, scales: Scales
    ) -> Tensor:
        values = grid.values(codes, scales)
        ctx.save_for_backward(latent, values)
        ctx.grid, ctx.scales, ctx.shapes = grid, scales, [None if one is None else one.shape for one in (step, zero)]
        return values

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (latent, values), grid, scales = ctx.saved_tensors, ctx.grid, ctx.scales
        step = grid.spread(scales.step, *latent.shape[-2:]).clamp(min=torch.finfo(torch.float32).tiny)
        if grid.element is None:
            nearest = (latent / step).round()
            nearest += 0 if scales.zero is None else grid.spread(scales.zero, *latent.shape[-2:])
            inside = (nearest >= grid.lowest) & (nearest <= grid.highest)
        else:
            half_gap = 2.0 ** (grid.element.top_power - grid.element.mantissa_bits - 1)
            inside = latent.abs() < step * (grid.highest + half_gap)
        step_shape, zero_shape = ctx.shapes
        to_step = (
            None if step_shape is None else (upstream * ((values - latent * inside) / step)).sum_to_size(step_shape)
        )
        to_zero = None if zero_shape is None else (-upstream * step * ~inside).sum_to_size(zero_shape)
        return upstream * inside, to_step, to_zero, None, None, None


def _part(tensor: Tensor, matrix: int | None) -> Tensor:
    return tensor if matrix is None else tensor[matrix]


def _hand_over(old: PackedWeight, new: PackedWeight) -> None:
    new.transform, new.activations = old.transform, old.activations
    new.floats, new.enabled = old.floats, old.enabled
