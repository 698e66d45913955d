"""High effort in NVFP4 and the OCP MX formats."""

import pytest
import torch

import qbench
from exported import distance, loaded, logits, quantized
from qbench_quantizers.grids import Scales, grid_of

PLAIN = ["nvfp4", "mxfp4", "mxfp4:scale=ceil", "mxfp6", "mxfp6:element=e3m2", "mxfp8", "mxfp8:element=e5m2"]


def high(name):
    return f"{name}{',' if ':' in name else ':'}effort=high"


def sample(seed=0, rows=24):
    torch.manual_seed(seed)
    return torch.randn(rows, 96) * torch.rand(rows, 1), torch.rand(96) ** 4


def block_errors(values, weight, importance, size):
    return ((values - weight).double().square() * importance).reshape(-1, size).sum(1)


@pytest.mark.parametrize("name", PLAIN)
def test_each_block_has_the_least_error_of_the_nearby_scales(name):
    (weight, importance), grid = sample(), grid_of(name)
    usual = grid.fit(weight)
    if name == "nvfp4":
        stored = usual.scale.to(torch.float8_e4m3fn).view(torch.uint8).int()
        tried = [(stored + step).clamp(8, 126).byte().view(torch.float8_e4m3fn).float() for step in range(-3, 8)]
    else:
        tried = [usual.scale * factor for factor in (0.5, 1, 2)]
    every = [Scales(one, matrix=usual.matrix) for one in tried]
    errors = [
        block_errors(grid.values(grid.round(weight, one), one), weight, importance, grid.tile.cols) for one in every
    ]
    swept = qbench.encode(weight, high(name), importance)
    found = block_errors(swept.decode(), weight, importance, grid.tile.cols)
    torch.testing.assert_close(found, torch.stack(errors).amin(0), rtol=1e-4, atol=0)
    assert torch.equal(grid_of(high(name)).fit(weight, importance).scale, grid.unpack(swept)[1].scale)


@pytest.mark.parametrize("name", PLAIN)
@pytest.mark.parametrize("factor", [0, 1e-40, 1e-36, 1e-20, 1e30, 5e37])
def test_extreme_blocks_stay_finite_and_get_no_worse(name, factor):
    weight, _ = sample(1, rows=4)
    weight[:2] *= factor
    weight[2, :32] = 0
    for one in (weight, weight[:2]):
        plain, swept = (qbench.encode(one, format).decode() for format in (name, high(name)))
        assert (block_errors(swept, one, 1, 32) <= 1.001 * block_errors(plain, one, 1, 32)).all()


def test_a_row_is_swept_alike_wherever_it_lies():
    weight, importance = sample(2, rows=1500)
    whole, last = (qbench.encode(one, high("mxfp4"), importance).decode() for one in (weight, weight[-3:]))
    assert torch.equal(whole[-3:], last)


@pytest.mark.filterwarnings("ignore:.*(asks for bfloat16|Blackwell)")
@pytest.mark.parametrize(("name", "method"), [("nvfp4", "rtn"), ("nvfp4", "gptq"), ("mxfp4", "imatrix")])
def test_it_exports_to_compressed_tensors(tmp_path, name, method):
    model = quantized({"weights": name, "effort": "high", "method": method})
    plain = quantized({"weights": name, "method": "gptq" if method == "gptq" else "rtn"})
    ours, theirs = (one.model.layers[0].mlp.up_proj.weight_packed for one in (model, plain))
    assert ours.format.name == high(name)
    assert not torch.equal(ours.planes()["scales"], theirs.planes()["scales"])
    qbench.save(model, tmp_path / "out", to="compressed-tensors", tokenizer=False)
    assert distance(logits(loaded(tmp_path / "out")), logits(model)) < 0.05
