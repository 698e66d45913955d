import copy
import warnings

import gguf
import numpy as np
import pytest
import torch

import qbench
from gguf_models import WIDE, converted, llama_quantized, run_llama, uneven_model
from llama_cpp_runner import llama_logits
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.tensors import TensorInfo
from qbench_quantizers.gguf.container.writer import write_file
from qbench_quantizers.gguf.conversion.convert import load_skeleton
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import token_ids

IDS = token_ids(1, 24)
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 4.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 32,
}


def rewritten(source, tensors=(), metadata=()):
    """A copy in which some tensors or keys are replaced, or with None removed. A tensor is an array or has a type."""
    file, tensors = open_model(source), dict(tensors)
    content = {name: (stored, stored.read()) for name, stored in file.tensors.items()}
    for name, new in tensors.items():
        if isinstance(new, np.ndarray):
            content[name] = TensorInfo(name, new.shape, "f32"), new
        elif new is None:
            del content[name]
        else:
            content[name] = (info := TensorInfo(name, content[name][0].shape, new)), np.zeros(info.nbytes, np.uint8)
    keys = {key: value for key, value in (dict(file.metadata.raw) | dict(metadata)).items() if value is not None}
    out = source.with_name("edited.gguf")
    write_file(out, keys, [info for info, _ in content.values()], lambda info: [content[info.name][1]])
    return out


def decoded_by_gguf(source):
    tensors = gguf.GGUFReader(source).tensors
    return rewritten(source, {one.name: np.array(gguf.dequantize(one.data, one.tensor_type)) for one in tensors})


def assert_runs_as(model, float_file, tolerance=1e-4):
    expected = llama_logits(float_file, IDS[0].tolist())
    assert (model(IDS).logits[0] - expected).abs().max() < tolerance * expected.abs().max()


@pytest.mark.parametrize(
    ("architecture", "config", "mix"),
    [
        ("gpt2", {}, "q4_k_m"),
        ("llama", {"attention_bias": True, "rope_parameters": LLAMA3}, "q3_k_m"),
        ("llama", {"tie_word_embeddings": True}, "iq4_xs"),
        ("mistral", {"head_dim": 32}, "q5_1"),
        ("qwen2", {}, "bf16"),
        ("qwen3", {"tie_word_embeddings": True}, "q2_k"),
    ],
)
def test_a_model_computes_what_llama_cpp_does_on_the_decoded_file(tmp_path, architecture, config, mix):
    model = uneven_model(architecture, **WIDE, **config)
    file = llama_quantized(converted(tmp_path, model), mix)
    planned = plan_model(load_skeleton(tmp_path / "model"), parse_scheme({"file": file}))
    plan = qbench.quantize(model, {"file": file})
    assert plan == planned
    stored = [one for one in gguf.GGUFReader(file).tensors if one.name != "rope_freqs.weight"]
    assert plan.nbytes == sum(one.n_bytes for one in stored)
    blocks = [one for one in model.buffers() if one.dtype == torch.uint8]
    assert plan.nbytes == sum(one.nbytes for one in (*model.parameters(), *blocks))
    assert_runs_as(model, decoded_by_gguf(file), 3e-3 if architecture == "gpt2" else 1e-4)


def test_shards_load_as_the_whole_file_does(tmp_path):
    whole, split = uneven_model(), uneven_model()
    file = llama_quantized(converted(tmp_path, whole), "q8_0")
    run_llama("llama-gguf-split", "--split-max-tensors", 8, file, tmp_path / "part")
    qbench.quantize(whole, {"file": file})
    qbench.quantize(split, {"file": tmp_path / "part-00001-of-00003.gguf"})
    assert torch.equal(whole(IDS).logits, split(IDS).logits)


@pytest.mark.parametrize("mix", ["f32", "q4_0"])
def test_a_tied_head_that_is_stored_apart_is_kept_apart(tmp_path, mix):
    model = uneven_model("gpt2", **WIDE)
    file = rewritten(converted(tmp_path, model), {"output.weight": 1.5 * model.lm_head.weight.numpy()})
    file = file if mix == "f32" else llama_quantized(file, mix)
    with pytest.warns(UserWarning, match="stores the tied head apart"), pytest.warns(match="such as output.weight"):
        plan = qbench.quantize(model, {"file": file})
    formats = {entry.role: entry.format for entry in plan.entries}
    assert (formats["embedding"], formats["head"]) == ((None, None) if mix == "f32" else ("q4_0", "q6_k"))
    model.tie_weights()
    assert_runs_as(model, decoded_by_gguf(file), 3e-3)


