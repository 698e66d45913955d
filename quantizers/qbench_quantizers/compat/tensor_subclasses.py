"""The internals of layers that torchao or compressed-tensors has quantized.

A tensor subclass reports the shape and dtype of the floats that it stands for, and not what it holds.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

PER_TOKEN, ACROSS_TOKENS = "per token", "across tokens"  # of dynamic activation scales

_MATMULS = re.compile(r"mm|matmul|linear|gemm|gemv")


def is_wrapper(tensor: Tensor) -> bool:
    return hasattr(tensor, "__tensor_flatten__")


def is_plain_float(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, nn.Parameter) and tensor.is_floating_point() and tensor.element_size() > 1


def inner_tensors(tensor: Any) -> Iterator[Tensor]:
    if not is_wrapper(tensor):
        yield tensor
        return
    for name in tensor.__tensor_flatten__()[0]:
        yield from inner_tensors(getattr(tensor, name))


def stored_bytes(tensors: Iterable[Tensor]) -> int:
    """Return the bytes that the tensors really hold. A tensor that is given twice counts once."""
    return sum({id(inner): inner.nbytes for tensor in tensors for inner in inner_tensors(tensor)}.values())


def dequantized(tensor: Any, shape: tuple[int, ...]) -> Tensor | None:
    """Return the float values, or None if the library has no way to decode them."""
    if is_wrapper(tensor):
        with suppress(Exception):  # some layouts have no decoder, and say so in any way
            tensor = tensor.dequantize()
    return tensor.detach() if is_plain_float(tensor) and tuple(tensor.shape) == shape else None


def allow_views(model: nn.Module) -> None:
    """Rebuild each subclass in inference mode. Only then can that mode take a view of it, such as one expert."""
    made: dict[int, tuple[Tensor, Any]] = {}
    with torch.inference_mode():
        for module in model.modules():
            held: dict[str, Any] = module._parameters
            for name, old in [(name, one) for name, one in held.items() if one is not None and is_wrapper(one)]:
                names, context = old.__tensor_flatten__()
                inner = {key: getattr(old, key) for key in names}
                new = type(old).__tensor_unflatten__(inner, context, old.shape, old.stride())
                held[name] = made.setdefault(id(old), (old, nn.Parameter(new, requires_grad=False)))[1]


def activations_of(tensor: Any) -> str | None:
    """How a torchao weight quantizes the inputs that it multiplies."""
    if named := getattr(tensor, "activation_quantization", None):
        return str(getattr(named, "value", named)).replace("_", " ")
    options = getattr(tensor, "act_quant_kwargs", None)
    if options is None:
        return None
    kind = type(options).__name__.removeprefix("QuantizeTensorTo").removesuffix("Kwargs").lower()
    granularity = getattr(options, "granularity", None)
    by_token = kind == "mx" or type(granularity).__name__ in ("PerRow", "PerToken", "PerGroup")
    return f"{kind} {PER_TOKEN if by_token else ACROSS_TOKENS}"


def matmul_of(weight: Tensor) -> str:
    """The operators that multiply a token by a subclass, found by watching one."""
    found: dict[str, None] = {}

    class Watching(TorchDispatchMode):
        def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            tensors = [one for one in args if isinstance(one, Tensor)]
            if any(map(is_wrapper, tensors)):
                return NotImplemented  # the subclass goes first, and this sees what it calls
            if _MATMULS.search(name := operator.overloadpacket.__name__):
                found[name + (", decoding at each call" if all(map(is_plain_float, tensors)) else "")] = None
            return operator(*args, **(kwargs or {}))

    with suppress(Exception), torch.no_grad(), Watching():  # it may be no matrix, or serve only lookups  # type: ignore[no-untyped-call]
        nn.functional.linear(torch.ones(1, weight.shape[-1], dtype=weight.dtype, device=weight.device), weight)
    return ", ".join(found) or type(weight).__name__


def end_offloading(module: nn.Module) -> None:
    """Removes the wrapper that moves a layer's weights on each forward, even from the CPU to the CPU."""
    if getattr(module, "_original_forward_func", None) is type(module).forward:
        from compressed_tensors.offload.module import remove_module_offload

        remove_module_offload(module)
        del module.forward
