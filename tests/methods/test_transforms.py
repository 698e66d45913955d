import copy
import hashlib
import json

import pytest
import scipy.linalg
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qbench
from qbench import QbenchError
from qbench_quantizers.methods.transforms import Transform, restore_transform, rotation_block
from tiny_models import tiny_llama, token_ids


@settings(max_examples=40, deadline=None, derandomize=True, database=None)
@given(st.sampled_from([1, 2, 3, 33, 48, 96, 100, 576]), st.sampled_from([2, 32, 128, 4096]), st.booleans())
def test_a_transform_keeps_the_product_at_any_width(width, largest, stacked):
    generator = torch.Generator().manual_seed(width)
    weight, x, scales = (
        torch.randn(shape, generator=generator) for shape in ((3, 5, width), (2, 4, width), (3, width))
    )
    transform = Transform(scales.exp() if stacked else scales[1].exp(), rotation_block(width, largest))
    moved = transform.weight(weight)
    product = transform(x, 1 if stacked else None) @ moved[1].T
    torch.testing.assert_close(product, x @ weight[1].T, atol=2e-3, rtol=1e-3)
    torch.testing.assert_close(transform.restore(moved), weight, atol=1e-3, rtol=1e-3)


def test_the_rotation_at_width_576_is_nine_hadamard_matrices_with_signs():
    rotation = Transform(None, rotation_block(576, 128))(torch.eye(576))
    block = rotation[:64, :64]
    assert rotation.equal(torch.block_diag(*[block] * 9))
    assert (8 * block * block[:, :1].sign()).equal(torch.tensor(scipy.linalg.hadamard(64)).float())


def test_the_signs_never_change_as_saved_models_depend_on_them():
    signs = Transform(None, 128)(torch.eye(128))[:, 0].sign()
    assert signs.tolist() == [1 - 2 * (byte % 2) for byte in hashlib.shake_128(b"qbench").digest(128)]


def test_every_column_of_an_odd_width_is_mixed():
    assert Transform(None, rotation_block(33, 128))(torch.eye(33)).ne(0).sum(1).min() > 16


def test_a_description_is_json_and_restores_the_transform():
    transform, x = Transform(torch.rand(96) + 0.5, 32), torch.randn(3, 96)
    restored = restore_transform(json.loads(json.dumps(transform.describe())), transform.state_dict(), (8, 96))
    assert restored(x).equal(transform(x))


@pytest.mark.parametrize(
    ("description", "scales"),
    [
        ({"scales": False, "hadamard": 24}, None),
        ({"scales": False, "hadamard": 128}, None),
        ({"scales": False, "hadamard": None, "shift": 1}, None),
        ({"scales": True, "hadamard": None}, None),
        ({"scales": True, "hadamard": None}, torch.ones(95)),
        ({"scales": True, "hadamard": None}, torch.zeros(96)),
    ],
)
def test_a_faulty_description_is_refused(description, scales):
    with pytest.raises(QbenchError):
        restore_transform(description, {} if scales is None else {"scales": scales}, (8, 96))


def test_scales_stay_float32_when_the_model_is_cast_and_survive_a_copy():
    model = tiny_llama()
    qbench.quantize(model, {"weights": "int8", "method": "hadamard"})
    before = model.model.layers[0].mlp.up_proj.weight_packed.transform.scales.clone()
    model = copy.deepcopy(model.bfloat16())
    assert model.model.layers[0].mlp.up_proj.weight_packed.transform.scales.equal(before)
    assert model(token_ids()).logits.dtype == torch.bfloat16


def test_switching_off_a_rotated_model_gives_the_very_same_outputs():
    model = tiny_llama()
    expected = model(token_ids()).logits
    qbench.quantize(model, {"weights": "int4", "method": "hadamard"}, keep_float=True)
    with qbench.disable_quantization(model):
        assert model(token_ids()).logits.equal(expected)


def test_code_that_reads_a_rotated_weight_gets_it_unrotated():
    torch.manual_seed(0)
    model, x = nn.TransformerEncoderLayer(64, 4, 96, batch_first=True).eval(), torch.randn(2, 5, 64)
    expected, floats = model(x), model.linear1.weight.detach().clone()
    qbench.quantize(model, {"weights": "int8", "method": "hadamard"})
    torch.testing.assert_close(model.linear1.weight + 0, floats, atol=3e-3, rtol=0)
    with torch.no_grad():
        torch.testing.assert_close(model(x), expected, atol=0.03, rtol=0)


def test_a_rotated_model_compiles_into_one_graph():
    model, x = nn.Sequential(nn.Linear(96, 33), nn.Linear(33, 8)), torch.randn(4, 96)
    qbench.quantize(model, {"weights": "int8", "method": "hadamard"})
    with torch.no_grad():
        torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(x), model(x))
