"""The method "finetune"."""

from contextlib import nullcontext
from functools import partial

import gguf
import pytest
import torch
import transformers as hf

import qbench
from exported import IDS, distance, logits
from gguf_models import WIDE, llama_quantized, uneven_model
from llama_cpp_runner import llama_logits
from qbench_quantizers.common.progress import listening
from qbench_quantizers.dispatch import quantize
from qbench_quantizers.export.api import export_model
from qbench_quantizers.layers.stored_dtypes import note_dtypes
from qbench_quantizers.methods.calibration import read_batches
from qbench_quantizers.methods.distilling import descent
from qbench_quantizers.methods.distilling.losses import loss_for
from qbench_quantizers.methods.resume import resuming
from qbench_quantizers.simulated_weight import TrainableWeight
from saved_models import assert_same_state
from suite_files import stored_cells, write_suite
from tiny_models import images, tiny_cnn, tiny_llama, tiny_model, token_ids

TEXT = [token_ids(8, 32, seed) for seed in range(10)]


def quantized(build, scheme, calibration=None):
    model = build()
    qbench.quantize(model, scheme, calibration=calibration)
    return model


def divergence(model, build=tiny_llama):
    ids = token_ids(16, 32, seed=99)
    with torch.no_grad():
        wanted, got = (one(ids).logits.log_softmax(-1) for one in (build(), model))
    return float(torch.nn.functional.kl_div(got, wanted, log_target=True, reduction="sum"))


def test_it_lowers_the_divergence_on_other_text_and_changes_no_float_matrix():
    plain = quantized(tiny_llama, "int2")
    tuned = quantized(tiny_llama, {"weights": "int2", "method": "finetune:steps=30,lr=1e-3"}, TEXT)
    assert divergence(tuned) < 0.8 * divergence(plain)
    assert repr(tuned) == repr(plain)
    for name, one in tuned.named_parameters():
        assert torch.equal(one, plain.get_parameter(name)) == ("norm" not in name), name
    assert all(parameter.grad is None for parameter in tuned.parameters())
    assert not any(
        isinstance(one, TrainableWeight) or getattr(one, "floats", None) is not None for one in tuned.modules()
    )


@pytest.mark.filterwarnings("error")
def test_it_is_repeatable_also_in_inference_mode():
    scheme = {"weights": "int3", "head": "q8_0", "method": "finetune:steps=12"}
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


@pytest.mark.parametrize("rates", ["lr=0.1", "scale_lr=1e9"])
def test_training_that_does_harm_is_undone_and_pointed_out(rates):
    scheme = {"weights": "int8", "activations": "int8:static"}
    with pytest.warns(UserWarning, match="did not lower its loss"):
        harmed = quantized(tiny_llama, scheme | {"method": f"finetune:steps=2,{rates}"}, TEXT[:3])
    assert_same_state(harmed, quantized(tiny_llama, scheme, TEXT[:3]))


def test_learning_an_input_by_heart_is_undone():
    torch.manual_seed(0)
    model, x = torch.nn.Sequential(torch.nn.Linear(64, 64, bias=False)), torch.randn(2, 1, 64)
    with pytest.warns(UserWarning, match="held-out"):
        qbench.quantize(model, {"weights": "int3", "method": "finetune:steps=40,scale_lr=0.05"}, calibration=list(x))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("architecture", "weights", "more"),
    [("gpt2", "q4_1", {"head": "q4_0"}), ("mixtral", "iq4_nl", {}), ("gemma2", "mxfp4", {})],
)
@pytest.mark.slow
def test_it_gains_on_a_rounder(architecture, weights, more):
    scheme, build = {"weights": weights, **more}, partial(uneven_model, architecture)
    rounded, tuned = (quantized(build, scheme | {"method": one}, TEXT) for one in ("gptq", "gptq+finetune:steps=20"))
    assert divergence(tuned, build) < divergence(rounded, build)


@pytest.mark.parametrize(("mix", "architecture"), [("q2_k", "llama"), ("iq2_xs", "gpt2")])
def test_llama_cpp_computes_with_what_was_learned(tmp_path, mix, architecture):
    config = {"n_embd": 256, "n_layer": 1} if architecture == "gpt2" else WIDE | {"num_hidden_layers": 1}
    build = partial(uneven_model, architecture, **config)
    model = quantized(build, {"mix": mix, "method": "gptq+finetune:steps=8"}, TEXT[:5])
    norm = next(name for name, _ in model.named_parameters() if name.endswith(("ln_f.weight", "model.norm.weight")))
    assert not torch.equal(model.get_parameter(norm), build().get_parameter(norm))
    export_model(model, tmp_path / "model.gguf", "gguf", tokenizer=False)
    stored = {one.name: one.data for one in gguf.GGUFReader(tmp_path / "model.gguf").tensors}
    assert stored["output_norm.weight"].tolist() == model.get_parameter(norm).tolist()
    decoded = llama_quantized(tmp_path / "model.gguf", "F32", "--allow-requantize")
    assert distance(llama_logits(decoded, IDS[0].tolist()), logits(model)) < 2e-3


