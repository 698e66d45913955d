"""GPTQ for the IQ1, IQ2 and IQ3 types, judged by the gguf package's decoders and by searching every code."""

import itertools

import gguf
import numpy as np
import pytest
import torch
from torch import nn

import qbench
from packed_planes import assert_same_bits, ggml_type, random_planes
from qbench import QbenchError
from qbench.testing._format_checks import threads
from qbench_kernels import core
from qbench_kernels.ggml import codebooks
from qbench_kernels.ggml.codebook_types import CODEBOOK_TYPES, Signs
from qbench_kernels.layouts import layout
from qbench_kernels.points import round_to_points
from qbench_quantizers.formats import get_format
from qbench_quantizers.methods.codebooks import round_in_waves, round_to_codebook
from qbench_quantizers.methods.gptq import encode_gptq

each_kind = pytest.mark.parametrize("kind", CODEBOOK_TYPES)
needs_core = pytest.mark.skipif(core.compiled() is None, reason="needs the compiled core")


def layer(rows=19, cols=512, seed=0):
    """A weight, and the Hessian of inputs that are correlated and of uneven size."""
    random = torch.Generator().manual_seed(seed)
    shared, mixing, own = (torch.randn(shape, generator=random) for shape in ((1024, 64), (64, cols), (1024, cols)))
    inputs = (shared @ mixing / 4 + own) * torch.randn(cols, generator=random).mul(0.5).exp()
    return 0.02 * torch.randn(rows, cols, generator=random), inputs.T @ inputs / len(inputs)


def gptq(weight, kind, hessian, actorder=True):
    return encode_gptq(weight, get_format(kind), hessian, 0.01, actorder)


def output_error(weight, packed, hessian):
    data = packed.planes["data"].numpy()
    misses = torch.from_numpy(gguf.dequantize(data, ggml_type(packed.format.name))) - weight
    return float((misses @ hessian * misses).sum())


@each_kind
def test_fields_mean_what_gguf_decodes_and_write_the_same_bytes(kind):
    type, data = CODEBOOK_TYPES[kind], random_planes(layout(kind), 7, 512)["data"]
    fields = type.read(data)
    steps = fields.units[:, None] * (2 * fields.scales + 1).astype(np.float32)
    assert_same_bits((steps[..., None] * type.values(fields)).reshape(7, 512), gguf.dequantize(data, ggml_type(kind)))
    assert type.write(fields).tobytes() == data.tobytes()


@each_kind
@pytest.mark.parametrize("actorder", [True, False])
def test_feedback_halves_the_output_error_of_the_imatrix_encoder(kind, actorder):
    weight, hessian = layer()
    plain = qbench.encode(weight, kind, hessian.diagonal())
    assert (
        output_error(weight, gptq(weight, kind, hessian, actorder), hessian) < output_error(weight, plain, hessian) / 2
    )


@each_kind
def test_an_outlier_is_not_clipped(kind):
    weight, hessian = layer(cols=256)
    weight[torch.arange(19), torch.arange(19) * 13] = 15
    plain = qbench.encode(weight, kind, hessian.diagonal())
    assert output_error(weight, gptq(weight, kind, hessian), hessian) < output_error(weight, plain, hessian)


def test_feedback_between_rows_lowers_the_loss_that_weighs_the_outputs_too():
    (weight, hessian), format = layer(rows=300, cols=256), get_format("iq3_xxs")
    curvatures = [layer(cols=size, seed=size)[1] for size in (128, 128, 44)]

    def factors(matrix):  # matrix = Fᵀ diag(pivots) F
        upper = torch.linalg.cholesky(matrix.flip(0, 1)).flip(0, 1)
        return (upper / upper.diagonal()).T.contiguous(), upper.diagonal().square()

    def loss(packed):
        misses = packed.decode() - weight
        return float((torch.block_diag(*curvatures) @ misses @ hessian * misses).sum())

    down = torch.cat([nn.functional.pad(factors(one)[0], (0, 128 - len(one))) for one in curvatures])
    columns = (format, torch.arange(256), *factors(hessian))
    alone = round_to_codebook(weight, *columns)
    assert loss(round_in_waves(weight, *columns, torch.arange(300), down)) < 0.75 * loss(alone)
    shuffled = round_in_waves(weight, *columns, torch.arange(300).flip(0), torch.zeros_like(down))
    assert loss(shuffled) == pytest.approx(loss(alone), rel=0.01)


