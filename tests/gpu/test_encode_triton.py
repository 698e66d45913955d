"""The Triton encoders give the bytes of the torch references, which other tests hold to each format's source."""

import math

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from gpu_device import ON_GPU, needs_gpu
from qbench_kernels.gpu import trust
from qbench_kernels.layouts import GGML_BLOCKS, KINDS, layout
from qbench_kernels.reference import encode as reference
from qbench_kernels.reference import w8a8
from qbench_kernels.rounding import MX4_RULES, OCP_RULES, Rounding, resolve

triton = pytest.importorskip("triton", reason="Triton is built for Linux only")
tl = pytest.importorskip("triton.language")
encoder = pytest.importorskip("qbench_kernels.gpu.encoding.encode")
whole_log2 = pytest.importorskip("qbench_kernels.gpu.encoding.encode_groups").whole_log2

pytestmark = [
    pytest.mark.filterwarnings("ignore::RuntimeWarning:triton"),  # The interpreter's numpy, on NaN and Inf.
    pytest.mark.filterwarnings("error::qbench_kernels.gpu.trust.KernelWarning"),
]
TRITON_KINDS = [kind for kind in KINDS if kind not in GGML_BLOCKS]
ONE_OF_EACH_KERNEL = ["int8", "fp8_tensor", "fp8_block", "int4", "mxfp6", "nvfp4", "mx4"]
LARGEST = torch.finfo(torch.float32).max


def awkward(rows, cols, seed=0):
    """Heavy tails, ties, zeros, constants and tiny rows."""
    rng = np.random.default_rng(seed)
    values = torch.tensor(rng.standard_t(3, (rows, cols)).clip(-500, 500), dtype=torch.float32)
    values[0::2] = values[0::2].bfloat16().float()
    values[1:2] = (4 * values[1:2]).round() / 4
    values[2:3] *= 0
    values[3:4] = -24.0
    values[4:5] *= 1e-8
    values[5:6] *= 1e-20
    values[6:7] *= 1e-40
    return values


def assert_same_bytes(device, stored, weight, rounding=None):
    """Also the same verdict on whether the bytes are usable, which is returned."""
    expected, usable = reference.encode(stored, weight.float(), None, rounding)
    found, finite = encoder.launch(stored, weight.to(device), resolve(stored, rounding))
    assert bool(finite) == usable
    assert found.keys() == expected.keys()
    for name, plane in expected.items() if usable else ():
        assert found[name].shape == plane.shape
        wrong = (found[name].cpu() != plane).nonzero()
        first = tuple(wrong[0].tolist()) if len(wrong) else None
        assert not first, f"{name}: {len(wrong)} differ; {first} is {found[name][first]}, not {plane[first]}"
    return usable


@pytest.mark.parametrize("kind", TRITON_KINDS)
def test_every_kind_on_both_sides_of_a_tiles_edges(device, kind):
    side = 128 if "block" in kind else 8
    for rows, cols in ((side, 512), (side + 1, 544), (side - 1, 480), (1, 32)):
        assert assert_same_bytes(device, layout(kind), awkward(rows, cols))


@pytest.mark.parametrize("kind", ONE_OF_EACH_KERNEL)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_narrow_weights_are_read_directly_and_pass_the_check_on_first_use(device, kind, dtype):
    weight = awkward(9, 544).to(dtype)
    assert assert_same_bytes(device, layout(kind), weight)
    state = torch.get_rng_state()
    assert encoder.encode(layout(kind), weight.to(device))[1]
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("kind", "cols"),
    [("int8", 1), ("int8", 257), ("fp8", 2049), ("int8", 8208), ("fp8_tensor", 4097), ("fp8_block", 129), ("mx4", 33)],
)
def test_odd_and_long_rows(device, kind, cols):
    weight = awkward(9, cols)
    weight[0, -1] = 900
    assert assert_same_bytes(device, layout(kind), weight)


@pytest.mark.parametrize("kind", ["int4", "mx4"])
@pytest.mark.parametrize("group", [2, 6, 128, 600])
def test_any_even_group(device, kind, group):
    weight = awkward(9, 3 * group + (kind == "mx4") if group != 2 else 514)
    weight[0, group - 1], weight[7, group - 1] = 900, -900
    assert assert_same_bytes(device, layout(kind, group), weight)


