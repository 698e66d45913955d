"""What a method is. Built-in ones and plug-ins meet the same two protocols. It imports no torch."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Protocol, runtime_checkable

from qbench_quantizers.formats import Format

if TYPE_CHECKING:
    from torch import Tensor

    from qbench_quantizers.methods.statistics import Inputs
    from qbench_quantizers.packed import PackedTensor


@runtime_checkable
class Scaler(Protocol):
    """Moves magnitude between a weight's columns and its input. It may have `fold` and `needs_hessian` as well."""

    def scales(self, weights: "Sequence[Tensor]", inputs: "Inputs") -> "Iterable[Tensor]":
        """Candidates [in] to multiply the columns by, for float32 weights [out, in] that share one input.

        Of several, the one with the least error in the quantized layers' outputs is taken.
        """


@runtime_checkable
class Rounder(Protocol):
    """Chooses a weight's codes. It may have `needs_data` and `serves(format)` as well."""

    def encode(self, weight: "Tensor", format: Format, hessian: "Tensor | None") -> "PackedTensor":
        """Packs a float32 weight [out, in]. `hessian` is the mean of x xᵀ, or None if the method needs no data."""
