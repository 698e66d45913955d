"""Each method on each kind of model: what is stored must stand for the float model."""

import copy
import warnings

import pytest
import torch

import qbench
from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import (
    ARCHITECTURES,
    images,
    picture_and_text,
    tiny_cnn,
    tiny_llama,
    tiny_model,
    tiny_qwen3_vl_moe,
    token_ids,
)

CALIBRATION = [token_ids(2, 24, seed) for seed in (1, 2)]
EVERY_STEP = "smoothquant+hadamard+gptq"


def with_outliers(model):
    """Norms start as ones, which would hide a fold into the wrong channel."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.ndim == 1 and name.endswith("weight"):
            parameter.data = parameter.data + torch.randn(parameter.shape, generator=generator).exp() - 1
    return model


@torch.no_grad()
def outputs(model, given):
    found = model(**given) if isinstance(given, dict) else model(given)
    return getattr(found, "logits", found).float()


def distance(found, expected):
    return float((found - expected).norm() / expected.norm())


def packed_weights(model):
    return {name: one for name, one in model.named_modules() if isinstance(one, PackedWeight)}


def check_against_float(model, method, calibration, given):
    expected = outputs(model, given)
    plan = quantize(model, {"weights": "int8", "method": method}, calibration=calibration, keep_float=True)
    # The median, since the least error can send a token to another expert.
    assert 0 < ((outputs(model, given) - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.05
    with qbench.disable_quantization(model):
        assert distance(outputs(model, given), expected) < 1e-5
    return plan


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_step_together_keeps_a_language_models_function(architecture):
    check_against_float(with_outliers(tiny_model(architecture)), EVERY_STEP, CALIBRATION, token_ids())


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_so_they_do_with_yaqa(architecture):
    check_against_float(with_outliers(tiny_model(architecture)), "smoothquant+hadamard+yaqa", CALIBRATION, token_ids())


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "gpt_oss"])
def test_scales_and_rotations_alone_change_nothing(architecture):
    model = with_outliers(tiny_model(architecture))
    expected = outputs(model, token_ids())
    quantize(model, {"weights": "f16", "method": "smoothquant+hadamard"}, calibration=CALIBRATION)
    assert distance(outputs(model, token_ids()), expected) < 3e-3


def test_a_vision_language_model_takes_pictures_and_plain_text():
    calibration = [*CALIBRATION, picture_and_text(1)]
    check_against_float(with_outliers(tiny_qwen3_vl_moe()), EVERY_STEP, calibration, picture_and_text())


@pytest.mark.parametrize("method", [EVERY_STEP, "yaqa"])
def test_an_encoder_and_decoder_take_a_padded_batch(method):
    from transformers import T5Config, T5ForConditionalGeneration

    torch.manual_seed(0)
    config = T5Config(vocab_size=96, d_model=32, d_kv=8, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0)
    mask = torch.tensor([[1] * 24, [1] * 9 + [0] * 15])
    batch = {"input_ids": CALIBRATION[0], "attention_mask": mask, "labels": CALIBRATION[1]}
    check_against_float(T5ForConditionalGeneration(config).eval(), method, [batch], batch)


@pytest.mark.parametrize("method", ["gptq", "awq:steps=3", EVERY_STEP, "yaqa"])
def test_convolutions_are_calibrated_on_their_patches(method):
    plan = check_against_float(tiny_cnn(), method, [images(4, 1)], images())
    assert not any("no input" in notice for notice in plan.notices)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("rounder", ["gptq", "yaqa"])
def test_half_precision_folds_too(dtype, rounder):
    model = with_outliers(tiny_llama()).to(dtype)
    expected = outputs(model, token_ids())
    qbench.quantize(model, {"weights": "int8", "method": f"smoothquant+{rounder}"}, calibration=CALIBRATION)
    assert distance(outputs(model, token_ids()), expected) < 0.05
    assert all(one.transform is None for one in packed_weights(model).values())
    assert {one.dtype for one in model.parameters()} == {dtype}


@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [
        ("llama", {"weights": "int4", "method": "gptq"}),
        ("gpt2", {"weights": "mxfp4", "method": "gptq"}),
        ("mixtral", {"weights": "int4", "method": "gptq"}),
        ("llama", {"weights": "int3", "method": "awq:steps=4"}),
        ("llama", {"weights": "q4_0", "method": "awq:steps=4"}),
        ("llama", {"weights": "int8", "activations": "int8", "method": "smoothquant"}),
        ("llama", {"weights": "int8", "activations": "int8", "method": "hadamard"}),
    ],
)
def test_a_method_beats_its_plain_scheme(architecture, scheme):
    model, given = with_outliers(tiny_model(architecture)), token_ids(4, 32, 9)
    plain, expected = copy.deepcopy(model), outputs(model, given)
    quantize(plain, scheme | {"method": "rtn"})
    quantize(model, scheme, calibration=[token_ids(16, 64, 1)] if scheme["method"] != "hadamard" else None)
    assert distance(outputs(model, given), expected) < distance(outputs(plain, given), expected)


@pytest.mark.parametrize(
    ("architecture", "more"),
    [("llama", ""), ("gpt2", ""), ("gpt_oss", ""), ("llama", "+qronos"), ("llama", "+finetune:steps=2,lr=1e-6")],
)
def test_an_observer_gets_the_original_weight_and_the_error_in_its_terms(architecture, more):
    model, seen = with_outliers(tiny_model(architecture)), []
    originals = {name: one.detach().clone() for name, one in model.named_parameters()}

    def observe(entry, weight, packed):
        assert any(
            one.shape == weight.shape and one.equal(weight) for one in (originals[entry.name], originals[entry.name].mT)
        )
        rows = packed.decode_rows(torch.arange(weight.shape[:-1].numel()))
        torch.testing.assert_close(rows, packed.decode().flatten(0, -2))
        assert 1e-3 < distance(packed.decode(), weight) < 0.05
        seen.append(entry.name)

    plan = quantize(
        model, {"weights": "int8", "method": "smoothquant+hadamard" + more}, calibration=CALIBRATION, observe=observe
    )
    assert sorted(seen) == sorted(entry.name for entry in plan.entries if entry.format)
    assert all(one.floats is None for one in packed_weights(model).values())


@pytest.mark.parametrize("method", ["awq:steps=2", "hadamard"])
@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_the_plan_counts_every_stored_byte(architecture, method):
    model, scheme = tiny_model(architecture), parse_scheme({"weights": "int4", "method": method})
    foreseen, plain = plan_model(model, scheme), plan_model(model, parse_scheme("int4"))
    plan = quantize(model, scheme, calibration=CALIBRATION if scheme.needs_calibration else None)
    assert plan.nbytes == sum(one.nbytes for one in (*model.parameters(), *model.buffers()) if id(one) in stored(model))
    assert plan.nbytes > plain.nbytes
    assert foreseen.nbytes == (plan.nbytes if method == "hadamard" else plain.nbytes)


def stored(model):
    return {id(one) for one in model.state_dict(keep_vars=True).values()}


@pytest.mark.parametrize("method", ["gptq", "yaqa", "awq:steps=2", "imatrix"])
def test_an_expert_that_got_no_token_is_rounded_to_nearest_with_a_notice(method):
    model, format = tiny_model("mixtral"), "q4_0" if method == "imatrix" else "int4"
    floats = model.model.layers[0].mlp.experts.down_proj.detach().clone()
    ones = torch.ones(floats.shape[-1]) if method == "imatrix" else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        qbench.quantize(model, {"weights": format, "method": method}, calibration=[token_ids(1, 1)])
    # One token reaches two of eight experts, in each of two stacks in each of two layers.
    assert any("gave 24 expert matrices no input" in str(one.message) for one in caught)
    found = model.model.layers[0].mlp.experts.down_proj + 0
    nearest = qbench.encode(floats, format, ones).decode()
    assert sum(map(torch.equal, found, nearest)) == 6


def test_a_tied_head_is_rounded_by_gptq_but_never_transformed():
    model = tiny_llama(tied=True)
    nearest = qbench.encode(model.lm_head.weight, "int4").to_bytes()
    quantize(model, {"weights": "int4", "head": "int4", "method": EVERY_STEP}, calibration=CALIBRATION)
    head = model.lm_head.weight_packed
    assert head is model.model.embed_tokens.weight_packed
    assert head.transform is None
    assert head.tensor().to_bytes() != nearest
