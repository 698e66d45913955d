"""Gemma, Phi-3, Granite and the mixtures of experts: converted, exported and read back, against llama.cpp."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import qbench
from converter_models import GPT_NEOX_ROWS, converter_folder, family_checkpoint, family_model
from gguf_models import llama_quantized
from llama_cpp_runner import llama_logits
from qbench.backends.torch.gguf_metadata import compare_with_checkpoint
from qbench.backends.torch.loading.checkpoints import load_skeleton
from qbench.runtimes.converter.installing import PACKAGES, SCRIPT
from qbench.runtimes.llama import LlamaModel
from qbench_quantizers.checkpoint import tensors
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.export.api import export_model
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.conversion.convert import convert
from qbench_quantizers.planning.scheme import parse_scheme
from runtime_suites import require_llama_cpp_python
from tiny_models import token_ids

IDS = token_ids(1, 48)
KINDS = ["gemma2", "gemma3_text", "gemma3", "phi3", "granite", "granitemoe", "mixtral", "qwen3_moe"]
EXPERTS = KINDS[-3:]
SLIDING, FULL = "sliding_attention", "full_attention"
GEMMA3_ROPE = {
    FULL: {"rope_type": "linear", "rope_theta": 5000.0, "factor": 8.0},
    SLIDING: {"rope_type": "default", "rope_theta": 100.0},
}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 4.0, "original_max_position_embeddings": 32}
THIN = {"hidden_size": 32, "intermediate_size": 32, "head_dim": 16, "query_pre_attn_scalar": 8}


def longrope(original, pairs=8, **keys):
    factors = {"short_factor": [1 + at / 4 for at in range(pairs)], "long_factor": [2.0 + at for at in range(pairs)]}
    rope = {"rope_type": "longrope", "rope_theta": 1e4, **factors, **keys}
    return {"rope_parameters": rope, "original_max_position_embeddings": original, "max_position_embeddings": 2048}


def error(logits, model):
    expected = model(IDS).logits[0]
    return float((logits - expected).abs().max() / expected.abs().max())


def tolerance(kind):
    return 3e-3 if "gemma" in kind else 1e-4  # ggml looks GELU up in a table of float16


def in_b9222(file):
    return llama_logits(file, IDS[0].tolist())


def in_llama_cpp_python(file):
    require_llama_cpp_python()
    with closing(LlamaModel(file, 1, cache_types=("f32", "f32"))) as model, closing(model.session(1, 48)) as session:
        return torch.from_numpy(session.run(IDS.numpy().astype(np.int32), 0, IDS.shape[1])[0])


def stored(file):
    return {name: (one.type, one.shape, one.read().tobytes()) for name, one in open_model(file).tensors.items()}


def written(folder, model, type="f32"):
    convert(family_checkpoint(folder / "model", model), folder / "a.gguf", type)
    return folder / "a.gguf"


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        *((kind, {}) for kind in KINDS),
        ("gemma2", {"query_pre_attn_scalar": 9}),
        pytest.param("gemma2", THIN | {"num_hidden_layers": 46}, marks=pytest.mark.slow),
        pytest.param("gemma3_text", THIN | {"num_hidden_layers": 62}, marks=pytest.mark.slow),
        ("gemma3_text", {"rope_parameters": GEMMA3_ROPE, "layer_types": [SLIDING, SLIDING, FULL] * 2}),
        ("gemma3_text", {"final_logit_softcapping": 2.0, "tie_word_embeddings": False, "query_pre_attn_scalar": 256}),
        ("gemma3_text", {"layer_types": [FULL] * 6}),
        ("phi3", longrope(512)),
        ("phi3", longrope(32, 6, partial_rotary_factor=0.75) | {"tie_word_embeddings": True}),
        ("granite", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "rope_parameters": YARN}),
        ("granitemoe", {"attention_bias": True, "tie_word_embeddings": True}),
        ("mixtral", {"head_dim": 32, "num_experts_per_tok": 3}),
        ("qwen3_moe", {"rope_parameters": YARN}),
    ],
)
def test_llama_cpp_gives_the_logits_of_transformers(tmp_path, kind, config):
    # With this seed no two experts come so near a tie that float16 would choose the other.
    file = written(tmp_path, model := family_model(kind, 1, **config))
    assert error(in_b9222(file), model) < tolerance(kind)
    assert error(in_llama_cpp_python(file), model) < 1e-2  # its attention rounds to float16, whatever the cache


@pytest.mark.parametrize(
    ("kind", "config", "message"),
    [
        ("gemma2", {"attn_logit_softcapping": None}, "attn_logit_softcapping is None"),
        ("gemma2", {"tie_word_embeddings": False}, "tie_word_embeddings is False"),
        ("gemma2", {"hidden_activation": "gelu"}, "hidden_activation is 'gelu'"),
        ("gemma2", {"layer_types": [FULL, SLIDING]}, "layer_types is"),
        ("gemma2", {"layer_types": [FULL, FULL]}, "needs a sliding layer"),
        ("gemma3_text", {"attention_bias": True}, "attention_bias is True"),
        ("gemma3_text", {"use_bidirectional_attention": True}, "use_bidirectional_attention is True"),
        ("gemma3_text", {"rope_parameters": GEMMA3_ROPE | {SLIDING: GEMMA3_ROPE[FULL]}}, "in sliding layers"),
        ("gemma3_text", {"rope_parameters": GEMMA3_ROPE | {FULL: YARN}}, "rope_type is 'yarn'"),
        ("gemma3", {"final_logit_softcapping": 2.0}, "final_logit_softcapping is 2.0"),
        ("phi3", {"head_dim": 32}, "head_dim is 32"),
        ("granite", {"residual_multiplier": 0.0}, "residual_multiplier is 0.0"),
        ("mixtral", {"num_experts_per_tok": 5}, "there are fewer experts"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob is False"),
        ("qwen3_moe", {"mlp_only_layers": [0]}, "mlp_only_layers"),
        ("qwen3_moe", {"decoder_sparse_step": 2}, "decoder_sparse_step is 2"),
    ],
)
def test_a_model_that_no_file_can_stand_for_is_refused(tmp_path, kind, config, message):
    family_model(kind, **config).config.save_pretrained(tmp_path)
    with pytest.raises(QbenchError, match=message):
        convert(tmp_path, tmp_path / "a.gguf", tokenizer=False)


@pytest.mark.parametrize(
    ("kind", "config"), [("phi3", {}), ("mixtral", {}), ("qwen3_moe", {"use_sliding_window": True})]
)
def test_a_window_that_llama_cpp_ignores_becomes_the_context(tmp_path, kind, config):
    folder = family_checkpoint(tmp_path, family_model(kind, sliding_window=32, **config))
    assert convert(folder, tmp_path / "a.gguf").context == 32


def test_a_model_whose_layers_all_slide_runs_only_in_later_builds(tmp_path):
    folder = family_checkpoint(tmp_path, model := family_model("gemma3_text", num_hidden_layers=2))
    assert "older builds" in convert(folder, tmp_path / "a.gguf", "f32").notices[0]
    assert error(in_llama_cpp_python(tmp_path / "a.gguf"), model) < 1e-2


def test_gemma_2_with_a_head_of_its_own_is_refused(tmp_path):
    path = family_checkpoint(tmp_path, "gemma2") / "model.safetensors"
    save_file(
        {name: one.clone() for name, one in load_file(path).items()} | {"lm_head.weight": torch.ones(512, 64)}, path
    )
    with pytest.raises(QbenchError, match="the head differs from the embedding"):
        convert(tmp_path, tmp_path / "a.gguf")


@pytest.mark.parametrize("kind", [*EXPERTS, "gemma3"])
def test_the_models_own_names_and_the_published_ones_give_one_file(tmp_path, monkeypatch, kind):
    """Twelve experts, since 10 sorts before 2 as text."""
    count = {"num_experts" if kind == "qwen3_moe" else "num_local_experts": 12} if kind in EXPERTS else {}
    expected = written(tmp_path, model := family_model(kind, **count)).read_bytes()
    path, own = tmp_path / "model/model.safetensors", {name: one.clone() for name, one in model.state_dict().items()}
    assert load_file(path).keys() != own.keys()
    save_file(own, path)
    monkeypatch.setattr(tensors, "_CHUNK_WEIGHTS", 1100)
    convert(path.parent, tmp_path / "again.gguf", "f32")
    assert (tmp_path / "again.gguf").read_bytes() == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [({2: None}, "lacks 1 of the model's weights"), ({4: (96, 64)}, "has no place"), ({2: (64, 96)}, "has the shape")],
)
def test_a_missing_spare_or_misshapen_expert_is_refused(tmp_path, change, message):
    path = family_checkpoint(tmp_path, "mixtral") / "model.safetensors"
    weights = {name: one.clone() for name, one in load_file(path).items()}
    for expert, shape in change.items():
        weights[f"model.layers.1.block_sparse_moe.experts.{expert}.w3.weight"] = shape and torch.ones(shape)
    save_file({name: one for name, one in weights.items() if one is not None}, path)
    with pytest.raises(QbenchError, match=message):
        convert(tmp_path, tmp_path / "a.gguf")


@pytest.mark.parametrize("kind", KINDS)
def test_a_mix_has_llama_quantizes_bytes_and_reads_back(tmp_path, kind):
    theirs = llama_quantized(written(tmp_path, model := family_model(kind)), "Q4_K_M")
    packed = family_model(kind)
    qbench.quantize(packed, "q4_k_m")
    export_model(packed, tmp_path / "ours.gguf", "gguf", tokenizer=False)
    assert stored(tmp_path / "ours.gguf") == stored(theirs)

    plan = qbench.quantize(model, {"file": theirs})
    assert plan.notices == ()
    in_file = (entry.nbytes for entry in plan.entries if entry.reason.startswith("file"))
    assert sum(in_file) == sum(len(data) for *_, data in stored(theirs).values())
    assert error(model(IDS).logits[0], packed) < 1e-5


@pytest.mark.parametrize(
    ("kind", "scheme"),
    [
        ("gemma2", {"weights": "int4", "method": "awq:fold=only"}),
        ("gemma3", {"mix": "q4_0", "method": "gptq"}),
        ("phi3", {"weights": "int4:symmetric=true", "method": "gptq"}),
        ("granitemoe", {"weights": "int4", "method": "gptq"}),
        ("mixtral", {"weights": "q4_0", "rules": [{"match": "*.1.*.gate_up_proj", "weights": "keep"}]}),
        ("qwen3_moe", {"weights": "mxfp4"}),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_export_holds_the_quantized_models_own_codes(tmp_path, kind, scheme):
    model, calibration = family_model(kind), [token_ids(2, 64)] if "method" in scheme else None
    qbench.quantize(model, scheme, calibration=calibration)
    export_model(model, file := tmp_path / "a.gguf", "gguf", tokenizer=False)
    assert error(in_b9222(llama_quantized(file, "F32", "--allow-requantize")), model) < tolerance(kind)
    assert error(model(IDS).logits[0], family_model(kind)) > 0.03


def test_a_file_leaves_a_tower_and_gemmas_norms_as_the_checkpoint_has_them(tmp_path):
    model = family_model("gemma3")
    model.model.language_model.norm.weight[0] = 1e-6  # which 1 + x does not hold in float32
    file = written(tmp_path, model.bfloat16(), "bf16")
    skeleton = load_skeleton(tmp_path / "model", None, False)
    planned = plan_model(skeleton, parse_scheme({"file": file}))
    assert {entry.dtype for entry in planned.entries if "vision" in entry.name} == {"bfloat16"}
    assert {entry.dtype for entry in plan_model(skeleton, None).entries} == {"bfloat16"}
    assert qbench.quantize(model, {"file": file}).notices == ()


@pytest.mark.parametrize(
    ("kind", "ours", "theirs", "message"),
    [
        ("gemma2", {}, {"sliding_window": 8}, r"sliding_window is \[8, 0\], but the model's is \[16, 0\]"),
        ("gemma3_text", {}, {"final_logit_softcapping": 2.0}, "final_logit_softcapping is 2,"),
        ("gemma3_text", {}, {"layer_types": [FULL] * 6}, "sliding_window is"),
        ("granite", {}, {"logits_scaling": 3.0}, "logit_scale is 3,"),
        ("mixtral", {}, {"num_experts_per_tok": 1}, "expert_used_count is 1,"),
        ("phi3", longrope(512), longrope(512, long_factor=[3.0] * 8), "rope_factors_long.weight is not"),
    ],
)
def test_a_file_with_other_settings_is_refused(tmp_path, kind, ours, theirs, message):
    with pytest.raises(QbenchError, match=message):
        qbench.quantize(family_model(kind, **ours), {"file": written(tmp_path, family_model(kind, **theirs))})


def test_experts_whose_halves_differ_in_type_are_left_to_llama_cpp(tmp_path):
    file = llama_quantized(written(tmp_path, family_model("mixtral")), "Q4_0", "--tensor-type", "up_exps=q8_0")
    with pytest.raises(QbenchError, match=r'gate_exps\.weight is Q4_0 and .* is Q8_0.*runtime = "llama\.cpp"'):
        qbench.quantize(family_model("mixtral"), {"file": file})


# All in one process, because the converter takes seconds to start.
_CONVERT_EACH = """
import runpy, sys
script, packages, *folders = sys.argv[1:]
sys.path[:0] = [script.rpartition("/")[0], packages]
for folder in folders:
    sys.argv = [script, folder, "--outtype=bf16", f"--outfile={folder}/theirs.gguf"]
    runpy.run_path(script, run_name="__main__")
