"""The CUDA kernel for 1 to 32 tokens, against float64 products with independently decoded weights.

Without a GPU its source runs on the host. On Hopper, the code for Ampere runs too.
"""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from few_tokens_host import HostProgram
from gpu_device import ON_GPU, needs_gpu
from gpu_weights import expected, on_device
from packed_planes import layout_id, random_planes, worst_row_error
from qbench_kernels.layouts import layout

pytest.importorskip("triton", reason="Triton is built for Linux only")

from qbench_kernels.gpu import trust
from qbench_kernels.gpu.decoding.operands import Operands
from qbench_kernels.gpu.launch import Hardware, hardware
from qbench_kernels.gpu.products import few_tokens

BF16, F16 = torch.bfloat16, torch.float16
# With few multiprocessors, a small weight gives each program several tiles.
HOPPER, AMPERE = Hardware(9, 4, 227 * 1024), Hardware(8, 3, 99 * 1024)
each_layout = pytest.mark.parametrize("spec", few_tokens.LAYOUTS, ids=layout_id)


def tokens(count, cols, dtype):
    x = torch.randn(count, cols, generator=torch.Generator().manual_seed(count))
    x[:, 5::199] *= 50
    return x.to(dtype)


@pytest.fixture
def multiply(device, monkeypatch):
    def multiply(spec, planes, x, bias=None, gpu=HOPPER, times=None):
        if ON_GPU and gpu.major > hardware(device).major:
            pytest.skip("needs Hopper")
        weight = Operands(spec, on_device(spec, planes, x.shape[1], device).planes, x.shape[1])
        found = few_tokens.plan(weight, len(x), x.dtype, gpu)
        monkeypatch.setattr(few_tokens, "hardware", lambda device: gpu)
        if not ON_GPU:
            monkeypatch.setattr(few_tokens, "_program", lambda *_: HostProgram(found.macros(x.dtype), weight.planes))
            monkeypatch.setattr(few_tokens, "stream_of", lambda device: lambda: 0)
        product = few_tokens.few_tokens(weight, x.shape, found=found, dtype=x.dtype)
        if times:
            x = x.to(device)
            return torch.stack([product(x, None) for _ in range(times)]).cpu()
        return product(x.to(device), None if bias is None else bias.to(device)).cpu()

    return multiply


def assert_only_the_result_is_rounded(found, x, dense, bias=None):
    exact = x.double() @ dense.double().T + (0 if bias is None else bias.double())
    assert (found.dtype, found.shape) == (x.dtype, exact.shape)
    assert worst_row_error(found, exact) < 0.4 * torch.finfo(x.dtype).eps


# Odd numbers of blocks leave a warp or a part short, and start rows between multiples of 16 bytes.
CASES = [(HOPPER, BF16, 3, 112, 17), (AMPERE, F16, 17, 64, 9), (HOPPER, F16, 1, 80, 3)]
if ON_GPU:
    CASES += [
        (HOPPER, F16, 9, 400, 16),
        (HOPPER, BF16, 32, 400, 56),
        (AMPERE, BF16, 1, 400, 43),
        (HOPPER, BF16, 1, 400, 43),
    ]


@each_layout
@pytest.mark.parametrize(("gpu", "dtype", "count", "rows", "blocks"), CASES, ids=lambda one: str(one)[:16])
def test_every_layout(multiply, spec, gpu, dtype, count, rows, blocks):
    cols = 256 * blocks
    planes, x = random_planes(spec, rows, cols, matrices=2), tokens(count, cols, dtype)
    bias = tokens(1, rows, dtype)[0]
    assert_only_the_result_is_rounded(multiply(spec, planes, x, bias, gpu), x, expected(spec, planes, cols), bias)


def test_repeated_products_read_early_and_stay_inside_the_next_weight(multiply):
    spec, repeated = layout("q6_k"), few_tokens.RepeatedProducts()
    planes, x = random_planes(spec, 144, 256), tokens(1, 256, BF16)
    with repeated.running():
        for found in multiply(spec, planes, x, times=3):
            assert_only_the_result_is_rounded(found, x, expected(spec, planes, 256))


@pytest.mark.parametrize(("dtype", "power"), [(BF16, -30), (BF16, 45), (F16, 8), (F16, -6)])
def test_inputs_far_from_one(multiply, dtype, power):
    """All of one sign, so that a group's sum exceeds float16."""
    spec = layout("q4_k")
    planes, x = random_planes(spec, 16, 256), ((tokens(2, 256, dtype).abs().clamp(max=4) + 8) * 2.0**power)
    planes["data"][:, :4] = np.full(2, 1e-4, np.float16).view(np.uint8)
    assert_only_the_result_is_rounded(multiply(spec, planes, x), x, expected(spec, planes, 256))


