"""Every layout's matmul beside torch's float32, on two threads. Speed is reported; only the error is asserted."""

import functools

import numpy as np
import pytest
import torch

from packed_planes import bound, expected_weights, random_planes, worst_row_error
from qbench_kernels.layouts import KINDS, layout

pytestmark = pytest.mark.usefixtures("two_threads")

# One weight timed in a loop measures the cache, so each side cycles through copies that together exceed it.
ROTATED_BYTES = 256 << 20
# The kernels' speed does not depend on the values, so a weight repeats this many random rows.
DISTINCT_ROWS = 192


def repeated(array, rows):
    return np.resize(array, (rows, array.shape[1]))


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
    weights = [torch.randn(rows, cols) for _ in range(-(-ROTATED_BYTES // (4 * rows * cols)))]
    return [functools.partial(torch.nn.functional.linear, weight=weight) for weight in weights]


def measure(against_peer, kind, rows, cols, tokens, calls):
    spec = layout(kind)
    planes = random_planes(spec, DISTINCT_ROWS, cols)
    copies = -(-ROTATED_BYTES // (rows * sum(spec.plane_bytes(cols).values())))
    layers = [bound(spec, {n: repeated(p, rows) for n, p in planes.items()}, cols).linear for _ in range(copies)]

    x = torch.randn(tokens, cols, generator=torch.Generator().manual_seed(0))
    x[:, 7::500] *= 1000
    exact = x.double() @ torch.from_numpy(expected_weights(spec, planes)).double().T
    error = worst_row_error(layers[0](x), exact[:, torch.arange(rows) % DISTINCT_ROWS])

    # A weight's first call binds it to the core.
    in_turn(layers, len(layers), x[:0])()
    ours, peer = in_turn(layers, calls, x), in_turn(float_layers(rows, cols), calls, x)
    against_peer(ours, peer, "torch float32", error=error)
    assert error < 1e-4


@pytest.mark.parametrize("kind", KINDS)
def test_8192_by_8192_at_batch_1(against_peer, kind):
    measure(against_peer, kind, 8192, 8192, tokens=1, calls=4)


@pytest.mark.parametrize("tokens", [2, 4, 8, 13, 16, 25, 32, 64, 128, 512])
@pytest.mark.parametrize("kind", ["int8", "mxfp4", "q4_k"])
def test_4096_by_4096_by_batch(against_peer, kind, tokens):
    measure(against_peer, kind, 4096, 4096, tokens, calls=1)


@pytest.mark.parametrize("tokens", [1, 128, 512, 2048])
@pytest.mark.parametrize("kind", ["int8", "fp8", "mxfp4", "q5_0"])
def test_576_by_576_by_batch(against_peer, kind, tokens):
    measure(against_peer, kind, 576, 576, tokens, calls=max(4, 200 // tokens))
