"""W8A8 against float64 arithmetic on activations that are rounded here, from the formats' definitions."""

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpu_device import ON_GPU, needs_gpu
from qbench_kernels.gpu import trust
from qbench_quantizers.packed import PackedTensor, encode, linear

w8a8 = pytest.importorskip("qbench_kernels.gpu.products.w8a8", reason="Triton is built for Linux only")

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),  # The interpreter's numpy, on masked values.
    pytest.mark.filterwarnings("error::qbench_kernels.gpu.trust.KernelWarning"),
]
both_kinds = pytest.mark.parametrize("kind", ["int8", "fp8"])
TILES = [tile for tiles in w8a8.TILES.values() for tile in tiles]
# FP8 tensor cores keep about 14 bits within one step of 128 columns.
TOLERANCE = {"int8": 3e-7, "fp8": 5e-4 if ON_GPU else 2e-6}


@pytest.fixture(autouse=True)
def untuned(request, monkeypatch, tmp_path):
    """Tuning compiles every variant, which takes seconds."""
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path))
    if "tuned" not in request.node.name:
        monkeypatch.setattr(w8a8.tuning, "best", lambda key, device, candidates: next(iter(candidates)))


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def packed_on(device, weight, kind):
    return encode(weight.numpy(), kind).to(device)


def exact(x, packed, bias=None):
    x, kind = x.cpu().float(), packed.format.name
    top = np.float32(127 if kind == "int8" else 448)
    scales = torch.from_numpy(x.abs().amax(-1, keepdim=True).numpy() / top)
    units = (x / scales).nan_to_num(0.0).clamp(-top, top)
    codes = units.round() if kind == "int8" else units.to(torch.float8_e4m3fn)
    stored = packed.planes["data"].cpu().view(torch.int8 if kind == "int8" else torch.float8_e4m3fn)
    weights = stored.double() * packed.planes["scales"].cpu().clone().view(torch.float32).double()
    return (codes.double() * scales.double()) @ weights.T + (0 if bias is None else bias.cpu().double())


def worst_error(found, expected):
    assert found.shape == expected.shape
    return ((found.cpu().double() - expected).norm(dim=-1) / expected.norm(dim=-1)).max()


def assert_close(found, expected, kind):
    rounding = 0 if found.dtype == torch.float32 else torch.finfo(found.dtype).eps / 2
    assert worst_error(found, expected) <= TOLERANCE[kind] + rounding


def run(variant, x, packed, bias):
    return variant(w8a8.prepare(x, packed.format.name, packed.planes["data"], packed.planes["scales"], bias))


@both_kinds
@pytest.mark.parametrize("tile", TILES, ids=lambda tile: "x".join(map(str, tile)))
def test_every_tile_is_right_on_both_sides_of_its_edges(device, kind, tile):
    for more_tokens, more in ((0, 0), (1, 16), (-1, -16)):
        cols = (tile.stages + 1 if ON_GPU else 1) * tile.cols + more
        packed = packed_on(device, random(tile.rows + more, cols), kind)
        x, bias = random(tile.tokens + more_tokens, cols, seed=1).to(device), random(tile.rows + more).to(device)
        try:
            found = run(tile, x, packed, bias)
        except w8a8.tuning.OutOfResources:
            assert tile not in [tiles[0] for tiles in w8a8.TILES.values()]
            pytest.skip("this GPU has too little shared memory for the tile")
        assert_close(found, exact(x, packed, bias), kind)
        if kind == "int8":
            on_cpu = [packed.planes[name].cpu() for name in ("data", "scales")]
            assert torch.equal(found.cpu(), w8a8.reference.linear(x.cpu(), kind, *on_cpu, bias.cpu()))


@both_kinds
@pytest.mark.parametrize(("tokens", "rows", "cols"), [(1, 1, 1), (15, 65, 257), (17, 63, 129), (129, 130, 33)])
def test_any_shape(device, kind, tokens, rows, cols):
    packed, x, bias = packed_on(device, random(rows, cols), kind), random(tokens, cols, seed=1), random(rows, seed=2)
    assert_close(linear(x.to(device), packed, bias.to(device), activations=kind), exact(x, packed, bias), kind)


