"""A model's float vectors, such as norms' weights and biases. Every file holds them, so they learn for free."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.layers.stored_dtypes import stored_dtype

_KEPT = "_qbench_float_vectors"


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

    def standing_in(self, values: Mapping[nn.Parameter, Tensor]) -> AbstractContextManager[None]:
        """A context in which the model computes with `values` in place of its parameters."""
        return _swapped((*place, values[one]) for one, places in self._places.items() for place in places)

    def settle(self, values: Mapping[nn.Parameter, Tensor], *, keep_float: bool) -> None:
        """Gives the parameters these values. With `keep_float`, `unlearned` can bring their own back."""
        for parameter, places in self._places.items():
            for module, name in places if keep_float else ():
                vars(module).setdefault(_KEPT, {})[name] = parameter.data
            parameter.data = values[parameter]


def unlearned(model: nn.Module, covers: Callable[[str], bool]) -> AbstractContextManager[None]:
    """A context in which each learned vector whose name `covers` accepts has its kept, original values."""
    return _swapped(
        (module, name, nn.Parameter(kept.to(module.get_parameter(name)), requires_grad=False))
        for path, module in model.named_modules(remove_duplicate=False)
        for name, kept in vars(module).get(_KEPT, {}).items()
        if covers(f"{path}.{name}".removeprefix("."))
    )


@contextmanager
def _swapped(places: Iterable[tuple[nn.Module, str, Any]]) -> Iterator[None]:
    with ExitStack() as stack:
        for module, name, values in list(places):
            stack.callback(module._parameters.__setitem__, name, module._parameters[name])
            module._parameters[name] = values
        yield


def _is_vector(parameter: Tensor | None) -> bool:
    if type(parameter) is not nn.Parameter or parameter.ndim != 1 or not parameter.is_floating_point():
        return False
    return parameter.numel() > 1 and bool(parameter.isfinite().all())
