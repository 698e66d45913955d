import json
from pathlib import Path

import gguf
import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM

from gguf_models import converted, uneven_model
from llama_cpp_runner import llama_logits, llama_token_ids
from qbench_quantizers.checkpoint import tensors
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.conversion.convert import convert
from suite_files import save_checkpoint, tiny_tokenizer
from tiny_models import token_ids

IDS = token_ids(1, 48)


def rope(kind, **keys):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0, **keys}}


YARN = {"original_max_position_embeddings": 32}
LLAMA3 = rope("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **YARN)


def assert_same_logits(file, model, ids=IDS, tolerance=1e-4):
    expected = model(ids).logits[0]
    assert (llama_logits(file, ids[0].tolist()) - expected).abs().max() < tolerance * expected.abs().max()


def tensors_of(file):
    return {tensor.name: tensor for tensor in gguf.GGUFReader(file).tensors}


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    save_file(change({name: one.clone() for name, one in tensors.items()}), folder / "model.safetensors")


@pytest.mark.parametrize(
    ("architecture", "config"),
    [
        ("gpt2", {}),
        ("gpt2", {"tie_word_embeddings": False, "n_inner": 96, "layer_norm_epsilon": 0.01}),
        ("llama", {"tie_word_embeddings": True, "vocab_size": 400, "rms_norm_eps": 0.01}),
        ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
        ("llama", LLAMA3),
        ("llama", rope("linear")),
        ("llama", rope("yarn", **YARN)),
        ("llama", rope("yarn", attention_factor=1.5, **YARN)),
        ("mistral", {"head_dim": 8, "num_key_value_heads": 1}),
        ("qwen2", {"tie_word_embeddings": True}),
        ("qwen2", rope("yarn", mscale=2.0, mscale_all_dim=1.0, **YARN)),
        ("qwen3", {"head_dim": 32}),
        ("qwen3", rope("yarn", **YARN) | {"tie_word_embeddings": True}),
    ],
)
def test_llama_cpp_gives_the_logits_of_transformers(tmp_path, architecture, config):
    model = uneven_model(architecture, **config)
    file = converted(tmp_path, model)
    assert ("output.weight" in tensors_of(file)) != model.config.tie_word_embeddings
    # ggml looks GELU up in a table of float16.
    assert_same_logits(file, model, tolerance=2e-3 if architecture == "gpt2" else 1e-4)


@pytest.mark.parametrize(("type", "dtype", "number"), [("f16", torch.float16, 1), ("bf16", torch.bfloat16, 32)])
def test_matrices_take_the_type_and_the_rest_stay_float32(tmp_path, type, dtype, number):
    model = uneven_model("gpt2")
    file = converted(tmp_path, model, type)
    tensors = tensors_of(file)
    narrow = {name for name, tensor in tensors.items() if tensor.tensor_type.name == type.upper()}
    assert narrow == {name for name, tensor in tensors.items() if len(tensor.shape) == 2} - {"position_embd.weight"}
    expected = model.transformer.h[1].mlp.c_fc.weight.T.contiguous().to(dtype)
    assert tensors["blk.1.ffn_up.weight"].data.tobytes() == expected.view(torch.uint8).numpy().tobytes()
    assert gguf.GGUFReader(file).fields["general.file_type"].contents() == number
    assert_same_logits(file, model, tolerance=0.05)


@pytest.mark.parametrize(
    ("architecture", "config"),
    [("mistral", {}), ("qwen2", {"use_sliding_window": True, "max_window_layers": 1})],
)
def test_a_sliding_window_becomes_the_context(tmp_path, architecture, config):
    model = uneven_model(architecture, sliding_window=32, **config)
    done = convert(save_checkpoint(tmp_path / "model", model), tmp_path / "a.gguf", "f32")
    assert done.context == 32
    assert "context is 32 tokens" in done.notices[0]
    assert_same_logits(tmp_path / "a.gguf", model, IDS[:, :32])


@pytest.mark.parametrize("name", ["from-Phi-3", "dolphi3", "modern-bert-taught"])
def test_a_name_does_not_change_how_llama_cpp_reads_the_file(tmp_path, name):
    convert(save_checkpoint(tmp_path / name), tmp_path / "a.gguf")
    assert llama_token_ids(tmp_path / "a.gguf", ["</s>  a"]) == [tiny_tokenizer().encode("</s>  a")]


def test_a_file_without_a_tokenizer_runs_on_ids(tmp_path):
    model = uneven_model()
    model.save_pretrained(tmp_path)
    with pytest.raises(QbenchError, match="--no-tokenizer"):
        convert(tmp_path, tmp_path / "a.gguf")
    convert(tmp_path, tmp_path / "a.gguf", "f32", tokenizer=False)
    assert_same_logits(tmp_path / "a.gguf", model)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("form", ["shards", "pickle", "old pickle", "small chunks"])
def test_every_way_of_storing_and_reading_gives_one_file(tmp_path, monkeypatch, architecture, form):
    model = uneven_model(architecture, tie_word_embeddings=True)
    expected, folder = converted(tmp_path, model).read_bytes(), tmp_path / "model"
    if form == "small chunks":
        monkeypatch.setattr(tensors, "_CHUNK_WEIGHTS", 1100)
    else:
        (folder / "model.safetensors").unlink()
    if form == "shards":
        model.save_pretrained(folder, max_shard_size="60KB")
    elif "pickle" in form:
        torch.save(model.state_dict(), folder / "pytorch_model.bin", _use_new_zipfile_serialization=form == "pickle")
    shares = [0.0]
    done = convert(folder, tmp_path / "again.gguf", "f32", progress=shares.append)
    assert not done.notices
    assert (
        round(torch.tensor(shares, dtype=torch.float64).diff().max().item() * done.parameters) <= tensors._CHUNK_WEIGHTS
    )
    assert (tmp_path / "again.gguf").read_bytes() == expected


def test_gpt2s_own_checkpoint_has_no_prefix_and_holds_masks(tmp_path):
    expected = converted(tmp_path, uneven_model("gpt2")).read_bytes()
    extra = {"h.0.attn.bias": torch.ones(1, 1, 8, 8).bool(), "summary.weight": torch.ones(2)}
    edit_weights(tmp_path / "model", lambda old: {k.removeprefix("transformer."): v for k, v in old.items()} | extra)
    (notice,) = convert(tmp_path / "model", tmp_path / "again.gguf", "f32", partial=True).notices
    assert notice.startswith("1 of the checkpoint's tensors")
    assert (tmp_path / "again.gguf").read_bytes() == expected


@pytest.mark.parametrize("embedding", ["differs", "is absent"])
def test_a_head_stored_under_a_tied_config_is_read_as_transformers_reads_it(tmp_path, embedding):
    folder = save_checkpoint(tmp_path / "model", uneven_model(tie_word_embeddings=True))
    head, dropped = uneven_model(seed=1).lm_head.weight, "embed_tokens" if embedding == "is absent" else "none"
    edit_weights(folder, lambda old: {k: v for k, v in old.items() if dropped not in k} | {"lm_head.weight": head})
    convert(folder, tmp_path / "a.gguf", "f32")
    assert_same_logits(tmp_path / "a.gguf", AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False))


