"""`activations = ...` on layers, and `estimate_ranges`."""

import copy
import pickle

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

import qbench
from qbench import QbenchError
from qbench_quantizers.activations.places import describe_activations, load_ranges, placed, restore_activations
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.planning.scheme import parse_scheme
from qbench_quantizers.quantize import kernel_paths
from tiny_models import decoded_twin, images, meta_model, tiny_cnn, tiny_llama, tiny_model, token_ids

STATIC = {"weights": "int8", "activations": "int8:static"}
EVERYTHING = {
    **STATIC,
    "kv_cache": "int8:scale=channel",
    "matmuls": "fp8:static",
    "rules": [{"match": "*.mlp", "output": "int8:static,symmetric=false"}],
}


def by_definition(x, kind, peak=None):
    peak = x.abs().amax(-1, keepdim=True) if peak is None else peak
    if kind == "int8":
        return (x / (peak / 127)).round().clamp(-127, 127) * (peak / 127)
    return (x / (peak / 448)).clamp(-448, 448).to(torch.float8_e4m3fn).float() * (peak / 448)


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 32), nn.GELU(), nn.Linear(32, 8)).eval()


def inputs(seed=0):
    return torch.randn(5, 64, generator=torch.Generator().manual_seed(seed))


def ranges(model):
    return describe_activations(model)[1]


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize(
    ("weights", "kind", "path"),
    [("int8", "int8", "w8a8 "), ("fp8", "fp8", "w8a8 "), ("int4", "int8", "int8 rounding in torch + ")],
)
def test_a_layer_multiplies_the_rounded_input_by_the_decoded_weight(weights, kind, path, static):
    model, x = mlp(), 2 * inputs()
    scheme = {"weights": weights, "activations": kind + ":static" * static}
    qbench.quantize(model, scheme, calibration=[inputs(1)] if static else None)
    seen = by_definition(x, kind, inputs(1).abs().max() if static else None)
    torch.testing.assert_close(model[0](x), seen @ model[0].weight.clone().T + model[0].bias)
    assert kernel_paths(model)[weights].startswith(path)


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_w8a8_rounds_the_input_of_every_packed_layer_and_nothing_else(architecture):
    model = tiny_model(architecture, num_hidden_layers=1).double()
    twin = copy.deepcopy(model)
    plan = qbench.quantize(model, {"weights": "int4", "activations": "int8"})
    decoded_twin(twin, model, plan)
    for entry in plan.entries:
        assert (entry.activations == "int8") == (entry.format is not None)
        if entry.format:
            layer = twin.get_submodule(entry.name.removesuffix(".weight"))
            layer.register_forward_pre_hook(lambda _, args: by_definition(args[0].float(), "int8").double())
    torch.testing.assert_close(model(token_ids()).logits, twin(token_ids()).logits, atol=1e-5, rtol=0)
    assert plan.quantizers == ()


def test_a_printed_layer_is_one_short_line():
    model = tiny_llama()
    qbench.quantize(model, "fp8-w8a8")
    assert "(q_proj): PackedLinear(64 -> 64, weight=fp8[per-channel, 8.50 bpw], activations=fp8[per-token])" in str(
        model
    )


def test_activations_alone_leave_the_weights_and_the_head_float():
    model = tiny_llama(tied=True)
    plan = qbench.quantize(model, {"activations": "int8"})
    layer, x = model.model.layers[0].mlp.up_proj, inputs()
    assert (plan.coverage, sum(bool(entry.activations) for entry in plan.entries)) == (0, 14)
    assert torch.equal(layer(x), nn.functional.linear(by_definition(x, "int8"), layer.weight))
    assert torch.equal(model.lm_head(x), nn.functional.linear(x, model.lm_head.weight))
    with pytest.raises(QbenchError, match="already has"):
        qbench.quantize(model, {"activations": "fp8"})


