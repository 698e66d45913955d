"""`rotate` and `spinquant` must leave the float model's outputs as they were, whatever the architecture."""

import copy

import pytest
import torch
from torch import nn
from transformers import BertConfig, BertModel

import qbench
from converter_models import family_model
from qbench import QbenchError
from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.methods.resume import resuming
from qbench_quantizers.methods.rotating.api import rotate_model
from qbench_quantizers.methods.rotating.fixed import spreading
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import ARCHITECTURES, meta_model, picture_and_text, tiny_model, tiny_qwen3_vl_moe, token_ids

WINDOWS = [token_ids(1, 48, seed) for seed in range(1, 4)]
IDS = token_ids(2, 12, seed=9)
UNTIED = {"tie_word_embeddings": False}


def uneven(architecture, **config):
    """Gains, biases and columns of many sizes, as a trained model has."""
    if architecture not in ARCHITECTURES:
        return family_model(architecture, **config)
    model, random = tiny_model(architecture, **config).requires_grad_(False), torch.Generator().manual_seed(1)
    for parameter in model.parameters():
        noise = torch.randn(parameter.shape[-1], generator=random)
        parameter.copy_(parameter + 0.3 * noise if parameter.ndim == 1 else 2 * parameter * (0.5 * noise).exp())
    return model


def rotated(model, method, **keys):
    """A copy of the model after the method's first step, and the notices."""
    scheme, model = parse_scheme({"weights": "int4", "method": method, **keys}), copy.deepcopy(model)
    return model, rotate_model(model, scheme, WINDOWS if scheme.needs_calibration else None)


@torch.no_grad()
def scores(model, **inputs):
    return model(**(inputs or {"input_ids": IDS})).logits.float().log_softmax(-1)


def changed(model, other):
    theirs = dict(other.named_parameters(remove_duplicate=False))
    return {name for name, one in model.named_parameters(remove_duplicate=False) if not one.equal(theirs[name])}


@pytest.mark.parametrize(
    ("architecture", "method"),
    [
        *((one, "rotate") for one in ("llama", "gpt2", "phi3", "gpt_neox", "olmo", "falcon", "qwen3_moe", "gpt_oss")),
        *((one, "spinquant:steps=2") for one in ("gpt2", "granitemoe")),
        *(pytest.param(one, "spinquant:steps=2", marks=pytest.mark.slow) for one in ("phi3", "olmo", "gpt_oss")),
    ],
)
def test_the_float_model_is_the_same_in_another_basis(architecture, method):
    model = uneven(architecture, **UNTIED)
    other, notices = rotated(model, method)
    torch.testing.assert_close(scores(other), scores(model), atol=1e-4, rtol=0)
    assert notices == []
    assert {name for name, one in model.named_parameters() if one.ndim > 1} <= changed(model, other)


@pytest.mark.parametrize(
    ("architecture", "config", "cause"),
    [
        ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}, "the option untie"),
        ("gpt2", {}, "the option untie"),
        ("gemma2", UNTIED, "outputs would change"),  # it has a norm after each block
        ("bloom", UNTIED, "outputs would change"),  # and it one after the embedding
    ],
)
def test_a_stream_that_cannot_turn_is_left_with_a_notice(architecture, config, cause):
    model = uneven(architecture, **config)
    other, [notice] = rotated(model, "spinquant:steps=2")
    torch.testing.assert_close(scores(other), scores(model), atol=1e-4, rtol=0)
    assert notice.startswith("the residual stream is not rotated")
    assert cause in notice
    assert other.config.tie_word_embeddings == model.config.tie_word_embeddings
    assert any("o_proj" in name or "c_proj" in name or "dense" in name for name in changed(model, other))


def test_a_clamp_that_the_probe_would_not_reach_is_found():
    model = uneven("olmo", clip_qkv=50.0, **UNTIED)
    _, [notice] = rotated(model, "rotate")
    assert "2 places, such as model.layers.0.self_attn.o_proj.weight, are not rotated" in notice


def test_a_tower_that_text_does_not_reach_still_fits_the_stream():
    model = tiny_qwen3_vl_moe()
    other, notices = rotated(model, "rotate")
    torch.testing.assert_close(scores(other, **picture_and_text()), scores(model, **picture_and_text()))
    assert notices == ["the residual stream is not rotated: not all the weights that use it are known"]


@pytest.mark.parametrize("width", [1, 3, 64, 96, 576])
def test_the_fixed_rotation_is_orthogonal_and_flat(width):
    rotation = spreading(width)
    torch.testing.assert_close(rotation @ rotation.T, torch.eye(width), atol=1e-5, rtol=0)
    assert rotation.abs().max() <= (2 / width) ** 0.5 + 1e-6


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_plan_counts_an_untied_head(architecture):
    model, scheme = uneven(architecture, tie_word_embeddings=True), {"weights": "q8_0", "method": "rotate:untie"}
    scheme["head"], expected = "q8_0", scores(model)
    skeleton = meta_model(architecture, tie_word_embeddings=True)
    planned, tied = (plan_model(skeleton, parse_scheme(scheme | {"method": one})) for one in ("rotate:untie", "rtn"))
    assert qbench.quantize(model, scheme).entries == planned.entries
    assert planned.nbytes - tied.nbytes == 96 * 64 // 32 * 34
    assert skeleton.config.tie_word_embeddings
    assert not model.config.tie_word_embeddings
    assert (scores(model) - expected).abs().max() < 0.1


