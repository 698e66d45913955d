"""How a parameter, as its module stores it, lies in the matrices that are packed. It imports no torch."""

from dataclasses import dataclass
from enum import StrEnum
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

_LAST_TWO = (-2, -1)


class Kind(StrEnum):
    """The way in which a module uses a parameter."""

    LAYER = "layer"  # the weight of a Linear, Conv1D or Embedding
    CONVOLUTION = "convolution"
    EXPERTS = "experts"  # a matrix for each expert
    BARE = "bare"  # any other: its module's own code reads it


@dataclass(frozen=True)
class Form:
    """How a stored tensor maps to packed matrices: exchange the axes in `swap`, then reshape to `packed_shape`."""

    shape: tuple[int, ...]
    packed_shape: tuple[int, ...]  # [out, in] or [matrices, out, in]
    swap: tuple[int, int] | None = None

    @staticmethod
    def of_matrices(packed_shape: tuple[int, ...], *, transposed: bool = False) -> "Form":
        """A matrix or a stack, which is stored [..., in, out] if it is `transposed`."""
        if not transposed:
            return Form(packed_shape, packed_shape)
        return Form(swapped(packed_shape), packed_shape, _LAST_TWO)

    @property
    def transposed(self) -> bool:
        return self.swap == _LAST_TWO

    @property
    def holds_matrices(self) -> bool:
        """Whether the stored tensor's last two axes are those of the packed matrices."""
        return self.transposed or (self.swap is None and self.shape == self.packed_shape)

    def arrange(self, stored: "Tensor") -> "Tensor":
        return (stored.transpose(*self.swap) if self.swap else stored).reshape(self.packed_shape)

    def restore(self, matrices: "Tensor") -> "Tensor":
        if self.swap is None:
            return matrices.reshape(self.shape)
        return matrices.reshape(swapped(self.shape, self.swap)).transpose(*self.swap).contiguous()


def swapped(shape: tuple[int, ...], axes: tuple[int, int] = _LAST_TWO) -> tuple[int, ...]:
    sizes = list(shape)
    sizes[axes[0]], sizes[axes[1]] = shape[axes[1]], shape[axes[0]]
    return tuple(sizes)
