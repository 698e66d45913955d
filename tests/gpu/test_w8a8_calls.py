"""What `linear` does around the W8A8 kernels, and its plain-torch path. All of it runs on the CPU."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench_kernels.errors import QbenchError
from qbench_kernels.reference import w8a8 as reference
from qbench_quantizers.packed import PackedTensor, encode, linear


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@settings(max_examples=15, deadline=None, derandomize=True)
@given(tokens=st.integers(1, 5), rows=st.integers(1, 9), cols=st.integers(1, 2100), seed=st.integers(0, 99))
def test_it_is_the_product_of_what_both_sides_decode_to(kind, tokens, rows, cols, seed):
    packed, x, bias = encode(random(rows, cols, seed=seed), kind), random(tokens, cols, seed=seed + 1), random(rows)
    left, right = encode(x, kind).decode().double(), packed.decode().double()
    error = linear(x, packed, bias, activations=kind) - (left @ right.T + bias)
    assert (error.abs() <= 1e-6 * (left.abs() @ right.abs().T + bias.abs())).all()


def test_int8_sums_are_exact_in_chunks_under_autocast_and_beyond_int32(monkeypatch):
    monkeypatch.setattr(reference, "_CHUNK", 1)
    codes = np.random.default_rng(0).integers(-128, -124, (3, 140_000)).astype(np.int8)
    planes = {"data": torch.from_numpy(codes).view(torch.uint8), "scales": torch.ones(3, 1).view(torch.uint8)}
    with torch.autocast("cpu"):
        found = linear(torch.full((140_000,), 127.0), PackedTensor("int8", codes.shape, planes), activations="int8")
    assert found.tolist() == (127 * codes.sum(1, dtype=np.int64)).astype(np.float32).tolist()


@pytest.mark.parametrize("kind", ["int8", "fp8"])
@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_token_that_is_not_finite_spoils_only_its_own_row(kind, dtype):
    packed, x = encode(random(5, 40), kind), random(3, 40, seed=1).to(dtype)
    clean = linear(x, packed, activations=kind)
    x[0, 1], x[2, 39] = torch.inf, torch.nan
    found = linear(x, packed, activations=kind)
    assert found.dtype == dtype
    assert found[[0, 2]].isnan().all()
    assert torch.equal(found[1], clean[1])


@pytest.mark.parametrize(("tokens", "rows", "cols"), [(0, 4, 8), (3, 0, 8), (3, 4, 0)])
def test_empty_shapes(tokens, rows, cols):
    x, weight, bias = random(2, tokens, cols), random(rows, cols), random(rows)
    assert torch.equal(linear(x, encode(weight, "int8"), bias, activations="INT8"), x @ weight.T + bias)


@pytest.mark.parametrize(
    ("format", "arguments", "message"),
    [
        ("int8", {"activations": "int4"}, "unknown activations 'int4'. Pass \"int8\""),
        ("int8", {"activations": True}, "unknown activations True"),
        ("fp8", {}, "int8 activations need a weight in int8, not fp8"),
        ("q8_0", {}, "need a weight in int8, not q8_0"),
        ("fp8:element=e5m2", {"activations": "fp8"}, "need a weight in fp8, not fp8:element=e5m2"),
        ("int8", {"x": torch.ones(31)}, "takes 32 features"),
        ("int8", {"x": torch.ones(())}, "takes 32 features"),
        ("int8", {"x": torch.ones(32, dtype=torch.int8)}, "the input is torch.int8"),
        ("int8", {"x": torch.ones(32, device="meta")}, "the input is on meta"),
        ("int8", {"bias": torch.ones(1)}, "the bias's shape"),
        ("int8", {"bias": torch.ones(4, device="meta")}, "the bias is on meta"),
    ],
)
def test_bad_input_is_explained(format, arguments, message):
    with pytest.raises(QbenchError, match=message):
        linear(**{"x": torch.ones(32), "packed": encode(random(4, 32), format), "activations": "int8"} | arguments)


@pytest.mark.parametrize("compiled", [False, True])
def test_gradients_pass_straight_through_the_rounding(compiled):
    packed, upstream = encode(random(4, 32), "fp8"), random(2, 3, 4, seed=2)
    x, bias = random(2, 3, 32, seed=1).requires_grad_(), random(4).double().requires_grad_()

    def call(x, bias):
        return linear(x, packed, bias, activations="fp8")

    found = (torch.compile(call, fullgraph=True, backend="aot_eager") if compiled else call)(x, bias)
    found.backward(upstream)
    assert torch.equal(found, call(x.detach(), bias.detach()))
    torch.testing.assert_close(x.grad, upstream @ packed.decode())
    torch.testing.assert_close(bias.grad.float(), upstream.sum((0, 1)))


@pytest.mark.filterwarnings("ignore")
def test_what_would_silently_lose_the_input_is_refused():
    packed, x = encode(random(4, 32), "int8"), random(32)
    with pytest.raises(QbenchError, match="forward-mode"):
        torch.func.jvp(lambda x: linear(x, packed, activations="int8"), (x,), (x,))
    with pytest.raises(QbenchError, match=r"jit\.trace"):
        torch.jit.trace(lambda x: linear(x, packed, activations="int8"), x)


def test_the_path_is_named():
    assert encode(random(4, 32), "fp8").kernel_path(activations="fp8") == "w8a8 torch reference"