"""


@pytest.mark.slow
def test_tensors_and_settings_are_those_of_llama_cpps_converter(tmp_path):
    configs = {kind: {} for kind in KINDS} | {"gemma3": {"rope_parameters": GEMMA3_ROPE}, "phi3": longrope(32)}
    configs["qwen3_moe"] = {"vocab_size": GPT_NEOX_ROWS, "bos_token_id": 0, "eos_token_id": 0}
    folders = [family_checkpoint(tmp_path / kind, family_model(kind, **keys)) for kind, keys in configs.items()]
    command = [
        sys.executable,
        "-c",
        _CONVERT_EACH,
        converter_folder() / SCRIPT,
        converter_folder() / PACKAGES,
        *folders,
    ]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
    for folder in folders:
        ours, theirs = folder / "ours.gguf", folder / "theirs.gguf"
        convert(folder, ours, "bf16")
        assert stored(ours) == stored(theirs), folder.name
        own, other = open_model(ours).metadata, open_model(theirs).metadata
        shared = [key for key in own if key in other and key.startswith(own["general.architecture"])]
        for key in (*shared, "general.architecture", "tokenizer.ggml.tokens"):
            assert own[key] == other[key], (folder.name, key)
        # This compares the settings that only one of the two states with llama.cpp's defaults.
        assert qbench.quantize(family_model(folder.name, **configs[folder.name]), {"file": theirs}).notices == ()
        assert (
            compare_with_checkpoint(ours, folder, False) == compare_with_checkpoint(theirs, folder, False) == (None, [])
        )
