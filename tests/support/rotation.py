"""Timing a matmul over many copies of its weight."""

import functools

import torch

# One weight timed in a loop measures the cache, so each side cycles through copies that together exceed it.
ROTATED_BYTES = 256 << 20


def in_turn(functions, calls, x):
    """A function that calls the next `calls` of `functions` on x."""
    position = 0

    def run():
        nonlocal position
        for _ in range(calls):
            position = (position + 1) % len(functions)
            functions[position](x)

    return run


@functools.lru_cache(maxsize=1)
def float_layers(rows, cols):
    weight = torch.randn(rows, cols)
    copies = -(-ROTATED_BYTES // weight.nbytes)
    return [functools.partial(torch.nn.functional.linear, weight=weight.clone()) for _ in range(copies)]
