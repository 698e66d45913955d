"""Modules that hold packed weights in place of float parameters."""

import functools
from typing import Any, ClassVar, cast

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.save_pretrained import mark_quantized
from qbench_quantizers.compat.torch_private import WithoutFlatWeights, disable_dynamo
from qbench_quantizers.experts import choose_implementation
from qbench_quantizers.forms import Form, Kind
from qbench_quantizers.kinds import Use, conv1d_class, is_transposed, use_of
from qbench_quantizers.layers.blocks import home_of
from qbench_quantizers.layers.weight_view import WeightView
from qbench_quantizers.packed_weight import PackedWeight

_LAYER_KINDS = (Kind.LAYER, Kind.CONVOLUTION)
_view_outside_graph = disable_dynamo(PackedWeight.view)


class PackedModule(nn.Module):
    """A module with packed parameters. `pack_parameter` turns a float module into one, so it has no constructor.

    The parameter `p` gives way to the child `p_packed`, and to a property `p` that reads as the parameter did.
    """

    _float_class: ClassVar[type[nn.Module] | None] = None
    _packed_uses: dict[str, Use]

    def _read_packed(self, name: str) -> torch.Tensor:
        weight: PackedWeight = getattr(self, f"{name}_packed")
        form = self._packed_uses[name].form
        if not is_dynamo_compiling():
            return weight.view(form)
        if weight.has_operators and not weight.reads_inputs:
            # The compiler cannot follow a view. It drops this decoding where only a dtype or a shape is read.
            return form.restore(weight.decode())
        return _view_outside_graph(weight, form)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self.__dict__.get("_packed_uses", ()):
            super().__setattr__(name, value)
        # `tie_weights` assigns the embedding's weight to the head, which already shares it.
        elif not (isinstance(value, WeightView) and value.source is getattr(self, f"{name}_packed")):
            raise QbenchError(
                f"{type(self).__name__}.{name}: a packed weight cannot be replaced. "
                "Tie, resize or edit the float model, then quantize it."
            )

    def _packed_entries(self) -> str:
        return ", ".join(weight.describe(name) for name, weight in packed_weights(self).items())

    def extra_repr(self) -> str:
        own = super().extra_repr()
        return (own + ("\n" if "\n" in own else ", ") if own else "") + self._packed_entries()

    def __repr__(self) -> str:
        # A copy in which the packed weights are plain attributes, so that torch does not list them as children.
        shown = object.__new__(type(self))
        hidden = {f"{name}_packed": one for name, one in packed_weights(self).items()}
        children = {name: child for name, child in self._modules.items() if name not in hidden}
        shown.__dict__.update(self.__dict__ | hidden, _modules=children)
        text: str = super(PackedModule, shown).__repr__()
        entries = self._packed_entries()
        return text if entries in text else f"{text} [{entries}]"


class PackedLayer(PackedModule):
    """A Linear, Conv1D, Embedding or convolution whose `weight` is packed."""

    weight_packed: PackedWeight

    @property
    def weight(self) -> torch.Tensor:
        return self._read_packed("weight")

    def extra_repr(self) -> str:
        if self._describes_itself():
            return super().extra_repr()
        rows, cols = self.weight_packed.shape
        sizes = f"{rows} x {cols}" if isinstance(self, nn.Embedding | PackedEmbedding) else f"{cols} -> {rows}"
        return f"{sizes}, {self._packed_entries()}"

    def __repr__(self) -> str:
        if self._describes_itself():
            return super().__repr__()
        packed = packed_weights(self).values()
        others = [f", {name}={child!r}" for name, child in self.named_children() if child not in packed]
        return f"{type(self).__name__}({self.extra_repr()}{''.join(others)})"

    def _describes_itself(self) -> bool:
        """Whether its float class prints more than the two sizes that a plain layer does."""
        plain = (*_packed_classes(), nn.Module, object)
        bases = (self._float_class or object).__mro__
        return any(base not in plain and {"extra_repr", "__repr__"} & vars(base).keys() for base in bases)


class PackedLinear(PackedLayer):
    _float_class: ClassVar[type[nn.Module] | None] = nn.Linear

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        if is_dynamo_compiling():
            return self.weight_packed.multiply(input, cast("torch.Tensor | None", self.bias))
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

    _float_class = None  # transformers may not be imported yet

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return PackedLinear.forward(self, x)


