"""The private members of torch's modules that saving, restoring and placing their tensors need."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

_Module = TypeVar("_Module", bound=nn.Module)


def map_tensors(module: _Module, change: Callable[[Tensor], Tensor], *, recurse: bool = True) -> _Module:
    """Replace each parameter and buffer by `change` of it, as `Module.to` does."""
    module._apply(change, recurse=recurse)  # type: ignore[no-untyped-call]
    return module


def is_persistent(module: nn.Module, buffer: str) -> bool:
    return buffer not in module._non_persistent_buffers_set


def uncompiled(model: nn.Module) -> nn.Module:
    """Return the model inside `torch.compile`'s wrapper, or else the model itself."""
    return model._modules.get("_orig_mod") or model


def collected_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors that a module keeps in plain lists, tuples and dicts, each with that attribute's name."""
    for name, value in vars(module).items():
        # An RNN renews its list whenever a weight is set.
        if name not in ("_parameters", "_buffers", "_flat_weights") and isinstance(value, list | tuple | dict):
            yield from ((name, one) for one in tree_leaves(value) if isinstance(one, Tensor))
