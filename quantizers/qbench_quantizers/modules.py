"""Layers that hold a packed weight in place of a float one."""

import functools
import sys
from typing import Any

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from qbench_kernels import ops
from qbench_quantizers.errors import QbenchError
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.weight_view import WeightView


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
        if is_dynamo_compiling():
            return self.weight_packed.multiply(input, self.bias)
        # Going through nn.Module.__getattr__ would cost about a microsecond for each of the two.
        state = self.__dict__
        try:
            bias = state["_parameters"]["bias"]
        except KeyError:
            bias = self.bias
        weight: PackedWeight = state["_modules"]["weight_packed"]
        return weight.multiply(input, bias)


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
        if is_dynamo_compiling():
            return self.weight_packed.multiply(input, self.bias)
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
