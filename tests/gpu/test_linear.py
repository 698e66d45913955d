"""The matrix-vector kernel and the matmul, against float64 products with independently decoded weights."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpu_device import ON_GPU, needs_gpu
from gpu_weights import EVERY_LAYOUT, expected, on_device, width
from packed_planes import layout_id, random_planes, worst_row_error
from qbench_kernels import gpu
from qbench_kernels.errors import QbenchError
from qbench_kernels.gpu.decoding.operands import Operands
from qbench_kernels.gpu.products.decode import through_cublas
from qbench_kernels.gpu.products.matmul import matmul
from qbench_kernels.gpu.products.weight import variants
from qbench_kernels.layouts import layout
from qbench_kernels.matmul import BoundWeight

# Relative L2 error of a token's results. Half precision rounds the result, and in the matmul the weights too.
BOUNDS = {torch.float32: 1e-4, torch.float16: 2**-10, torch.bfloat16: 2**-7}


def case(spec, rows, cols, device, **options):
    planes = random_planes(spec, rows, cols)
    dense = expected(spec, planes, cols).double()
    return on_device(spec, planes, cols, device, **options), dense


def tokens(count, cols, dtype=torch.float32):
    """With outlier channels, as real activations have."""
    x = torch.randn(count, cols, generator=torch.Generator().manual_seed(count))
    x[:, 5::199] *= 50
    return x.to(dtype)


def error(found, x, dense, bias=None):
    exact = x.double() @ dense.T + (0 if bias is None else bias.double())
    assert (found.dtype, found.shape) == (x.dtype, exact.shape)
    return worst_row_error(found.cpu(), exact)


@pytest.mark.parametrize(("count", "dtype"), [(1, torch.float32), (17, torch.bfloat16)], ids=["matvec", "matmul"])
@pytest.mark.parametrize("spec", EVERY_LAYOUT, ids=layout_id)
def test_every_layout(device, spec, count, dtype):
    cols, rows = (width(spec, 1056), 9) if count == 1 else (width(spec, 160), 63)
    (weight, dense), x = case(spec, rows, cols, device), tokens(count, cols, dtype)
    product = next(iter(variants(Operands(spec, weight.planes, cols), 1 if count == 1 else 32, dtype).values()))
    found = product(Operands(spec, weight.planes, cols), x.shape)(x.to(device), None)
    assert error(found, x, dense) < BOUNDS[dtype]


@pytest.mark.parametrize("count", [1, 2, 3, 15, 33, 127, 257])
@pytest.mark.parametrize(
    ("kind", "dtype"), [("q4_k", torch.bfloat16), ("mx4", torch.float16), ("q6_k", torch.float32)], ids=str
)
def test_every_variant_at_the_edges_of_its_tiles(device, kind, dtype, count):
    rows, cols = (129, 2304) if ON_GPU else (17 if count < 4 else 129, 256)
    (weight, dense), x = case(layout(kind), rows, cols, device), tokens(count, cols, dtype)
    operands, bias = Operands(weight.layout, weight.planes, cols), torch.randn(rows).to(dtype)
    for name, product in variants(operands, 1 << (count - 1).bit_length(), dtype).items():
        bound = product(operands, x.shape)
        first = bound(x.to(device), bias.to(device))
        assert error(first, x, dense, bias) < BOUNDS[dtype], name
        assert not ON_GPU or torch.equal(first, bound(x.to(device), bias.to(device))), name


@pytest.mark.parametrize("parts", [2, 3, 16])
def test_columns_split_into_parts_add_the_bias_once(device, parts):
    (weight, dense), x, bias = case(layout("int4"), 65, 608, device), tokens(5, 608), torch.randn(65)
    operands, tile = Operands(weight.layout, weight.planes, 608), {"rows": 64, "tokens": 16, "warps": 4, "stages": 2}
    assert error(matmul(operands, x.shape, **tile, parts=parts)(x.to(device), bias.to(device)), x, dense, bias) < 1e-4


@settings(max_examples=6 if ON_GPU else 20, derandomize=True, deadline=None, database=None)
@given(st.integers(1, 70), st.integers(1, 300), st.integers(1, 20), st.sampled_from(["fp8_block", "mx4"]))
def test_any_shape(rows, cols, count, kind):
    pytest.importorskip("triton")
    device = torch.device("cuda" if ON_GPU else "cpu")
    with gpu.interpreting():
        (weight, dense), x = case(layout(kind), rows, cols, device), tokens(count, cols)
        found = weight.linear(x.to(device)).cpu()
    assert ((found - x.double() @ dense.T).abs() <= 1e-5 * (x.double().abs() @ dense.abs().T)).all()


@pytest.mark.parametrize("count", [2, 6])
def test_strided_and_unaligned_inputs_with_leading_axes(device, count):
    weight, dense = case(layout("int4"), 40, 96, device)
    x, bias = tokens(count, 97).to(device)[:, 1:].view(2, -1, 96), torch.randn(80, dtype=torch.float64).to(device)[::2]
    assert error(weight.linear(x, bias), x.cpu(), dense, bias.cpu()) < 1e-4
    assert error(weight.linear(x[0, 0]), x[0, 0].cpu(), dense) < 1e-4
    assert weight.linear(x[:0]).shape == (0, count // 2, 40)
    assert weight.path() == "triton"


@pytest.mark.parametrize("count", [2, 6])
@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_spoils_only_its_own_results(device, count, poison):
    (weight, dense), x = case(layout("int4"), 40, 96, device), tokens(count, 96)
    x[-1, -1] = poison
    found = weight.linear(x.to(device))
    assert error(found[:-1], x[:-1], dense) < 1e-4
    assert not found[-1].isfinite().any()


@pytest.mark.parametrize("count", [1, 16])
def test_sums_are_wide_and_narrowed_last(device, count):
    planes = {
        "data": np.full((16, 256), 127, np.uint8),
        "scales": np.full((16, 1), 0.01 / 127, np.float32).view(np.uint8),
    }
    found = on_device(layout("int8"), planes, 256, device).linear(torch.full((count, 256), 4.0).half().to(device))
    assert (found.cpu() == torch.tensor(10.24).half()).all()


def test_weights_beyond_float16_still_multiply_float16_inputs(device):
    planes = random_planes(layout("mxfp4"), 16, 64)
    planes["scales"][:] = 127 + 17
    x, dense = (tokens(16, 64) * 1e-5).half(), expected(layout("mxfp4"), planes, 64).double()
    assert error(on_device(layout("mxfp4"), planes, 64, device).linear(x.to(device)), x, dense) < BOUNDS[torch.float16]


def test_many_tokens_through_cublas_keep_their_dtype_under_autocast(device):
    (weight, dense), x = case(layout("q4_k"), 40, 256, device), tokens(300, 256, torch.float16).view(2, 150, 256)
    product, bias = through_cublas(Operands(weight.layout, weight.planes, 256), x.shape), torch.randn(40).half()
    with torch.autocast(device.type, torch.bfloat16):
        assert error(product(x.to(device), bias.to(device)), x, dense, bias) < BOUNDS[torch.float16]


def test_a_repeated_call_sees_other_inputs_and_planes_that_have_moved(device):
    weight, dense = case(layout("int8"), 48, 256, device)
    x, wide = tokens(2, 256, torch.bfloat16), tokens(2, 257, torch.bfloat16).to(device)
    for one in (x.to(device), -x.to(device), wide[:, 1:], wide.view(-1)[1:513].view(2, 256), x.half().to(device)):
        assert error(weight.linear(one), one.cpu(), dense) < BOUNDS[one.dtype]
    weight.planes["data"].data = weight.planes["data"].flip(0)
    weight.planes["scales"].data = weight.planes["scales"].flip(0)
    assert error(weight.linear(x.to(device)), x, dense.flip(0)) < BOUNDS[x.dtype]
    with pytest.raises(QbenchError, match="the input is on meta"):
        weight.linear(x.to("meta"))


def test_gradients_flow_through_the_kernels(device):
    weight, dense = case(layout("int4"), 40, 96, device)
    x = tokens(2, 96).to(device).requires_grad_()
    weight.linear(x).sum().backward()
    torch.testing.assert_close(x.grad.cpu(), dense.sum(0).float().expand(2, -1))


@needs_gpu
@pytest.mark.parametrize("count", [1, 16, 300])
def test_a_captured_graph_replays_on_new_inputs_and_no_call_waits(device, count):
    weight, dense = case(layout("q4_k"), 129, 2304, device)
    x, indices = tokens(count, 2304, torch.bfloat16).to(device), torch.tensor([3, 1], device=device)

    def calls():
        return weight.linear(x), weight.decode(torch.float16), weight.decode_rows(indices)

    calls()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        product, decoded, rows = calls()
    x.neg_(), indices.add_(5)
    graph.replay()
    assert error(product, x.cpu(), dense) < BOUNDS[torch.bfloat16]
    assert torch.equal(decoded.cpu(), dense.float().half())
    assert torch.equal(rows.cpu(), dense[[8, 6]].float())


@needs_gpu
@pytest.mark.parametrize("kind", ["int8", "q4_k"])
def test_three_stages_never_overwrite_what_the_tensor_cores_have_yet_to_read(device, kind):
    small, dense = case(layout(kind), 64, 4096, device)
    operands = Operands(small.layout, {name: plane.repeat(64, 1) for name, plane in small.planes.items()}, 4096)
    x, hopper = tokens(128, 4096, torch.bfloat16), torch.cuda.get_device_capability()[0] == 9
    product = matmul(operands, x.shape, rows=64, tokens=128, warps=4, stages=2 + hopper, parts=4, tma=hopper)
    first, *others = (product(x.to(device), None) for _ in range(500))
    assert error(first, x, dense.repeat(64, 1)) < BOUNDS[torch.bfloat16]
    assert all(torch.equal(first, other) for other in others)


@needs_gpu
def test_a_first_call_inside_a_capture_says_what_to_do(device):
    weight, _ = case(layout("int8"), 7, 64, device)
    x = tokens(1, 64).to(device)
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        x + 1
        with pytest.raises(QbenchError, match="once before the capture"):
            weight.linear(x)


@needs_gpu
def test_offsets_beyond_32_bits(device):
    """A weight of over 2^32 bytes, whose last rows are the ones checked."""
    if torch.cuda.mem_get_info()[0] < 16 << 30:
        pytest.skip("needs 16 GB of free GPU memory")
    small, dense = case(layout("int8"), 64, 32768, device)
    planes = {name: plane.repeat(2050, 1) for name, plane in small.planes.items()}
    planes["data"][:-64] = 1
    weight = BoundWeight(small.layout, planes, 32768)
    for count in (1, 16, 33):
        x = tokens(count, 32768, torch.bfloat16)
        assert error(weight.linear(x.to(device))[:, -64:], x, dense) < BOUNDS[torch.bfloat16]
    assert torch.equal(weight.decode(torch.bfloat16)[-64:].cpu(), dense.float().bfloat16())
    assert "torch reference" not in weight.path()


@needs_gpu
def test_float32_stays_within_its_bound_on_long_rows(device):
    weight, dense = case(layout("q2_k"), 256, 28672, device)
    for count in (1, 64):
        x = tokens(count, 28672).abs()
        assert error(weight.linear(x.to(device)), x, dense) < 1e-4


@needs_gpu
def test_decoding_needs_no_memory_beyond_its_output(device):
    small, _ = case(layout("mx4"), 64, 8192, device)
    weight = BoundWeight(small.layout, {"data": small.planes["data"].repeat(128, 1)}, 8192)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    decoded = weight.decode(torch.bfloat16)
    assert torch.cuda.max_memory_allocated() - before < 1.1 * decoded.nbytes
