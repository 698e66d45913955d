import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qbench
from llm_compressor_peer import peer_gptq
from qbench_kernels.ggml.blocks import BLOCK_TYPES
from qbench_kernels.ggml.codebook_types import CODEBOOK_TYPES
from qbench_quantizers.formats import all_formats, get_format
from qbench_quantizers.grids import grid_of
from qbench_quantizers.planning.methods import Finetune, Gptq
from tiny_models import tiny_llama, token_ids

FORMATS = ["int4", "int8", "int3:symmetric=true", "int4:scale=tensor", "fp8", "fp8:scale=block", "mxfp4", "mxfp6"]
FORMATS += ["mxfp8", "mx4", "nvfp4"]


def problem(rows=24, width=160, tokens=600, seed=0):
    """Inputs that are correlated, and of very different sizes."""
    generator = torch.Generator().manual_seed(seed)
    weight, x, mixing, sizes = (
        torch.randn(shape, generator=generator) for shape in ((rows, width), (tokens, width), (width, width), width)
    )
    return weight, x @ mixing * sizes.exp()


def gptq(weight, x, format, **options):
    return Gptq(**options).encode(weight, get_format(format), x.T @ x / len(x))


def output_error(weight, x, packed):
    return float((x @ (packed.decode() - weight).T).square().sum())


def by_definition(weight, x, damp, actorder):
    """Optimal brain quantization of int8 rows in float64, with the inverse Hessian updated at each column."""
    step = (weight.abs().amax(1) / 127).double()
    weight, hessian = weight.double().clone(), x.double().T @ x.double()
    inverse = torch.linalg.inv(hessian + damp * hessian.diag().mean() * torch.eye(len(hessian)))
    codes = torch.zeros_like(weight)
    for column in hessian.diag().argsort(descending=True) if actorder else range(len(hessian)):
        codes[:, column] = (weight[:, column] / step).round().clamp(-127, 127)
        share = inverse[column] / inverse[column, column]
        weight -= torch.outer(weight[:, column] - codes[:, column] * step, share)
        inverse -= torch.outer(inverse[:, column], share)
    return codes


@pytest.mark.parametrize(("damp", "actorder"), [(0.01, True), (0.01, False), (0.3, True)])
def test_the_codes_are_those_of_the_definition(damp, actorder):
    weight, x = problem()
    codes, _ = grid_of("int8").unpack(gptq(weight, x, "int8", damp=damp, actorder=actorder))
    # One tie that float32 breaks the other way changes the rest of its row.
    assert (codes == by_definition(weight, x, damp, actorder)).all(1).sum() >= len(weight) - 2


@pytest.mark.parametrize("format", FORMATS)
def test_it_beats_rounding_to_nearest_with_the_same_scales_and_bytes(format):
    weight, x = problem()
    ours, nearest, grid = gptq(weight, x, format), qbench.encode(weight, format), grid_of(format)
    assert output_error(weight, x, ours) < 0.7 * output_error(weight, x, nearest)
    assert ours.nbytes == nearest.nbytes
    assert grid.unpack(ours)[1].step.equal(grid.unpack(nearest)[1].step)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
@pytest.mark.parametrize("effort", ["normal", "high"])
def test_it_beats_an_importance_matrix_in_ggmls_types(kind, effort):
    (weight, x), format = problem(width=512, tokens=1500), f"{kind}:effort={effort}"
    ours, steered = gptq(weight, x, format), qbench.encode(weight, format, x.square().mean(0))
    assert output_error(weight, x, ours) < 0.8 * output_error(weight, x, steered)
    assert (ours.nbytes, ours.format.name) == (steered.nbytes, steered.format.name)


@pytest.mark.parametrize("kind", BLOCK_TYPES)
def test_uncorrelated_inputs_and_rows_of_zeros_leave_ggmls_error_as_it_is(kind):
    weight, _ = problem(width=256)
    weight[3] = 0
    ours, steered = gptq(weight, torch.eye(256), kind).decode(), qbench.encode(weight, kind, torch.ones(256)).decode()
    assert 0.9 < (ours - weight).norm() / (steered - weight).norm() < 1.01
    assert not ours[3].any()