def test_the_first_rule_with_the_key_wins():
    rules = [
        {"match": "*.layers.0.*", "weights": "int4"},
        {"match": "*.down_proj", "activations": "keep"},
        {"match": "*.mlp", "activations": "mxfp8"},
        {"match": "*.o_proj", "weights": "keep"},
        {"match": "lm_head", "activations": "fp8"},
    ]
    plan = plan_model(meta_model("llama"), parse_scheme({"weights": "int8", "activations": "int8", "rules": rules}))
    found = {entry.name.removeprefix("model.layers."): (entry.format, entry.activations) for entry in plan.entries}
    assert found["0.mlp.down_proj.weight"] == ("int4", None)
    assert found["0.mlp.up_proj.weight"] == ("int4", "mxfp8")
    assert found["1.self_attn.q_proj.weight"] == ("int8", "int8")
    assert found["1.self_attn.o_proj.weight"] == (None, None)
    assert found["lm_head.weight"] == (None, "fp8")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"match": "*.mpl", "activations": "int8"}, r"rules\[0\].match: .*nearest"),
        ({"match": "*.mpl", "output": "int8"}, r"rules\[0\].match: .*nearest"),
        ({"match": "model.norm", "activations": "int8"}, "the key input"),
        ({"match": "*.mlp", "kv_cache": "int8"}, "no attention layer"),
        ({"match": "*.mlp", "matmuls": "int8"}, "no module with a functional matmul"),
        ({"match": "model.layers", "output": "int8"}, "no module with a forward"),
    ],
)
def test_a_rule_that_reaches_nothing_is_refused_before_the_model_changes(rule, message):
    model = tiny_llama()
    with pytest.raises(QbenchError, match=message):
        qbench.quantize(model, {"weights": "int8", "rules": [rule]})
    assert str(model) == str(tiny_llama())


def test_faulty_calibration_is_refused_before_the_model_changes():
    model = mlp()
    with pytest.raises(QbenchError, match=r"calibration\[1\]"):
        qbench.quantize(model, STATIC, calibration=[inputs(), torch.ones(3)])
    assert str(model) == str(mlp())


def test_convolutions_and_experts_take_rounded_inputs():
    for make, run in [
        (tiny_cnn, lambda model: model(images())),
        (lambda: tiny_model("gpt_oss"), lambda model: model(token_ids()).logits),
    ]:
        model = make()
        qbench.quantize(model, {"weights": "int8", "activations": "int4"})
        inner = "class:Conv2d" if make is tiny_cnn else "*.experts"
        with qbench.disable_quantization(model, f"!{inner}", weights=False):
            coarse = run(model)
        with qbench.disable_quantization(model, weights=False):
            assert 1e-4 < (coarse - run(model)).norm() / coarse.norm() < 0.5


def test_weights_that_no_quantizer_can_reach_are_not_said_to_have_one():
    model = nn.ModuleDict({"rnn": nn.LSTM(32, 32), "out": nn.Linear(32, 4)})
    scheme = {"weights": "int8", "activations": "int8", "rules": [{"match": "rnn.weight*", "weights": "int8"}]}
    plan = plan_model(model, parse_scheme(scheme))
    assert [entry.name for entry in plan.entries if entry.activations] == ["out.weight"]