@pytest.mark.parametrize("poison", [torch.nan, torch.inf])
def test_a_token_that_is_not_finite_spoils_only_its_own_results(multiply, poison):
    spec = layout("q4_k")
    planes, x = random_planes(spec, 16, 256), tokens(3, 256, BF16)
    x[2, 255] = poison
    found = multiply(spec, planes, x)
    assert_only_the_result_is_rounded(found[:2], x[:2], expected(spec, planes, 256))
    assert not found[2].isfinite().any()


@pytest.mark.parametrize("gpu", [HOPPER, AMPERE], ids=["hopper", "ampere"])
def test_every_fp8_code_is_exact(multiply, gpu):
    data, x = np.zeros((256, 256), np.uint8), torch.ones(1, 256, dtype=BF16)
    np.fill_diagonal(data, np.arange(256))
    found = multiply(layout("fp8"), {"data": data, "scales": np.ones((256, 1), np.float32).view(np.uint8)}, x, gpu=gpu)
    exact = torch.arange(256, dtype=torch.uint8).view(torch.float8_e4m3fn).to(BF16)
    torch.testing.assert_close(found[0], exact, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(
    st.sampled_from(few_tokens.LAYOUTS),
    st.integers(1, 128),
    st.sampled_from([1, 8, 16, 32]),
    st.integers(1, 20000),
    st.sampled_from([Hardware(9, 132, 227 * 1024), Hardware(8, 108, 163 * 1024), Hardware(12, 36, 99 * 1024)]),
)
def test_any_launch_covers_the_weight_and_fits_the_gpu(spec, blocks, count, tiles, gpu):
    found = few_tokens._plan(spec, blocks, count, gpu)
    if found is None:
        assert blocks > 32
        return
    sizes = few_tokens.launch_sizes(found, 16 * tiles, gpu, lambda sizes: gpu.processors // 9)
    assert (found.parts - 1) * found.warps * found.each < blocks <= found.parts * found.warps * found.each
    assert sizes.programs % found.parts == 0
    assert 0 < sizes.programs // found.parts <= tiles
    assert sizes.shared_bytes <= gpu.shared_bytes


@pytest.mark.parametrize(
    ("spec", "rows", "cols", "count", "dtype", "offset"),
    [
        (layout("q5_k"), 16, 256, 1, BF16, 0),
        (layout("int4", 128), 16, 256, 1, BF16, 0),
        (layout("int8"), 17, 256, 1, BF16, 0),
        (layout("int8"), 16, 288, 1, BF16, 0),
        (layout("int8"), 16, 256, 64, BF16, 0),
        (layout("int8"), 16, 256, 1, torch.float32, 0),
        (layout("int8"), 16, 256, 1, BF16, 8),
    ],
)
def test_what_it_would_misread_is_left_to_triton(device, spec, rows, cols, count, dtype, offset):
    weight = on_device(spec, random_planes(spec, rows, cols), cols, device, offset)
    assert few_tokens.plan(Operands(spec, weight.planes, cols), count, dtype, HOPPER) is None


@needs_gpu
def test_it_serves_linear_from_any_thread_and_repeats_its_bits(device):
    from concurrent.futures import ThreadPoolExecutor

    spec = layout("q6_k")
    planes, x = random_planes(spec, 4096, 14336), tokens(16, 14336, BF16).to(device)
    weight = on_device(spec, planes, 14336, device)
    first = weight.linear(x)
    assert_only_the_result_is_rounded(first.cpu(), x.cpu(), expected(spec, planes, 14336))
    assert weight.path() == "cuda" or hardware(device).major != 9
    assert all(torch.equal(first, again) for again in [weight.linear(x) for _ in range(500)])
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(first, pool.submit(weight.linear, x).result())


@needs_gpu
def test_a_product_sees_what_the_kernel_before_it_wrote(device):
    """It starts before that kernel ends."""
    spec = layout("int8")
    weight, x = on_device(spec, random_planes(spec, 4096, 4096), 4096, device), tokens(1, 4096, BF16).to(device)

    def chain(wait):
        y = x
        for _ in range(8):
            y = weight.linear(weight.linear(y)).sign()
            wait()
            weight.planes["data"].bitwise_not_()
            y = weight.linear(y)
            wait()
        return y

    assert torch.equal(chain(lambda: None), chain(torch.cuda.synchronize))


@needs_gpu
def test_without_nvrtc_triton_serves_and_a_warning_says_so(device, monkeypatch):
    def missing(*_):
        raise OSError("libnvrtc is missing")

    monkeypatch.setattr(trust, "_verdicts", {})
    monkeypatch.setattr(few_tokens, "_program", missing)
    spec = layout("int8")
    planes, x = random_planes(spec, 32, 256), tokens(1, 256, BF16)
    weight = on_device(spec, planes, 256, device)
    with pytest.warns(trust.KernelWarning, match="by cuda fails with OSError: libnvrtc"):
        assert_only_the_result_is_rounded(weight.linear(x.to(device)).cpu(), x, expected(spec, planes, 256))
    assert weight.path() == "triton"
