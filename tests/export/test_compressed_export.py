import json
import re

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

from exported import distance, loaded, logits, quantized
from gguf_models import uneven_model
from qbench import QbenchError
from qbench_quantizers.checkpoint.quantized.matrices import pack_bits
from qbench_quantizers.export.api import check_export, export_model
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import meta_model

pytest.importorskip("compressed_tensors")

MIXED = {"weights": "int4", "rules": [{"match": "*.0.mlp", "weights": "keep"}, {"match": "*.mlp", "weights": "fp8"}]}


def export(model, folder, to="transformers"):
    """What vLLM allows of these is in test_vllm_rules.py."""
    return export_model(model, folder, to, tokenizer=False).notices


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same_weights(theirs, ours):
    """Bit for bit, in the dtype that they were loaded in."""
    for name, _ in uneven_model(ours.config.model_type).named_parameters(remove_duplicate=False):
        owner, _, leaf = name.rpartition(".")
        packed = getattr(ours.get_submodule(owner), f"{leaf}_packed", None)
        expected = ours.get_parameter(name) if packed is None else packed.tensor().decode()
        found = theirs.get_parameter(name)
        assert torch.equal(found, expected.to(found.dtype)), name


@pytest.mark.parametrize(
    ("scheme", "architecture", "storage"),
    [
        *((name, "llama", "pack-quantized") for name in ("int8", "int4", "int2", "int3:scale=channel", "int7")),
        *((f"int5:{options}", "qwen2", "pack-quantized") for options in ("symmetric=true", "scale=tensor")),
        ("int6:scale=16x32", "phi", "pack-quantized"),
        ("int8:symmetric=false", "gpt_neox", "pack-quantized"),
        *((f"fp8:scale={scale}", "llama", "naive-quantized") for scale in ("channel", "tensor", "block")),
        ({"weights": "int4", "method": "gptq"}, "qwen3", "pack-quantized"),
        ({"weights": "int4", "method": "awq"}, "qwen2", "pack-quantized"),
        ({"weights": "int4", "method": "awq:fold=only"}, "gemma2", "pack-quantized"),
        ({"weights": "fp8", "method": "smoothquant+gptq"}, "llama", "naive-quantized"),
        (MIXED, "llama", "mixed-precision"),
        ({"weights": "int4", "head": "int8"}, "llama", "mixed-precision"),
        ("int8", "falcon", "naive-quantized"),
        ({"weights": "int4:symmetric=true", "method": "gptq"}, "mixtral", "pack-quantized"),
        ("fp8:scale=tensor", "mixtral", "naive-quantized"),
        ({"weights": "int4", "rules": [{"match": "*.experts", "weights": "fp8"}]}, "qwen3_moe", "mixed-precision"),
        ({"weights": "int8", "rules": [{"match": "*.0.*.experts", "weights": "keep"}]}, "qwen3_moe", "pack-quantized"),
        ({"rules": [{"match": "*.self_attn", "weights": "int4"}]}, "mixtral", "pack-quantized"),
        ({"rules": [{"match": "*.self_attn", "weights": "int4"}]}, "gpt_oss", "pack-quantized"),
    ],
)
def test_transformers_loads_the_very_same_weights(tmp_path, scheme, architecture, storage):
    model = quantized(scheme, architecture)
    export(model, tmp_path)
    assert config_of(tmp_path)["quantization_config"]["format"] == storage
    theirs = loaded(tmp_path)
    assert_same_weights(theirs, model)
    assert distance(logits(theirs), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("scheme", "architecture"),
    [
        *((name, "llama") for name in ("mxfp4", "mxfp6", "mxfp8", "mx4", "nvfp4")),
        ({"weights": "mxfp4", "method": "gptq"}, "qwen3_moe"),
        ({"rules": [{"match": "*.experts", "weights": "mxfp4"}]}, "mixtral"),
    ],
)
def test_the_formats_that_load_in_bfloat16_say_so(tmp_path, scheme, architecture):
    model = quantized(scheme, architecture)
    assert any("config.json asks for bfloat16" in notice for notice in export(model, tmp_path))
    theirs = loaded(tmp_path)
    assert theirs.dtype == torch.bfloat16
    assert_same_weights(theirs, model)
    assert distance(logits(theirs), logits(model)) < distance(logits(uneven_model(architecture)), logits(model)) / 3


