"""The private names of torch that packed layers, activation quantizers and saving need."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.utils import _pytree

BatchNorm = nn.modules.batchnorm._BatchNorm
Convolution = nn.modules.conv._ConvNd
TransposedConvolution = nn.modules.conv._ConvTransposeNd
MODULE_CALL = nn.Module._call_impl.__code__  # the code that runs a module's hooks and its forward

disable_dynamo = _disable_dynamo  # Unlike `torch.compiler.disable`, it imports the compiler only when it is called.
disable_torch_function = torch._C.DisableTorchFunctionSubclass
make_wrapper_subclass = Tensor._make_wrapper_subclass
tree_leaves = _pytree.tree_leaves
tree_map_only = _pytree.tree_map_only
_Module = TypeVar("_Module", bound=nn.Module)


def keeping_dtype(fn: Callable[[Tensor], Tensor], keeps: Callable[[Tensor], bool]) -> Callable[[Tensor], Tensor]:
    """Wraps the function that `.to()` passes to `Module._apply`, so that it moves some tensors but never casts them."""

    def moved(tensor: Tensor) -> Tensor:
        result = fn(tensor)
        return tensor.to(result.device) if result.dtype != tensor.dtype and keeps(tensor) else result

    return moved


def has_forward_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def is_mutating(operator: Any) -> bool:
    """Whether an ATen operator writes to one of its arguments."""
    return bool(operator._schema.is_mutable)


def view_base(x: Tensor) -> Tensor | None:
    """The tensor that x is a view of, if any."""
    return x._base


def write_count(x: Tensor) -> int:
    """How often x's memory was written in place. Inference tensors keep no count."""
    return 0 if x.is_inference() else x._version


class WithoutFlatWeights(nn.Module):
    """A mixin that stops an RNN from keeping a list of its weights, and on CUDA a flat copy. Both hold floats."""

    _flat_weights_names: list[str]

    @property
    def _flat_weights(self) -> list[Tensor | None]:
        return [getattr(self, name, None) for name in self._flat_weights_names]

    @_flat_weights.setter
    def _flat_weights(self, _: object) -> None: ...

    def _update_flat_weights(self) -> None: ...

    def flatten_parameters(self) -> None: ...

    def drop_flat_weights(self) -> None:
        vars(self).pop("_flat_weights", None)
        vars(self)["_flat_weight_refs"] = []


def map_tensors(module: _Module, change: Callable[[Tensor], Tensor], *, recurse: bool = True) -> _Module:
    """Replace each parameter and buffer by `change` of it, as `Module.to` does."""
    module._apply(change, recurse=recurse)  # type: ignore[no-untyped-call]
    return module


@contextmanager
def first_children(container: nn.Module, count: int) -> Iterator[None]:
    """A context in which a list of modules ends after so many."""
    children = container._modules
    container._modules = dict(list(children.items())[:count])
    try:
        yield
    finally:
        container._modules = children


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
