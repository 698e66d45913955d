"""The interface through which a `WeightView` computes with the weight behind it."""

from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor


class Source(Protocol):
    """The weight behind a view, [out, in] or [matrices, out, in]. `matrix` picks one of a stack."""

    @property
    def enabled(self) -> bool: ...

    @property
    def reads_inputs(self) -> bool:
        """Whether it quantizes or records its inputs, so that multiplying by `decode()` would not be the same."""

    def decode(self, dtype: torch.dtype | None = None, matrix: int | None = None) -> Tensor: ...

    def multiply(self, x: Tensor, bias: Tensor | None = None, matrix: int | None = None) -> Tensor: ...

    def multiply_groups(self, x: Tensor, bias: Tensor | None = None) -> Tensor: ...

    def lookup(self, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor: ...


@dataclass(frozen=True)
class RowSlice:
    """A part of a weight, such as the Q of a fused QKV, whose inputs must still go through the whole."""

    whole: Source
    rows: slice

    @property
    def enabled(self) -> bool:
        return self.whole.enabled

    @property
    def reads_inputs(self) -> bool:
        return self.whole.reads_inputs

    def decode(self, dtype: torch.dtype | None = None, matrix: int | None = None) -> Tensor:
        return self.whole.decode(dtype, matrix)[self.rows]

    def multiply(self, x: Tensor, bias: Tensor | None = None, matrix: int | None = None) -> Tensor:
        product = self.whole.multiply(x, None, matrix)[..., self.rows]
        return product.contiguous() if bias is None else product + bias

    def multiply_groups(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        raise NotImplementedError("a convolution's weight is never cut into rows")

    def lookup(self, indices: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return self.decode(dtype)[indices]
