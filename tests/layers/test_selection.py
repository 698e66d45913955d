import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qbench
from qbench_quantizers.activations.selection import select
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import tiny_gpt2, tiny_llama, tiny_model, token_ids

LLAMA = tiny_llama()
PATTERNS = st.sampled_from(
    [
        *("*", "model", "*.mlp", "*.mlp.*", "*.layers.0", "*.layers.[1-9].*", "*.{q,k,up}_proj", "*.weight", "lm_head"),
        *(r"re:.*\.(self_attn|down_proj)", "class:Linear", "class:*Attention", "class:LlamaDecoderLayer"),
    ]
)


def within(selection, prefix="model.layers."):
    return [name.removeprefix(prefix) for name in selection.names]


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("*.mlp", "0.mlp 1.mlp"),
        ("*.0.*.{q,v}_proj", "0.self_attn.q_proj 0.self_attn.v_proj"),
        (r"re:.*\.1\.mlp\.(up|down)_proj", "1.mlp.up_proj 1.mlp.down_proj"),
        ("class:*Attention", "0.self_attn 1.self_attn"),
        ("*.0.mlp.*", "0.mlp.gate_proj 0.mlp.up_proj 0.mlp.down_proj 0.mlp.act_fn"),
        ("*.o_proj.weight", "0.self_attn.o_proj.weight 1.self_attn.o_proj.weight"),
        (["*.mlp", "!*.layers.0"], "1.mlp"),
        (["class:Linear", "*.1.mlp"], "1.mlp.gate_proj 1.mlp.up_proj 1.mlp.down_proj"),
        (["*.layers.0", "!class:*Norm", "!*.mlp"], "0.self_attn"),
        ("!model", "lm_head"),
        ("q_proj", ""),
    ],
)
def test_the_match_language(pattern, names):
    assert within(qbench.find(LLAMA, pattern)) == names.split()


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(PATTERNS, PATTERNS)
def test_combining_acts_on_the_parameters_as_on_sets_and_agrees_with_lists_and_rules(first, second):
    a, b = qbench.find(LLAMA, first), qbench.find(LLAMA, second)
    of_a, of_b = set(a.parameter_names), set(b.parameter_names)
    assert set((a | b).parameter_names) == of_a | of_b
    assert set((a & b).parameter_names) == of_a & of_b
    assert set((a - b).parameter_names) == of_a - of_b
    assert a & b == b & a == qbench.find(LLAMA, [first, second])
    assert a - b == a - second == qbench.find(LLAMA, [first, f"!{second}"])
    if projections := {name for name in of_a - of_b if "_proj" in name}:
        scheme = parse_scheme({"rules": [{"match": [first, f"!{second}"], "weights": "int8"}]})
        entries = plan_model(LLAMA, scheme).entries
        assert {entry.name for entry in entries if entry.format and "_proj" in entry.name} == projections


def test_a_selection_can_be_inspected():
    found = qbench.find(LLAMA, "*.0.self_attn.q_proj") | "*.0.mlp.up_proj.weight"
    q_proj, up = LLAMA.model.layers[0].self_attn.q_proj, LLAMA.model.layers[0].mlp.up_proj.weight
    assert len(found) == 2
    assert [name for name, _ in found] == found.names
    assert found.modules == [q_proj]
    assert [id(one) for one in found.parameters] == [id(q_proj.weight), id(up)]
    assert found[0] is found["model.layers.0.self_attn.q_proj"] is q_proj
    assert found[-1] is up
    assert found[1:].names == found.names[1:]
    assert [item in found for item in (q_proj, up, found.names[0], LLAMA, "model")] == [True] * 3 + [False] * 2
    assert repr(found).splitlines() == [
        "Selection of 2 in LlamaForCausalLM",
        "  model.layers.0.self_attn.q_proj: Linear(in_features=64, out_features=64, bias=False)",
        "  model.layers.0.mlp.up_proj.weight: 96 x 64, float32",
    ]


@pytest.mark.parametrize("architecture", ["gpt2", "gpt_oss"])
def test_a_quantized_model_answers_as_the_float_one_did(architecture):
    model = tiny_model(architecture)
    patterns = ["*", "*.weight", "*.mlp.*", "class:{Linear,Conv1D}", "class:Embedding", "*.down_proj", "!*.mlp"]
    before = [qbench.find(model, pattern) for pattern in patterns]
    parameters = [set(found.parameter_names) for found in before]
    plan = qbench.quantize(model, {"weights": "int8", "head": "int8"})
    after = [qbench.find(model, pattern) for pattern in patterns]
    assert [set(found.names) for found in after] == [set(found.names) for found in before]
    assert [set(found.parameter_names) for found in before] == parameters
    packed = {name for entry in plan.entries if entry.format for name in (entry.name, *entry.aliases)}
    assert after[0].packed_weights.keys() == packed
    assert "lm_head" in qbench.find(model, "class:PackedLinear")
    assert "int8[per-channel" in repr(qbench.find(model, "lm_head.weight"))