@both_kinds
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_narrow_result_is_the_float32_one_rounded_once(device, kind, dtype):
    packed = packed_on(device, random(80, 272), kind)
    x, bias = random(2, 3, 272, seed=1).to(device, dtype), random(80).to(device, dtype)
    wide = linear(x.float(), packed, bias.float(), activations=kind)
    assert_close(wide, exact(x, packed, bias), kind)
    assert torch.equal(linear(x, packed, bias, activations=kind), wide.to(dtype))


def test_half_precision_is_summed_wide_and_narrowed_last(device):
    packed, x = packed_on(device, torch.full((16, 256), 0.01), "int8"), torch.full((1, 256), 4.0).half()
    found = linear(x.to(device), packed, torch.zeros(16).half().to(device), activations="int8")
    assert found.unique().tolist() == [np.float16(10.24)]


def test_a_row_too_wide_for_an_int32_sum(device):
    cols = 140_000
    planes = {"data": torch.full((2, cols), 128, dtype=torch.uint8), "scales": torch.ones(2, 1).view(torch.uint8)}
    packed = PackedTensor("int8", (2, cols), planes).to(device)
    found = linear(torch.full((1, cols), 127.0, device=device), packed, activations="int8")
    assert found.unique().tolist() == [np.float32(-128 * 127 * cols)]


def test_a_long_fp8_sum_of_one_sign_keeps_its_small_terms(device):
    cols = 65536 if ON_GPU else 4096
    packed, x = packed_on(device, random(64, cols).abs(), "fp8"), random(16, cols, seed=1).abs().to(device)
    variants = [w8a8.TILES[16][0], w8a8.TILES[None][0]]
    if w8a8.code_dtype("fp8", device) != torch.uint8:
        variants.append(w8a8.scaled_mm)
    expected = exact(x, packed)
    errors = {v: float((run(v, x, packed, None).cpu() / expected - 1).abs().max()) for v in variants}
    # Tensor cores truncate, so terms of one sign are their worst case. One running sum would lose several percent.
    assert max(errors.values()) < (2e-3 if ON_GPU else 2e-6), errors


def test_without_fp8_tensor_cores_every_code_is_widened_exactly(device, monkeypatch):
    monkeypatch.setattr(w8a8, "code_dtype", lambda kind, device: torch.uint8)
    data = torch.zeros(256, 16, dtype=torch.uint8)
    data[:, 3] = torch.arange(256)
    packed = PackedTensor("fp8", (256, 16), {"data": data, "scales": torch.ones(256, 1).view(torch.uint8)})
    found = run(TILES[0], torch.full((1, 16), 448.0, device=device), packed.to(device), None)
    expected = 448 * data[:, 3].view(torch.float8_e4m3fn).float()
    torch.testing.assert_close(found.cpu()[0], expected, rtol=0, atol=0, equal_nan=True)


@both_kinds
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_token_that_is_not_finite_spoils_only_its_own_row(device, kind, dtype):
    packed, bias = packed_on(device, random(80, 272), kind), random(80).to(device, dtype)
    x = random(6, 272, seed=1).to(device, dtype)
    x[4] = 0
    clean = linear(x, packed, bias, activations=kind)
    x[0, 271], x[2, 0], x[5, 100] = torch.nan, torch.inf, -torch.inf
    found = linear(x, packed, bias, activations=kind)
    assert found[[0, 2, 5]].isnan().all()
    assert torch.equal(found[[1, 3, 4]], clean[[1, 3, 4]])
    assert torch.equal(found[4], bias)


