import gguf
import pytest
import torch
from torch import nn

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.planning.mixes import ModelFacts
from qbench_quantizers.planning.scheme import parse_scheme
from synthetic_gguf import llama_quantize_types, write_gguf
from tiny_models import ARCHITECTURES, meta_model, tiny_gpt2, tiny_llama

WIDE = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 8}


def plan(model, spec):
    return plan_model(model, parse_scheme(spec))


def entries(model, spec):
    return {entry.name.removesuffix(".weight"): entry for entry in plan(model, spec).entries}


def packed(model, spec):
    return {name: entry.format for name, entry in entries(model, spec).items() if entry.format}


def rules(*pairs, **keys):
    return {"rules": [{"match": match, "weights": weights} for match, weights in pairs], **keys}


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_every_parameter_is_listed_once_with_a_reason(architecture):
    model = meta_model(architecture)
    result = plan(model, "int8")
    assert [entry.name for entry in result.entries] == [name for name, _ in model.named_parameters()]
    assert result.numel == model.num_parameters()
    assert all(entry.reason for entry in result.entries)


def test_the_baseline_keeps_everything_in_its_dtype():
    model = tiny_gpt2().to(torch.bfloat16)
    result = plan_model(model, None)
    assert (result.nbytes, result.bits_per_weight) == (2 * model.num_parameters(), 16)
    assert (result.coverage, result.head_format) == (0, None)


def test_gpt2s_conv1d_layers_are_covered_and_the_rest_is_explained():
    found = entries(tiny_gpt2(), "int8")
    assert sum(entry.format == "int8" for entry in found.values()) == 8
    reasons = {name: found[f"transformer.{name}"].reason for name in ("wte", "wpe", "h.0.ln_1", "h.0.mlp.c_fc.bias")}
    assert list(reasons.values()) == ["head kept", "position embedding", "norm", "bias"]
    up = found["transformer.h.1.mlp.c_fc"]
    assert (up.shape, up.nbytes, up.role, up.layer) == ((64, 256), 64 * 256 + 4 * 256, "ffn_up", 1)


def test_tied_head_and_embedding_are_counted_once():
    tied, untied = (plan(tiny_llama(tied=tied), {"head": "int8"}) for tied in (True, False))
    assert [(entry.name, entry.aliases) for entry in tied.entries if entry.format] == [
        ("model.embed_tokens.weight", ("lm_head.weight",))
    ]
    assert untied.nbytes - tied.nbytes == 96 * (64 + 4)
    assert tied.head_format == untied.head_format == "int8"


@pytest.mark.parametrize("architecture", ["gpt2", "opt"])
def test_head_never_covers_position_embeddings(architecture):
    assert len(packed(meta_model(architecture), {"head": "int8"})) == 1


@pytest.mark.parametrize(("head", "expected"), [("keep", None), ("fp8", "fp8")])
def test_an_explicit_head_overrides_the_mix_and_nothing_else(head, expected):
    model = meta_model("llama", **WIDE)
    plain, changed = packed(model, "q4_k_m"), packed(model, {"mix": "q4_k_m", "head": head})
    assert (plain.pop("lm_head"), plain.pop("model.embed_tokens")) == ("q6_k", "q4_k")
    assert changed.pop("lm_head", None) == changed.pop("model.embed_tokens", None) == expected
    assert changed == plain


def test_the_first_matching_rule_wins_and_beats_head_and_weights():
    spec = rules(("*.layers.0.*", "keep"), (r"re:.*\.down_proj", "int8"), ("lm_head", "fp8"))
    found = packed(tiny_llama(), {**spec, "weights": "mxfp4", "head": "int4"})
    assert not any(".layers.0." in name for name in found)
    assert (found["model.layers.1.mlp.down_proj"], found["model.layers.1.mlp.up_proj"]) == ("int8", "mxfp4")
    assert (found["lm_head"], found["model.embed_tokens"]) == ("fp8", "int4")


def test_a_list_means_all_of_its_patterns():
    found = packed(tiny_llama(), rules((["class:LlamaAttention", "!*.layers.0", "!*.{q,k}_proj"], "int8")))
    assert list(found) == ["model.layers.1.self_attn.v_proj", "model.layers.1.self_attn.o_proj"]


