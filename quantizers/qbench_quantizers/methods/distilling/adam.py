"""Adam, with shorter steps for the parameters that the loss is most sensitive to.

Plain Adam moves all parameters equally far, and the noise of those steps costs in proportion to each one's curvature.
A few, such as the weights of a norm's outlier channels, would undo what all the others gain. A gradient's mean square
is in proportion to that curvature too, so it says how far a parameter can move for a given cost.
"""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

_MOMENTUM, _MEMORY = 0.8, 0.99


class Learned(NamedTuple):
    values: Tensor
    rate: float
    allowance: float  # the most that one element's step may cost, in multiples of what a usual one's does


class CautiousAdam:
    def __init__(self, learned: Sequence[Learned], limit: float) -> None:
        """All rates are lowered alike where a step, in the sum over all elements, would cost more than `limit`²."""
        self._learned, self._limit = learned, limit
        self._moments = [one.values.new_zeros(2, *one.values.shape) for one in learned]
        self._counts = torch.zeros(len(learned), dtype=torch.int64, device="cpu")

    def state(self) -> list[Tensor]:
        """All that a step changes, in place."""
        return [*(one.values for one in self._learned), *self._moments, self._counts]

    @torch.no_grad()
    def step(self, share: float) -> None:
        """Moves whatever has a gradient, at a share of its rate, and clears that gradient."""
        moves = []
        for index, (one, (mean, square)) in enumerate(zip(self._learned, self._moments, strict=True)):
            if (gradient := one.values.grad) is not None:
                one.values.grad = None
                self._counts[index] += 1
                count = int(self._counts[index])
                mean.lerp_(gradient, (1 - _MOMENTUM) / (1 - _MOMENTUM**count))
                square.lerp_(gradient.square(), (1 - _MEMORY) / (1 - _MEMORY**count))
                moves.append((one, mean, square.sqrt().add_(1e-12)))
        if not moves:
            return
        # What an element's step costs is the square of its rate times the size of its gradient.
        least = min(one.allowance for one, _, _ in moves)
        sizes = [one.rate * size.square().mean().sqrt() for one, _, size in moves if one.allowance == least]
        usual = statistics.median(torch.stack([one.cpu() for one in sizes]).tolist())
        rates = [(usual * one.allowance**0.5 / size).clamp_(max=min(one.rate, 1.0)) for one, _, size in moves]
        costs = [(rate * size).square().sum().cpu() for rate, (_, _, size) in zip(rates, moves, strict=True)]
        if (total := float(torch.stack(costs).sum().sqrt())) > self._limit:
            share *= self._limit / total
        for rate, (one, mean, size) in zip(rates, moves, strict=True):
            one.values.addcdiv_(mean * rate, size, value=-share)
