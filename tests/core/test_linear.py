import copy
import pickle

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from packed_planes import CPU_LAYOUTS, bound, expected_weights, layout_id, random_bytes, random_planes, worst_row_error
from qbench_kernels.errors import QbenchError
from qbench_kernels.layouts import layout
from qbench_kernels.matmul import BoundWeight

pytestmark = pytest.mark.usefixtures("backend")
every_layout = pytest.mark.parametrize("spec", CPU_LAYOUTS, ids=layout_id)
# The fused kernel, and the tiled one with a token left over.
both_kernels = pytest.mark.parametrize("tokens", [3, 33])

BOUND = 1e-4


def make(spec, rows, cols, seed=0, *, matrices=1, ragged=False):
    """A weight about `cols` wide, and its values in float64."""
    cols = cols if ragged else -(-cols // spec.block) * spec.block
    planes = random_planes(spec, rows, cols, seed, matrices)
    return bound(spec, planes, cols), torch.from_numpy(expected_weights(spec, planes, cols)).double()


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def assert_product(weight, exact, x, bias=None):
    """Every single output is as close as float32 sums allow, so one wrong element cannot hide in a norm."""
    offset = torch.zeros(weight.rows).double() if bias is None else bias.double()
    out = weight.linear(x, bias)
    assert (out.dtype, out.shape) == (x.dtype, (*x.shape[:-1], weight.rows))
    allowed = 2e-6 * (x.double().abs() @ exact.abs().T + offset.abs())
    assert ((out - (x.double() @ exact.T + offset)).abs() <= allowed).all()


@every_layout
def test_every_kernel_of_every_layout(spec):
    for rows, cols in [(1, 1), (5, 65), (13, 513)]:
        weight, exact = make(spec, rows, cols)
        for tokens in (1, 2, 3, 4, 6, 16, 35):
            assert_product(weight, exact, randn(tokens, weight.cols), randn(rows))


@pytest.mark.parametrize("spec", [spec for spec in CPU_LAYOUTS if spec.pads], ids=layout_id)
def test_ragged_rows(spec):
    for cols in (1, 17, 63, 257, 300, 527):
        weight, exact = make(spec, 5, cols, ragged=True)
        for tokens in (1, 2, 4, 35):
            assert_product(weight, exact, randn(tokens, cols), randn(5))


@both_kernels
@pytest.mark.parametrize("spec", [spec for spec in CPU_LAYOUTS if spec.shared_plane], ids=layout_id)
def test_each_row_finds_its_own_shared_scales(spec, tokens):
    for matrices, out, cols in [(1, 127, 128), (1, 128, 129), (1, 257, 400), (3, 129, 127), (5, 1, 257)]:
        weight, exact = make(spec, matrices * out, cols, matrices=matrices)
        assert_product(weight, exact, randn(tokens, weight.cols))


def test_batches_on_tile_edges():
    weight, exact = make(layout("int8"), 17, 70)
    for tokens in [*range(1, 67), 255, 256, 257, 271, 273, 513, 530]:
        assert_product(weight, exact, randn(tokens, 70), randn(17))


@both_kernels
def test_rows_and_widths_on_tile_edges(tokens):
    for rows in (1, 2, 3, 4, 7, 11, 12, 13, 16, 47, 48, 49, 191, 192, 193, 385):
        assert_product(*make(layout("fp8"), rows, 100), randn(tokens, 100), randn(rows))
    for cols in (1, 3, 4, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 256, 257, 511, 513):
        for kind in ("int8", "fp8", "f16"):
            assert_product(*make(layout(kind), 5, cols), randn(tokens, cols))


@settings(derandomize=True, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck))
@given(st.sampled_from(CPU_LAYOUTS), st.integers(1, 120), st.integers(1, 900), st.integers(1, 70), st.integers(0, 99))
def test_any_shape(spec, rows, cols, tokens, seed):
    weight, exact = make(spec, rows, cols, seed)
    assert_product(weight, exact, randn(tokens, weight.cols, seed=seed))


@every_layout
def test_outlier_channels_and_a_large_mean_keep_the_error_bound(spec):
    weight, exact = make(spec, 32, 8192)
    for tokens in (1, 4, 32):
        x = randn(tokens, weight.cols)
        outliers = x.clone()
        outliers[:, 5::1000] *= 1e4
        for hard in (outliers, x + 1000):
            assert worst_row_error(weight.linear(hard), hard.double() @ exact.T) < BOUND


