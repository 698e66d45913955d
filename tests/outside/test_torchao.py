"""torchao configs as schemes, from Python."""

import copy
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qbench
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.planning.scheme import parse_scheme
from qbench_quantizers.third_party.running import build_config
from tiny_models import tiny_gpt2, tiny_llama, tiny_model, token_ids

ao = pytest.importorskip("torchao.quantization")
INT8 = "Int8WeightOnlyConfig"


def logits(model):
    with torch.no_grad():
        return model(token_ids()).logits


def test_the_model_is_the_one_that_torchao_makes_and_its_size_is_that_of_the_inner_tensors():
    ours, theirs, precision = tiny_llama(), tiny_llama(), torch.get_float32_matmul_precision()
    planned = plan_model(ours, parse_scheme({"torchao": INT8}))
    plan = qbench.quantize(ours, {"torchao": INT8})
    ao.quantize_(theirs.model.layers, ao.Int8WeightOnlyConfig(set_inductor_config=False))
    assert torch.equal(logits(ours), logits(theirs))
    assert not torch.equal(logits(ours), logits(tiny_llama()))
    assert (planned, torch.get_float32_matmul_precision()) == (plan, precision)
    weight = theirs.model.layers[0].mlp.up_proj.weight
    entry = next(entry for entry in plan.entries if entry.name == "model.layers.0.mlp.up_proj.weight")
    zero_points = 0 if weight.zero_point is None else weight.zero_point.nbytes
    assert (entry.nbytes, weight.nbytes) == (96 * 64 + 96 * 4 + zero_points, 96 * 64 * 4)
    in_layers = sum(weight.numel() for weight in tiny_llama().model.layers.parameters() if weight.ndim == 2)
    assert (plan.coverage, plan.head_format) == (in_layers / tiny_llama().num_parameters(), None)


def test_four_bit_codes_that_are_stored_in_bytes_count_as_bytes():
    plan = qbench.quantize(tiny_llama(), {"torchao": "IntxWeightOnlyConfig(weight_dtype=torch.int4)"})
    assert min(entry.bits_per_weight for entry in plan.entries) > 8


def test_every_spelling_gives_one_scheme_and_the_config_that_python_would():
    spellings = [
        "IntxWeightOnlyConfig(weight_dtype=torch.int4, granularity=PerGroup(32))",
        " IntxWeightOnlyConfig( granularity = PerGroup( 32 ), weight_dtype = torch.int4, )",
        {"config": "IntxWeightOnlyConfig", "weight_dtype": "torch.int4", "granularity": "PerGroup(32)"},
    ]
    (scheme,) = {parse_scheme({"torchao": spelling}) for spelling in spellings}
    assert parse_scheme(scheme.to_dict()) == scheme
    expected = ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32))
    assert build_config(scheme.outside) == expected
    words = {"config": "IntxWeightOnlyConfig", "weight_dtype": "int4", "mapping_type": "asymmetric"}
    built = build_config(parse_scheme({"torchao": words}).outside)
    assert (built.weight_dtype, built.mapping_type) == (torch.int4, ao.MappingType.ASYMMETRIC)
    assert qbench.quantize(tiny_llama(), {"torchao": expected}) == qbench.quantize(tiny_llama(), scheme.to_dict())


def test_conv1d_is_scaled_along_its_output_channels():
    model, floats = tiny_gpt2(), tiny_gpt2()
    plan = qbench.quantize(model, {"torchao": INT8})
    assert sum(bool(entry.format) for entry in plan.entries) == 8
    assert model.transformer.h[0].mlp.c_fc.weight.scale.numel() == 256
    torch.testing.assert_close(logits(model), logits(floats), atol=5e-3, rtol=0)


def test_match_chooses_layers_and_an_untied_head_counts_both_copies():
    with pytest.warns(UserWarning, match="untied"):
        plan = qbench.quantize(tiny_llama(tied=True), {"torchao": INT8, "match": ["{lm_head,*.mlp}", "!*.0.*"]})
    head, *others = [entry for entry in plan.entries if entry.format]
    assert [entry.name for entry in others] == [
        f"model.layers.1.mlp.{name}_proj.weight" for name in ("gate", "up", "down")
    ]
    assert head.nbytes > 96 * 64 * (4 + 1)