def test_a_module_stands_for_its_matmul_weights_only():
    model = tiny_gpt2()
    assert packed(model, rules(("transformer", "int8"))) == packed(model, "int8")
    assert packed(model, rules(("*", "int8"))) == packed(model, {"weights": "int8", "head": "int8"})
    assert list(packed(model, rules(("lm_head", "int8")))) == ["transformer.wte"]


def test_positions_are_packed_only_by_a_rule_aimed_at_them():
    assert list(packed(tiny_gpt2(), rules(("*.wpe", "int8")))) == ["transformer.wpe"]


def test_an_override_equal_to_the_base_type_wins_and_the_fallback_comes_after_it():
    spec = rules(("*.0.*.{v,down}_proj", "q4_k"), mix="q4_k_m")
    model = meta_model("llama", **{**WIDE, "intermediate_size": 576})
    plain, changed = entries(model, "q4_k_m"), entries(model, spec)
    differences = {
        name: (plain[name].format, entry.requested, entry.format)
        for name, entry in changed.items()
        if entry != plain[name]
    }
    assert differences == {
        "model.layers.0.self_attn.v_proj": ("q6_k", "q4_k", "q4_k"),
        "model.layers.0.mlp.down_proj": ("q8_0", "q4_k", "q5_0"),
    }


@pytest.mark.parametrize(
    ("match", "message"),
    [
        ("*.dwn_proj", r'^rules\[0\].match: .*nearest names are "model.layers.0.mlp.down_proj"'),
        ("q_proj", 'nearest names are "model.layers.0.self_attn.q_proj".* most start with "\\*"'),
        ("class:LlamaMPL", 'Did you mean "LlamaMLP"'),
        ("!*", "excludes every parameter"),
        (["*.q_proj", "*.k_proj"], "A list means all of them"),
        ("*norm", r"no weight that can be packed.*input_layernorm.weight\" \(norm\)"),
    ],
)
def test_a_rule_that_selects_nothing_is_an_error(match, message):
    with pytest.raises(QbenchError, match=message):
        plan(tiny_llama(), rules((match, "int8"), weights="fp8"))


def test_a_plan_that_packs_nothing_is_an_error():
    with pytest.raises(QbenchError, match=r"packs nothing.*model.embed_tokens.weight"):
        plan(tiny_llama(), rules(("*", "keep"), weights="int8"))
    with pytest.raises(QbenchError, match=r'packs nothing.*"weight" \(a bare parameter of ConvTranspose2d'):
        plan(nn.ConvTranspose2d(3, 8, 3), "int8")
    with pytest.raises(QbenchError, match="no parameters"):
        plan(nn.ReLU(), "int8")


def test_a_shadowed_rule_and_an_idle_head_get_notices():
    result = plan(nn.Sequential(nn.Linear(8, 8)), rules(("*", "int8"), ("0", "fp8"), head="int8"))
    assert [notice.partition(":")[0] for notice in result.notices] == ["rules[1] has no effect", "head has no effect"]


def test_smollm2s_shape_has_llama_quantizes_fallbacks_and_size():
    sizes = {"hidden_size": 576, "intermediate_size": 1536, "num_hidden_layers": 30, "vocab_size": 49152}
    model = meta_model("llama", **sizes, num_attention_heads=9, num_key_value_heads=3, tie_word_embeddings=True)
    result = plan(model, "q4_k_m")
    assert (len(result.fallbacks), round(result.bits_per_weight, 2), result.head_format) == (180, 6.17, "q8_0")
    assert result.fallback_share == 30 * 576 * (2 * 576 + 2 * 192 + 2 * 1536) / model.num_parameters()
    assert "180 fell back" in str(result)


@pytest.mark.parametrize(("weights", "stored"), [("int4", "int8"), ("mxfp4", "int8"), ("q4_k", "f16"), ("fp8", "fp8")])
def test_width_33_has_a_declared_fallback(weights, stored):
    (entry,) = plan(nn.Linear(33, 64, bias=False), {"weights": weights}).entries
    assert (entry.requested, entry.format) == (weights, stored)
    assert ("width 33" in entry.reason) == (weights != stored)


def test_a_rule_covers_the_experts_under_a_module_and_routers_stay_float():
    model = meta_model("mixtral")
    found = entries(model, rules(("*.layers.*", "int8")))
    assert found["model.layers.0.mlp.gate"].reason == "router"
    assert found["model.layers.0.mlp.experts.down_proj"].format == "int8"
    assert plan(model, "int8").notices == ()


