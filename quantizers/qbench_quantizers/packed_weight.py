"""The module that holds one packed weight, and through which every layer multiplies by it."""

import operator
import re
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from qbench_kernels import matmul, ops
from qbench_quantizers.packed import PackedTensor, linear
from qbench_quantizers.weight_view import WeightView


class PackedWeight(nn.Module):
    """Owns one packed tensor's bytes. Tied layers share this module, so a move or a copy keeps them tied.

    Two optional children act on a matmul's input, in this order:

    `transform(x, matrix)` undoes what a method did to the weight's columns before it was packed.
    `activations.multiply(x, packed, bias, matrix)` quantizes the input, and gives the product.

    `matrix` is the index of an expert in a stack, or None.
    """

    floats: torch.Tensor | None

    def __init__(self, packed: PackedTensor, like: torch.Tensor, *, keep_float: bool = False) -> None:
        """`like` is the float weight that was encoded, [..., out, in]."""
        super().__init__()
        self.transform: Any = None
        self.activations: Any = None
        self.enabled = True  # False runs `floats` instead
        self.floats = like if keep_float else None
        self.format = packed.format
        self.shape = packed.shape
        # Empty, but it follows `.half()` and `.to()` as the float weight did. It gives lookups their dtype, and
        # transformers a parameter from which to read `model.dtype` and `model.device`.
        self.placeholder = nn.Parameter(like.new_empty(0), requires_grad=False)
        # int8 and fp8, or q4_0 and q4_k, fill buffers of the same shape: only the keys stop one loading as the other.
        prefix = re.sub(r"\W", "_", packed.format.name)
        self._keys = {plane: f"{prefix}_{plane}" for plane in packed.planes}
        for plane, key in self._keys.items():
            self.register_buffer(key, packed.planes[plane])
        layout, cols = packed.format.layout, packed.shape[-1]
        # Plain constants for the compiler to read. A format with no kernel has no operator, and breaks the graph.
        self.has_operators = layout is not None
        self._operand_keys = tuple(self._keys[plane] for plane in layout.plane_bytes(cols)) if layout else ()
        self._operand_layout = (layout.kind, layout.block, cols) if layout else ()
        self._packed: PackedTensor | None = None
        self._bound: tuple[torch.Tensor, ...] = ()
        self._view: WeightView | None = None
        if packed.device.type != "cpu":
            self._packed, self._bound = packed, tuple(packed.planes.values())

    def tensor(self) -> PackedTensor:
        """The packed tensor over the current buffers, which loading and offloading may replace at any time."""
        packed = self._packed
        if packed is None or not all(map(operator.is_, self._bound, self._buffers.values())):
            self._forget()
            planes = {plane: self.get_buffer(key) for plane, key in self._keys.items()}
            self._bound = tuple(planes.values())
            packed = self._packed = PackedTensor(self.format, self.shape, planes)
        return packed

    def operands(self) -> tuple[Any, ...]:
        """What stands for this weight in a call of one of the kernels' torch operators."""
        return [getattr(self, key) for key in self._operand_keys], *self._operand_layout

    def multiply(self, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        if self.transform is not None:
            x = self.transform(x, None)
        if not self.enabled:
            assert self.floats is not None
            return nn.functional.linear(x, self.floats.to(x), bias)
        if self.activations is not None:
            product: torch.Tensor = self.activations.multiply(x, self.tensor(), bias, None)
            return product
        if is_dynamo_compiling() and self.has_operators:
            return ops.linear(x, bias, *self.operands())
        return linear(x, self.tensor(), bias)

    def lookup(self, indices: torch.Tensor) -> torch.Tensor:
        if is_dynamo_compiling() and self.has_operators:
            return ops.decode(indices, self.placeholder.dtype, *self.operands())
        return self.tensor().decode_rows(indices, self.placeholder.dtype)

    def view(self, transposed: bool) -> WeightView:
        packed, view = self.tensor(), self._view
        if view is None or view.transposed != transposed:
            # Set around nn.Module, which would register the view as a parameter.
            view = self.__dict__["_view"] = WeightView(packed, self.placeholder.dtype, transposed)
        return view

    def _forget(self) -> None:
        self.__dict__.update(_packed=None, _bound=(), _view=None)

    def _bind_on_device(self) -> None:
        """Binding waits for the device, which a forward pass must not. Offloading may leave the planes apart."""
        devices = {buffer.device for buffer in self.buffers()}
        if len(devices) == 1 and devices.pop().type not in ("cpu", "meta"):
            self.tensor()

    def _apply(self, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Self:
        def keep_bytes(tensor: torch.Tensor) -> torch.Tensor:
            # `Module.type` casts integer buffers too.
            result = fn(tensor)
            return tensor.to(result.device) if tensor.dtype == torch.uint8 != result.dtype else result

        self._forget()
        super()._apply(keep_bytes, recurse)  # type: ignore[no-untyped-call]
        self._bind_on_device()
        return self

    def _load_from_state_dict(self, *args: Any, **kwargs: Any) -> None:
        self._forget()
        super()._load_from_state_dict(*args, **kwargs)
        self._bind_on_device()
        if self.has_operators:
            matmul.planes_rewritten(self.get_buffer(self._operand_keys[0]))

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_packed": None, "_bound": (), "_view": None}  # type: ignore[no-untyped-call]

    def extra_repr(self) -> str:
        rows, cols = self.shape
        bits = 8 * self.format.nbytes(rows, cols) / (rows * cols)
        return f"{self.format.name}[{self.format.granularity}, {bits:.2f} bpw]"