def test_a_config_may_choose_its_own_parameters_such_as_experts():
    with pytest.warns(UserWarning, match="leaves float .* such as model.layers.0.mlp.experts"):
        qbench.quantize(tiny_model("mixtral"), {"torchao": INT8})
    config = r"FqnToConfig({'re:.*\\.experts\\.(gate_up|down)_proj': Float8WeightOnlyConfig()})"
    plan = qbench.quantize(tiny_model("mixtral"), {"torchao": config})
    assert [(entry.role, 8 < entry.bits_per_weight < 9) for entry in plan.entries if entry.format] == [
        ("experts", True)
    ] * 4


@pytest.mark.parametrize(
    "text",
    [
        "__import__('pathlib').Path('ran').touch()",
        "open('ran', 'w')",
        f"{INT8}(group_size=open('ran', 'w'))",
        f"{INT8}(group_size=torch.save(1, 'ran'))",
        f"{INT8}(group_size=torch.save)",
        f"{INT8}(granularity=PerRow.__class__)",
        f"{INT8}(**{{'group_size': 1}})",
        f"{INT8}(group_size=[x for x in 'a'])",
        f"{INT8}(group_size=f'{{1}}')",
        "quantize_",
        "torchao.quantization.quantize_",
        "Int8Tensor",
        "PerRow",
        "(" * 5000,
    ],
    ids=lambda text: text[:50],
)
def test_a_config_is_never_run_as_code(text, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for spec in (text, {"config": INT8, "granularity": text}):
        with pytest.raises(qbench.QbenchError, match=r"^torchao: "):
            qbench.quantize(torch.nn.Linear(32, 32), {"torchao": spec})
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("scheme", "expected"),
    [
        ({"torchao": "Int8WeightOnly"}, 'Did you mean "Int8WeightOnlyConfig"'),
        ({"torchao": f"{INT8}(groupsize=32)"}, 'no option "groupsize". Did you mean "group_size"'),
        ({"torchao": {"config": INT8, "group_size": "32"}}, "group_size: expected a number"),
        ({"torchao": {"group_size": 32}}, "needs the config's name"),
        ({"torchao": 8}, "expected a torchao config"),
        ({"torchao": INT8, "weights": "int8"}, "weights: torchao decides"),
        ({"torchao": INT8, "match": "*.mpl.*"}, "matches no Linear"),
        ({"torchao": "FqnToConfig({'nothing': Int8WeightOnlyConfig})"}, "left every weight float"),
        # It fits the first layers, and not mlp.c_proj's width of 96.
        ({"torchao": "IntxWeightOnlyConfig(granularity=PerGroup(64))"}, "fails on this model, in float32 on cpu"),
        ({"checkpoint": "./folder"}, "a whole model"),
    ],
)
def test_a_mistake_leaves_the_model_as_it_was(scheme, expected):
    model = tiny_gpt2(n_inner=96)
    before, printed = logits(model), repr(model)
    with pytest.raises(qbench.QbenchError, match=expected):
        qbench.quantize(model, scheme)
    assert (torch.equal(logits(model), before), repr(model)) == (True, printed)


def test_a_quantized_model_is_not_quantized_again():
    for first in ("int8", {"torchao": INT8}):
        qbench.quantize(model := tiny_llama(), first)
        with pytest.raises(qbench.QbenchError, match="already quantized"):
            qbench.quantize(copy.deepcopy(model), {"torchao": INT8})


_PIECES = st.sampled_from([*"()[]{},=.:-'\"* 1\\\0", "1e999", "A", "b", "torch", "None", "true", "lambda", "é"])


@settings(max_examples=300, derandomize=True, deadline=None)
@given(st.lists(_PIECES, max_size=10).map("".join))
def test_any_text_is_refused_or_reads_back_the_same(text):
    try:
        scheme = parse_scheme({"torchao": f"Config({text})"})
    except qbench.QbenchError:
        return
    assert parse_scheme(scheme.to_dict()) == scheme