def padded(rows, side):
    width = max(map(len, rows))
    ids, mask = torch.full((len(rows), width), 5), torch.zeros(len(rows), width, dtype=torch.long)
    for index, row in enumerate(rows):
        where = slice(0, len(row)) if side == "right" else slice(width - len(row), width)
        ids[index, where], mask[index, where] = row, 1
    return {"input_ids": ids, "attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}


PROMPTS = [token_ids(1, length, seed=length)[0] for length in (3, 9, 40)]


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("side", ["left", "right"])
def test_scores_do_not_depend_on_batching(attention, side):
    # In float64, since float32's noise moves a few values across a rounding boundary.
    model = tiny_llama(num_hidden_layers=1).double()
    model.set_attn_implementation(attention)
    qbench.quantize(model, {"activations": "int4", "kv_cache": "int4", "matmuls": "mxfp4"})
    batch = padded(PROMPTS, side)
    for row, logits, mask in zip(PROMPTS, model(**batch).logits, batch["attention_mask"], strict=True):
        torch.testing.assert_close(logits[mask == 1], model(row[None]).logits[0], atol=1e-5, rtol=0)
    torch.testing.assert_close(model(PROMPTS[2][None, :5]).logits[0], model(PROMPTS[2][None]).logits[0, :5])


class Total:
    """Its range is a sum over all that it saw, so one stray value shows."""

    total = 0.0

    def observe(self, values):
        self.total += abs(values).sum(1, dtype=float)

    def range(self, format):
        return 0, self.total


@pytest.mark.parametrize(("architecture", "side"), [("llama", "left"), ("gpt_oss", "right"), ("opt", "right")])
def test_padding_never_enters_a_range(architecture, side):
    # transformers repeats grouped keys only under a mask, which would double their total.
    model = tiny_model(architecture, num_hidden_layers=1, num_key_value_heads=4)
    qbench.quantize(model, EVERYTHING | {"rules": [{"match": "class:*Norm", "output": "int8:static"}]})
    with qbench.estimate_ranges(model, Total):
        for row in PROMPTS:
            model(row[None])
    alone = ranges(model)
    with qbench.estimate_ranges(model, Total):
        model(**padded(PROMPTS, side))
    torch.testing.assert_close(ranges(model), alone, rtol=1e-4, atol=0)


def test_each_estimator_gives_the_layer_its_own_range():
    model, x = mlp(), inputs().repeat(40, 1) * torch.linspace(0.5, 1, 200)[:, None]
    x[0, 0] = 50
    qbench.quantize(model, STATIC | {"activations": "int4:static,symmetric=true"})
    peaks = {}
    for name in ("minmax", "smoothed", "percentile:percent=99", "mse", "entropy"):
        with qbench.estimate_ranges(model, name):
            for batch in x.split(10):
                model(batch)
        peaks[name] = float(model[0].weight_packed.activations.high)
    assert peaks.pop("minmax") == 50
    assert peaks["percentile:percent=99"] == pytest.approx(float(x.abs().quantile(0.99)), rel=0.01)
    assert len(set(peaks.values())) == 4
    assert all(1 < peak < 15 for peak in peaks.values())
    from_scheme = mlp()
    qbench.quantize(from_scheme, STATIC | {"ranges": "smoothed"}, calibration=iter(x.split(10)))
    assert float(from_scheme[0].weight_packed.activations.high) == peaks["smoothed"]


def test_a_block_that_fails_or_picks_other_layers_leaves_ranges_alone():
    model = mlp()
    qbench.quantize(model, STATIC, calibration=[inputs()])
    before, result = ranges(model), model(inputs())
    with pytest.raises(QbenchError, match=r"0 \(input\): it got NaN"), qbench.estimate_ranges(model):
        [model(inputs() * factor) for factor in (9, torch.nan)]
    with pytest.raises(QbenchError, match="Run the model inside the block"), qbench.estimate_ranges(model):
        pass
    with pytest.raises(QbenchError, match="class"), qbench.estimate_ranges(model, Total()):
        pass
    assert torch.equal(model(inputs()), result)
    with torch.inference_mode(), qbench.estimate_ranges(model, layers="2"):
        model(inputs() / 9)
    assert {key.partition(".")[0] for key, end in ranges(model).items() if end != before[key]} == {"2"}
    model(inputs().requires_grad_()).sum().backward()
    with pytest.raises(QbenchError, match="no static quantizer"), qbench.estimate_ranges(mlp()):
        pass


def test_a_quantizer_that_saw_nothing_is_named():
    model = mlp()
    qbench.quantize(model, STATIC)
    with pytest.warns(UserWarning, match=r"1 of 2 .* 2 \(input\)"), qbench.estimate_ranges(model):
        model[0](inputs())


def test_the_plan_counts_static_ranges_before_and_after():
    scheme, model = STATIC | {"activations": "int8:static,scale=24"}, mlp()
    planned = plan_model(model, parse_scheme(scheme))
    done = qbench.quantize(model, scheme, calibration=[inputs()])
    assert planned.nbytes == done.nbytes == sum(tensor.nbytes for tensor in model.state_dict().values())


def test_ranges_survive_copies_casts_and_every_way_of_loading():
    def fresh(scheme, **options):
        model = tiny_llama(num_hidden_layers=1)
        qbench.quantize(model, scheme, **options)
        return model

    model = fresh(EVERYTHING, calibration=[token_ids(seed=1)])
    described, tensors = describe_activations(model)
    by_state, by_ranges, restored = fresh(EVERYTHING), fresh(EVERYTHING), fresh("int8")
    by_state.load_state_dict(model.state_dict())
    load_ranges(by_ranges, described, tensors)
    restore_activations(restored, described, tensors)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), by_state, by_ranges, restored]
    expected = model(token_ids()).logits
    with qbench.disable_quantization(model, weights=False):
        assert all(torch.equal(one(token_ids()).logits, expected) for one in copies)
    torch.testing.assert_close(ranges(model.bfloat16()), tensors, rtol=0, atol=0)
    assert model(token_ids()).logits.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "damage",
    [
        lambda records, tensors: records[1].update(format="fp8:static"),
        lambda records, tensors: records[1].update(kind="weights"),
        lambda records, tensors: records[1].update(at="9.weight"),
        lambda records, tensors: records.pop(),
        lambda records, tensors: tensors.popitem(),
        lambda records, tensors: [*tensors.values()][-1].fill_(torch.nan),
        lambda records, tensors: tensors.update({key: end.repeat(2) for key, end in tensors.items()}),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(damage):
    source, model = mlp(), mlp()
    qbench.quantize(source, STATIC, calibration=[inputs()])
    qbench.quantize(model, STATIC)
    damage(*(state := describe_activations(source)))
    with pytest.raises(QbenchError):
        load_ranges(model, *state)
    assert not any(one.calibrated for _, one in placed(model))


@pytest.mark.parametrize("scheme", ["int8-w8a8", STATIC, {"weights": "int4", "activations": "mxfp8"}])
def test_a_model_compiles_into_one_graph(scheme):
    model = mlp()
    qbench.quantize(model, scheme, calibration=[inputs()] if scheme is STATIC else None)
    torch.compiler.reset()
    with torch.no_grad():
        assert torch.equal(torch.compile(model, backend="eager", fullgraph=True)(inputs()), model(inputs()))


def test_mambas_float_projection_is_not_said_to_have_a_quantizer_that_never_runs():
    model, ran = tiny_model("mamba"), set()
    with pytest.warns(UserWarning, match="dt_proj"):
        plan = qbench.quantize(model, {"activations": "int8"})
    for place, quantizer in placed(model):
        quantizer.register_forward_hook(lambda *_, name=place.name: ran.add(f"{name}.weight"))
    model(token_ids())
    assert ran == {entry.name for entry in plan.entries if entry.activations} != set()


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("format", ["int8", "int8:static"])
def test_torchs_encoder_is_rounded_alike_when_it_drops_padding(format):
    torch.manual_seed(0)
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 5, 16), torch.arange(5) >= torch.tensor([[3], [5]])
    with torch.no_grad():
        floats = model(x, src_key_padding_mask=padding)
        qbench.attach(model, "*.linear?", input=format)
        if format != "int8":
            with qbench.estimate_ranges(model):
                model(x, src_key_padding_mask=padding)
        nested = model(x, src_key_padding_mask=padding)
    dense = model(x, src_key_padding_mask=padding)  # Gradients rule nested tensors out.
    assert not nested[padding].any()
    assert (nested - floats).abs().max() > 1e-3
    torch.testing.assert_close(nested[~padding], dense[~padding])