@pytest.mark.parametrize(
    "scheme",
    [
        "fp8-w8a8",
        {"weights": "fp8", "activations": "fp8:static", "kv_cache": "fp8:static"},
        {"weights": "fp8", "activations": "fp8:scale=32", "head": "fp8"},
        {"weights": "int8", "activations": "int8:static,symmetric=false", "method": "smoothquant"},
        {"weights": "int4", "activations": "int8:symmetric=false", "kv_cache": "int8:static,symmetric=false"},
        {"weights": "int4:symmetric=true", "activations": "fp8", "kv_cache": "int4:scale=8"},
        {"weights": "int8", "rules": [{"match": "*.down_proj", "input": "fp8:static"}]},
        {"activations": "fp8:static"},
        {"kv_cache": "fp8"},
    ],
    ids=str,
)
def test_transformers_rounds_activations_and_the_cache_as_we_do(tmp_path, scheme):
    model = quantized(scheme)
    assert export(model, tmp_path) == ()
    theirs = loaded(tmp_path)
    # A value on the edge between two codes may fall either way, and takes the later positions with it.
    assert distance(logits(theirs)[:4], logits(model)[:4]) < 1e-5
    assert distance(logits(theirs), logits(model)) < distance(logits(uneven_model()), logits(model)) / 3


@pytest.mark.parametrize(("format", "notice"), [("int8", "over 127.5, not 127"), ("int8:static", "-128, not -127")])
def test_symmetric_int8_activations_differ_only_as_the_notice_says(tmp_path, format, notice):
    model = quantized({"weights": "int8", "activations": format})
    [said] = export(model, tmp_path)
    assert notice in said
    theirs, x = loaded(tmp_path), 3 * torch.randn(5, 64, generator=torch.Generator().manual_seed(0))
    assert_same_weights(theirs, model)
    layer, quantizer = theirs.model.layers[0].mlp.up_proj, model.model.layers[0].mlp.up_proj.weight_packed.activations
    step = quantizer.scales().scale if quantizer.static else x.abs().amax(1, keepdim=True) / 127.5
    torch.testing.assert_close(layer(x), (x / step).round().clamp(-128, 127) * step @ layer.weight.T)


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6"])
def test_mx_activations_scaled_by_even_are_the_librarys(tmp_path, format):
    model = quantized({"weights": format, "activations": f"{format}:scale=even"}, dtype=torch.bfloat16)
    assert export(model, tmp_path) == ()
    x = torch.randn(50, 64, generator=torch.Generator().manual_seed(0)).bfloat16()
    theirs, ours = (one.model.layers[0].mlp.up_proj(x).float() for one in (loaded(tmp_path), model))
    assert distance(theirs.detach(), ours) < 0.005


@pytest.mark.parametrize("format", ["int4", "int8", "fp8"])
def test_scales_that_a_loader_will_round_are_stored_whole_and_noticed(tmp_path, format):
    model = quantized(format, dtype=torch.bfloat16)
    [notice] = export(model, tmp_path)
    assert "casts them to the model's bfloat16, which moves them by up to 0.3" in notice
    assert config_of(tmp_path)["dtype"] == "bfloat16"
    assert_same_weights(loaded(tmp_path, dtype=torch.float32), model)


@pytest.mark.parametrize(("dtype", "format"), [(torch.float32, "int8"), (torch.float16, "int4")])
def test_scales_that_the_models_dtype_holds_need_no_notice(tmp_path, dtype, format):
    assert export(quantized(format, dtype=dtype), tmp_path) == ()


def test_a_tied_float_head_is_stored_once_and_a_packed_one_apart(tmp_path):
    for head, names in {"keep": set(), "int8": {"weight_packed", "weight_scale", "weight_shape"}}.items():
        model = quantized({"weights": "int4", "head": head}, tie_word_embeddings=True)
        notices = export(model, tmp_path / head)
        stored = load_file(tmp_path / head / "model.safetensors")
        assert {name.removeprefix("lm_head.") for name in stored if "lm_head" in name} == names
        assert any("stored apart" in notice for notice in notices) == bool(names)
        assert distance(logits(loaded(tmp_path / head)), logits(model)) < 1e-5


def test_a_single_format_is_written_as_llm_compressor_writes_it(tmp_path):
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme

    export(quantized("int8-w8a8"), tmp_path)
    config = QuantizationConfig.model_validate(config_of(tmp_path)["quantization_config"])
    [group], preset = config.config_groups.values(), preset_name_to_scheme("W8A8", ["Linear"])
    assert group.model_dump(exclude={"format"}) == preset.model_dump(exclude={"format"})
    assert (config.format, config.ignore) == ("int-quantized", ["lm_head"])


