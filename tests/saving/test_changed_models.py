"""Models that are not as their config, their skeleton or an earlier calibration has them."""

import json
import warnings

import pytest
import torch
import transformers
from torch import nn
from transformers import AutoTokenizer, RwkvConfig, RwkvForCausalLM

import qbench
from qbench import QbenchError
from qbench_quantizers.export.api import export_model
from saved_models import files_in, rewrite_manifest
from suite_files import tiny_tokenizer
from tiny_models import meta_model, tiny_llama, token_ids

STATIC = {"weights": "int8", "activations": "int8:static"}


def quantized(model, scheme="int8", **options):
    qbench.quantize(model, scheme, **options)
    return model


def logits(model):
    return model(token_ids()).logits


def replace_activation(model):
    model.model.layers[0].mlp.act_fn = nn.ReLU()


def remove_layer(model):
    del model.model.layers[1]


def narrow_head(model):
    model.lm_head = nn.Linear(64, 5, bias=False)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (replace_activation, "model.layers.0.mlp.act_fn is ReLU where the config gives SiLU"),
        (remove_layer, "model.layers.1 is missing where the config gives LlamaDecoderLayer"),
        (narrow_head, r"lm_head.weight is \[96, 64\], but was saved as \[5, 64\]"),
        (lambda model: setattr(model.config, "hidden_act", "none such"), "it fails with KeyError"),
    ],
)
def test_a_model_that_its_config_does_not_build_needs_a_skeleton(tmp_path, edit, cause):
    model, skeleton = tiny_llama(), meta_model("llama")
    edit(model)
    edit(skeleton)
    with pytest.warns(UserWarning, match=cause):
        qbench.save(quantized(model), tmp_path)
    with pytest.raises(QbenchError, match=f"{cause}.*pass it as model="):
        qbench.load(tmp_path)
    assert torch.equal(logits(qbench.load(tmp_path, skeleton)), logits(model))


@pytest.mark.parametrize(
    ("edit", "notice"),
    [
        (lambda model: setattr(model.model.layers[0].self_attn, "scaling", 5.0), "scaling is 5.0 .* take 0.25"),
        (lambda model: setattr(model.config, "rms_norm_eps", 0.01), "variance_epsilon is 1e-06 .* take 0.01"),
    ],
)
def test_a_setting_that_differs_from_the_config_is_saved_and_an_export_tells_of_it(tmp_path, edit, notice):
    model = quantized(tiny_llama(), "q8_0")
    edit(model)
    qbench.save(model, tmp_path / "saved")
    assert torch.equal(logits(qbench.load(tmp_path / "saved")), logits(model))
    with pytest.warns(UserWarning, match=notice):
        qbench.save(model, tmp_path / "file", to="gguf", tokenizer=False)


def test_everyday_edits_pass_without_a_word(tmp_path):
    model = tiny_llama()
    model.resize_token_embeddings(100, mean_resizing=False)
    model.config.pad_token_id, model.config.use_cache = 2, False
    model.gradient_checkpointing_enable()
    quantized(model)
    with warnings.catch_warnings(action="error", category=UserWarning):
        qbench.save(model, tmp_path / "saved")
        qbench.save(model, tmp_path / "exported", to="compressed-tensors", tokenizer=False)
    loaded = qbench.load(tmp_path / "saved")
    assert torch.equal(logits(loaded), logits(model))
    assert not loaded.is_gradient_checkpointing


def test_a_model_that_has_rescaled_its_weights_is_not_exported(tmp_path):
    model = RwkvForCausalLM(RwkvConfig(vocab_size=96, hidden_size=32, num_hidden_layers=3, rescale_every=1)).eval()
    with warnings.catch_warnings(action="ignore"), pytest.raises(QbenchError, match="rescales its weights"):
        qbench.save(quantized(model), tmp_path, to="compressed-tensors")


def without(name):
    def change(body):
        body["tensors"] = [one for one in body["tensors"] if name not in one["names"]]
        body["plan"]["entries"] = [one for one in body["plan"]["entries"] if one["name"] != name]
        body["transformers"]["config"]["transformers_version"] = "5.0.0"

    return change


def test_a_table_that_only_a_later_transformers_keeps_is_computed_and_a_weight_is_not(tmp_path):
    model = quantized(tiny_llama())
    qbench.save(model, tmp_path)
    (tmp_path / "config.json").unlink()
    rewrite_manifest(tmp_path, without("model.rotary_emb.inv_freq"))
    assert torch.equal(logits(qbench.load(tmp_path)), logits(model))
    rewrite_manifest(tmp_path, without("model.norm.weight"))
    with pytest.raises(QbenchError, match=r"model\.norm\.weight is not in the folder.*than 5\.0\.0, which saved it"):
        qbench.load(tmp_path)


def test_a_table_that_transformers_does_not_compute_is_not_made_up(tmp_path, monkeypatch):
    qbench.save(quantized(tiny_llama()), tmp_path)
    (tmp_path / "config.json").unlink()
    rewrite_manifest(tmp_path, without("model.rotary_emb.inv_freq"))
    monkeypatch.setattr("transformers.PreTrainedModel._init_weights", lambda *_: None)
    with pytest.raises(QbenchError, match="inv_freq is not in the folder"):
        qbench.load(tmp_path)


