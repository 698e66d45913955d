"""What calibration collects: statistics of a matmul's inputs, and the result for each weight."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from qbench_quantizers.formats import Floats


class Inputs:
    """Running statistics of rows [tokens, in], all in float32. They never take more room than two [in, in] matrices."""

    def __init__(self, like: Tensor, keeps_hessian: bool) -> None:
        self.tokens = 0
        self.peaks = like.new_zeros(like.shape[-1], dtype=torch.float32)  # the largest magnitude in each column
        self._sums = torch.zeros_like(self.peaks)
        self._keeps_hessian = keeps_hessian
        # An expert may see far fewer tokens than it has columns, and then its rows are the smaller thing to keep.
        self._rows: list[Tensor] = []
        self._products: Tensor | None = None

    def add(self, rows: Tensor) -> None:
        rows = rows.detach().float()
        sizes = rows.abs()
        self.tokens += len(rows)
        self.peaks = torch.maximum(self.peaks, sizes.amax(0))
        self._sums += sizes.sum(0)
        if not self._keeps_hessian:
            return
        if self._products is None and self.tokens < rows.shape[1]:
            self._rows.append(rows.clone())  # the model may go on to overwrite its own
        else:
            self._products = self._summed([*self._rows, rows], self._products)
            self._rows = []

    @property
    def means(self) -> Tensor:
        """The mean magnitude in each column."""
        return self._sums / self.tokens

    @property
    def hessian(self) -> Tensor:
        """The mean of x xᵀ, [in, in]. It is made anew on each use."""
        assert self._keeps_hessian, "the method said that it needs no Hessian"
        return (self._summed(self._rows, None) if self._products is None else self._products) / self.tokens

    def _summed(self, parts: list[Tensor], total: Tensor | None) -> Tensor:
        total = self.peaks.new_zeros(len(self.peaks), len(self.peaks)) if total is None else total
        for rows in parts:
            total.addmm_(rows.T, rows)
        return total


@dataclass
class CalibrationResult:
    """What calibration found for one weight."""

    scales: Tensor | None = None  # its columns are multiplied by these: [in], or [matrices, in]
    folded: bool = False  # whether the layer before it divides the input by them
    row_divisors: Tensor | None = None  # where it is that layer for other weights
    inputs: Mapping[int | None, Inputs] = field(default_factory=dict)  # of the unscaled weight, by matrix
    importance: Floats | None = None
    peak: float | None = None  # the largest magnitude of the weights that share its NVFP4 global scale
