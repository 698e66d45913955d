"""Stacks of experts, against transformers' own float code."""

import copy
import pickle

import gguf
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from transformers import PretrainedConfig
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS, use_experts_implementation

from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.experts import routed_tokens
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.modules import packed_weights
from qbench_quantizers.packed import PackedTensor, encode
from qbench_quantizers.planning.mixes import ModelFacts
from qbench_quantizers.planning.scheme import parse_scheme
from synthetic_gguf import llama_quantize_types, write_gguf
from tiny_models import decoded_twin, meta_model, picture_and_text, tiny_model, tiny_qwen3_vl_moe, token_ids

MOE = ["mixtral", "qwen3_moe", "gpt_oss"]


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def logits(model):
    return model(token_ids()).logits


def assert_close(actual, expected, tolerance=1e-5):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert (actual.double() - expected.double()).norm() <= tolerance * expected.double().norm()


def int8_by_definition(weight, input_axis):
    scales = weight.abs().amax(dim=input_axis, keepdim=True) / 127
    return (weight / scales).round() * scales


def experts_module(*, is_transposed=False, is_concatenated=True, has_bias=False, has_gate=True, post_norm=False):
    """Three square experts, whose reference is transformers' `batched_mm`."""

    class Experts(nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, nn.SiLU()
            for name, out in (("gate_up_proj", 64) if has_gate else ("up_proj", 32), ("down_proj", 32)):
                weight = torch.randn(3, out, 32) * torch.logspace(-2, 0, 3 * out).view(3, out, 1)
                setattr(self, name, nn.Parameter(weight.mT.contiguous() if is_transposed else weight))
                if has_bias:
                    setattr(self, f"{name}_bias", nn.Parameter(torch.randn(3, out)))

        def forward(self, *args):
            raise AssertionError("the registry was passed by")

        def _apply_gate(self, both):
            gate, up = both.chunk(2, -1) if is_concatenated else (both[..., ::2], both[..., 1::2])
            return self.act_fn(gate) * up

        def _apply_post_expert_norm(self, rows, experts):
            return rows.tanh() * (1 + experts[:, None])

    flags = {"is_transposed": is_transposed, "is_concatenated": is_concatenated, "has_bias": has_bias}
    flags |= {"has_gate": has_gate, **({"has_post_expert_norm": True} if post_norm else {})}
    return use_experts_implementation(Experts, **flags)(PretrainedConfig(experts_implementation="batched_mm"))


def routing(tokens, top_k):
    return torch.randn(tokens, 32), torch.rand(tokens, 3).topk(top_k).indices, torch.rand(tokens, top_k)


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(
    flags=st.fixed_dictionaries(
        dict.fromkeys(["is_transposed", "is_concatenated", "has_bias", "has_gate", "post_norm"], st.booleans())
    ),
    tokens=st.integers(1, 9),
    top_k=st.integers(1, 3),
)
def test_every_layout_is_scaled_along_each_experts_output_channel(flags, tokens, top_k):
    module = experts_module(**flags)
    twin = copy.deepcopy(module)
    for weight in (one for one in twin.parameters() if one.ndim == 3):
        weight.copy_(int8_by_definition(weight, 1 if flags["is_transposed"] else 2))
    plan = quantize(module, "int8")
    inputs = routing(tokens, top_k)
    assert_close(module(*inputs), twin(*inputs))
    assert plan.nbytes == sum(tensor.nbytes for tensor in module.state_dict().values())


@pytest.mark.parametrize("format", ["int4", "fp8", "fp8:scale=tensor", "nvfp4", "mx4", "q4_0"])
def test_an_expert_has_the_bytes_that_it_would_have_alone(format):
    module = experts_module(is_transposed=True)
    floats = module.gate_up_proj.mT.clone()
    plan = quantize(module, {"weights": format})
    for expert in range(3):
        assert module.gate_up_proj_packed.tensor(expert).to_bytes() == encode(floats[expert], format).to_bytes()
    assert plan.nbytes == sum(tensor.nbytes for tensor in module.state_dict().values())


@pytest.mark.parametrize("architecture", MOE)
@pytest.mark.parametrize("scheme", ["int8", "mxfp4", "q4_k_m"])
def test_a_model_runs_packed_and_equals_one_with_the_decoded_weights(architecture, scheme, monkeypatch):
    model = tiny_model(architecture)
    plan = quantize(model, scheme)
    twin = decoded_twin(tiny_model(architecture), model, plan)
    assert {entry.format is not None for entry in plan.entries if entry.role == "experts"} == {True}
    assert {entry.reason for entry in plan.entries if entry.role == "router"} == {"router"}
    monkeypatch.setattr(PackedTensor, "decode", lambda *args: pytest.fail("a weight was decoded"))
    assert_close(logits(model), logits(twin))
    # The experts' share of these logits is small, so they are compared alone too.
    x = torch.randn(1, 5, 64)
    ours, theirs = (one.model.layers[0].mlp(x) for one in (model, twin))
    assert_close(*((ours[0], theirs[0]) if architecture == "gpt_oss" else (ours, theirs)))


def test_the_registry_runs_packed_experts_and_the_models_config_is_left_alone(monkeypatch):
    model = tiny_model("mixtral")
    before = model.config._experts_implementation
    quantize(model, {"rules": [{"match": "*.layers.1.mlp.experts", "weights": "int8"}]})
    expected, calls = logits(model), []
    ours = ALL_EXPERTS_FUNCTIONS["qbench"]
    monkeypatch.setitem(
        ALL_EXPERTS_FUNCTIONS._global_mapping, "qbench", lambda *args: calls.append(args[0]) or ours(*args)
    )
    assert model.config._experts_implementation == before
    model.set_experts_implementation("eager")
    assert_close(logits(model), expected)
    assert calls == [model.model.layers[1].mlp.experts]


def test_regex_rules_pack_only_the_language_models_experts_and_qkv():
    model = tiny_qwen3_vl_moe()
    rules = [
        {"match": r"re:.*language_model\..*\.experts\.(gate_up|down)_proj", "weights": "int4"},
        {"match": r"re:.*language_model\..*\.[qkv]_proj", "weights": "fp8"},
    ]
    plan = quantize(model, {"rules": rules})
    expected = {f"self_attn.{name}_proj.weight": "fp8" for name in "qkv"}
    expected |= {"mlp.experts.gate_up_proj": "int4", "mlp.experts.down_proj": "int4"}
    assert {entry.name: entry.format for entry in plan.entries if entry.format} == {
        f"model.language_model.layers.{layer}.{name}": format for layer in (0, 1) for name, format in expected.items()
    }
    twin = decoded_twin(tiny_qwen3_vl_moe(), model, plan)
    assert_close(model(**picture_and_text()).logits, twin(**picture_and_text()).logits)
    assert str(model.model.visual) == str(twin.model.visual)


def test_one_projection_may_stay_float():
    module = experts_module(has_bias=True, is_transposed=True)
    twin = copy.deepcopy(module)
    decoded_twin(twin, module, quantize(module, {"rules": [{"match": "down_proj", "weights": "int4"}]}))
    inputs = routing(6, 2)
    assert list(packed_weights(module)) == ["down_proj"]
    assert_close(module(*inputs), twin(*inputs))


def test_no_tokens_and_the_index_that_stands_for_no_expert():
    module = experts_module()
    quantize(module, "int8")
    assert module(*routing(0, 2)).shape == (0, 32)
    x, chosen, shares = routing(4, 2)
    chosen[:, 1] = 3
    assert_close(module(x, chosen, shares), module(x, chosen[:, :1], shares[:, :1]))
    assert torch.equal(module(x, top_k_weights=shares, top_k_index=chosen), module(x, chosen, shares))


def test_gradients_reach_inputs_routing_weights_and_biases():
    module = experts_module(has_bias=True)
    twin = copy.deepcopy(module)
    decoded_twin(twin, module, quantize(module, "int4"))
    x, chosen, shares = routing(5, 2)

    @torch.enable_grad()
    def gradients(one):
        inputs = x.requires_grad_(), shares.requires_grad_(), one.gate_up_proj_bias
        return torch.autograd.grad(one(x, chosen, shares).square().sum(), inputs)

    for ours, theirs in zip(gradients(module), gradients(twin), strict=True):
        assert_close(ours, theirs)


@pytest.mark.parametrize("architecture", MOE)
def test_copies_casts_and_state_dicts(architecture):
    model, other = tiny_model(architecture), tiny_model(architecture, seed=1)
    for one in (model, other):
        quantize(one, "int4")
        logits(one)
    expected = logits(model)
    other.load_state_dict(model.state_dict(), assign=True)
    for one in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert torch.equal(logits(one), expected)
        assert one.model.layers[0].mlp.experts.config.shared is one.config
    assert_close(logits(model.double()), expected.double())
    assert logits(model.bfloat16()).dtype == model.model.layers[0].mlp.experts.down_proj.dtype == torch.bfloat16
    assert model.to("meta").model.layers[0].mlp.experts.down_proj.is_meta


@pytest.mark.parametrize("architecture", MOE)
@pytest.mark.parametrize("implementation", ["eager", "grouped_mm"])
def test_switched_off_experts_are_the_float_model_to_the_bit(architecture, implementation):
    model = tiny_model(architecture)
    model.set_experts_implementation(implementation)
    expected = logits(model)
    quantize(model, {"weights": "int4", "head": "int8"}, keep_float=True)
    assert not torch.equal(logits(model), expected)
    for module in model.modules():
        for weight in packed_weights(module).values():
            weight.enabled = False
    assert torch.equal(logits(model), expected)


def test_watching_tells_which_expert_took_each_input():
    module = experts_module(is_transposed=True, has_bias=True, is_concatenated=False)
    config, entries = module.config, {entry.name: entry for entry in plan_model(module, None).entries}
    x, shares = torch.randn(3, 32), torch.rand(3, 1)
    chosen = torch.tensor([[2], [0], [2]])
    expected, ups, downs = module(x, chosen, shares), {}, {}
    with (
        parameter_ref(module, entries["gate_up_proj"]).watching(lambda x, e: ups.update({e: (x, routed_tokens())})),
        parameter_ref(module, entries["down_proj"]).watching(lambda x, e: downs.update({e: x})),
    ):
        assert module.config._experts_implementation == "qbench"
        assert_close(module(x, chosen, shares), expected)
    assert module.config is config
    assert type(module.down_proj) is nn.Parameter
    assert routed_tokens() is None
    assert list(ups) == list(downs) == [0, 2]
    for expert, rows in ((0, [1]), (2, [0, 2])):
        seen, (indices, tokens) = ups[expert]
        assert (indices.tolist(), tokens) == (rows, 3)
        assert torch.equal(seen, x[rows])
        inner = x[rows] @ module.gate_up_proj[expert] + module.gate_up_proj_bias[expert]
        assert_close(downs[expert], module._apply_gate(inner))


def llama4_experts():
    from transformers.models.llama4.modeling_llama4 import Llama4TextConfig, Llama4TextExperts

    module = Llama4TextExperts(Llama4TextConfig(hidden_size=32, intermediate_size=32, num_local_experts=3))
    return module, (torch.randn(6, 32),), 1


def jetmoe_experts():
    from transformers.models.jetmoe.modeling_jetmoe import JetMoeParallelExperts

    return JetMoeParallelExperts(3, 32, 32), (torch.randn(6, 32), [2, 2, 2]), 2


@pytest.mark.parametrize("build", [llama4_experts, jetmoe_experts])
def test_experts_outside_the_registry_are_watched_and_run_packed(build, monkeypatch):
    module, inputs, input_axis = build()
    for weight in module.parameters():
        weight.normal_()
    twin, seen = copy.deepcopy(module), {}
    for weight in twin.parameters():
        weight.copy_(int8_by_definition(weight, input_axis))
    with parameter_ref(module, plan_model(module, None).entries[0]).watching(lambda x, e: seen.update({e: x})):
        module(*inputs)
    assert torch.equal(torch.cat([seen[expert] for expert in range(3)]), inputs[0])
    quantize(module, "int8")
    monkeypatch.setattr(PackedTensor, "decode", lambda *args: pytest.fail("a weight was decoded"))
    assert_close(module(*inputs), twin(*inputs))


def test_a_printed_module_keeps_its_description_and_adds_an_entry_for_each_stack():
    experts = tiny_model("qwen3_moe").model.layers[0].mlp.experts
    before = str(experts).splitlines()
    quantize(experts, "int8")
    entries = "  gate_up_proj=int8[per-channel, 8.50 bpw], down_proj=int8[per-channel, 9.00 bpw]"
    assert str(experts).splitlines() == [before[0], entries, *before[1:]]


@pytest.mark.parametrize(
    ("architecture", "gguf_architecture", "experts"),
    [("mixtral", "LLAMA", 8), ("qwen3_moe", "QWEN3MOE", 4), ("gpt_oss", "GPT_OSS", 4)],
)
def test_mixes_give_experts_llama_quantizes_types(architecture, gguf_architecture, experts, tmp_path):
    inner = {"moe_intermediate_size" if architecture == "qwen3_moe" else "intermediate_size": 512}
    model = meta_model(architecture, hidden_size=256, num_hidden_layers=8, **inner)
    names, shapes = {}, {"token_embd.weight": (2, 256), "output.weight": (2, 256)}
    for layer in range(8):
        for ours, theirs, width in (("gate_up", "gate", 256), ("gate_up", "up", 256), ("down", "down", 512)):
            name = f"blk.{layer}.ffn_{theirs}_exps.weight"
            names[name], shapes[name] = f"model.layers.{layer}.mlp.experts.{ours}_proj", (experts, 2, width)
        name = f"blk.{layer}.attn_v.weight"
        names[name], shapes[name] = f"model.layers.{layer}.self_attn.v_proj.weight", (2, 256)
    facts = ModelFacts(gguf.MODEL_ARCH_NAMES[gguf.MODEL_ARCH[gguf_architecture]], 8, 4, 2, experts)

    def add_sizes(writer):
        writer.add_expert_feed_forward_length(512)
        writer.add_sliding_window(16)

    path = write_gguf(tmp_path / "model.gguf", shapes, facts, edit=add_sizes)
    for mix in ("q2_k", "q3_k_m", "q4_k_s", "q4_k_m", "iq3_m", "iq4_xs", "mxfp4_moe"):
        expected = llama_quantize_types(path, mix)
        formats = {entry.name: entry.format for entry in plan_model(model, parse_scheme(mix)).entries}
        assert {name: formats[ours] for name, ours in names.items()} == {name: expected[name] for name in names}, mix
