"""The rounding of `qronos` and `yaqa`, on one weight."""

import pytest
import torch

import qbench
from qbench_kernels import core
from qbench_kernels.ggml.blocks import BLOCK_TYPES
from qbench_kernels.reference import feedback as reference
from qbench_kernels.reference.feedback import Levels
from qbench_quantizers.formats import get_format
from qbench_quantizers.grids import grid_of
from qbench_quantizers.methods.feedback import round_strip
from qbench_quantizers.methods.joined import at_peak
from qbench_quantizers.methods.scale_search import search_for
from qbench_quantizers.planning.methods import Gptq, Yaqa

GROUPED = [*BLOCK_TYPES, "int4", "int3:symmetric=true", "int2:group=32", "mxfp4", "mxfp6", "mx4", "nvfp4"]
UNGROUPED = ["int8", "int4:scale=tensor", "fp8", "fp8:scale=block"]
DAMP = 0.1  # as that of the output side
LEVELS = [Levels(-8, 7), Levels(0, 3), Levels(-6, 6, 0.5, 0.5), Levels(-9, 9, table=torch.linspace(-3, 3, 16) ** 3 / 3)]


def randoms(*shapes, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator) for shape in shapes]


def covariance(width, seed):
    """That of inputs which are correlated, and of different sizes."""
    mixing, sizes = randoms((width, width), width, seed=seed)
    mixing *= (sizes / 2).exp() / torch.arange(1, width + 1)[:, None].sqrt()
    return mixing.T @ mixing


def loss(packed, weight, hessian, curvature=None):
    error = (packed.decode() - weight).double()
    weighed = error if curvature is None else curvature.double() @ error
    return float((weighed * (error @ hessian.double())).sum())


@pytest.mark.parametrize("levels", LEVELS)
@pytest.mark.parametrize(("size", "candidates", "band"), [(32, 70, 5), (19, 1, 13), (1, 17, None), (16, 130, None)])
def test_every_instruction_set_rounds_a_strip_as_the_reference_does(levels, size, candidates, band):
    scales = (13, 1 if candidates > 1 else size, candidates)
    targets, steps, drops, across, pivots, down = randoms(
        (13, size), scales, scales, (size, size), size, (13, band or 1)
    )
    given = levels, targets, steps, drops, across / 8, pivots.exp(), band and down / 8
    expected = reference.round_strip(*given)
    for isa in core.supported_isas():
        with core.use_isa(isa):
            assert all(map(torch.equal, round_strip(*given), expected)), isa


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "mxfp6", "mxfp8:element=e5m2"])
def test_a_small_floats_levels_are_its_own(format):
    grid, x = grid_of(format), randoms(4000)[0].mul(4).sinh()
    levels = search_for(torch.ones(1, 32), get_format(format)).levels
    assert torch.equal(levels.nearest(x), grid.round(x[:, None], grid.storable(torch.ones(len(x), 1)))[:, 0])


def test_two_sided_feedback_is_gptq_on_the_kronecker_product():
    """The reference is optimal brain quantization of all weights as one vector, in float64."""
    [weight], hessian, curvature = randoms((6, 40)), covariance(40, 1), covariance(6, 2)
    # Falling diagonals leave the order as it is.
    sizes = [torch.linspace(1.001, 1, len(one)) / one.diag().sqrt() for one in (hessian, curvature)]
    hessian, curvature = (one * size * size[:, None] for one, size in zip((hessian, curvature), sizes, strict=True))
    codes, _ = grid_of("int8").unpack(Yaqa(damp=DAMP).encode(weight, get_format("int8"), hessian, [curvature]))

    damped = [(one + DAMP * torch.eye(len(one))).double() for one in (hessian, curvature)]
    inverse, left = torch.linalg.inv(torch.kron(*damped)), weight.T.flatten().double()
    steps, expected = (weight.abs().amax(1) / 127).repeat(40), torch.zeros(240)
    for at in range(240):
        expected[at] = (left[at] / steps[at]).round().clamp(-127, 127)
        share = inverse[at] / inverse[at, at]
        left -= (left[at] - expected[at] * steps[at]) * share
        inverse -= torch.outer(inverse[:, at], share)
    assert torch.equal(codes, expected.view(40, 6).T)


