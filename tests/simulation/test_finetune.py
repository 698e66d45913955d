"""The method "finetune"."""

import pytest
import torch

import qbench
from qbench_quantizers.dispatch import quantize
from qbench_quantizers.simulated_weight import SimulatedWeight
from saved_models import assert_same_state
from suite_files import stored_cells, write_suite
from tiny_models import images, tiny_cnn, tiny_llama, token_ids

TEXT = [token_ids(8, 32, seed) for seed in range(10)]


def quantized(build, scheme, calibration=None):
    model = build()
    qbench.quantize(model, scheme, calibration=calibration)
    return model


def divergence(model):
    ids = token_ids(16, 32, seed=99)
    with torch.no_grad():
        wanted, got = (one(ids).logits.log_softmax(-1) for one in (tiny_llama(), model))
    return float(torch.nn.functional.kl_div(got, wanted, log_target=True, reduction="sum"))


def test_it_lowers_the_divergence_on_other_text_and_changes_only_packed_weights():
    plain = quantized(tiny_llama, "int2")
    tuned = quantized(tiny_llama, {"weights": "int2", "method": "finetune:steps=30,lr=1e-3"}, TEXT)
    assert divergence(tuned) < 0.8 * divergence(plain)
    assert repr(tuned) == repr(plain)
    assert all(torch.equal(one, plain.get_parameter(name)) for name, one in tuned.named_parameters())
    assert all(parameter.grad is None for parameter in tuned.parameters())
    assert not any(
        isinstance(one, SimulatedWeight) or getattr(one, "floats", None) is not None for one in tuned.modules()
    )


def test_it_is_repeatable_also_in_inference_mode():
    scheme = {"weights": "int3", "head": "q8_0", "method": "finetune:steps=4"}
    model = tiny_llama()
    with torch.inference_mode():
        qbench.quantize(model, scheme, calibration=TEXT)
    assert_same_state(model, quantized(tiny_llama, scheme, TEXT))


def test_a_model_without_logits_learns_its_outputs():
    batches, x = [images(16, seed) for seed in range(4)], images(16, seed=9)
    tuned = quantized(tiny_cnn, {"weights": "int2:scale=channel", "method": "finetune:steps=30,lr=3e-3"}, batches)
    errors = [(one(x) - tiny_cnn()(x)).square().mean() for one in (tuned, quantized(tiny_cnn, "int2:scale=channel"))]
    assert errors[0] < 0.5 * errors[1]


@pytest.mark.parametrize("method", ["awq+finetune:steps=2", "hadamard+gptq+finetune:steps=2"])
def test_after_another_method_an_observer_still_sees_the_original_weights(method):
    model, floats, seen = tiny_llama(), tiny_llama(), []

    def observe(entry, weight, packed):
        torch.testing.assert_close(weight, floats.get_parameter(entry.name))
        seen.append(float((packed.decode() - weight).norm() / weight.norm()))

    quantize(model, {"weights": "int8", "method": method}, calibration=TEXT[:2], observe=observe)
    assert len(seen) == 14
    assert max(seen) < 0.05


def test_training_that_does_harm_is_pointed_out():
    with pytest.warns(UserWarning, match="did not lower its loss"):
        quantized(tiny_llama, {"weights": "int8", "method": "finetune:steps=2,lr=0.1"}, TEXT)


def test_a_suite_fine_tunes(project, cli):
    scheme = '[scheme.tuned]\nweights = "int2"\nmethod = "finetune:steps=100,lr=1e-3"'
    sections = ["[calibration]\ntokens = 4096\ncontext = 64", "[fidelity]\ntokens = 512\ncontext = 64"]
    result = cli("run", write_suite(project, scheme, *sections, schemes=("int2", "tuned")))
    assert result.code == 0, result.output
    cells = stored_cells()
    assert cells["tiny::tuned"]["metrics"]["kl"]["value"] < 0.8 * cells["tiny::int2"]["metrics"]["kl"]["value"]
