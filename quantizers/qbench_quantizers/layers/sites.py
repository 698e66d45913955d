"""Where a plan's entry sits in a torch model. Methods, saving and export see every kind of layer through this."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from torch import Tensor, nn

from qbench_quantizers.experts import choose_implementation
from qbench_quantizers.forms import Kind
from qbench_quantizers.kinds import Use, use_of
from qbench_quantizers.layers.float_weight import See, watched, watched_layer
from qbench_quantizers.modules import pack_parameter, packed_weights
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import Plan, PlanEntry

__all__ = ["See", "Site", "recount", "site_of"]


class Site:
    def __init__(self, entry: PlanEntry, holders: list[tuple[nn.Module, str]]) -> None:
        self.entry, self._holders = entry, holders
        # The distinct modules that hold it: two for a tied head, one for a layer that is used twice.
        self.layers = list(dict.fromkeys(module for module, _ in holders))
        module, attribute = holders[0]
        self.kind, self.form = use_of(module, attribute, tuple(module.get_parameter(attribute).shape))

    def weight(self) -> Tensor:
        """The floats as they are packed, [out, in] or [matrices, out, in]. It may be on the meta device."""
        module, attribute = self._holders[0]
        parameter = module._parameters.get(attribute)
        return self.form.arrange((module.get_parameter(attribute) if parameter is None else parameter).detach())

    @contextmanager
    def watching(self, see: See) -> Iterator[None]:
        """A context in which `see` gets each input that the float weight is multiplied by."""
        with ExitStack() as stack:
            for module, attribute in self._holders:
                if self.kind != Kind.LAYER:
                    stack.callback(choose_implementation, module)
                    stack.enter_context(watched(module, attribute, self.form, see))
                    choose_implementation(module)
                elif not isinstance(module, nn.Embedding):
                    stack.enter_context(watched_layer(module, self.form, see))
            yield

    def install(self, weight: PackedWeight) -> None:
        """Puts `weight` in the place of the float parameter, or of the weight that was installed before."""
        for module, attribute in self._holders:
            pack_parameter(module, attribute, weight, Use(self.kind, self.form))

    def installed(self) -> PackedWeight | None:
        module, attribute = self._holders[0]
        return packed_weights(module).get(attribute)


def site_of(model: nn.Module, entry: PlanEntry) -> Site:
    places = (name.rpartition(".") for name in (entry.name, *entry.aliases))
    return Site(entry, list(dict.fromkeys((model.get_submodule(path), attribute) for path, _, attribute in places)))


def recount(model: nn.Module, plan: Plan) -> Plan:
    """The plan with the bytes that each packed weight does store, its transform and static scales among them."""
    entries = []
    for entry in plan.entries:
        weight = site_of(model, entry).installed() if entry.format else None
        entries.append(entry if weight is None else replace(entry, nbytes=weight.nbytes))
    return replace(plan, entries=tuple(entries))