@pytest.mark.parametrize("name", GROUPED)
def test_it_keeps_up_with_gptq_where_the_order_counts_and_the_output_side_gains_more(name):
    [weight], hessian, curvature, format = randoms((48, 256)), covariance(256, 1), covariance(48, 2), get_format(name)
    gptq, one_sided = (method.encode(weight, format, hessian) for method in (Gptq(), Yaqa()))
    two_sided = Yaqa().encode(weight, format, hessian, [curvature])
    # Both then fit the scales beforehand, and at two or three bits ggml's own fit is a few percent better.
    assert loss(one_sided, weight, hessian) < (1.08 if name in ("q2_k", "q3_k") else 1.03) * loss(gptq, weight, hessian)
    assert loss(two_sided, weight, hessian, curvature) < 0.9 * loss(one_sided, weight, hessian, curvature)


@pytest.mark.parametrize("name", ["q4_0", "q5_1", "q8_0", "q3_k", "q4_k", "iq4_xs", "int4", "nvfp4"])
def test_scales_that_are_chosen_with_the_feedback_beat_gptqs(name):
    [weight], hessian, format = randoms((48, 256)), covariance(256, 1), get_format(name)
    hessian = hessian / hessian.diag().sqrt() / hessian.diag().sqrt()[:, None]
    gptq, searched = (loss(method.encode(weight, format, hessian), weight, hessian) for method in (Gptq(), Yaqa()))
    assert searched < 0.95 * gptq


def test_a_codebook_takes_feedback_from_the_output_side_too():
    [weight], hessian, curvature = randoms((256, 256)), covariance(256, 1), covariance(256, 2)
    one_sided, two_sided = (Yaqa().encode(weight, get_format("iq3_xxs"), hessian, one) for one in (None, [curvature]))
    assert loss(two_sided, weight, hessian, curvature) < 0.9 * loss(one_sided, weight, hessian, curvature)


@pytest.mark.parametrize("name", [*UNGROUPED, "mx4"])
def test_a_width_and_a_height_that_fit_no_group_or_band(name):
    [weight], hessian, curvature = randoms((131, 150)), covariance(150, 1), covariance(131, 2)
    blocks = [curvature[:70, :70], curvature[70:, 70:]]
    packed = Yaqa().encode(weight, get_format(name), hessian, blocks)
    assert loss(packed, weight, hessian, curvature) < 0.6 * loss(
        qbench.encode(weight, name), weight, hessian, curvature
    )


@pytest.mark.parametrize("name", ["q4_0", "q4_1", "q2_k", "q6_k", "iq4_xs", "int4", "mxfp4", "nvfp4", "fp8"])
def test_zeros_tiny_rows_and_idle_columns_stay_finite(name):
    [weight], hessian = randoms((6, 256)), covariance(256, 1)
    weight *= torch.tensor([0, 1e-8, 1e-20, 1e-40, 1, 1])[:, None]
    weight[5] = 0.5
    hessian[:40], hessian[:, :40] = 0, 0
    for curvature in (None, [torch.zeros(6, 6)]):
        found = Yaqa().encode(weight, get_format(name), hessian, curvature).decode()
        error, zeroed = ((one @ hessian.double() * one).sum(1) for one in ((found - weight).double(), weight.double()))
        assert (error <= 1.5 * zeroed).all()
        assert (found[4, :40] - weight[4, :40]).norm() < 0.6 * weight[4, :40].norm()


def test_without_the_core_the_result_is_as_good():
    [weight], hessian, curvature = randoms((6, 64)), covariance(64, 1), covariance(6, 2)
    compiled = Yaqa().encode(weight, get_format("iq4_nl"), hessian, [curvature])
    with core.use_isa(None):
        assert Yaqa().encode(weight, get_format("iq4_nl"), hessian, [curvature]).to_bytes() == compiled.to_bytes()


def test_joined_weights_keep_one_global_scale_though_a_corrected_one_passes_their_peak():
    [weight], format = randoms((8, 64)), at_peak(get_format("nvfp4"), 2.0)
    scales = [Yaqa().encode(weight * gain, format, covariance(64, 1)).planes["tensor_scale"] for gain in (0.1, 1)]
    assert torch.equal(*scales)