def test_the_files_floats_replace_the_models_and_a_difference_is_noticed(tmp_path):
    model = uneven_model()
    file = rewritten(converted(tmp_path, model), {"blk.1.ffn_norm.weight": np.full(64, 3.1, np.float32)})
    with pytest.warns(UserWarning, match="such as blk.1.ffn_norm.weight, differ from the model's"):
        qbench.quantize(model, {"file": file})
    assert_runs_as(model, file)
    with pytest.warns(UserWarning, match="float tensors are rounded to the model's bfloat16"):
        qbench.quantize(model.bfloat16(), {"file": file})


def test_keys_that_llama_cpp_has_defaults_for_may_be_absent(tmp_path):
    model = uneven_model(num_key_value_heads=4)
    absent = ["attention.head_count_kv", "attention.key_length", "attention.value_length", "rope.freq_base"]
    keys = dict.fromkeys(f"llama.{key}" for key in absent) | {"llama.rope.scaling.type": "none"}
    file = rewritten(converted(tmp_path, model), metadata=keys | {"llama.context_length": 64})
    with warnings.catch_warnings(action="error"):
        qbench.quantize(model, {"file": file})
    assert_runs_as(model, file)


@pytest.fixture(scope="module")
def llama_file(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("file"), uneven_model(**WIDE), "f16")


def assert_refused(model, file, message):
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(qbench.QbenchError, match=f"{file.name}: .*{message}"):
        qbench.quantize(model, {"file": file})
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("architecture", "config", "message"),
    [
        ("qwen2", {}, 'its architecture is "llama", but the model\'s is "qwen2"'),
        ("olmo", {}, 'the architecture "olmo" is not supported'),
        ("llama", {"seed": 1}, "are unrelated to its values"),
        ("llama", {"num_hidden_layers": 3}, "its llama.block_count is 2, but the model's is 3"),
        ("llama", {"num_attention_heads": 8, "num_key_value_heads": 4}, "head_count is 4, but the model's is 8"),
        ("llama", {"rms_norm_eps": 1e-5}, "epsilon is 1e-06, but the model's is 1e-05"),
        ("llama", {"rope_theta": 5e5}, "rope.freq_base is 10000, but the model's is 500000"),
        ("llama", {"rope_parameters": LLAMA3 | {"rope_theta": 1e4}}, "it lacks rope_freqs.weight"),
        ("llama", {"vocab_size": 400}, r"token_embd.weight has the shape \[384, 256\], but the model's is \[400"),
        ("llama", {"mlp_bias": True}, "it lacks blk.0.ffn_gate.bias and 5 more"),
    ],
)
def test_a_file_of_another_model_is_refused(llama_file, architecture, config, message):
    assert_refused(uneven_model(architecture, **WIDE, **config), llama_file, message)


@pytest.mark.parametrize(
    ("tensors", "metadata", "message"),
    [
        ({"output.weight": None}, {}, "it lacks output.weight"),
        ({"blk.0.attn_q.bias": np.zeros(256, np.float32)}, {}, "it holds blk.0.attn_q.bias"),
        ({"blk.1.ffn_up.weight": "q8_k"}, {}, "cannot run Q8_K, the type of blk.1.ffn_up.weight"),
        ({"output_norm.weight": np.full(256, np.nan, np.float32)}, {}, "output_norm.weight holds NaN"),
        ({}, {"llama.rope.scaling.factor": 2.0}, "rope.scaling.type is linear, but the model's is none"),
        ({}, {"llama.block_count": None}, "block_count is not set"),
        ({}, {"general.architecture": None}, "it is not a model"),
    ],
)
def test_a_file_that_cannot_be_run_is_refused(llama_file, tensors, metadata, message):
    assert_refused(uneven_model(**WIDE), rewritten(llama_file, tensors, metadata), message)


def test_other_rope_factors_are_refused(tmp_path):
    file = converted(tmp_path, uneven_model(rope_parameters=LLAMA3))
    assert_refused(uneven_model(rope_parameters=LLAMA3 | {"factor": 8.0}), file, "is not the model's rope scaling")