@pytest.mark.parametrize("quantized", [False, True])
@torch.no_grad()
def test_replacing_changes_the_model_in_place(quantized):
    model = tiny_gpt2()
    if quantized:
        qbench.quantize(model, "int8")
    twin = copy.deepcopy(model)
    for block in twin.transformer.h:
        block.mlp.c_proj.register_forward_hook(lambda module, args, output: output.tanh())
    found = qbench.find(model, "*.mlp.c_proj").replace(lambda old: nn.Sequential(old, nn.Tanh()))
    assert torch.equal(model(token_ids()).logits, twin(token_ids()).logits)
    assert found.modules == [block.mlp.c_proj for block in model.transformer.h]
    found[0] = nn.Identity()
    assert isinstance(model.transformer.h[0].mlp.c_proj, nn.Identity)


def test_inner_modules_are_replaced_first_and_shared_ones_once():
    shared = nn.Linear(2, 2)
    model, seen = nn.Sequential(nn.Sequential(shared), shared), []
    qbench.find(model, "*").replace(lambda old: seen.append(type(old)) or copy.deepcopy(old) if old is shared else old)
    assert seen == [nn.Linear]
    assert model[0][0] is model[1] is not shared


def test_a_replaced_parameter_stays_tied_under_the_names_that_were_found():
    model = tiny_gpt2()
    qbench.find(model, "{lm_head,*.wte}.weight").replace(torch.zeros_like)
    assert model.lm_head.weight is model.transformer.wte.weight
    assert model.lm_head.weight.requires_grad
    assert not model.lm_head.weight.any()


def test_a_replacement_that_fails_changes_nothing():
    model = tiny_llama()
    before, results = list(model.modules()), iter([nn.Identity(), None])
    with pytest.raises(QbenchError, match=r"layers\.1\.mlp: its replacement is a NoneType"):
        qbench.find(model, "*.mlp").replace(lambda old: next(results))
    assert list(model.modules()) == before


def test_mistakes_are_explained():
    model = tiny_llama()
    qbench.quantize(model, "int8")
    stale = qbench.find(model, "*.up_proj")
    qbench.find(model, "*.mlp").replace(lambda old: nn.Identity())
    for mistake, message in [
        (lambda: qbench.find("*.mlp", model), "Pass the model first"),
        (lambda: qbench.find(model, ["*", 3]), r"pattern\[1\]: expected a pattern"),
        (lambda: qbench.find(model, "re:("), "not a valid regular expression"),
        (lambda: qbench.find(model, "*") | qbench.find(LLAMA, "*"), "another model"),
        (lambda: qbench.find(model, "nothing").replace(copy.copy), "selection is empty"),
        (lambda: qbench.find(model, "*.mlp").replace(nn.Identity()), "Pass a function"),
        (lambda: qbench.find(model, "class:LlamaForCausalLM").replace(copy.copy), "the model itself"),
        (lambda: qbench.find(model, "*.q_proj.weight").replace(torch.zeros_like), "packed weight"),
        (lambda: qbench.find(model, "*.mlp")["mlp"], "not in the selection"),
        (lambda: stale.modules, "the model has changed"),
        (lambda: select(model, "*.q_prj"), r'^layers: .*nearest names are "model.layers.0.self_attn.q_proj"'),
        (lambda: select(model, nn.ReLU()), "not part of the model"),
    ]:
        with pytest.raises(QbenchError, match=message):
            mistake()


def test_select_takes_a_pattern_a_selection_or_a_module():
    found = qbench.find(LLAMA, "*.1.mlp")
    assert select(LLAMA, "*.1.mlp") == select(LLAMA, found) == select(LLAMA, LLAMA.model.layers[1].mlp) == found
    assert select(LLAMA, LLAMA).covers("lm_head.weight")


@pytest.mark.parametrize("training", [False, True])
def test_a_replacement_leaves_a_model_in_its_mode(training):
    model = nn.Sequential(nn.Tanh()).train(training)
    qbench.find(model, "0").replace(lambda _: nn.Sequential(nn.Dropout()))
    assert {module.training for module in model.modules()} == {training}
