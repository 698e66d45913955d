"""Reaches a model's parameters by name, so that methods, saving and export treat every kind of layer alike."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.experts import choose_implementation
from qbench_quantizers.forms import Form, Kind
from qbench_quantizers.kinds import Use, use_of
from qbench_quantizers.layers.blocks import loaded, stored_values
from qbench_quantizers.layers.weight_source import FloatWeight, See
from qbench_quantizers.layers.weight_view import WeightView
from qbench_quantizers.modules import pack_parameter, packed_weights
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import Plan, PlanEntry


class ParameterRef:
    """A plan entry's parameter in a model, with every module that holds it."""

    def __init__(self, entry: PlanEntry, holders: list[tuple[nn.Module, str]]) -> None:
        self.entry, self._holders = entry, holders
        # The distinct modules that hold it: two for a tied head, one for a layer that is used twice.
        self.layers = list(dict.fromkeys(module for module, _ in holders))
        module, attribute = holders[0]
        self.kind, self.form = use_of(module, attribute, tuple(module.get_parameter(attribute).shape))

    def weight(self) -> Tensor:
        """The floats as they are packed, [out, in] or [matrices, out, in]. It may be on the meta device."""
        return self.form.arrange(loaded(self._parameter()).detach())

    def stored_weight(self) -> Tensor:
        """The same values, only to be read. In a split model they may be in 16 bits, and in the checkpoint's file."""
        return self.form.arrange(stored_values(self._parameter()))

    @property
    def shape(self) -> torch.Size:
        """That of `weight()`."""
        return torch.Size(self.form.packed_shape)

    def _parameter(self) -> nn.Parameter:
        module, attribute = self._holders[0]
        parameter = module._parameters.get(attribute)
        return module.get_parameter(attribute) if parameter is None else parameter

    @contextmanager
    def watching(self, see: See) -> Iterator[None]:
        """A context in which `see` gets each input that the float weight is multiplied by."""
        with ExitStack() as stack:
            for module, attribute in self._holders:
                if self.kind != Kind.LAYER:
                    stack.callback(choose_implementation, module)
                    stack.enter_context(_watched(module, attribute, self.form, see))
                    choose_implementation(module)
                elif not isinstance(module, nn.Embedding):
                    stack.enter_context(_watched_layer(module, self.form, see))
            yield

    @contextmanager
    def changing_outputs(self, change: Callable[[Tensor, int | None, bool], Tensor]) -> Iterator[None]:
        """A context in which `change(output, matrix, is_lookup)` replaces each product with the float weight."""

        def hook(layer: nn.Module, _: Any, output: Any) -> Tensor | None:
            is_lookup = isinstance(layer, nn.Embedding)
            is_plain = torch.is_tensor(output) and output.shape[-1:] == (self.shape[-1 if is_lookup else -2],)
            return change(output, None, is_lookup) if is_plain else None

        with ExitStack() as stack:
            stack.enter_context(self.watching(lambda *_: None))
            for module, attribute in self._holders:
                if self.kind == Kind.LAYER:
                    stack.enter_context(module.register_forward_hook(hook, prepend=True))
                if (view := vars(module).get(attribute)) is not None:
                    view.source.changes.append(lambda product, matrix: change(product, matrix, False))
                    stack.callback(view.source.changes.pop)
            yield

    @contextmanager
    def holding(self, values: Tensor) -> Iterator[None]:
        """A context in which the float parameter has other values, given as `weight()` gives them."""
        parameter = loaded(self._parameter())
        own, parameter.data = parameter.data, self.form.restore(values).to(parameter.dtype).contiguous()
        try:
            yield
        finally:
            loaded(parameter).data = own

    def install(self, weight: PackedWeight) -> None:
        """Puts `weight` in the place of the float parameter, or of the weight that was installed before."""
        for module, attribute in self._holders:
            pack_parameter(module, attribute, weight, Use(self.kind, self.form))

    def installed(self) -> PackedWeight | None:
        module, attribute = self._holders[0]
        return packed_weights(module).get(attribute)


def parameter_ref(model: nn.Module, entry: PlanEntry) -> ParameterRef:
    places = (name.rpartition(".") for name in (entry.name, *entry.aliases))
    holders = dict.fromkeys((model.get_submodule(path), attribute) for path, _, attribute in places)
    return ParameterRef(entry, list(holders))


def recount(model: nn.Module, plan: Plan) -> Plan:
    """The plan with the bytes that each packed weight does store, its transform and static scales among them."""
    entries = []
    for entry in plan.entries:
        weight = parameter_ref(model, entry).installed() if entry.format else None
        entries.append(entry if weight is None else replace(entry, nbytes=weight.nbytes))
    return replace(plan, entries=tuple(entries))


def packed_names(model: nn.Module) -> dict[PackedWeight, list[str]]:
    """Each packed weight, with the names that its float parameter had."""
    names: dict[PackedWeight, list[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        for attribute, weight in packed_weights(module).items():
            names.setdefault(weight, []).append(f"{path}.{attribute}".removeprefix("."))
    return names


def use_at(model: nn.Module, name: str) -> Use:
    path, _, attribute = name.rpartition(".")
    module = model.get_submodule(path)
    return use_of(module, attribute, tuple(getattr(module, attribute).shape))


def install(model: nn.Module, names: list[str], weight: PackedWeight, use: Use) -> None:
    for path, _, attribute in (name.rpartition(".") for name in names):
        pack_parameter(model.get_submodule(path), attribute, weight, use)


def check_model(model: object, remedy: str = "Load the model first.") -> None:
    if not isinstance(model, nn.Module):
        raise QbenchError(f"model: expected a torch.nn.Module, not a {type(model).__name__}. {remedy}")


@contextmanager
def _watched(module: nn.Module, attribute: str, form: Form, see: See) -> Iterator[None]:
    """Hides the parameter behind a view, which attribute access finds first. It stays among the parameters."""
    state = module.__dict__
    if attribute not in state:
        parameter = module.get_parameter(attribute)
        state[attribute] = WeightView(FloatWeight(module, attribute, form), form, parameter.dtype, parameter.device)
    watchers = state[attribute].source.watchers
    watchers.append(see)
    try:
        yield
    finally:
        watchers.remove(see)
        if not watchers:
            state.pop(attribute, None)


@contextmanager
def _watched_layer(layer: nn.Module, form: Form, see: See) -> Iterator[None]:
    """As `_watched`, for a linear layer. A hook sees its own calls, and the view sees outside uses of its weight."""
    state, aside = layer.__dict__, []

    def enter(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        aside.append(state.pop("weight", None))
        see((*args, *kwargs.values())[0], None)

    def leave(*_: object) -> None:
        if aside and (view := aside.pop()) is not None:
            state["weight"] = view

    with (
        _watched(layer, "weight", form, see),
        layer.register_forward_pre_hook(enter, with_kwargs=True),
        layer.register_forward_hook(leave, always_call=True),
    ):
        yield
