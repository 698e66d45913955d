import gguf
import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qbench
from exported import IDS, distance, logits, quantized
from gguf_models import WIDE, converted, llama_quantized, uneven_model
from llama_cpp_runner import llama_logits, llama_token_ids
from qbench import QbenchError
from qbench_quantizers.export.api import check_export, export_model
from qbench_quantizers.export.gguf_file import ggml_rows, ggml_type
from qbench_quantizers.gguf.container.tensors import ggml_name
from qbench_quantizers.planning.scheme import parse_scheme
from suite_files import tiny_tokenizer
from tiny_models import meta_model

EVEN = {"hidden_size": 64, "intermediate_size": 128}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
LLAMA3 |= {"low_freq_factor": 1.0, "high_freq_factor": 4.0}


def stored(file):
    return {one.name: (one.tensor_type.name, one.data.tobytes()) for one in gguf.GGUFReader(file).tensors}


@pytest.mark.parametrize(
    ("scheme", "architecture", "config"),
    [
        ("q4_k_m", "llama", WIDE | {"tie_word_embeddings": True}),
        ({"mix": "iq3_m", "method": "imatrix"}, "qwen3", WIDE),
        ("q5_1", "gpt2", {}),
        ({"weights": "int4:symmetric=true", "method": "gptq"}, "llama", {"attention_bias": True}),
        ({"weights": "int4", "method": "awq"}, "llama", {"rope_parameters": LLAMA3}),
        ({"weights": "int3:scale=64", "head": "int8:group=32"}, "gpt2", {}),
        ({"weights": "mxfp4", "method": "gptq", "rules": [{"match": "*.0.mlp", "weights": "keep"}]}, "qwen2", {}),
        ("nvfp4", "llama", EVEN),
        ("nvfp4", "qwen3", EVEN),
    ],
)
def test_llama_cpp_gives_the_quantized_models_logits(tmp_path, scheme, architecture, config):
    model, file = quantized(scheme, architecture, **config), tmp_path / "model.gguf"
    export_model(model, file, "gguf", tokenizer=False)
    expected, floats = logits(model), logits(uneven_model(architecture, **config))
    # llama.cpp rounds activations to 8 bits for packed weights. Once it has decoded them itself, it rounds nothing.
    assert distance(llama_logits(file, IDS[0].tolist()), expected) < distance(floats, expected) / 2
    decoded = llama_quantized(file, "F32", "--allow-requantize")
    assert distance(llama_logits(decoded, IDS[0].tolist()), expected) < (2e-3 if architecture == "gpt2" else 1e-4)


@pytest.mark.parametrize("tied", [True, False])
def test_a_mix_has_the_tensors_that_llama_quantize_makes(tmp_path, tied):
    config = WIDE | {"tie_word_embeddings": tied}
    theirs = llama_quantized(converted(tmp_path, uneven_model(**config)), "Q4_K_M")
    export_model(quantized("q4_k_m", **config), tmp_path / "ours.gguf", "gguf", tokenizer=False)
    assert stored(tmp_path / "ours.gguf") == stored(theirs)
    assert gguf.GGUFReader(tmp_path / "ours.gguf").fields["general.file_type"].contents() == 15


HELD = {
    **dict.fromkeys(("int2", "int3", "int2:symmetric=true", "int4:symmetric=true,scale=64"), "q4_0"),
    **dict.fromkeys(("int4", "int4:group=128", "int5:symmetric=true"), "q5_0"),
    **dict.fromkeys(("int5", "int6:symmetric=true", "int7", "int8:group=32"), "q8_0"),
    **dict.fromkeys(("mxfp4", "mx4", "mx4:group=64"), "ggml_mxfp4"),
}