@both_kinds
@settings(max_examples=8, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(tokens=st.integers(1, 16), sixteens=st.integers(1, 40), power=st.integers(-80, 80), seed=st.integers(0, 99))
def test_tokens_of_any_size_with_an_outlier_channel(device, kind, tokens, sixteens, power, seed):
    packed = packed_on(device, random(48, 16 * sixteens, seed=seed), kind)
    x = random(tokens, 16 * sixteens, seed=seed + 1) * 2.0**power
    x[:, 5] *= 100
    expected, allowed = exact(x, packed), TOLERANCE[kind]
    if w8a8.code_dtype(kind, torch.device(device)) == torch.float8_e4m3fn:
        # FP8 tensor cores cut every product to the outlier's last bit, in cuBLAS's most exact mode too.
        allowed = max(allowed, 1.05 * worst_error(run(w8a8.scaled_mm, x.to(device), packed, None), expected))
    assert worst_error(linear(x.to(device), packed, activations=kind), expected) <= allowed


def test_strided_and_misaligned_operands(device):
    packed = packed_on(device, random(80, 272), "int8")
    joined = torch.cat([packed.planes["data"][:, :1], packed.planes["data"], packed.planes["scales"]], 1)
    strided = PackedTensor("int8", packed.shape, {"data": joined[:, 1:273], "scales": joined[:, 273:]})
    x, bias = random(272, 5, seed=1).to(device).T, random(160).to(device)[::2]
    assert_close(linear(x, strided, bias, activations="int8"), exact(x, packed, bias), "int8")


def test_a_kernel_that_is_wrong_gives_way_to_the_reference_and_the_path_says_so(device, monkeypatch):
    packed, x = packed_on(device, random(80, 272), "int8"), random(3, 272, seed=1).to(device)
    monkeypatch.setattr(trust, "_verdicts", {})
    monkeypatch.setattr(w8a8.Tile, "__call__", lambda tile, operands: operands.result().zero_())
    state = torch.get_rng_state()
    with pytest.warns(trust.KernelWarning, match="w8a8 int8"):
        found = linear(x, packed, activations="int8")
    assert_close(found, exact(x, packed), "int8")
    assert packed.kernel_path(activations="int8") == "w8a8 torch reference"
    assert torch.equal(torch.get_rng_state(), state)


@both_kinds
def test_the_path_names_the_tensor_cores(device, kind):
    native = kind == "int8" or (ON_GPU and torch.cuda.get_device_capability() >= (8, 9))
    path = packed_on(device, random(2, 2), kind).kernel_path(activations=kind)
    assert path == f"w8a8 on {kind if native else 'float16'} tensor cores"


@both_kinds
def test_the_variants_that_use_torchs_matmuls(device, kind, monkeypatch):
    if not ON_GPU:
        monkeypatch.setattr(w8a8, "code_dtype", lambda kind, device: w8a8.reference.CODE_DTYPES[kind])
    elif w8a8.code_dtype(kind, device) == torch.uint8:
        pytest.skip("this GPU has no FP8 tensor cores")
    packed, x, bias = packed_on(device, random(2064, 48), kind), random(17, 48, seed=1), random(2064)
    found = run(w8a8.int_mm if kind == "int8" else w8a8.scaled_mm, x.to(device), packed, bias.to(device))
    assert_close(found, exact(x, packed, bias), kind)


@needs_gpu
@both_kinds
def test_a_tuned_call_is_right_the_first_time_and_in_a_cuda_graph(device, kind):
    packed, bias = packed_on(device, random(512, 1024), kind), random(512).to(device)
    x = random(200, 1024, seed=1).to(device)
    assert_close(linear(x, packed, bias, activations=kind), exact(x, packed, bias), kind)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = linear(x, packed, bias, activations=kind)
    x.copy_(random(200, 1024, seed=2))
    graph.replay()
    assert_close(found, exact(x, packed, bias), kind)


@needs_gpu
def test_a_weight_of_over_2_to_the_31_values(device):
    last, x = packed_on(device, random(64, 16384), "int8"), random(3, 16384, seed=1).to(device)
    rows = (1 << 17) + 64
    planes = {name: plane.new_zeros(rows, plane.shape[1]) for name, plane in last.planes.items()}
    for name, plane in planes.items():
        plane[-64:] = last.planes[name]
    found = linear(x, PackedTensor("int8", (rows, 16384), planes), activations="int8")
    assert_close(found[:, -64:], exact(x, last), "int8")
    assert not found[:, :-64].any()