def test_untying_for_nothing_is_refused_and_undone():
    model = uneven("gemma2")
    before = copy.deepcopy(model)
    with pytest.raises(QbenchError, match=r"gains nothing here.* Remove untie"):
        qbench.quantize(model, {"weights": "int4", "method": "rotate:untie"})
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.config.tie_word_embeddings
    assert not changed(model, before)


def test_a_model_with_nothing_to_rotate_is_refused():
    model = nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 32))
    with pytest.raises(QbenchError, match="can make inputs only for a transformers model"):
        qbench.quantize(model, {"weights": "int4", "method": "rotate"})
    with pytest.raises(QbenchError, match="finds no attention or MLP"):
        qbench.quantize(model, {"weights": "int4", "method": "spinquant"}, calibration=[torch.ones(2, 32)])


@pytest.mark.parametrize("method", ["rotate", "spinquant:steps=2"])
def test_rotating_first_gives_the_same_codes_whatever_the_formats(method):
    model = uneven("llama", **UNTIED)
    early, _ = rotated(model, f"{method}+gptq", weights="q8_0")
    for one in (model, early):
        qbench.quantize(one, {"weights": "int3", "method": f"{method}+gptq"}, calibration=WINDOWS)
    assert scores(model).equal(scores(early))


def test_a_resumed_run_gets_the_rotations_that_its_kept_weights_were_rounded_for(tmp_path):
    model, scheme = uneven("llama", **UNTIED), parse_scheme({"weights": "int4", "method": "spinquant:steps=1"})
    with resuming(tmp_path):
        first, _ = rotated(model, scheme.method)
        rotate_model(model, scheme, [IDS])  # other data stands for sums in another order
    assert not changed(model, first)


def test_an_encoders_vectors_stay_as_they_were():
    config = BertConfig(vocab_size=96, hidden_size=32, intermediate_size=48, num_hidden_layers=2, num_attention_heads=2)
    model = BertModel(config).eval().requires_grad_(False)
    other, _ = rotated(model, "spinquant:steps=1")
    torch.testing.assert_close(other(IDS).to_tuple(), model(IDS).to_tuple(), atol=1e-4, rtol=0)
    assert "encoder.layer.0.attention.self.value.weight" in changed(model, other)


def test_a_gain_of_zero_and_a_bfloat16_model_are_kept_right():
    model = uneven("gpt2")
    model.transformer.h[0].ln_1.weight[3] = 0
    other, _ = rotated(model.bfloat16(), "spinquant:steps=1")
    assert {one.dtype for one in other.parameters()} == {torch.bfloat16}
    assert "transformer.h.0.ln_1.weight" in changed(model, other)
    torch.testing.assert_close(scores(other.float()), scores(model.float()), atol=0.02, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("keys", [{}, {"activations": "int4"}])
def test_learned_rotations_beat_unlearned_ones_on_other_tokens(keys):
    original, unseen = uneven("llama", **UNTIED), {"input_ids": token_ids(8, 48, seed=9)}
    expected, found = scores(original, **unseen), []
    for method in ("spinquant", "spinquant:steps=0", "rotate"):
        model, data = copy.deepcopy(original), None if method == "rotate" else [token_ids(16, 64, seed=1)]
        qbench.quantize(model, {"weights": "int4", "method": method, **keys}, calibration=data)
        found.append(float((expected.exp() * (expected - scores(model, **unseen))).sum(-1).mean()))
    assert found[0] < 0.9 * min(found[1:])


@pytest.mark.parametrize("method", ["rotate", "rotate:untie"])
def test_a_rotated_file_loads_back_with_a_notice_and_no_weight_error(tmp_path, method):
    model, again = (uneven("llama", tie_word_embeddings=True) for _ in range(2))
    qbench.quantize(model, {"weights": "q4_0", "head": "q4_0", "method": method})
    qbench.save(model, tmp_path / "model.gguf", to="gguf", tokenizer=False)
    scheme, seen = {"file": str(tmp_path / "model.gguf")}, []
    plan = quantize(again, scheme, observe=lambda entry, *_: seen.append(entry))
    assert scores(again).equal(scores(model))
    assert ("rotated" in plan.notices[-1], seen) == (True, [])
    with pytest.raises(QbenchError, match="unrelated to its values"):
        quantize(tiny_model("llama", seed=5, tie_word_embeddings=True), scheme)