@pytest.mark.parametrize(("format", "type"), HELD.items())
@settings(max_examples=10, deadline=None, derandomize=True, database=None)
@given(seed=st.integers(0, 999), exponent=st.integers(-140, 10), offset=st.sampled_from([0, 5, -5]))
def test_ggml_blocks_hold_the_very_same_values(format, type, seed, exponent, offset):
    weight = (torch.randn(3, 128, generator=torch.Generator().manual_seed(seed)) + offset) * 2.0**exponent
    weight[1, :64] = 0
    packed = qbench.encode(weight, format)
    assert ggml_type(packed.format, 128) == type
    theirs = gguf.dequantize(ggml_rows(packed, type).numpy(), gguf.GGMLQuantizationType[ggml_name(type)])
    np.testing.assert_array_equal(theirs, packed.decode().numpy())


def test_a_wider_type_is_noticed_with_its_size(tmp_path):
    [notice] = export_model(quantized("int4"), tmp_path / "out", "gguf", tokenizer=False).notices
    assert notice == "int4 is written as Q5_0, with the same values in 5.5 bits per weight, against 4.625"


@pytest.mark.parametrize(("dtype", "type"), [(torch.float32, "F32"), (torch.bfloat16, "BF16"), (torch.float16, "F16")])
def test_float_matrices_take_the_narrowest_type_that_changes_nothing(tmp_path, dtype, type):
    model = quantized("int4")
    model.lm_head.weight[0, 0] = 1e-9  # which float16 does not hold
    model.lm_head.weight.data = model.lm_head.weight.to(dtype).float()
    export_model(model, tmp_path / "out", "gguf", tokenizer=False)
    tensors = stored(tmp_path / "out")
    assert tensors["output.weight"] == (type, model.lm_head.weight.to(dtype).view(torch.uint8).numpy().tobytes())
    assert tensors["output_norm.weight"][0] == "F32"


def test_a_loaded_tokenizer_goes_into_the_file(tmp_path):
    tokenizer, text = tiny_tokenizer("added"), "The return statement, twice."
    export_model(quantized("q8_0"), tmp_path / "out", "gguf", tokenizer=tokenizer)
    assert llama_token_ids(tmp_path / "out", [text]) == [tokenizer.encode(text)]


@pytest.mark.parametrize(
    ("scheme", "architecture", "cause"),
    [
        ("fp8", "llama", "q_proj.weight: GGUF cannot express fp8: GGUF has no type for E4M3"),
        ("mxfp6", "llama", "no type for E2M3"),
        ("int8", "llama", 'scales are float32 .* Use "int8:group=32'),
        ("int4:group=64", "llama", r"down_proj.weight: .* int8 \(the fallback from int4:\w+=64 at this width\)"),
        ("int4:group=16", "llama", "one scale for each 32"),
        ("int8:group=32,symmetric=false", "llama", "overflow Q8_0"),
        ("nvfp4", "llama", "down_proj.weight: .* whole blocks of 64"),
        *(("nvfp4", name, "ignores the scale of some matrices") for name in ("gpt2", "qwen2")),
        ({"weights": "q4_0", "head": "nvfp4"}, "llama", "only within the layers"),
        ({"weights": "q4_0", "activations": "int8"}, "llama", "holds only weights"),
        ({"weights": "q4_0", "kv_cache": "int8"}, "llama", "kv_cache: a GGUF file holds only weights"),
        ({"weights": "int4", "method": "hadamard"}, "llama", "hadamard rotates"),
        ({"weights": "int4", "method": "awq:fold=never"}, "llama", "fold=only"),
        ("q4_0", "olmo", 'architecture "olmo" is not supported'),
    ],
)
def test_what_gguf_cannot_hold_is_refused_with_no_weights_loaded(scheme, architecture, cause):
    with pytest.raises(QbenchError, match=cause):
        check_export(meta_model(architecture), parse_scheme(scheme), "gguf")


@pytest.mark.parametrize("bias", ["attention_bias", "mlp_bias"])
def test_nvfp4_is_refused_where_llama_cpp_would_scale_a_bias(bias):
    with pytest.raises(QbenchError, match="would scale this model's biases"):
        check_export(meta_model("llama", **EVEN, **{bias: True}), parse_scheme("nvfp4"), "gguf")