def test_experts_take_their_checkpoints_names(tmp_path):
    uneven_model("mixtral").save_pretrained(tmp_path / "float")
    export(quantized("fp8", "mixtral"), tmp_path / "fp8")
    floats, ours = (load_file(tmp_path / name / "model.safetensors") for name in ("float", "fp8"))
    assert {name: one.shape for name, one in ours.items() if not name.endswith("_scale")} == {
        name: one.shape for name, one in floats.items()
    }
    assert "model.layers.1.block_sparse_moe.gate" in config_of(tmp_path / "fp8")["quantization_config"]["ignore"]


def test_a_large_model_is_cut_into_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("qbench_quantizers.checkpoint.tensors.SHARD_BYTES", 30_000)
    model = quantized("int4")
    export(model, tmp_path)
    assert len(list(tmp_path.glob("model-*-of-*.safetensors"))) > 2
    assert_same_weights(loaded(tmp_path), model)


@pytest.mark.parametrize(
    ("scheme", "architecture", "notice"),
    [
        ("mxfp4", "llama", "on a Blackwell GPU, vLLM rounds the inputs"),
        ({"weights": "int8", "head": "int8"}, "llama", "embed_tokens.weight is stored as the floats"),
        ({"weights": "mxfp4", "activations": "mxfp4"}, "llama", "its own rule, not by floor"),
        ("fp8-w8a8", "mixtral", "leaves the inputs of experts float"),
    ],
)
def test_where_a_loader_will_differ_is_noticed(tmp_path, scheme, architecture, notice):
    assert re.search(notice, "\n".join(export(quantized(scheme, architecture), tmp_path, "compressed-tensors")))


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(bits=st.integers(2, 8), rows=st.integers(1, 3), cols=st.integers(1, 70), seed=st.integers(0, 999))
def test_bits_are_packed_as_the_library_packs_them(bits, rows, cols, seed):
    from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32

    codes = torch.randint(1 << bits, (rows, cols), generator=torch.Generator().manual_seed(seed))
    theirs = pack_to_int32((codes - (1 << bits - 1)).to(torch.int8), bits)
    assert torch.equal(pack_bits(codes.to(torch.uint8), bits, 4).view(torch.int32), theirs)


@pytest.mark.parametrize(
    ("scheme", "architecture", "cause"),
    [
        ("q4_k_m", "llama", "compressed-tensors cannot express q.*no such format"),
        ({"weights": "q4_0"}, "llama", 'Use "int4:symmetric=true"'),
        ("fp8:element=e5m2", "llama", "no E5M2 floats"),
        ("mx4:group=16", "llama", "whole blocks of 32"),
        ({"weights": "int4", "head": "int4"}, "llama", "Embedding unless it has a byte for each weight"),
        ("int4", "falcon", "FalconLinear unless it has a byte for each weight"),
        ("int8", "gpt2", "this is a Conv1D. Export GPT-2 to gguf"),
        ({"weights": "int4", "method": "hadamard+gptq"}, "llama", "hadamard rotates"),
        ({"weights": "int8", "activations": "int8:scale=channel"}, "llama", "static scales are one for a whole tensor"),
        ({"weights": "int8", "activations": "fp8:element=e5m2"}, "llama", "no E5M2 floats"),
        ({"weights": "int8", "matmuls": "int8"}, "llama", r"self_attn \(matmuls\): an export quantizes only"),
        ({"weights": "int8", "rules": [{"match": "*.mlp", "output": "int8"}]}, "llama", r"mlp \(output\)"),
        ({"weights": "int8", "rules": [{"match": "*.0.*", "kv_cache": "fp8"}]}, "llama", "the cache of every layer"),
        ({"weights": "int8", "kv_cache": "fp8"}, "gpt_neox", "does not find the cache"),
        *(({"kv_cache": "fp8"}, name, "where the config has num_key_value_heads") for name in ("opt", "gptj")),
        ({"weights": "int8", "kv_cache": "fp8:scale=channel"}, "llama", "one for a whole tensor"),
        ("int4", "mixtral", "no zero points for experts"),
        ("int8-w8a8", "mixtral", "no W8A8 integer experts"),
        *((name, "mixtral", "misreads these scales") for name in ("nvfp4", "mxfp8", "fp8:scale=block")),
        ({"weights": "fp8", "activations": "fp8:static"}, "mixtral", "no static scales for experts"),
        ({"weights": "fp8", "method": "awq"}, "mixtral", "fold=only"),
        ({"weights": "fp8", "rules": [{"match": "*.0.mlp", "weights": "int8"}]}, "mixtral", "all experts in one"),
        ("fp8", "gpt_oss", "experts only as floats"),
    ],
)
def test_what_transformers_cannot_load_is_refused_with_no_weights_loaded(scheme, architecture, cause):
    with pytest.raises(QbenchError, match=cause):
        check_export(meta_model(architecture), parse_scheme(scheme), "transformers")
