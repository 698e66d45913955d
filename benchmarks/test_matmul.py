"""Every layout's matmul beside torch's float32 and ggml, on two threads. Only errors are asserted."""

import numpy as np
import pytest
import torch

import ggml_peer
from packed_planes import expected_weights, random_planes, worst_row_error
from qbench_kernels.layouts import GGML_BLOCKS, KINDS, TILE, layout
from qbench_kernels.matmul import BoundWeight
from rotation import ROTATED_BYTES, float_layers, in_turn

pytestmark = pytest.mark.usefixtures("two_threads")

# The kernels' speed does not depend on the weights' values, so a weight repeats this many random rows.
DISTINCT_ROWS = 192
# ggml lacks these, so its nearest type stands in, with other weights.
NEAREST = {"int8": "q8_0", "int4": "q4_0", "mx4": "mxfp4"}
GGML_KINDS = [kind for kind in KINDS if kind in GGML_BLOCKS or kind in ("mxfp4", "f16", *NEAREST)]
SMOLLM2_SHAPES = ["192x576", "576x576", "1536x576", "576x1536", "49152x576"]


class Case:
    """Copies of one packed weight, and activations with outlier channels."""

    def __init__(self, kind, rows, cols, tokens=1, dtype=torch.float32):
        self.kind, self.rows, self.cols, spec = kind, rows, cols, layout(kind)
        # A block's scales repeat only with whole blocks.
        count = 2 * TILE if spec.family == "fp8_block" else DISTINCT_ROWS
        distinct = random_planes(spec, count, cols)
        self.planes = {name: np.resize(distinct[name], shape) for name, shape in spec.plane_shapes(rows, cols).items()}
        self.nbytes = sum(plane.nbytes for plane in self.planes.values())
        self.copies = -(-ROTATED_BYTES // self.nbytes)
        # numpy asks for huge pages and the peers do not, so torch allocates the copies.
        self.weights = [
            BoundWeight(spec, {name: torch.tensor(plane) for name, plane in self.planes.items()}, cols)
            for _ in range(self.copies)
        ]

        x = torch.randn(tokens, cols, generator=torch.Generator().manual_seed(0))
        x[:, 7::500] *= 1000
        self.x = x.to(dtype)
        exact = self.x.double() @ torch.from_numpy(expected_weights(spec, distinct)).double().T
        self.exact = exact[:, torch.arange(rows) % count]
        self.error = worst_row_error(self.weights[0].linear(self.x), self.exact)
        assert self.error < max(1e-4, torch.finfo(dtype).eps)
        # A weight's first call binds it to the core.
        self.ours(self.copies, self.x[:0])()

    def ours(self, calls, x=None, first=0):
        layers = [weight.linear for weight in self.weights]
        return in_turn(layers[first:] + layers[:first], calls, self.x if x is None else x)

    def beside_float32(self, against_peer, calls, **more):
        peer = in_turn(float_layers(self.rows, self.cols), calls, self.x.float())
        against_peer(self.ours(calls), peer, "torch float32", error=self.error, **more)

    def beside_ggml(self, against_peer):
        if ggml_peer.library() is None:
            pytest.skip(ggml_peer.MISSING)
        twin = Case(NEAREST[self.kind], self.rows, self.cols) if self.kind in NEAREST else self
        peer = ggml_peer.Products(twin.kind, twin.ggml_blocks(), self.copies, twin.x.numpy(), threads=2)
        # ggml rounds activations to eight bits, so this only shows that it was given the same product.
        peer_error = worst_row_error(torch.from_numpy(peer.result()), twin.exact)
        assert peer_error < 0.05
        notes = {"GB/s": self.bandwidth(self.copies), "error": self.error, "ggml's": peer_error, "buffer": peer.buffer}
        against_peer(self.ours(self.copies), peer, "ggml", rounds=15, **notes)

    def bandwidth(self, calls):
        return lambda seconds: calls * self.nbytes / seconds / 1e9

    def ggml_blocks(self):
        if self.kind != "mxfp4":
            return self.planes["data"]
        # ggml's block is its exponent, and then weights i and i + 16 in byte i.
        data = self.planes["data"].reshape(self.rows, -1, 16)
        codes = np.stack([data & 15, data >> 4], axis=-1).reshape(self.rows, -1, 32)
        blocks = [self.planes["scales"][..., None], codes[..., :16] | codes[..., 16:] << 4]
        return np.concatenate(blocks, axis=-1).reshape(self.rows, -1)


@pytest.mark.parametrize("kind", KINDS)
def test_8192_by_8192_at_batch_1(against_peer, kind):
    case = Case(kind, 8192, 8192)
    # Bytes of its own, so that neither side finds the other's in the cache.
    plain = [torch.ones(case.nbytes // 4) for _ in range(case.copies)]
    read = in_turn([lambda _, floats=floats: floats.sum() for floats in plain], 4, None)
    case.beside_float32(against_peer, calls=4, others={"plain read": read}, **{"GB/s": case.bandwidth(4)})


@pytest.mark.parametrize("kind", GGML_KINDS)
def test_8192_by_8192_beside_ggml(against_peer, kind):
    Case(kind, 8192, 8192).beside_ggml(against_peer)


@pytest.mark.parametrize("kind", ["int8", "q8_0", "q4_0", "q5_0"])
@pytest.mark.parametrize("shape", SMOLLM2_SHAPES)
def test_small_layers(against_peer, shape, kind):
    case = Case(kind, *map(int, shape.split("x")))
    calls = min(case.copies, 100)
    case.beside_float32(against_peer, calls, **{"GB/s": case.bandwidth(calls)})


@pytest.mark.parametrize("kind", ["q8_0", "q4_0", "q5_0"])
@pytest.mark.parametrize("shape", SMOLLM2_SHAPES)
def test_small_layers_beside_ggml(against_peer, shape, kind):
    """Ours pays for a Python call on each layer, where ggml runs them all from one."""
    Case(kind, *map(int, shape.split("x"))).beside_ggml(against_peer)


@pytest.mark.parametrize("tokens", [2, 3, 4, 8, 13, 16, 25, 32, 64, 128, 512])
@pytest.mark.parametrize("kind", ["int8", "mxfp4", "q4_k"])
def test_4096_by_4096_by_batch(against_peer, kind, tokens):
    Case(kind, 4096, 4096, tokens).beside_float32(against_peer, calls=1)


@pytest.mark.parametrize("tokens", [1, 8, 128])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_4096_by_4096_by_activation_type(against_peer, dtype, tokens):
    case = Case("q4_0", 4096, 4096, tokens, getattr(torch, dtype))
    widened = case.ours(2, case.x.float(), first=case.copies // 2)
    case.beside_float32(against_peer, calls=2, others={"ours on float32": widened})


@pytest.mark.parametrize("tokens", [8, 128, 512, 2048])
@pytest.mark.parametrize("kind", ["int8", "fp8", "q5_0"])
def test_576_by_576_by_batch(against_peer, kind, tokens):
    Case(kind, 576, 576, tokens).beside_float32(against_peer, calls=max(4, 200 // tokens))