def test_learned_norms_have_the_checkpoints_dtype_and_are_switched_off_with_the_weights():
    model, floats = (tiny_llama().bfloat16().float() for _ in range(2))
    note_dtypes(model, {name: torch.bfloat16 for name, _ in model.named_parameters()})
    qbench.quantize(model, {"weights": "int2", "method": "finetune:steps=12"}, calibration=TEXT, keep_float=True)
    norm = model.model.norm.weight
    assert torch.equal(norm, norm.bfloat16().float())
    assert not torch.equal(norm, floats.model.norm.weight)
    with qbench.disable_quantization(model):
        assert torch.equal(logits(model), logits(floats))
    assert model.model.norm.weight is norm


def test_a_killed_run_ends_in_the_bytes_of_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(descent, "SECONDS_BETWEEN_SAVES", 0)
    scheme, reports = {"weights": "int2", "method": "finetune:steps=8"}, []

    def kill_once(step, done):
        reports.append(done)
        if len(reports) == 6:
            raise KeyboardInterrupt

    with resuming(tmp_path), listening(kill_once):
        with pytest.raises(KeyboardInterrupt):
            quantized(tiny_llama, scheme, TEXT)
        resumed = quantized(tiny_llama, scheme, TEXT)
    assert reports[5:] == [5 / 8, 5 / 8, 6 / 8, 7 / 8, 1]
    assert_same_state(resumed, quantized(tiny_llama, scheme, TEXT))
    assert divergence(resumed) < divergence(quantized(tiny_llama, "int2"))


def test_the_kl_at_some_positions_is_that_of_the_models_own_capped_logits():
    build = partial(uneven_model, "gemma2", final_logit_softcapping=0.5)
    model, ids = build(), token_ids(1, 16)
    qbench.quantize(model, "int3", keep_float=True)
    batches = read_batches(model, [{"input_ids": ids, "labels": ids}])
    loss = loss_for(model, partial(qbench.disable_quantization, model), batches, 4, keeps=True)
    wanted, got = (one(ids).logits[0, 1::4].log_softmax(-1) for one in (build(), model))
    expected = torch.nn.functional.kl_div(got, wanted, log_target=True, reduction="batchmean")
    torch.testing.assert_close(loss.terms(batches[0], 1, nullcontext)[1], expected, rtol=1e-2, atol=0)


@pytest.mark.slow
def test_a_suite_fine_tunes(project, cli):
    scheme = '[scheme.tuned]\nweights = "int2"\nmethod = "finetune:steps=100,lr=1e-3"'
    sections = ["[calibration]\ntokens = 4096\ncontext = 64", "[fidelity]\ntokens = 512\ncontext = 64"]
    result = cli("run", write_suite(project, scheme, *sections, schemes=("int2", "tuned")))
    assert result.code == 0, result.output
    cells = stored_cells()
    assert cells["tiny::tuned"]["metrics"]["kl"]["value"] < 0.8 * cells["tiny::int2"]["metrics"]["kl"]["value"]


def t5():
    torch.manual_seed(0)
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 64, "num_layers": 1, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=96, decoder_start_token_id=0, **sizes)).eval()


def bert(kind):
    torch.manual_seed(0)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "num_attention_heads": 4}
    return kind(hf.BertConfig(vocab_size=96, initializer_range=0.1, **sizes)).eval()


@pytest.mark.slow
@pytest.mark.filterwarnings("error:finetune")
@pytest.mark.parametrize(
    ("build", "more"),
    [
        (t5, {}),
        (partial(bert, hf.BertForMaskedLM), {"head": "int8"}),
        (partial(bert, hf.BertModel), {}),
        (partial(tiny_model, "mamba"), {}),
        (partial(tiny_model, "gpt_oss"), {}),
        (lambda: tiny_llama(tied=True).bfloat16(), {"head": "int4"}),
        (lambda: tiny_llama().half(), {"activations": "int8:static"}),
    ],
)
def test_other_models_learn_from_padded_batches(build, more):
    mask = (torch.arange(32) < torch.tensor([[32], [9], [20], [32]])).long()
    labels = {"labels": token_ids(4, 8)} if build is t5 else {}
    batches = [{"input_ids": ids[:4], "attention_mask": mask, **labels} for ids in TEXT]
    tuned = quantized(build, {"weights": "int2", "method": "finetune:steps=16", **more}, batches[1:])
    plain = quantized(build, {"weights": "int2", **more}, batches[1:] if "activations" in more else None)
    key = "last_hidden_state" if type(plain) is hf.BertModel else "logits"
    with torch.no_grad():
        found, untuned, expected = (one(**batches[0])[key].float() for one in (tuned, plain, build()))
    assert distance(found, expected) < distance(untuned, expected)
