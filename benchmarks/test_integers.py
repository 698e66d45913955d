"""The W8A8 kernel beside torch._int_mm and torchao, and each width of integer beside float32, on two threads."""

import functools

import pytest
import torch

from qbench_quantizers.packed import PackedTensor, encode, linear
from rotation import ROTATED_BYTES, float_layers, in_turn

pytestmark = pytest.mark.usefixtures("two_threads")


def randn(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def copies_of(packed):
    """Enough to exceed the cache."""
    count = min(-(-ROTATED_BYTES // packed.nbytes), 1000)
    planes = ({name: plane.clone() for name, plane in packed.planes.items()} for _ in range(count))
    return [PackedTensor(packed.format, packed.shape, one) for one in planes]


def by_int_mm(x, codes, scales):
    """The same work in plain torch: round each token, multiply the integers, scale the sums."""
    steps = x.abs().amax(1, keepdim=True) / 127
    return torch._int_mm((x / steps).round().to(torch.int8), codes) * scales * steps


@functools.lru_cache(maxsize=1)
def weights(rows, cols):
    ao = pytest.importorskip("torchao.quantization")
    layer = torch.nn.Linear(cols, rows, bias=False).requires_grad_(False)
    ours = copies_of(encode(layer.weight, "int8"))
    ao.quantize_(layer, ao.Int8DynamicActivationInt8WeightConfig())
    return ours, copies_of(ours[0]), [layer.weight.clone() for _ in ours]


@pytest.mark.parametrize("tokens", [1, 8, 128, 512])
@pytest.mark.parametrize("shape", ["1536x576", "4096x4096"])
@torch.no_grad()
def test_w8a8(against_peer, shape, tokens):
    rows, cols = map(int, shape.split("x"))
    (packed, twins, subclasses), x = weights(rows, cols), randn(tokens, cols)
    operands = [(one.planes["data"].view(torch.int8).T, one.planes["scales"].view(torch.float32).T) for one in twins]
    ours = [functools.partial(linear, packed=one, activations="int8") for one in packed]
    plain = [functools.partial(by_int_mm, codes=codes, scales=scales) for codes, scales in operands]
    torchao = [lambda x, one=one: torch.nn.functional.linear(x, one) for one in subclasses]  # it takes no keyword
    expected = by_int_mm(x, *operands[0])
    assert torch.equal(ours[0](x), expected)
    assert (torchao[0](x) - expected).norm() < 0.03 * expected.norm()

    # A weight's first call binds it to the core.
    in_turn(ours, len(ours), x[:1])()
    calls = max(2, (1 << 26) // (rows * cols * tokens))
    bare = [functools.partial(torch._int_mm, mat2=codes) for codes, _ in operands[::-1]]
    others = {
        "_int_mm alone": in_turn(bare, calls, x.to(torch.int8)),
        "torchao": in_turn(torchao, calls, x),
        "float32": in_turn(float_layers(rows, cols), calls, x),
    }
    against_peer(in_turn(ours, calls, x), in_turn(plain, calls, x), "torch._int_mm with rounding", others=others)


@pytest.mark.parametrize("options", ["group=32", "symmetric=true,group=128"])
@pytest.mark.parametrize("bits", range(2, 9))
def test_4096_by_4096_at_batch_1(against_peer, bits, options):
    packed, x = copies_of(encode(randn(4096, 4096), f"int{bits}:{options}")), randn(1, 4096)
    ours = [functools.partial(linear, packed=one) for one in packed]
    torch.testing.assert_close(ours[0](x), x @ packed[0].decode().T, atol=1e-3, rtol=1e-4)
    in_turn(ours, len(ours), x[:0])()
    bandwidth = {"GB/s": lambda seconds: 4 * packed[0].nbytes / seconds / 1e9}
    against_peer(in_turn(ours, 4, x), in_turn(float_layers(4096, 4096), 4, x), "torch float32", **bandwidth)
