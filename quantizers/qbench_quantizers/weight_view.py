"""What `layer.weight` returns once a layer is packed.

Model code reads weights directly: for a dtype or a device, in a subclass's own forward, or to multiply by a child's
weight without calling the child. A view answers all of these and holds no floats.
"""

from collections.abc import Callable
from typing import Any, TypeGuard

import torch
from torch.utils._pytree import tree_map_only

from qbench_quantizers.errors import QbenchError
from qbench_quantizers.packed import PackedTensor, linear

_METADATA = frozenset({"size", "dim", "ndimension", "numel", "nelement", "is_floating_point", "is_complex", "__len__"})
_MUTATORS = frozenset({"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__ipow__"})


class WeightView(torch.Tensor):
    """A read-only float tensor over packed bytes. Matmuls and lookups stay packed; anything else decodes it first."""

    packed: PackedTensor
    transposed: bool
    # Makes isinstance(view, nn.Parameter) true, so that `get_parameter`, and with it weight tying, finds the view.
    _is_param = True

    @staticmethod
    def __new__(cls: type["WeightView"], packed: PackedTensor, dtype: torch.dtype, transposed: bool) -> "WeightView":
        shape = tuple(packed.shape)[:: -1 if transposed else 1]
        view: WeightView = torch.Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)
        view.packed = packed
        view.transposed = transposed
        return view

    def decode(self) -> torch.Tensor:
        values = self.packed.decode(self.dtype)
        return values.T.contiguous() if self.transposed else values

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(func, "__name__", "")
        is_attribute = name == "__get__"
        if is_attribute:
            name = func.__self__.__name__  # type: ignore[attr-defined]
        with torch._C.DisableTorchFunctionSubclass():
            if name in _SHORTCUTS and "out" not in kwargs:
                result = _SHORTCUTS[name](*args, **kwargs)
                if result is not NotImplemented:
                    return result
            if is_attribute or name in _METADATA:
                return func(*args, **kwargs)
            in_place = name in _MUTATORS or (name.endswith("_") and not name.endswith("__"))
            if isinstance(kwargs.get("out"), cls) or (in_place and isinstance([*args, *kwargs.values()][0], cls)):
                raise _read_only(name)
            args, kwargs = tree_map_only(cls, cls.decode, (args, kwargs))
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None) -> Any:  # type: ignore[override]
        """Reached only by callers that bypass `__torch_function__`."""
        if func._schema.is_mutable and isinstance(args[0], cls):
            raise _read_only(func.__name__)
        args, kwargs = tree_map_only(cls, cls.decode, (args, kwargs or {}))
        return func(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"WeightView({self.packed.format.name}, shape={tuple(self.shape)}, dtype={self.dtype})"


def _read_only(operation: str) -> QbenchError:
    return QbenchError(f"{operation}: a packed weight is read-only. Change the float model, then quantize it.")


def _is_view(value: object, *, transposed: bool) -> TypeGuard[WeightView]:
    return isinstance(value, WeightView) and value.transposed == transposed


def _linear(input: Any, weight: Any, bias: Any = None) -> Any:
    if _is_view(weight, transposed=False) and not isinstance(input, WeightView):
        return linear(input, weight.packed, bias)
    return NotImplemented


def _matmul(input: Any, other: Any) -> Any:
    if _is_view(other, transposed=True) and not isinstance(input, WeightView):
        return linear(input, other.packed)
    if _is_view(input, transposed=False) and not isinstance(other, WeightView) and other.dim() > 1:
        return linear(other.mT, input.packed).mT.contiguous()
    return NotImplemented


def _addmm(input: Any, mat1: Any, mat2: Any, **factors: Any) -> Any:
    """Conv1D's own forward, which a subclass or a wrapper may still call."""
    product = NotImplemented if factors else _matmul(mat1, mat2)
    return product if product is NotImplemented else product + input


def _embedding(input: Any, weight: Any, *options: Any, **named_options: Any) -> Any:
    """Of the options, only max_norm acts outside training, and it does so by rewriting rows."""
    max_norm = options[1] if len(options) > 1 else named_options.get("max_norm")
    if max_norm:
        raise _read_only("max_norm")
    return weight.packed.decode_rows(input, weight.dtype) if _is_view(weight, transposed=False) else NotImplemented


def _transpose(input: WeightView) -> WeightView:
    return WeightView(input.packed, input.dtype, not input.transposed)


def _same(input: WeightView, *_: Any, **__: Any) -> WeightView:
    """An alias must stay a view, or a write through it would be lost without a word."""
    return input


_SHORTCUTS: dict[str, Callable[..., Any]] = {
    "linear": _linear,
    "embedding": _embedding,
    "matmul": _matmul,
    "__matmul__": _matmul,
    "addmm": _addmm,
    "T": _transpose,
    "mT": _transpose,
    "t": _transpose,
    "data": _same,
    "detach": _same,
}
