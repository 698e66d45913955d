"""A model that is split into blocks gives the very figures of the whole one."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

import qbench
from qbench.backends.torch import importance
from qbench.backends.torch.loading.room import Room
from qbench.backends.torch.loading.weighing import weigh_checkpoint
from qbench.protocols.inputs import QUANTIZED, SAVED, Artifact
from qbench_quantizers.gguf.conversion.convert import convert
from qbench_quantizers.gguf.quantizing.quantize import quantize_file
from qbench_quantizers.layers.blocks import blocks_of
from qbench_quantizers.planning.scheme import Scheme
from split_models import CALIBRATION, fidelity, load, record, weights
from tiny_models import tiny_config, tiny_model, tiny_qwen3_vl_moe

slow = pytest.mark.slow
LIVELY = {"initializer_range": 0.1}


def other(model_type, **keys):
    sizes = tiny_config("llama").to_diff_dict()
    sizes = {key: sizes[key] for key in sizes if key.endswith(("_size", "_heads", "_id", "_embeddings"))}
    torch.manual_seed(0)
    return AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **sizes | LIVELY | keys)).eval()


MODELS = {
    "llama": lambda: tiny_model("llama", num_hidden_layers=3, **LIVELY),
    "tied": lambda: tiny_model("llama", tie_word_embeddings=True, **LIVELY),
    "gpt2": lambda: tiny_model("gpt2", **LIVELY),  # transposed weights, and a table of positions
    "sliding": lambda: tiny_model("gemma2", sliding_window=4, **LIVELY),  # it also caps its logits after the head
    "experts": lambda: tiny_model("qwen3_moe", **LIVELY),  # stored apart, and stacked on loading
    "gpt_oss": lambda: tiny_model("gpt_oss", **LIVELY),
    "mamba": lambda: tiny_model("mamba"),
    "vision": tiny_qwen3_vl_moe,
    "hybrid": lambda: other("lfm2", num_hidden_layers=3, layer_types=["conv", "full_attention", "conv"]),
    # Later blocks take the keys and values of earlier ones, and each block has an embedding of its own.
    "shared keys": lambda: other(
        "gemma4_text",
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        sliding_window=4,
        head_dim=16,
        global_head_dim=16,
        vocab_size_per_layer_input=96,
        hidden_size_per_layer_input=32,
    ),
}
GPTQ, AWQ = {"weights": "int4", "method": "gptq"}, {"weights": "int4", "method": "awq"}
STATIC = {"weights": "int8", "activations": "int8:static", "head": "int8"}


def saved(folder, name, dtype=torch.bfloat16):
    MODELS[name]().to(dtype).save_pretrained(folder / "model", max_shard_size="40KB")
    return folder / "model"


def assert_same(folder, schemes, **model):
    """Each scheme's split cell equals its whole one, and so does the baseline that it is compared with."""
    found = []
    for split in (False, True):
        (place := folder.parent / str(split)).mkdir()
        baseline = load(folder, split=split, **model)
        reference, head, samples = record(baseline, place)
        cells = [load(folder, scheme, split=split, **model) for scheme in schemes]
        assert {blocks_of(one.module) is not None for one in (baseline, *cells)} == {split}
        figures = [fidelity(cell, reference, head) for cell in cells]
        assert all(min(one.kl) > 0 for one in figures)
        stored = reference.read_bytes(), head.read_bytes()
        found.append((list(map(weights, (baseline, *cells))), samples, figures, stored))
    for whole, split in zip(*found, strict=True):
        assert split == whole


@pytest.mark.parametrize(
    ("name", "schemes"),
    [
        ("llama", [GPTQ, {"weights": "fp8", "activations": "fp8", "kv_cache": "int8"}]),
        ("tied", ["q4_k_m", STATIC]),
        ("gpt2", ["int8"]),
        ("sliding", ["nvfp4"]),
        ("experts", ["int4"]),
        pytest.param("llama", [AWQ, {"weights": "int4", "method": "hadamard+gptq"}], marks=slow),
        pytest.param("gpt2", [AWQ, {"mix": "q4_k_m", "method": "imatrix"}], marks=slow),
        pytest.param("tied", [{"mix": "q4_k_m", "method": "qronos"}], marks=slow),
        pytest.param("experts", [{"weights": "int4", "head": "int8", "method": "smoothquant+qronos"}], marks=slow),
        pytest.param("experts", [GPTQ, STATIC], marks=slow),
        pytest.param("shared keys", ["int4", GPTQ], marks=slow),
        pytest.param("hybrid", ["q4_k_m", GPTQ], marks=slow),
        *(pytest.param(name, ["int4"], marks=slow) for name in ("gpt_oss", "mamba", "vision")),
    ],
)
def test_a_split_model_has_the_whole_ones_figures(tmp_path, name, schemes):
    assert_same(saved(tmp_path, name), schemes)