def test_a_router_that_is_a_linear_layer_stays_float():
    block = nn.ModuleDict({"gate": nn.Linear(32, 2), "experts": nn.ModuleList([nn.Linear(32, 32)])})
    assert list(packed(block, "int8")) == list(packed(block, rules(("*", "int8")))) == ["experts.0"]


def test_the_head_of_a_model_from_outside_transformers():
    positions = nn.ModuleDict({"embedding": nn.Embedding(8, 32)})
    model = nn.ModuleDict(
        {"embed": nn.Embedding(50, 32), "pos": positions, "fc": nn.Linear(32, 50), "head": nn.Linear(32, 50)}
    )
    assert packed(model, {"weights": "fp8", "head": "int8"}) == {"embed": "int8", "fc": "fp8", "head": "int8"}


def test_an_unrecognised_matmul_gets_the_base_type_and_says_so():
    (entry,) = plan(nn.Sequential(nn.Linear(256, 8, bias=False)), "q4_k_m").entries
    assert entry.format == "q4_k"
    assert "not recognised" in entry.reason


# The last two columns are the GGUF file's KV heads and experts.
@pytest.mark.parametrize(
    ("architecture", "gguf_architecture", "kv_heads", "experts"),
    [
        ("gpt2", "GPT2", 4, 0),
        ("llama", "LLAMA", 1, 0),
        ("mistral", "LLAMA", 2, 0),
        ("mixtral", "LLAMA", 2, 8),
        ("qwen2", "QWEN2", 2, 0),
        ("qwen3", "QWEN3", 1, 0),
        ("gemma2", "GEMMA2", 2, 0),
        ("phi", "PHI2", 4, 0),
        ("phi3", "PHI3", 1, 0),
        ("falcon", "FALCON", 1, 0),
        ("bloom", "BLOOM", 4, 0),
    ],
)
def test_mixes_choose_as_llama_quantize_does_on_the_converted_model(
    architecture, gguf_architecture, kv_heads, experts, tmp_path
):
    sizes = {"n_embd": 256, "n_layer": 8} if architecture == "gpt2" else {**WIDE, "num_key_value_heads": kv_heads}
    model = meta_model(architecture, **sizes)
    kind = gguf.MODEL_ARCH[gguf_architecture]
    name_map = gguf.get_tensor_name_map(kind, 8)
    names, shapes = {}, {}
    for name, parameter in model.named_parameters():
        source = name.removeprefix("transformer.") if architecture == "bloom" else name
        if parameter.dim() == 2:
            names[name] = name_map.get_name(source, try_suffixes=[".weight"])
            shapes[names[name]] = (2, parameter.shape[0 if ".c_" in name else 1])
    facts = ModelFacts(gguf.MODEL_ARCH_NAMES[kind], 8, 4, kv_heads, experts)
    path = write_gguf(tmp_path / "model.gguf", shapes, facts)
    for mix in ("q2_k", "q3_k_m", "q4_k_m"):
        expected = llama_quantize_types(path, mix)
        formats = {entry.name: entry.format for entry in plan(model, mix).entries if entry.name in names}
        assert formats == {name: expected[gguf_name] for name, gguf_name in names.items()}, mix


@pytest.mark.parametrize(
    ("architecture", "roles"),
    [
        ("gptj", "attn_k attn_v attn_q attn_output ffn_up ffn_down"),
        ("gpt_neox", "attn_qkv attn_output ffn_up ffn_down"),
        ("opt", "attn_k attn_v attn_q attn_output ffn_up ffn_down"),
        ("mamba", "ssm_in ssm_x ssm_dt ssm_out"),
    ],
)
def test_roles_of_other_architectures(architecture, roles):
    result = plan(meta_model(architecture), "int8")
    assert [entry.role for entry in result.entries if entry.format and entry.layer == 1] == roles.split()


def test_the_table_and_the_data_frame_have_a_row_for_each_parameter():
    result = plan(tiny_gpt2(), "int8")
    frame, lines = result.to_pandas(), str(result).splitlines()
    assert list(frame["name"]) == [line.split()[0] for line in lines[1 : len(frame) + 1]]
    assert frame["nbytes"].sum() == result.nbytes
    row = next(line for line in lines if line.startswith("transformer.h.0.attn.c_proj.weight"))
    assert row.split()[1:] == ["64", "x", "64", "int8", "4,352", "8.50", "weights"]
    assert "tied to lm_head.weight" in lines[1]