@both_kernels
def test_rounding_does_not_pile_up_along_a_wide_constant_row(tokens):
    cols = 1 << 17
    planes = {"data": np.full((4, cols), 127, np.uint8), "scales": np.ones((4, 1), np.float32).view(np.uint8)}
    x = (randn(tokens, 1) + 3).expand(tokens, cols)
    exact = 127 * x.double().sum(1, keepdim=True).expand(tokens, 4)
    assert worst_row_error(bound(layout("int8"), planes, cols).linear(x), exact) < BOUND


@every_layout
def test_outliers_that_meet_zero_weights_leave_no_trace(spec):
    """A kernel that rounds activations, or subtracts a zero point after summing, fails this."""
    weight, exact = make(spec, 1, 1024)
    # Copies of one row have their smallest weights in the same channels.
    weight = BoundWeight(spec, spec.take_rows(weight.planes, torch.zeros(8, dtype=torch.int64)), weight.cols)
    smallest = exact[0].abs().argsort()[:3]
    for tokens in (1, 32):
        x = randn(tokens, weight.cols)
        x[:, smallest] = 1e6
        error = (weight.linear(x) - x.double() @ exact.T).abs()
        assert (error <= 2e-6 * x.double().abs() @ exact.abs().T).all()


@pytest.mark.parametrize("tokens", [3, 33, 400, 1100])
def test_any_number_of_threads(tokens, set_threads):
    (weight, exact), x = make(layout("q5_0"), 403, 288), randn(tokens, 288)
    for threads in (1, 3, 16):
        set_threads(threads)
        assert_product(weight, exact, x)


def test_a_weight_with_more_shares_than_threads(set_threads):
    weight, exact = make(layout("q8_0"), 1301, 4096)
    set_threads(2)
    assert_product(weight, exact, randn(1, 4096), randn(1301))


@both_kernels
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes_are_rounded_once_at_the_end(tokens, dtype):
    weight, exact = make(layout("q4_0"), 20, 512)
    x, bias = randn(tokens, 512).to(dtype), randn(20).to(dtype)
    out = weight.linear(x, bias)
    assert out.dtype == dtype
    tolerance = {"rtol": torch.finfo(dtype).eps / 2, "atol": 1e-12 if dtype == torch.float64 else 1e-5}
    torch.testing.assert_close(out.double(), x.double() @ exact.T + bias.double(), **tolerance)


@both_kernels
def test_float16_input_does_not_overflow_on_int8_codes(tokens):
    planes = {"data": np.full((1, 256), 127, np.uint8), "scales": np.float32([[0.01 / 127]]).view(np.uint8)}
    out = bound(layout("int8"), planes, 256).linear(torch.full((tokens, 256), 4.0, dtype=torch.float16))
    assert torch.equal(out, torch.full((tokens, 1), 10.24, dtype=torch.float16))


@both_kernels
def test_large_activations_times_large_codes_do_not_saturate(tokens):
    planes = {"data": np.full((1, 512), 127, np.uint8), "scales": np.float32([[1]]).view(np.uint8)}
    assert (bound(layout("int8"), planes, 512).linear(torch.full((tokens, 512), 255.0)) == 255 * 127 * 512).all()


@every_layout
def test_nan_and_infinity_spread_through_their_own_token_only(spec):
    weight, exact = make(spec, 14, 70)
    for tokens in (3, 33):
        x = randn(tokens, weight.cols)
        clean = weight.linear(x)
        x[0, -1], x[2, 0] = torch.nan, torch.inf
        out = weight.linear(x)
        assert out[0].isnan().all()
        torch.testing.assert_close(out[2], (torch.inf * exact[:, 0]).float(), equal_nan=True)
        others = [1, *range(3, tokens)]
        assert torch.equal(out[others], clean[others])


def test_leading_shapes_and_strided_input():
    weight, exact = make(layout("int4"), 10, 64)
    for x in (randn(64), randn(2, 3, 4, 64), randn(64, 20).T, randn(5, 129)[:, 1::2], randn(1, 64).expand(3, 64)):
        assert_product(weight, exact, x, randn(20)[::2])


