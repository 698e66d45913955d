"""Gradient descent on the orthogonal group."""

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

Term = Callable[[Tensor], Tensor]  # a part of the cost, under rotations [heads, size, size]

_TERMS = 8  # in one step
_RATE = 0.1  # about the angle by which the first step turns each axis


def descend(terms: Sequence[Term], start: Tensor, steps: int, kept: Tensor | None = None) -> Tensor:
    """Returns `start` times the rotations that Adam finds. They leave the unit vector `kept` where it is.

    A rotation is the Cayley transform of a skew matrix, so it is orthogonal after every step.
    """
    size, angles = start.shape[-1], torch.zeros_like(start, requires_grad=True)
    identity, random = torch.eye(size, dtype=start.dtype, device=start.device), torch.Generator().manual_seed(0)

    def rotations() -> Tensor:
        skew = angles - angles.mT
        if kept is not None:
            moved = (skew @ kept)[..., None] * kept
            skew = skew - moved + moved.mT
        turn: Tensor = torch.linalg.solve(identity - skew, identity + skew)
        return start @ turn

    optimizer, waiting = torch.optim.Adam([angles], eps=1e-20), list[int]()
    for step in range(steps if terms else 0):
        waiting = waiting or torch.randperm(len(terms), generator=random).tolist()
        optimizer.param_groups[0]["lr"] = _RATE / math.sqrt(size) * (1 - step / steps)
        with torch.enable_grad():
            turns = rotations()
            cost = torch.stack([terms[index](turns) for index in waiting[:_TERMS]]).sum()
            [angles.grad] = torch.autograd.grad(cost, angles)
        optimizer.step()
        del waiting[:_TERMS]
    return rotations().detach()
