"""Where a plan's entry sits in a torch model. Methods, saving and export see every kind of layer through this."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, Protocol

from torch import Tensor, nn

from qbench_quantizers.modules import PackedLayer, is_transposed, pack_layer
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import PlanEntry

# (an input [..., in], the index of the matrix in a stack that takes it, or None)
See = Callable[[Tensor, int | None], None]


class Site(Protocol):
    @property
    def entry(self) -> PlanEntry: ...

    @property
    def layers(self) -> list[nn.Module]:
        """The distinct modules that hold it: two for a tied head, one for a layer that is used twice."""

    def weight(self) -> Tensor:
        """The floats as they are packed, [out, in] or [matrices, out, in]. It may be on the meta device."""

    def watching(self, see: See) -> AbstractContextManager[None]:
        """A context in which `see` gets each input that the float weight is multiplied by."""

    def install(self, weight: PackedWeight) -> None:
        """Puts `weight` in the float parameter's place."""

    def installed(self) -> PackedWeight | None: ...


def site_of(model: nn.Module, entry: PlanEntry) -> Site:
    layers = [model.get_submodule(name.rpartition(".")[0]) for name in (entry.name, *entry.aliases)]
    return _LayerSite(entry, list(dict.fromkeys(layers)))


class _LayerSite:
    def __init__(self, entry: PlanEntry, layers: list[nn.Module]) -> None:
        self.entry, self.layers = entry, layers

    def weight(self) -> Tensor:
        weight = self.layers[0].get_parameter("weight").detach()
        return weight.T if is_transposed(self.layers[0]) else weight

    @contextmanager
    def watching(self, see: See) -> Iterator[None]:
        def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            see((*args, *kwargs.values())[0], None)

        with ExitStack() as stack:
            for layer in self.layers:
                if not isinstance(layer, nn.Embedding):
                    stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
            yield

    def install(self, weight: PackedWeight) -> None:
        for layer in self.layers:
            pack_layer(layer, weight)

    def installed(self) -> PackedWeight | None:
        return self.layers[0].weight_packed if isinstance(self.layers[0], PackedLayer) else None
