"""A model's float vectors, such as norms' weights and biases. Every file holds them, so they learn for free."""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from qbench_quantizers.layers.stored_dtypes import stored_dtype


class Vectors:
    """Each vector is its starting values plus a learned change, in units of its mean magnitude."""

    def __init__(self, model: nn.Module) -> None:
        self._places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = {}
        for module in model.modules():
            for name, parameter in module._parameters.items():
                if _is_vector(parameter):
                    assert parameter is not None
                    self._places.setdefault(parameter, []).append((module, name))
        self._starts = [parameter.detach().float().clone() for parameter in self._places]
        self._units = [start.abs().mean() for start in self._starts]
        self.changes = [torch.zeros_like(start, requires_grad=True) for start in self._starts]

    def values(self, *, as_stored: bool = False) -> dict[nn.Parameter, Tensor]:
        """What each parameter has become. With `as_stored`, it is rounded to the dtype that it ships in."""
        found = {}
        parts = zip(self._places.items(), self._starts, self._units, self.changes, strict=True)
        for (parameter, places), start, unit, change in parts:
            values = start + unit * change
            found[parameter] = (values.detach().to(stored_dtype(*places[0])) if as_stored else values).to(
                parameter.dtype
            )
        return found

    @contextmanager
    def standing_in(self, values: Mapping[nn.Parameter, Tensor]) -> Iterator[None]:
        """A context in which the model computes with `values` in place of its parameters."""
        with ExitStack() as stack:
            for parameter, places in self._places.items():
                for module, name in places:
                    stack.callback(module._parameters.__setitem__, name, parameter)
                    module._parameters[name] = values[parameter]  # type: ignore[assignment]
            yield


def _is_vector(parameter: Tensor | None) -> bool:
    if type(parameter) is not nn.Parameter or parameter.ndim != 1 or not parameter.is_floating_point():
        return False
    return parameter.numel() > 1 and bool(parameter.isfinite().all())