@pytest.mark.usefixtures("back_end")
@each_kind
def test_with_no_feedback_each_group_takes_the_nearest_of_all_codes(kind):
    type, random = CODEBOOK_TYPES[kind], torch.Generator().manual_seed(1)
    weights, costs = torch.randn(32, 5, generator=random), torch.rand(32, generator=random) + 0.1
    units = torch.full((32 // type.size, 5), 0.2 if type.shifts else 0.02 / type.gain / codebooks.grid(kind).max() * 8)
    found = round_to_points(type, weights, weights, torch.eye(32), costs, units)
    steps = (units * (2 * found.scales + 1)).repeat_interleave(type.size, 0)

    book = torch.tensor(codebooks.grid(kind)).float() * type.gain
    signs = torch.tensor(list(itertools.product([1.0, -1.0], repeat=type.width)))
    for row, first in itertools.product(range(5), range(0, 32, 8)):
        x, cost, step = weights[first : first + 8, row], costs[first : first + 8], steps[first, row]
        if type.shifts:
            minuses = [0, 1] if type.signs == Signs.SHIFT_OF_GROUP else [found.signs[first // 8, row]]
            least = min(((step * (book + (0.125 - minus / 4)) - x).square() @ cost).min() for minus in minuses)
        else:
            # For each point of the group, the least error under an even and under an odd number of minuses.
            parts = zip(x.split(type.width), cost.split(type.width), strict=True)
            errors = [((step * signs[:, None] * book - own).square() @ weight).amin(1) for own, weight in parts]
            sums, products = sum(torch.meshgrid(errors, indexing="ij")), signs.prod(1)
            is_even = (products if len(errors) == 1 else products[:, None] * products) > 0
            least = sums[is_even | (type.signs == Signs.EACH)].min()
        assert float(found.errors[first : first + 8, row].square() @ cost) == pytest.approx(float(least), rel=1e-3)


@needs_core
@each_kind
def test_every_instruction_set_gives_the_same_bytes_and_torch_nearly(kind):
    weight, hessian = layer(rows=19, cols=256)
    packed = gptq(weight, kind, hessian)
    for isa in core.supported_isas():
        with core.use_isa(isa), threads(2):
            assert gptq(weight, kind, hessian).to_bytes() == packed.to_bytes(), isa
    with core.use_isa(None):
        twin = gptq(weight[:8], kind, hessian)
    same_rows = int((twin.planes["data"] == packed.planes["data"][:8]).all(1).sum())
    assert same_rows >= 6  # a near tie changes a row's rest


@each_kind
def test_zero_tiny_and_constant_rows_and_idle_columns_stay_sane(kind):
    weight, hessian = layer(rows=6, cols=256)
    weight[0], weight[4] = 0, 0.37
    weight[1:4] *= torch.tensor([1e-8, 1e-20, 1e-40])[:, None]
    hessian[40:80] = hessian[:, 40:80] = 0
    misses = (gptq(weight, kind, hessian).decode() - weight).double().norm(dim=1)
    assert (misses <= weight.double().norm(dim=1)).all()


@pytest.mark.parametrize(
    ("value", "cause"), [(torch.nan, "NaN"), (torch.inf, "Inf"), (1e9, "too large"), (1e30, "large")]
)
def test_what_no_scale_can_hold_is_an_error(value, cause):
    weight, hessian = layer(rows=2, cols=256)
    weight[1, 70] = value
    with pytest.raises(QbenchError, match=cause):
        gptq(weight, "iq2_xs", hessian)


@pytest.mark.parametrize(("kind", "method"), [("iq1_s", "gptq"), ("iq2_xxs", "qronos"), ("iq2_xs", "yaqa")])
def test_a_scheme_whose_type_needs_an_importance_takes_any_rounder(kind, method):
    torch.manual_seed(0)
    model, inputs = nn.Sequential(nn.Linear(256, 32)), torch.randn(512, 16) @ torch.randn(16, 256)
    expected = model(inputs)
    qbench.quantize(model, {"weights": kind, "method": method}, calibration=[inputs])
    assert (model(inputs) - expected).norm() < 0.2 * expected.norm()


@needs_core
@pytest.mark.parametrize(
    "wrong",
    [
        {"type": (4, 32, 15)},
        {"type": (0, 24, 15)},
        {"digits": np.full((4, 8), 3, np.uint8)},
        {"digits": np.zeros((2049, 8), np.uint8)},
        {"levels": np.ones(8, np.float32)},
        {"targets": np.zeros((288, 2), np.float32)},
        {"feedback": np.eye(31, dtype=np.float32)},
        {"pivots": np.ones(31, np.float32)},
        {"units": np.ones((1, 1), np.float32)},
        {"errors": np.zeros((32, 1), np.float32)},
        {"scales": np.zeros((1, 1), np.int32)},
        {"codes": np.zeros((3, 2), np.int32)},
    ],
    ids=lambda wrong: next(iter(wrong)),
)
def test_the_core_refuses_buffers_that_do_not_fit(wrong):
    floats = {"levels": 3, "targets": (32, 2), "feedback": (32, 32), "pivots": 32, "units": (1, 2), "errors": (32, 2)}
    sound = {name: np.ones(shape, np.float32) for name, shape in floats.items()}
    sound |= {"type": (0, 32, 15), "digits": np.zeros((4, 8), np.uint8)}
    sound |= {"scales": np.zeros((1, 2), np.int32), "codes": np.zeros((4, 2), np.int32)}
    core.compiled().round_to_points(**sound)
    with pytest.raises(ValueError, match=r"codebook|fit|sub-blocks"):
        core.compiled().round_to_points(**sound | wrong)