class PackedEmbedding(PackedLayer):
    _float_class = nn.Embedding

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


def packed_weights(module: nn.Module) -> dict[str, PackedWeight]:
    """The module's own, by the names that its float parameters had."""
    return {name: getattr(module, f"{name}_packed") for name in module.__dict__.get("_packed_uses", ())}


def float_class(module: nn.Module) -> type[nn.Module]:
    """The class that the module had before anything in it was packed."""
    if not isinstance(module, PackedModule):
        return type(module)
    return module._float_class or conv1d_class() or type(module)


def pack_layer(layer: nn.Module, weight: PackedWeight) -> None:
    """Installs the packed `weight` of a Linear, Conv1D or Embedding."""
    form = Form.of_matrices(tuple(weight.shape), transposed=is_transposed(layer))
    pack_parameter(layer, "weight", weight, use_of(layer, "weight", form.shape))


def pack_parameter(module: nn.Module, name: str, weight: PackedWeight, use: Use) -> None:
    """Changes the module's class rather than the module, so that its hooks and every reference to it stay valid."""
    state = module.__dict__
    uses = {**state.get("_packed_uses", {}), name: use}
    bare = tuple(key for key, one in uses.items() if one.kind not in _LAYER_KINDS)
    module.__class__ = _packed_class(float_class(module), len(bare) < len(uses), bare)  # type: ignore[arg-type]
    state["_packed_uses"] = uses
    home = home_of(module._parameters.pop(name, None))
    state.pop(name, None)
    if isinstance(module, WithoutFlatWeights):
        module.drop_flat_weights()
    module._modules[f"{name}_packed"] = weight.train(module.training)
    choose_implementation(module)
    mark_quantized(module)
    if home is not None:
        home.blocks.replace(home, weight)


def unpack_parameters(model: nn.Module) -> None:
    """Gives every module its float class again, and parameters with the values of its packed weights."""
    floats: dict[PackedWeight, nn.Parameter] = {}
    for module in [one for one in model.modules() if isinstance(one, PackedModule)]:
        weights, uses = packed_weights(module), module.__dict__.pop("_packed_uses")
        module.__class__ = float_class(module)  # type: ignore[assignment]
        for name, weight in weights.items():
            if weight not in floats:
                floats[weight] = nn.Parameter(uses[name].form.restore(weight.decode()), requires_grad=False)
            del module._modules[f"{name}_packed"]
            module._parameters[name] = floats[weight]
        choose_implementation(module)


def _packed_classes() -> dict[type[nn.Module], type[PackedLayer]]:
    classes: dict[type[nn.Module], type[PackedLayer]] = {nn.Linear: PackedLinear, nn.Embedding: PackedEmbedding}
    if conv1d := conv1d_class():
        classes[conv1d] = PackedConv1D
    return classes


@functools.cache
def _packed_class(original: type[nn.Module], is_layer: bool, bare: tuple[str, ...]) -> type[PackedModule]:
    """The class for a packed module. Unless it is a plain layer, its own forward still runs, on a `WeightView`."""
    if is_layer and not bare and (plain := _packed_classes().get(original)):
        return plain

    def reduce(self: PackedModule, protocol: int) -> tuple[Any, ...]:
        return _new_packed, (original, is_layer, bare), self.__getstate__()  # type: ignore[no-untyped-call]

    members: dict[str, Any] = {name: _reading(name) for name in bare}
    members |= {"_float_class": original, "__reduce_ex__": reduce}
    if is_layer:
        pairs = ((nn.Linear, _BelowLinear), (nn.Embedding, _BelowEmbedding))
        below = [cls for base, cls in pairs if issubclass(original, base)]
        bases = (*below,) if original in dict(pairs) else (original, *below)
        return type(f"Packed{original.__name__}", (PackedLayer, *bases), members)
    # transformers and accelerate know blocks by the name and the source file of their class.
    members["__module__"] = original.__module__
    above = (WithoutFlatWeights,) if issubclass(original, nn.RNNBase) else ()
    return type(original.__name__, (PackedModule, *above, original), members)


def _reading(name: str) -> property:
    return property(lambda self: self._read_packed(name))


def _new_packed(original: type[nn.Module], is_layer: bool, bare: tuple[str, ...]) -> PackedModule:
    """Makes an empty packed module for pickle, which cannot find a generated class by name."""
    return object.__new__(_packed_class(original, is_layer, bare))  # type: ignore[arg-type]
