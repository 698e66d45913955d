"""Lets a compiled step on a CPU call, as they are, the layers that compute with packed weights in their own code.

Which experts run depends on the data, and Falcon's layers multiply by `weight.T`, so the compiler can follow neither.
Each becomes one operator of the graph, and reads the same bytes as in the eager model.
"""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.modules import PackedEmbedding, PackedLinear, PackedModule

_layers: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_results: dict[int, tuple[torch.Size, torch.dtype]] = {}


@torch.library.custom_op("qbench::_eager_layer", mutates_args=(), device_types="cpu")
def _eager_layer(inputs: Sequence[Tensor], number: int) -> Tensor:
    layer = _layers[number]
    result: Tensor = type(layer).forward(layer, *inputs)
    return result.contiguous()


@_eager_layer.register_fake
def _(inputs: Sequence[Tensor], number: int) -> Tensor:
    shape, dtype = _results[number]
    return inputs[0].new_empty(shape, dtype=dtype)


@contextmanager
def eager_layers(model: nn.Module) -> Iterator[None]:
    """Makes each layer that computes with packed weights in its own code one operator of a graph, on a CPU.

    The compiler can follow neither the choice of experts nor Falcon's `weight.T`. Inside this context, run a step
    eagerly, which shows what each layer returns, and then compile it.
    """
    layers = [one for one in model.modules() if _has_own_code(one) and all(part.is_cpu for part in one.buffers())]
    for layer in layers:
        _layers[id(layer)], vars(layer)["forward"] = layer, _forward_of(layer)
    try:
        yield
    finally:
        for layer in layers:
            del vars(layer)["forward"]
            _results.pop(id(layer), None)


def _has_own_code(module: nn.Module) -> bool:
    is_plain = isinstance(module, PackedLinear | PackedEmbedding | nn.Embedding)
    return isinstance(module, PackedModule) and not is_plain and "forward" not in vars(module)


def _forward_of(layer: nn.Module) -> Callable[..., Any]:
    number, own = id(layer), layer.forward

    def forward(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return _eager_layer(list(args), number) if number in _results else own(*args, **kwargs)
        result = own(*args, **kwargs)
        if args and not kwargs and all(isinstance(one, Tensor) for one in (*args, result)):
            _results[number] = result.shape, result.dtype
        return result

    return forward
