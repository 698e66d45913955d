"""The estimate against ablation, and ablation against quantizing one weight for real."""

import copy

import pytest
import torch
from scipy.stats import spearmanr

import qbench
from qbench.explain import attribution
from qbench.explain.attribution import quantize_copy
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import tiny_model, token_ids

WINDOWS = token_ids(6, 48).tolist()


def idle(_):
    pass


def model_of(architecture, **overrides):
    return tiny_model(architecture, **{"initializer_range": 0.1, **overrides}).requires_grad_(False)


def changes_of(model, table):
    scheme = parse_scheme(table)
    return quantize_copy(model, scheme, [token_ids(8, 48, 1)] if scheme.takes_calibration else None)[2]


def kl_between(model, other):
    expected, found = (one(torch.tensor(WINDOWS)).logits[:, :-1].double().log_softmax(-1) for one in (model, other))
    return float((expected.exp() * (expected - found)).sum(-1).mean())


@pytest.mark.parametrize(
    ("architecture", "table"),
    [
        ("gpt2", {"weights": "int5", "head": "int5"}),
        ("gemma2", {"weights": "int5", "head": "int6"}),
        ("llama", {"weights": "int5", "method": "awq+gptq"}),
        ("llama", {"weights": "int8", "activations": "int5", "method": "smoothquant+hadamard"}),
        ("llama", {"weights": "int8", "activations": "int6:static"}),
        ("qwen3_moe", {"weights": "int8"}),
    ],
)
def test_the_estimate_ranks_and_sizes_each_weight_as_ablation_does(architecture, table):
    # With every expert chosen, no token changes its route, which a gradient could not see.
    model = model_of(architecture, **{"num_experts_per_tok": 4} if "moe" in architecture else {})
    before, changes = copy.deepcopy(model.state_dict()), changes_of(model, table)
    estimated, true = (
        list(way(model, changes, WINDOWS, idle).values()) for way in (attribution.estimate, attribution.ablate)
    )
    assert spearmanr(estimated, true)[0] >= 0.9
    assert estimated == pytest.approx(true, rel=0.5)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert not any(one.requires_grad or one.grad is not None for one in model.parameters())


@pytest.mark.parametrize(
    ("architecture", "name", "keys"),
    [
        ("gpt2", "transformer.h.0.attn.c_proj.weight", {}),
        ("gpt2", "transformer.wte.weight", {}),
        ("llama", "model.layers.1.mlp.up_proj.weight", {"activations": "int4"}),
        ("gpt_oss", "model.layers.0.mlp.experts.down_proj", {}),
    ],
)
def test_ablation_is_the_kl_of_a_model_with_only_that_weight_packed(architecture, name, keys):
    model = model_of(architecture)
    alone = copy.deepcopy(model)
    qbench.quantize(alone, {"rules": [{"match": name, "weights": "int4"}], **keys})
    changes = changes_of(model, {"weights": "int4", "head": "int4", **keys})
    found = attribution.ablate(model, {name: changes[name]}, WINDOWS, idle)
    assert found[name] == pytest.approx(kl_between(model, alone), rel=0.01)


def test_a_weight_that_is_stored_exactly_does_no_damage():
    model = model_of("llama")
    exact = model.model.layers[0].mlp.up_proj.weight
    exact.copy_(exact.half())
    found = attribution.estimate(model, changes_of(model, {"weights": "f16"}), WINDOWS, idle)
    assert [name for name, kl in found.items() if kl == 0] == ["model.layers.0.mlp.up_proj.weight"]


def test_errors_and_outliers_are_those_of_their_definitions():
    model, seen = model_of("gpt2"), []
    layer, name = model.transformer.h[1].attn.c_proj, "transformer.h.1.attn.c_proj.weight"
    found = attribution.profile(model, changes_of(model, "int4"), WINDOWS)[name]
    with layer.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        model(torch.tensor(WINDOWS))
    x, weight = seen[0], layer.weight
    error = qbench.encode(weight.T, "int4").decode().T - weight
    expected = {
        "weight_error": error.norm() / weight.norm(),
        "output_error": (x @ error).norm() / (x @ weight).norm(),
        "weight_outlier": weight.abs().max() / weight.square().mean().sqrt(),
        "input_outlier": x.abs().max() / x.square().mean().sqrt(),
    }
    assert found == pytest.approx({key: float(value) for key, value in expected.items()}, rel=1e-4)


def test_a_rotated_scheme_is_explained_in_its_own_basis():
    changes = changes_of(model_of("llama"), {"weights": "int8", "method": "rotate"})
    assert max(float(one.error().norm() / one.site.weight().norm()) for one in changes.values()) < 0.02
