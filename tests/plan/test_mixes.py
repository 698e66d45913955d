"""The mix policy against llama-quantize itself."""

import random

import gguf
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.planning.mixes import ALIASES, MIXES, ModelFacts, choose_types
from qbench_quantizers.planning.scheme import parse_scheme
from synthetic_gguf import llama_quantize_types, write_gguf, write_imatrix
from tiny_models import meta_model

SPLIT = ("attn_q", "attn_k", "attn_v", "attn_output", "ffn_gate", "ffn_up", "ffn_down")
FUSED = ("attn_qkv", "attn_output", "ffn_up", "ffn_down")
MOE = (*SPLIT[:4], "ffn_gate_inp", "ffn_gate_exps", "ffn_up_exps", "ffn_down_exps", "ffn_down_shexp")
ODDITIES = (
    *("attn_kv_b", "attn_v_b", "cross_attn_v", "cross_attn_k", "attn_q_norm", "attn_rel_b", "altup_router"),
    *("laurel_l", "ssm_conv1d", "ssm_conv1d_q", "ssm_in", "ssm_dt", "shortconv.conv", "time_mix_first"),
    *("time_mix_w1", "time_mix_a0", "time_mix_v2", "time_mix_g1", "time_mix_decay_w2", "time_mix_lerp_fused"),
    *("time_mix_value", "channel_mix_value", "indexer.k_proj", "attn.rel_pos", "x.patch_merger", "x.patch_embd"),
)


def tensors(model, kinds=SPLIT, *, width=256, tied=False, extra=()):
    shapes = {"token_embd.weight": (4, width), "output_norm.weight": (width,)}
    shapes |= {f"{name}.weight": (4, width) for name in (*extra, *([] if tied else ["output"]))}
    for layer in range(model.layers):
        shapes[f"blk.{layer}.attn_norm.weight"] = (width,)
        shapes[f"blk.{layer}.ffn_gate_inp_shexp.weight"] = (1, width)
        shapes[f"blk.{layer}.attn_output.bias"] = (2, width)
        for kind in kinds(layer) if callable(kinds) else kinds:
            shapes[f"blk.{layer}.{kind}.weight"] = (model.experts, 2, width) if "_exps" in kind else (2, width)
    return model, shapes


FILES = {
    "dense": tensors(ModelFacts("llama", 32, 8, 8)),
    "two heads to a KV head": tensors(ModelFacts("llama", 13, 8, 4)),
    "grouped-query": tensors(ModelFacts("llama", 22, 8, 2)),
    "tied": tensors(ModelFacts("qwen2", 5, 14, 2), tied=True),
    "gpt2": tensors(ModelFacts("gpt2", 12, 12, 12), FUSED, tied=True, extra=["position_embd"]),
    "falcon": tensors(ModelFacts("falcon", 32, 8, 1), FUSED),
    "70B": tensors(ModelFacts("llama", 80, 8, 1)),
    "70B without wide groups": tensors(ModelFacts("llama", 80, 8, 4)),
    "65B": tensors(ModelFacts("llama", 80, 8, 8)),
    "8 experts": tensors(ModelFacts("llama", 17, 8, 2, experts=8), MOE),
    "4 experts": tensors(ModelFacts("llama", 17, 8, 8, experts=4), MOE),
    "width 576": tensors(ModelFacts("llama", 30, 9, 3), width=576),
    "width 576, tied": tensors(ModelFacts("llama", 3, 9, 3), width=576, tied=True),
    "attention in every third layer": tensors(ModelFacts("llama", 26, 8, 2), lambda i: SPLIT[4 * bool(i % 3) :]),
    "unusual names": tensors(
        ModelFacts("llama", 3, 8, 2, experts=8),
        ODDITIES,
        tied=True,
        extra=["per_layer_token_embd", "per_layer_model_proj", "token_types", "position_embd"],
    ),
}
# b9222 lacks Q2_0, and has no fallback for Q1_0. tests/gguf/test_later_types.py has both.
KNOWN_MIXES = {name: mix for name, mix in MIXES.items() if name not in ("q1_0", "q2_0")}


def our_types(mix, shapes, model):
    return {name: choice.format for name, choice in choose_types(mix, shapes, model).items()}


@pytest.mark.parametrize("file", FILES)
def test_every_mix_gives_each_tensor_llama_quantizes_type(file, tmp_path):
    model, shapes = FILES[file]
    path = write_gguf(tmp_path / "model.gguf", shapes, model)
    for mix in KNOWN_MIXES:
        assert our_types(mix, shapes, model) == llama_quantize_types(path, mix), mix


def test_aliases_are_llama_quantizes(tmp_path):
    model, shapes = FILES["grouped-query"]
    path = write_gguf(tmp_path / "model.gguf", shapes, model)
    for alias in ALIASES:
        assert our_types(alias, shapes, model) == llama_quantize_types(path, alias), alias