@pytest.mark.parametrize(
    ("build", "x", "feeding", "fed"),
    [
        (tiny_cnn, images(), "2", "3"),
        (lambda: tiny_model("mixtral"), token_ids(), "*.post_attention_layernorm", "*.gate_up_proj"),
    ],
)
def test_convolutions_and_experts_can_expect_quantized_input(build, x, feeding, fed):
    rules = [{"match": feeding, "output": "int8"}, {"match": fed, "activations": "upstream"}]
    qbench.quantize(model := build(), {"weights": "int8", "rules": rules})
    model(x)
    with pytest.raises(QbenchError, match="expects quantized"), qbench.disable_quantization(model, feeding):
        model(x)


def test_an_estimator_gets_the_inputs_of_all_experts_as_one_batch():
    model, peaks = tiny_model("mixtral", num_hidden_layers=1), []
    qbench.quantize(model, STATIC)
    experts = model.model.layers[0].mlp.experts
    experts.register_forward_pre_hook(lambda _, args: peaks.append(float(args[0].max())))
    with qbench.estimate_ranges(model, "smoothed:momentum=0.75"), torch.no_grad():
        for seed in (0, 1):
            model(token_ids(seed=seed))
    assert float(experts.gate_up_proj_packed.activations.high) == pytest.approx(0.75 * peaks[0] + 0.25 * peaks[1])


