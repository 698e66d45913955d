"""What a method is."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Protocol

from torch import Tensor, nn

from qbench_quantizers.formats import Format
from qbench_quantizers.packed import PackedTensor

# By a weight's name, the layers that multiply by it.
Layers = Mapping[str, Sequence[nn.Module]]


class Calibrated(Protocol):
    """What a method has learnt of one model."""

    @property
    def notices(self) -> Sequence[str]: ...

    def encode(self, name: str, weight: Tensor, format: Format) -> PackedTensor:
        """Packs any of the model's weights, given as [out, in]. One that was not watched is rounded to nearest."""


class Method(Protocol):
    def __call__(self, model: nn.Module, layers: Layers, inputs: Iterable[Any]) -> Calibrated:
        """Watches `layers` while the float model runs on `inputs`, and leaves the model as it was."""
