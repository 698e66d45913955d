"""What a scheme does to each weight and to its input, in the float model's terms, so that each can be tried alone."""

import copy
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.dispatch import quantize
from qbench_quantizers.forms import Kind
from qbench_quantizers.layers.parameters import ParameterRef, parameter_ref
from qbench_quantizers.methods.packing import whole_transform
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.third_party.running import quantize_third_party


@dataclass(frozen=True)
class Change:
    site: ParameterRef  # in the float model
    values: Callable[[], Tensor]  # float32 [..., out, in], decoded at each call
    round_input: Callable[[Tensor], Tensor] | None = None

    @property
    def matmuls(self) -> list[nn.Module]:
        return [layer for layer in self.site.layers if not isinstance(layer, nn.Embedding)]

    def error(self) -> Tensor:
        return self.values() - self.site.weight()

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """A context in which the float model has this change and no other."""
        parameter = model.get_parameter(self.site.entry.name)
        with ExitStack() as stack:
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = self.site.form.restore(self.values()).to(parameter.dtype)
            if (round_input := self.round_input) is not None:
                for layer in self.matmuls:
                    stack.enter_context(layer.register_forward_pre_hook(lambda _, x: (round_input(x[0]), *x[1:])))
            yield


def quantize_copy(model: Any, scheme: Scheme, calibration: Iterable[Any] | None) -> tuple[Any, Plan, dict[str, Change]]:
    """The quantized copy, its plan, and a change for each packed weight whose values can be read."""
    quantized = copy.deepcopy(model)
    seen: dict[str, Any] = {}

    def observe(entry: PlanEntry, _: Tensor, stored: PackedTensor | Tensor | None) -> None:
        seen[entry.name] = stored

    if scheme.outside:
        plan = quantize_third_party(quantized, scheme.outside, observe=observe)
    else:
        plan = quantize(quantized, scheme, calibration=calibration, observe=observe)
    _untie_as_planned(model, plan)
    changes = {}
    for entry in (one for one in plan.entries if seen.get(one.name) is not None):
        site, stored = parameter_ref(model, entry), seen[entry.name]
        if isinstance(stored, PackedTensor):
            changes[entry.name] = Change(site, stored.decode, _input_rounding(parameter_ref(quantized, entry), stored))
        else:  # another library gives a layer's values as [out, in], and any others as they are stored
            changes[entry.name] = Change(site, (stored if site.kind == Kind.LAYER else site.form.arrange(stored)).float)
    return quantized, plan, changes


def _input_rounding(site: ParameterRef, stored: PackedTensor) -> Callable[[Tensor], Tensor] | None:
    weight, transform = site.installed(), whole_transform(stored)
    if weight is None or site.kind != Kind.LAYER or getattr(weight.activations, "format", None) is None:
        return None
    return lambda x: transform.undo(weight.activations(transform(x)))


def _untie_as_planned(model: nn.Module, plan: Plan) -> None:
    """A file may store a tied embedding and head apart, and each then has its own share."""
    owners: set[int] = set()
    for entry in plan.entries:
        if id(parameter := model.get_parameter(entry.name)) in owners:
            path, _, attribute = entry.name.rpartition(".")
            setattr(model.get_submodule(path), attribute, nn.Parameter(torch.clone(parameter), requires_grad=False))
        owners.add(id(parameter))