@pytest.mark.parametrize(
    ("architecture", "config", "message"),
    [
        ("llama", {"model_type": "olmo"}, 'the architecture "olmo" is not supported'),
        ("llama", {"model_type": "homemade"}, 'the architecture "homemade" is not supported'),
        ("llama", {"hidden_act": "relu"}, "hidden_act is 'relu'"),
        ("llama", {"is_causal": False}, "is_causal is False"),
        ("llama", rope("linear", factor=0.0), "factor is 0.0"),
        ("llama", rope("dynamic"), "rope_type is 'dynamic'"),
        ("llama", rope("yarn", beta_fast=16.0, **YARN), "beta_fast is 16.0"),
        ("llama", rope("yarn", truncate=False, **YARN), "truncate is False"),
        ("llama", rope("linear", partial_rotary_factor=0.5), "partial_rotary_factor is 0.5"),
        ("llama", {"quantization_config": {"quant_method": "gptq"}}, "already quantized"),
        ("llama", {"intermediate_size": 128}, r"gate_proj.weight has the shape \[96, 64\], but config.json"),
        ("llama", {"num_hidden_layers": 3}, "lacks 9 of the model's weights"),
        ("llama", {"vocab_size": 300}, "the model has 300 tokens"),
        ("llama", {"hidden_size": "wide"}, "^config.json cannot be read"),
        ("qwen2", LLAMA3, "rope_type is 'llama3', and llama.cpp's qwen2"),
        ("qwen2", {"head_dim": 32}, "head_dim is 32"),
        ("qwen3", {"attention_bias": True}, "attention_bias is True"),
        ("gpt2", {"activation_function": "gelu"}, "activation_function is 'gelu'"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx is True"),
    ],
)
def test_a_model_that_no_file_can_stand_for_is_refused(tmp_path, architecture, config, message):
    path = save_checkpoint(tmp_path / "model", uneven_model(architecture)) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | config))
    with pytest.raises(QbenchError, match=message):
        convert(path.parent, tmp_path / "a.gguf")
    assert not (tmp_path / "a.gguf").exists()


@pytest.mark.parametrize(("value", "message"), [(float("nan"), "holds NaN"), (-1e5, "overflows F16.*bf16")])
def test_a_weight_that_does_not_fit_leaves_the_older_file(tmp_path, value, message):
    model = uneven_model()
    model.model.layers[1].mlp.up_proj.weight[3, 5] = value
    (tmp_path / "f16.gguf").write_text("older")
    with pytest.raises(QbenchError, match=f"^model.layers.1.mlp.up_proj.weight .*{message}"):
        converted(tmp_path, model, "f16")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["f16.gguf", "model"]
    assert (tmp_path / "f16.gguf").read_text() == "older"


@pytest.mark.hub
def test_llama_cpp_runs_a_real_model_that_was_converted_and_quantized(tmp_path, cli):
    folder = Path(snapshot_download("HuggingFaceTB/SmolLM2-135M", allow_patterns=["*.json", "model.safetensors"]))
    convert(folder, tmp_path / "f16.gguf")
    assert cli("gguf", "quantize", tmp_path / "f16.gguf", tmp_path / "q.gguf", "Q5_K_M").code == 0
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = ["one, two, three, four,", "naïve 日本語 🙂\r\n\n  12345 it's<|im_start|>  "]
    ids = llama_token_ids(tmp_path / "q.gguf", texts)
    assert ids == [tokenizer.encode(text).ids for text in texts]
    assert tokenizer.decode([llama_logits(tmp_path / "q.gguf", ids[0])[-1].argmax()]) == " five"


def test_damaged_weights_and_an_output_among_the_inputs_are_refused(tmp_path):
    weights = save_checkpoint(tmp_path / "model") / "model.safetensors"
    (tmp_path / "link.gguf").symlink_to(weights)
    with pytest.raises(QbenchError, match="would overwrite the input"):
        convert(weights.parent, tmp_path / "link.gguf")
    weights.write_bytes(weights.read_bytes()[:-100])
    with pytest.raises(QbenchError, match=r"^model.safetensors cannot be read"):
        convert(weights.parent, tmp_path / "a.gguf")