@pytest.mark.parametrize(("stored", "dtype"), [(torch.float32, None), (torch.float32, "bfloat16")])
def test_so_it_has_in_other_dtypes(tmp_path, stored, dtype):
    assert_same(saved(tmp_path, "tied", stored), ["int4"], dtype=dtype)


def test_a_pickled_checkpoint_is_split_too(tmp_path):
    model = MODELS["llama"]().bfloat16()
    model.config.save_pretrained(folder := tmp_path / "model")
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    assert_same(folder, ["int8"])


@pytest.mark.parametrize("change", [0, 1])
def test_a_tied_head_that_is_stored_twice_is_tied_only_if_it_is_equal(tmp_path, change):
    MODELS["tied"]().save_pretrained(folder := tmp_path / "model")
    tensors = load_file(path := folder / "model.safetensors")
    save_file(tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"] + change}, path)
    whole, split = (load(folder, "int8", split=split) for split in (False, True))
    assert weights(split) == weights(whole)
    assert (split.module.lm_head.weight is split.module.model.embed_tokens.weight) == (not change)
    assert fidelity(split, *record(load(folder, split=False), tmp_path)[:2]) == fidelity(
        whole, tmp_path / "reference", tmp_path / "head"
    )


@pytest.mark.parametrize("name", ["tied", pytest.param("gpt2", marks=slow)])
def test_a_gguf_file_runs_from_its_own_bytes(tmp_path, name):
    folder = saved(tmp_path, name)
    convert(folder, tmp_path / "float.gguf", "bf16", tokenizer=False)
    quantize_file(tmp_path / "float.gguf", tmp_path / "q4.gguf", "q4_0")
    assert_same(folder, [Scheme("file", file=str(tmp_path / "q4.gguf"))])


def test_the_importance_matrix_is_the_whole_models(tmp_path):
    folder, found = saved(tmp_path, "experts"), []
    for split in (False, True):
        load(folder, split=split).record_importance(CALIBRATION, path := tmp_path / str(split))
        found.append({name: (one.sums.tobytes(), one.tokens) for name, one in importance.read(path).items()})
    assert found[0] == found[1]
    assert "lm_head.weight" in found[0]


@pytest.mark.parametrize("dtype", [None, "bfloat16"])
@slow
def test_a_calibrated_model_is_saved_and_loaded_again_without_being_whole(tmp_path, dtype):
    folder, scheme = saved(tmp_path, "llama"), {"weights": "int4", "method": "gptq", "activations": "int8:static"}
    reference, head, _ = record(load(folder, split=False, dtype=dtype), tmp_path)
    load(folder, scheme, split=True, dtype=dtype).save(tmp_path / "saved")
    expected = fidelity(load(folder, scheme, split=False, dtype=dtype), reference, head)
    for split in (False, True):
        again = load(folder, split=split, artifact=Artifact(SAVED, tmp_path / "saved"), dtype=dtype)
        assert (fidelity(again, reference, head), blocks_of(again.module) is not None) == (expected, split)


@pytest.mark.parametrize("dtype", [None, pytest.param("bfloat16", marks=slow)])
def test_a_folder_that_qbench_saved_is_a_candidate_without_being_whole(tmp_path, dtype):
    folder, found = saved(tmp_path, "llama"), []
    baseline = load(folder, split=False, dtype=dtype)
    reference, head, _ = record(baseline, tmp_path)
    qbench.save(qbench.load(folder, scheme="int4"), tmp_path / "saved", tokenizer=False)
    for split in (False, True):
        cell = load(folder, split=split, artifact=Artifact(QUANTIZED, tmp_path / "saved"), dtype=dtype)
        with mock.patch.object(Room, "fits", return_value=not split):
            size = weigh_checkpoint(tmp_path / "saved", cell.options).weights
        assert (blocks_of(cell.module) is not None, size.unknown_error) == (split, None)
        found.append((fidelity(cell, reference, head), size))
    assert found[0] == found[1]