def test_tensors_in_a_list_may_not_stay_on_the_meta_device(tmp_path):
    def build():
        layer = nn.Linear(32, 4)
        layer.filters = [torch.eye(4)]
        return layer

    qbench.save(quantized(build()), tmp_path)
    with torch.device("meta"):
        skeleton = build()
    with pytest.raises(QbenchError, match="its list filters are not saved"):
        qbench.load(tmp_path, skeleton)
    assert torch.equal(qbench.load(tmp_path, build()).filters[0], torch.eye(4))


@pytest.mark.parametrize("options", [{}, {"only": "calibration"}, {"to": "compressed-tensors"}], ids=str)
def test_saving_waits_for_the_end_of_a_block_that_changes_what_runs(tmp_path, options):
    model = quantized(tiny_llama(), STATIC, calibration=[token_ids()], keep_float=True)
    with qbench.estimate_ranges(model):
        logits(model)
        with pytest.raises(QbenchError, match="when estimate_ranges ends"):
            qbench.save(model, tmp_path, **options)
    with qbench.disable_quantization(model, "*.1.mlp"), pytest.raises(QbenchError, match=r"1\.mlp.*switched off"):
        qbench.save(model, tmp_path, **options)
    assert not files_in(tmp_path)


def test_ranges_that_were_estimated_under_other_scales_are_noticed(tmp_path):
    def smoothed(seed):
        return quantized(tiny_llama(), STATIC | {"method": "smoothquant"}, calibration=[token_ids(seed=seed)])

    qbench.save(smoothed(0), tmp_path, only="calibration")
    with warnings.catch_warnings(action="error", category=UserWarning):
        qbench.load(tmp_path, smoothed(0))
    with pytest.warns(UserWarning, match="other packed weights"):
        qbench.load(tmp_path, smoothed(1))


def test_a_tokenizer_with_named_templates_stays_with_the_model(tmp_path):
    model, tokenizer, folder = quantized(tiny_llama()), tiny_tokenizer(), tmp_path / "saved"
    tokenizer.chat_template = {"default": "a", "tool use": "b"}
    for _ in range(2):
        qbench.save(model, folder, tokenizer=tokenizer)
    before = files_in(folder)
    assert {*json.loads(before["qbench.json"])["other_files"]} >= {"additional_chat_templates/tool use.jinja"}
    for target in (folder, tmp_path / "copy"):
        qbench.save(qbench.load(folder), target)
        assert files_in(target) == before
    assert AutoTokenizer.from_pretrained(tmp_path / "copy").chat_template == tokenizer.chat_template
    qbench.save(qbench.load(folder), folder, tokenizer=False)
    assert not any("template" in name or "token" in name for name in files_in(folder))


@pytest.mark.parametrize("edit", ["config", "buffer"])
def test_an_export_tells_of_rotary_frequencies_that_a_loader_will_not_compute(tmp_path, edit):
    qbench.quantize(model := tiny_llama().bfloat16(), "int8:group=32")
    assert not any("inv_freq" in one for one in export_model(model, tmp_path / "a", "gguf", tokenizer=False).notices)
    if edit == "config":
        model.config.rope_parameters["rope_theta"] = 50.0
    else:
        model.model.rotary_emb.inv_freq /= 4
    assert "inv_freq has other values" in export_model(model, tmp_path / "b", "gguf", tokenizer=False).notices[0]


def test_no_generation_setting_keeps_a_saved_model_from_loading(tmp_path):
    qbench.quantize(model := tiny_llama(), "int8")
    model.generation_config.compile_config = transformers.CompileConfig()
    qbench.save(model, tmp_path / "export", to="compressed-tensors", tokenizer=False)
    assert transformers.GenerationConfig.from_pretrained(tmp_path / "export").eos_token_id == 2
    model.generation_config.num_return_sequences = 3  # which transformers refuses without sampling
    qbench.save(model, tmp_path / "saved")
    assert qbench.load(tmp_path / "saved").generation_config.num_return_sequences == 3
    with pytest.raises(QbenchError, match="load it with from_pretrained"):
        qbench.load(tmp_path / "export")


@pytest.mark.parametrize("to", [None, "compressed-tensors"])
@pytest.mark.parametrize("part", ["config", "generation_config"])
def test_a_setting_that_json_cannot_hold_is_refused(tmp_path, to, part):
    qbench.quantize(model := tiny_llama(), "int8")
    getattr(model, part).callback = object()
    with pytest.raises(QbenchError, match=f"model.{part}: JSON cannot hold"):
        qbench.save(model, tmp_path / "out", to=to, tokenizer=False)
    assert not any(tmp_path.iterdir())


def test_the_tokenizer_is_found_from_another_working_folder(tmp_path, monkeypatch):
    qbench.quantize(model := tiny_llama(), "int8")
    qbench.save(model, tmp_path / "first", tokenizer=tiny_tokenizer())
    monkeypatch.chdir(tmp_path)
    loaded = qbench.load("first")
    monkeypatch.chdir(tmp_path.parent)
    qbench.save(loaded, tmp_path / "second")
    assert (tmp_path / "second" / "tokenizer.json").is_file()