@pytest.mark.parametrize("format", FORMATS)
def test_with_uncorrelated_inputs_it_rounds_to_nearest(format):
    weight, _ = problem()
    x = torch.diag(torch.arange(1.0, 161))
    assert gptq(weight, x, format).decode().equal(qbench.encode(weight, format).decode())


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(1, 40), st.sampled_from([0.0, 1e-12, 0.01]), st.sampled_from([1e-12, 1.0, 1e12]), st.integers(0, 99))
def test_a_singular_hessian_of_any_size_is_survived(tokens, damp, size, seed):
    weight, x = problem(8, 64, tokens, seed)
    x[:, 3], x[:, 5] = 0, x[:, 4]
    packed, nearest = gptq(weight, x * size, "int4", damp=damp), qbench.encode(weight, "int4")
    assert output_error(weight, x, packed) < output_error(weight, x, nearest)
    assert (packed.decode() - weight).norm() < 4 * (nearest.decode() - weight).norm()
    assert packed.decode()[:, 3].equal(nearest.decode()[:, 3])


def test_columns_that_were_always_zero_get_a_notice():
    model, x = nn.Sequential(nn.Linear(32, 8)), torch.randn(64, 32).index_fill(1, torch.tensor([7]), 0)
    with pytest.warns(UserWarning, match="1 weights columns of only zeros, such as 0.weight"):
        qbench.quantize(model, {"weights": "int4", "method": "gptq"}, calibration=[x])


def test_a_scheme_knows_without_torch_which_formats_have_a_grid():
    for format in [*all_formats(), *map(get_format, FORMATS)]:
        assert Finetune().serves(format) == Gptq().serves(format), format.name
        assert Gptq().serves(format) == (grid_of(format) is not None or format.name in BLOCK_TYPES | CODEBOOK_TYPES), (
            format.name
        )


@pytest.mark.slow
def test_it_agrees_with_llm_compressor(tmp_path):
    model, windows, unseen = tiny_llama(), token_ids(8, 64, 1), token_ids(8, 64, 2)
    # Random embeddings are uncorrelated, which would leave GPTQ little to gain and the comparison little to show.
    model.model.embed_tokens.weight.data[:, 8:] = model.model.embed_tokens.weight.data[:, :8].repeat(1, 7)
    model.model.embed_tokens.weight.data *= torch.linspace(0.5, 1.5, 64)  # no ties in the order of columns
    # Their scales are float32 and ours float16. In this weight both are 1/128, so the codes can be compared.
    name = "model.layers.0.self_attn.q_proj.weight"
    groups = model.get_parameter(name).data.view(-1, 32).clamp_(-7 / 128, 8 / 128)
    groups[:, :2] = torch.tensor([-7 / 128, 8 / 128])
    model.save_pretrained(tmp_path / "tiny")
    theirs, ours, nearest = (copy.deepcopy(model) for _ in range(3))
    weights = peer_gptq(tmp_path / "tiny", windows, tmp_path)
    assert len(weights) == 14
    theirs.load_state_dict(weights, strict=False)
    qbench.quantize(ours, {"weights": "int4", "method": "gptq"}, calibration=windows.split(1))
    qbench.quantize(nearest, "int4")
    with torch.no_grad():
        error = {
            one: float((one(unseen).logits - model(unseen).logits).square().mean()) for one in (ours, theirs, nearest)
        }
    assert error[ours] == pytest.approx(error[theirs], rel=0.1)
    assert error[ours] < 0.8 * error[nearest]
    same = [
        torch.isclose(one.get_parameter(name) + 0, weights[name], rtol=2e-3).float().mean() for one in (ours, nearest)
    ]
    assert same[0] > 0.95 > same[1]