def test_an_importance_matrix_changes_the_same_types(tmp_path):
    model, shapes = tensors(ModelFacts("llama", 16, 8, 2, has_importance=True))
    path = write_gguf(tmp_path / "model.gguf", shapes, model)
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", shapes)
    for mix in KNOWN_MIXES:
        assert our_types(mix, shapes, model) == llama_quantize_types(path, mix, "--imatrix", imatrix), mix
    assert our_types("q4_0", shapes, model)["blk.0.ffn_down.weight"] == "q4_1"


@pytest.mark.parametrize(("architecture", "kv_heads"), [("llama", 1), ("qwen3", 4)])
def test_every_mix_plans_a_hugging_face_model_as_llama_quantize_does_its_file(architecture, kv_heads, tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 288, "num_attention_heads": 4, "num_hidden_layers": 8}
    model = meta_model(architecture, **sizes, num_key_value_heads=kv_heads)
    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], 8)
    names = {name: name_map.get_name(name, try_suffixes=[".weight"]) for name, _ in model.named_parameters()}
    shapes = {names[name]: (2, weight.shape[1]) for name, weight in model.named_parameters() if weight.dim() == 2}
    path = write_gguf(tmp_path / "model.gguf", shapes, ModelFacts(architecture, 8, 4, kv_heads))
    imatrix = write_imatrix(tmp_path / "imatrix.gguf", shapes)
    for mix, policy in KNOWN_MIXES.items():
        method, options = ("imatrix", ["--imatrix", imatrix]) if policy.needs_importance else ("rtn", [])
        plan = plan_model(model, parse_scheme({"mix": mix, "method": method}))
        formats = {names[entry.name]: entry.format for entry in plan.entries if names[entry.name] in shapes}
        assert formats == llama_quantize_types(path, mix, *options), mix


@pytest.mark.parametrize(
    ("architecture", "layers"),
    [("qwen2", 80), ("qwen2vl", 80), ("olmo", 80), ("deci", 80), ("jais2", 68), ("qwen3", 80), ("qwen2", 79)],
)
def test_the_70b_class_depends_on_architecture_and_depth(architecture, layers, tmp_path):
    model, shapes = tensors(ModelFacts(architecture, layers, 8, 8), ["attn_v"])
    path = write_gguf(tmp_path / "model.gguf", shapes, model)
    assert our_types("q3_k_s", shapes, model) == llama_quantize_types(path, "q3_k_s")


@pytest.mark.parametrize("width", [33, 48])
def test_k_quants_end_in_f16_when_no_block_fits(width, tmp_path):
    model, shapes = tensors(ModelFacts("llama", 8, 8, 2), width=width)
    shapes["output.weight"] = (4, 256)
    path = write_gguf(tmp_path / "model.gguf", shapes, model)
    for mix in (mix for mix in MIXES if "_k" in mix):
        types = our_types(mix, shapes, model)
        assert types == llama_quantize_types(path, mix), mix
        assert types["blk.0.attn_q.weight"] == "f16"


@pytest.mark.parametrize("mix", ["q4_k_m", "q4_0", "q8_0"])
def test_a_width_that_llama_quantize_refuses_falls_back_to_f16(mix, tmp_path):
    model, shapes = tensors(ModelFacts("llama", 1, 8, 2), width=33)
    with pytest.raises(RuntimeError, match="no tensor type fallback"):
        llama_quantize_types(write_gguf(tmp_path / "model.gguf", shapes, model), mix)
    head = choose_types(mix, shapes, model)["output.weight"]
    assert (head.requested, head.format) == ("q8_0", "f16")


@settings(derandomize=True, max_examples=30, deadline=None, database=None)
@given(
    mix=st.sampled_from(sorted(KNOWN_MIXES)),
    architecture=st.sampled_from(["llama", "falcon", "qwen2"]),
    layers=st.integers(1, 40),
    kv_heads=st.sampled_from([1, 2, 3, 4, 6, 12]),
    experts=st.sampled_from([0, 2, 8]),
    width=st.sampled_from([96, 256]),
    tied=st.booleans(),
)
def test_random_models_with_shuffled_tensors_agree(
    tmp_path_factory, mix, architecture, layers, kv_heads, experts, width, tied
):
    facts = ModelFacts(architecture, layers, 12, kv_heads, experts)
    model, ordered = tensors(facts, MOE if experts else SPLIT, width=width, tied=tied)
    shapes = dict(random.Random(layers).sample(list(ordered.items()), len(ordered)))
    path = write_gguf(tmp_path_factory.mktemp("mix") / "model.gguf", shapes, model)
    assert our_types(mix, shapes, model) == llama_quantize_types(path, mix)


def test_what_later_builds_keep_float_stays_float_in_its_own_architecture():
    shapes = dict.fromkeys(("blk.0.attn_gate.weight", "blk.0.engram_gate.weight", "blk.0.ffn_up.weight"), (4, 256))
    for architecture, gate in {"limite": None, "qwen35": "q8_0"}.items():
        choices = choose_types("q8_0", shapes, ModelFacts(architecture, 1))
        assert [choice.format for choice in choices.values()] == [gate, None, "q8_0"]