def peaks_around_each_step():
    """Groups of 32, whose peaks lie around each significand at which some rule steps up, at every exponent."""
    steps = np.float32([1, math.sqrt(2), 1.5, 1.75, 1.875, 1.9375]).view(np.int32) & 0x7FFFFF
    near = np.arange(-100, 101) if ON_GPU else np.array([-45, -44, -22, -5, -1, 0, 1, 2, 11, 44, 45])
    exponents = np.arange(254) if ON_GPU else np.r_[0:4, 9, 63, 64, 110:145:2, 127, 129, 191, 253]
    bits = ((exponents[:, None, None] << 23) + steps[:, None] + near).clip(0).astype(np.int32).ravel()
    peaks = torch.from_numpy(np.resize(bits, -(-len(bits) // 16) * 16).view(np.float32))
    return (peaks[:, None] * torch.linspace(-1, 0.9, 32)).view(-1, 512)


@pytest.mark.parametrize(
    ("kind", "rule"),
    [
        *(("mx4", rule) for rule in MX4_RULES),
        *(("mxfp4", rule) for rule in OCP_RULES),
        *(("mx4_e3m0", rule) for rule in ("even", "stochastic")),
        *(("mxfp8", rule) for rule in ("even", "rceil")),
    ],
)
def test_each_scale_rule_where_it_steps_up(device, kind, rule):
    assert assert_same_bytes(device, layout(kind), peaks_around_each_step(), Rounding(rule, seed=2**63 + 5))


@triton.jit
def take_logarithms(bits, RULE: tl.constexpr):
    place = tl.program_id(0) * 4096 + tl.arange(0, 4096)
    tl.store(bits + place, whole_log2(tl.load(bits + place), RULE))


@pytest.mark.parametrize("rule", ["floor", "nearest", "ceil"])
def test_the_tangent_rounds_as_a_float32_logarithm_does_at_every_exponent(device, rule):
    near = np.arange(-160, 160)
    significands = np.r_[near % (1 << 23), 0x3504F3 + near, np.linspace(0, 0x7FFFFF, 384, dtype=np.int64)]
    bits = ((np.arange(-1, 255).clip(1)[:, None] << 23) + significands).astype(np.int32).ravel()
    logs = np.log2(bits.view(np.float32).astype(np.float64)).astype(np.float32)
    expected = np.ceil(logs) if rule == "ceil" else np.floor(logs + np.float32(0.5 * (rule == "nearest")))
    found = torch.tensor(bits, device=device)
    take_logarithms[(len(bits) // 4096,)](found, rule, enable_fp_fusion=False)
    np.testing.assert_array_equal(found.cpu().numpy(), expected)


@pytest.mark.parametrize(("kind", "group"), [("mx4", 32), ("mx4_e3m0", 32), ("mx4", 260)])
def test_stochastic_casting_draws_the_references_noise(device, kind, group):
    for seed, first_row in ((0, 0), (2**64 - 1, 2**32 - 3)):
        rounding = Rounding("stochastic", stochastic_casting=True, seed=seed, first_row=first_row)
        assert assert_same_bytes(device, layout(kind, group), awkward(9, 544), rounding)


@pytest.mark.parametrize(("kind", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_fp8_is_torchs_cast_at_every_tie_and_next_to_it(device, kind, dtype):
    levels = torch.arange(128, dtype=torch.uint8).view(dtype).float()
    levels = levels[levels.isfinite()]
    ties = (levels[1:] + levels[:-1]) / 2
    sizes = torch.cat([levels, ties, ties.nextafter(levels[1:]), ties.nextafter(levels[:-1])])
    weight = torch.nn.functional.pad(torch.stack([sizes, -sizes]), (0, 512 - len(sizes)))
    planes, _ = encoder.encode(layout(kind), weight.to(device))
    assert torch.equal(planes["data"].cpu(), weight.to(dtype).view(torch.uint8))


@pytest.mark.parametrize(("kind", "expected"), [("mxfp4", [0, 1, 2, 4]), ("mx4", [0.5, 1, 3, 6])])
def test_mx_ties(device, kind, expected):
    weight = torch.tensor([[0.25, 0.75, 2.5, 5] * 8])
    first, second = encoder.encode(layout(kind), weight.to(device))[0]["data"][0, :2].tolist()
    levels = [0, 0.5, 1, 1.5, 2, 3, 4, 6]
    assert [levels[code] for code in (first & 15, first >> 4, second & 15, second >> 4)] == expected


@pytest.mark.parametrize("kind", ONE_OF_EACH_KERNEL)
def test_one_value_that_is_not_finite_is_reported(device, kind):
    for place, bits in (((0, 0), 0x7F800000), ((8, 31), -0x800000), ((3, 7), 0x7FFFFFFF), ((2, 30), -1)):
        weight = awkward(9, 32)
        weight.view(torch.int32)[place] = bits
        assert not encoder.encode(layout(kind), weight.to(device))[1], hex(bits)


@pytest.mark.parametrize(
    ("kind", "rule"), [*((kind, None) for kind in ONE_OF_EACH_KERNEL), ("mxfp4", "ceil"), ("mx4_e3m0", None)]
)
def test_the_verdict_on_huge_and_tiny_weights_is_the_references(device, kind, rule):
    for peak in (0.0, 1e-44, 1e-36, 982_000.0, 983_000.0, 0.6 * LARGEST, 0.8 * LARGEST, LARGEST):
        assert_same_bytes(device, layout(kind), torch.linspace(0, 1, 32)[None] * peak, rule)


@pytest.mark.parametrize("kind", ONE_OF_EACH_KERNEL)
@settings(max_examples=40 if ON_GPU else 6, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(rows=st.integers(1, 12), blocks=st.integers(1, 20), power=st.integers(-150, 110), seed=st.integers(0, 99))
def test_any_shape_and_magnitude(device, kind, rows, blocks, power, seed):
    assert_same_bytes(device, layout(kind), (awkward(rows, 32 * blocks, seed).double() * 2.0**power).float())


@pytest.mark.parametrize("kind", ONE_OF_EACH_KERNEL)
@pytest.mark.parametrize("form", ["contiguous", "transposed float64"])
def test_a_stack_is_its_matrices_in_turn_however_it_is_read(device, kind, form, monkeypatch):
    monkeypatch.setattr(encoder, "CHUNK_WEIGHTS", 1)
    out, stored = 144 if kind == "fp8_block" else 32, layout(kind)
    stack = torch.stack([awkward(out, 32), 3 * awkward(out, 32, seed=1).flip(0)])
    rule = {"scale": "stochastic", "stochastic_casting": True} if kind == "mx4" else {}
    parts = [reference.encode(stored, stack[n], None, Rounding(**rule, first_row=n * out))[0] for n in range(2)]
    weight = stack.to(device) if form == "contiguous" else stack.to(device).mT.contiguous().double().mT
    planes, finite = encoder.encode(stored, weight[None], None, Rounding(**rule))
    assert finite
    for name, plane in planes.items():
        assert torch.equal(plane.cpu(), torch.cat([part[name] for part in parts])), name


@pytest.mark.parametrize("kind", ["int8", "fp8"])
def test_tokens_are_encoded_as_rows_and_one_that_is_not_finite_gets_the_scale_nan(device, kind):
    x = awkward(10, 272).bfloat16()
    x[8, 3], x[9, 271] = torch.nan, -torch.inf
    codes, scales = encoder.encode_bytes.encode_tokens(x.to(device), kind)
    expected_codes, expected_scales = w8a8.encode_tokens(x, kind)
    assert torch.equal(codes.cpu(), expected_codes)
    assert torch.equal(scales[:8].cpu(), expected_scales[:8])
    assert scales[8:].isnan().all()


def test_a_kernel_that_is_wrong_is_not_used(device, monkeypatch):
    monkeypatch.setattr(trust, "_verdicts", {})
    monkeypatch.setattr(encoder.encode_bytes, "_INT8", (0, 7, 126.0))
    with pytest.warns(trust.KernelWarning, match="encoding torch.float32 as int8"):
        assert encoder.encode(layout("int8"), awkward(2, 32).to(device)) is None


@needs_gpu
@pytest.mark.parametrize("kind", ONE_OF_EACH_KERNEL)
def test_a_weight_of_over_2_to_the_31_values(device, kind):
    last = awkward(128, 16384).bfloat16()
    weight = torch.empty((1 << 17) + 128, 16384, dtype=torch.bfloat16, device=device).fill_(2.0**-4)
    weight[-128:] = last
    planes, finite = encoder.encode(layout(kind), weight)
    assert finite
    for name, plane in reference.encode(layout(kind), last.float())[0].items():
        assert torch.equal(planes[name].flatten()[-plane.numel() :].cpu(), plane.flatten()), name


def test_fp8_saturates(device):
    # 600 / 448 rounds to 1 of the least float32, so these reach the cast at scale 1 and beyond 448.
    weight = (torch.tensor([[448.0, 464, 470, -600] * 8]).double() * 2.0**-149).float()
    planes, _ = encoder.encode(layout("fp8"), weight.to(device))
    assert planes["data"].tolist() == [[0x7E, 0x7E, 0x7E, 0xFE] * 8]