@pytest.mark.parametrize("kind", ["int8", "int4", "q4_k"])
@pytest.mark.parametrize(("tokens", "rows", "cols"), [(0, 4, 256), (40, 0, 256), (40, 4, 0), (1, 4, 0)])
def test_empty_products_are_just_the_bias(kind, tokens, rows, cols):
    weight, bias = bound(layout(kind), random_planes(layout(kind), rows, cols), cols), randn(rows)
    assert torch.equal(weight.linear(randn(2, tokens, cols), bias), bias.expand(2, tokens, rows))


@pytest.mark.parametrize("shape", [(), (2, 20)], ids=str)
def test_gradients_equal_a_dense_layers(shape):
    weight, exact = make(layout("q4_k"), 10, 256)
    inputs = randn(*shape, 256).requires_grad_(), randn(10).requires_grad_()
    dense = torch.nn.functional.linear(inputs[0], exact.float(), inputs[1])
    packed, expected = (torch.autograd.grad(out.square().sum(), inputs) for out in (weight.linear(*inputs), dense))
    for ours, theirs in zip(packed, expected, strict=True):
        assert worst_row_error(ours, theirs.double()) < BOUND


def test_a_bias_alone_gets_its_gradient_and_none_without_grad_mode():
    (weight, _), bias = make(layout("int8"), 4, 8), torch.nn.Parameter(torch.zeros(4))
    weight.linear(randn(3, 8), bias).sum().backward()
    assert bias.grad.tolist() == [3] * 4
    with torch.no_grad():
        assert not weight.linear(randn(3, 8).requires_grad_(), bias).requires_grad


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_a_trace_is_refused_rather_than_frozen():
    weight, _ = make(layout("q4_0"), 4, 32)
    with pytest.raises(QbenchError, match="as constants"):
        torch.jit.trace(lambda x: weight.linear(x), randn(3, 32))


def test_torch_compile_gives_the_eager_result():
    weight, _ = make(layout("q4_0"), 4, 32)

    def model(ids):
        return weight.linear(weight.decode_rows(ids) * 2) + weight.decode()[:, 0]

    compiled = torch.compile(model, backend="eager")
    for ids in (torch.tensor([0, 3]), torch.tensor([2, 1, 1])):
        assert torch.equal(compiled(ids), model(ids))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_forward_mode_derivatives_are_not_dropped():
    (weight, exact), tangent = make(layout("int8"), 4, 8), randn(3, 8, seed=1)
    with torch.autograd.forward_ad.dual_level():
        out = weight.linear(torch.autograd.forward_ad.make_dual(randn(3, 8), tangent))
        derivative = torch.autograd.forward_ad.unpack_dual(out).tangent
    assert worst_row_error(derivative, tangent.double() @ exact.T) < BOUND


@pytest.mark.parametrize(
    ("x", "bias", "message"),
    [
        (torch.zeros(2, 9), None, "takes 8 features"),
        (torch.zeros(()), None, "takes 8 features"),
        (torch.zeros(8), torch.zeros(5), r"bias's shape is \[5\]"),
        (torch.zeros(8, dtype=torch.int64), None, "input is torch.int64"),
        (torch.zeros(8, device="meta"), None, "input is on meta"),
        (torch.zeros(8), torch.zeros(4, device="meta"), "bias is on meta"),
    ],
)
def test_bad_input_is_refused(x, bias, message):
    with pytest.raises(QbenchError, match=message):
        make(layout("int8"), 4, 8)[0].linear(x, bias)


def test_the_path_is_named(backend):
    weight, _ = make(layout("int8"), 4, 8)
    expected = "torch reference" if backend == "reference" else f"fused {backend}"
    assert weight.path() == weight.path(torch.bfloat16) == expected
    assert weight.path(torch.float64) == "torch reference"


def test_another_device_runs_the_references():
    planes = {name: torch.from_numpy(plane).to("meta") for name, plane in random_bytes(layout("int4"), 4, 64).items()}
    weight = BoundWeight(layout("int4"), planes, 64)
    out = weight.linear(torch.zeros(3, 64, device="meta"))
    assert (weight.path(), out.device.type, out.shape) == ("torch reference", "meta", (3, 4))


def test_a_weight_survives_copying_and_the_moving_of_its_bytes():
    (weight, exact), x = make(layout("int8"), 4, 64), randn(2, 64)
    weight.linear(x)
    for twin in (copy.deepcopy(weight), pickle.loads(pickle.dumps(weight))):
        assert_product(twin, exact, x)
        twin.planes["data"].share_memory_().zero_()
        assert not twin.linear(x).any()
    assert_product(weight, exact, x)