def test_a_range_that_would_erase_every_input_is_named():
    with pytest.warns(UserWarning, match=r"only zero.* 0 \(input\)"):
        qbench.quantize(mlp(), STATIC, calibration=[torch.zeros(1, 64)])


@pytest.mark.parametrize(("architecture", "attention"), [("llama", "sdpa"), ("llama", "eager"), ("gpt_oss", "eager")])
def test_padding_stays_out_of_a_range_under_a_static_caches_masks(architecture, attention):
    model = tiny_model(architecture)
    model.set_attn_implementation(attention)
    qbench.quantize(model, STATIC)
    found = []
    for cache in ("dynamic", "static"):
        with qbench.estimate_ranges(model, Total):
            model.generate(**padded(PROMPTS, "left"), max_new_tokens=3, do_sample=False, cache_implementation=cache)
        found.append(ranges(model))
    torch.testing.assert_close(*found, rtol=1e-4, atol=0)


@pytest.mark.parametrize("scheme", [{"activations": "int8"}, {"rules": [{"match": "*", "activations": "int8"}]}])
@pytest.mark.parametrize(
    ("build", "name"),
    [
        (lambda: tiny_model("mixtral"), "gate_up_proj"),
        (lambda: nn.TransformerEncoderLayer(32, 4), "in_proj_weight"),
        (lambda: nn.Sequential(nn.Linear(8, 8), prune.identity(nn.Linear(8, 8), "weight")), "weight_orig"),
    ],
)
def test_a_float_matmul_that_activations_cannot_reach_is_named(build, name, scheme):
    assert any(f"{name} gets floats" in notice for notice in plan_model(build(), parse_scheme(scheme)).notices)


@pytest.mark.parametrize("batch_first", [False, True])
def test_padding_stays_out_of_an_encoder_layer_that_is_called_with_a_square_batch(batch_first):
    model = nn.ModuleList([nn.TransformerEncoderLayer(32, 4, batch_first=batch_first)])
    quantizer = qbench.attach(model, "0", input="int8:static")["0.input"]
    x, padding = torch.randn(4, 4, 32), torch.arange(4) >= torch.tensor([[2], [4], [3], [4]])
    with qbench.estimate_ranges(model, Total):
        model[0](x if batch_first else x.transpose(0, 1), src_key_padding_mask=padding)
    assert float(quantizer.high) == pytest.approx(float(x[~padding].abs().sum()))


def test_quantizers_cannot_share_one_estimator():
    model, shared = mlp(), Total()
    qbench.quantize(model, STATIC)
    with pytest.raises(QbenchError, match="same object"), qbench.estimate_ranges(model, lambda: shared):
        pass
