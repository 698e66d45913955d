"""Layers that hold a packed weight in place of a float one."""

import functools
import operator
import re
import sys
from collections.abc import Callable
from typing import Any, Self

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from qbench_kernels import matmul, ops
from qbench_quantizers.errors import QbenchError
from qbench_quantizers.packed import PackedTensor, linear
from qbench_quantizers.weight_view import WeightView


class PackedWeight(nn.Module):
    """Owns one packed tensor's bytes. Tied layers share this module, so a move or a copy keeps them tied."""

    def __init__(self, packed: PackedTensor, like: torch.Tensor) -> None:
        super().__init__()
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


class PackedLayer(nn.Module):
    """A float layer becomes one of these in place (see `pack_layer`), so it has no constructor of its own."""

    weight_packed: PackedWeight
    _transposed = False

    @property
    def weight(self) -> torch.Tensor:
        weight = self.weight_packed
        if is_dynamo_compiling() and weight.has_operators:
            # The compiler cannot follow a view. It drops this decoding where only a dtype or a shape is read.
            decoded = ops.decode(None, weight.placeholder.dtype, *weight.operands())
            return decoded.T if self._transposed else decoded
        return weight.view(self._transposed)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "weight":
            super().__setattr__(name, value)
        # `tie_weights` assigns the embedding's weight to the head, which already shares it.
        elif not (isinstance(value, WeightView) and value.packed is self.weight_packed.tensor()):
            raise QbenchError(
                f"{self!r}: a packed weight cannot be replaced. Tie, resize or edit the float model, then quantize it."
            )

    def extra_repr(self) -> str:
        rows, cols = self.weight_packed.shape
        sizes = f"{rows} x {cols}" if isinstance(self, nn.Embedding | PackedEmbedding) else f"{cols} -> {rows}"
        return f"{sizes}, weight={self.weight_packed.extra_repr()}"

    def __repr__(self) -> str:
        others = [f", {name}={child!r}" for name, child in self.named_children() if child is not self.weight_packed]
        return f"{type(self).__name__}({self.extra_repr()}{''.join(others)})"


class PackedLinear(PackedLayer):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_dynamo_compiling() and self.weight_packed.has_operators:
            return ops.linear(input, self.bias, *self.weight_packed.operands())
        # Going through nn.Module.__getattr__ would cost about a microsecond for each of the two.
        state = self.__dict__
        try:
            bias = state["_parameters"]["bias"]
        except KeyError:
            bias = self.bias
        return linear(input, state["_modules"]["weight_packed"].tensor(), bias)


class PackedConv1D(PackedLinear):
    """GPT-2's linear layer. It is packed [out, in] like any other, and `.weight` still reads [in, out]."""

    _transposed = True

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return PackedLinear.forward(self, x)


class PackedEmbedding(PackedLayer):
    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return self.weight_packed.lookup(input)


class _BelowLinear(nn.Linear):
    """Sits between a packed subclass and nn.Linear, so that `super().forward` stays packed when it is compiled."""

    weight_packed: PackedWeight

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_dynamo_compiling() and self.weight_packed.has_operators:
            return ops.linear(input, self.bias, *self.weight_packed.operands())
        return super().forward(input)


class _BelowEmbedding(nn.Embedding):
    """As `_BelowLinear`, for nn.Embedding."""

    weight_packed: PackedWeight

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_dynamo_compiling() and self.max_norm is None:
            return self.weight_packed.lookup(input)
        return super().forward(input)


def packable_base(module: nn.Module) -> type[nn.Module] | None:
    """Which of Linear, Conv1D and Embedding the module is, if any."""
    return next((base for base in _packed_classes() if isinstance(module, base)), None)


def is_transposed(module: nn.Module) -> bool:
    return packable_base(module) not in (None, nn.Linear, nn.Embedding)


def pack_layer(layer: nn.Module, weight: PackedWeight) -> None:
    """Changes the layer's class rather than the layer, so that its hooks and every reference to it stay valid."""
    del layer._parameters["weight"]
    original: type = type(layer)
    layer.__class__ = _packed_classes().get(original) or _packed_subclass(original)
    layer.weight_packed = weight.train(layer.training)


def _packed_classes() -> dict[type[nn.Module], type[PackedLayer]]:
    classes: dict[type[nn.Module], type[PackedLayer]] = {nn.Linear: PackedLinear, nn.Embedding: PackedEmbedding}
    # A model that has a Conv1D has imported it, and other models need not wait for transformers.
    if conv1d := getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", None):
        classes[conv1d] = PackedConv1D
    return classes


@functools.cache
def _packed_subclass(original: type) -> type[PackedLayer]:
    """For a subclass such as Gemma's scaled embedding: its own forward goes on running, over a `WeightView`."""

    def reduce(self: PackedLayer, protocol: int) -> tuple[Any, ...]:
        return _new_packed_subclass, (original,), self.__getstate__()  # type: ignore[no-untyped-call]

    below = [
        cls for base, cls in ((nn.Linear, _BelowLinear), (nn.Embedding, _BelowEmbedding)) if issubclass(original, base)
    ]
    members = {"_transposed": not below, "__reduce_ex__": reduce}
    return type(f"Packed{original.__name__}", (PackedLayer, original, *below), members)


def _new_packed_subclass(original: type) -> PackedLayer:
    """Pickle cannot find a generated class by name."""
    return object.__new__(_packed_subclass(original))
