"""A float parameter behind a packed weight's interface, so that calibration sees what it is multiplied by."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.forms import Form
from qbench_quantizers.layers.convolutions import grouped_product
from qbench_quantizers.layers.weight_view import WeightView

# (an input [..., in], the index of the matrix in a stack that takes it, or None)
See = Callable[[Tensor, int | None], None]


class FloatWeight:
    enabled = True
    reads_inputs = True

    def __init__(self, module: nn.Module, attribute: str, form: Form) -> None:
        self._parameters, self._attribute, self._form = module._parameters, attribute, form
        self.watchers: list[See] = []

    def decode(self, dtype: torch.dtype | None = None, matrix: int | None = None) -> Tensor:
        parameter = self._parameters[self._attribute]
        assert parameter is not None
        values = self._form.arrange(parameter)
        return (values if matrix is None else values[matrix]).to(dtype or values.dtype)

    def multiply(self, x: Tensor, bias: Tensor | None = None, matrix: int | None = None) -> Tensor:
        for see in self.watchers:
            see(x, matrix)
        return nn.functional.linear(x, self.decode(x.dtype, matrix), bias)

    def multiply_groups(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        for see in self.watchers:
            see(x, None)
        return grouped_product(x, self.decode(x.dtype), bias)

    def lookup(self, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return nn.functional.embedding(indices, self.decode(dtype))


@contextmanager
def watched(module: nn.Module, attribute: str, form: Form, see: See) -> Iterator[None]:
    """Hides the parameter behind a view, which attribute access finds first. It stays among the parameters."""
    state = module.__dict__
    if attribute not in state:
        parameter = module.get_parameter(attribute)
        state[attribute] = WeightView(FloatWeight(module, attribute, form), form, parameter.dtype, parameter.device)
    watchers = state[attribute].source.watchers
    watchers.append(see)
    try:
        yield
    finally:
        watchers.remove(see)
        if not watchers:
            state.pop(attribute, None)


@contextmanager
def watched_layer(layer: nn.Module, form: Form, see: See) -> Iterator[None]:
    """As `watched`, for a linear layer. A hook sees its own calls, and the view sees outside uses of its weight."""
    state, aside = layer.__dict__, []

    def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        aside.append(state.pop("weight", None))
        see((*args, *kwargs.values())[0], None)

    def leave(*_: object) -> None:
        if aside and (view := aside.pop()) is not None:
            state["weight"] = view

    with (
        watched(layer, "weight", form, see),
        layer.register_forward_pre_hook(enter, with_kwargs=True),
        layer.register_forward_hook(leave, always_call=True),
    ):
        yield
