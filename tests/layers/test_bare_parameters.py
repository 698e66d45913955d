"""Parameters that are packed only when a rule names them, and are decoded on use."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.packed import encode
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import decoded_twin, meta_model


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Mixer(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Parameter(torch.randn(32, 32))
        self.heads = nn.Parameter(torch.randn(2, 2, 8, 32))
        self.kernel = nn.Parameter(torch.randn(5, 5, 3))
        self.gain = nn.Parameter(torch.randn(32))
        self.fc = nn.Linear(32, 32)

    def forward(self, x):
        x = nn.functional.conv1d(self.fc(x) @ self.table.tril() * self.gain, self.kernel, padding=1)
        return torch.einsum("btc,ghoc->btgho", x, self.heads)

    def extra_repr(self):
        return f"width={len(self.table)}"


class Functional(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Parameter(torch.randn(32, 32))
        self.second = nn.Parameter(torch.randn(32, 32))

    def forward(self, x):
        return nn.functional.linear(x, self.first) @ self.second


class Listed(nn.Module):
    def __init__(self):
        super().__init__()
        self.items = nn.ParameterList([torch.randn(32, 32), torch.randn(32, 32)])
        self.keyed = nn.ParameterDict({"w": torch.randn(32, 32)})

    def forward(self, x):
        return sum(x @ one for one in (*self.items, self.keyed["w"]))


def rule(match, weights="int8", **keys):
    return {"rules": [{"match": match, "weights": weights}], **keys}


def packed(model, spec):
    return [entry.name for entry in plan_model(model, parse_scheme(spec)).entries if entry.format]


def run(module, dtype=torch.float32):
    x = torch.randn(2, 5, 32, generator=torch.Generator().manual_seed(1)).to(dtype)
    if isinstance(module, nn.LSTMCell):
        x = x[0]
    output = module(x, x, x) if isinstance(module, nn.MultiheadAttention) else module(x)
    return output[0] if isinstance(output, tuple) else output


CASES = {
    "plain": (Mixer, "{table,heads,kernel,gain,fc}", 5),
    "attention": (lambda: nn.MultiheadAttention(32, 4, batch_first=True), "in_proj_weight", 1),
    "encoder": (lambda: nn.TransformerEncoderLayer(32, 4, 64, batch_first=True), "self_attn", 2),
    "lstm": (lambda: nn.LSTM(32, 32, num_layers=2, bidirectional=True), "weight_*", 8),
    "half a gru": (lambda: nn.GRU(32, 32), "weight_hh_l0", 1),
    "cell": (lambda: nn.LSTMCell(32, 32), "class:LSTMCell", 2),
    "lists": (Listed, "{items,keyed}", 3),
}


@pytest.mark.parametrize("case", CASES)
def test_a_named_parameter_is_packed_and_survives_copies_and_casts(case):
    build, match, count = CASES[case]
    module, other = build().eval(), build().eval()
    twin, before = copy.deepcopy(module), run(module)
    plan = quantize(module, rule(match, "int4"))
    assert sum(entry.format is not None for entry in plan.entries) == count
    assert plan.nbytes == sum(tensor.nbytes for tensor in module.state_dict().values())
    assert str(module).count(" bpw]") == count
    expected = run(module)
    assert not torch.allclose(expected, before, atol=1e-3)
    torch.testing.assert_close(expected, run(decoded_twin(twin, module, plan)), rtol=1e-4, atol=1e-4)

    quantize(other, rule(match, "int4"))
    other.load_state_dict(module.state_dict())
    for one in (other, copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert torch.equal(run(one), expected)
        assert isinstance(one, type(twin))
    torch.testing.assert_close(run(module.double(), torch.float64), run(twin.double(), torch.float64))


def test_rows_are_the_last_axis_but_a_kernels_are_its_output_channels():
    module = Mixer()
    floats = {name: parameter.clone() for name, parameter in module.named_parameters()}
    quantize(module, rule("{table,heads,kernel,gain}"))
    for name, width in (("table", 32), ("heads", 32), ("kernel", 15), ("gain", 32)):
        expected = encode(floats[name].view(-1, width), "int8").decode().view_as(floats[name])
        assert torch.equal(getattr(module, name), expected)


@pytest.mark.parametrize("scheme", [rule("*"), "int8-w8a8"])
def test_a_matrix_that_the_forward_multiplies_by_is_scaled_by_output_channel(scheme):
    module = Functional()
    expected = encode(module.first, "int8").decode(), encode(module.second.T, "int8").decode().T
    quantize(module, scheme)
    assert torch.equal(module.first, expected[0])
    assert torch.equal(module.second, expected[1])


def test_without_activations_only_a_rule_packs_such_a_matrix():
    model = nn.Sequential(Functional(), nn.Linear(32, 32))
    assert packed(model, "int8") == ["1.weight"]
    assert packed(model, rule("*")) == packed(model, "int8-w8a8") == ["0.first", "0.second", "1.weight"]


def test_an_lstm_lets_go_of_its_floats_and_a_model_of_its_bytes():
    lstm = nn.LSTM(32, 32)
    floats = weakref.ref(lstm.weight_ih_l0.untyped_storage())
    gc.disable()
    try:
        quantize(lstm, rule("weight_*"))
        run(lstm)
        assert floats() is None
        weight = weakref.ref(lstm.weight_ih_l0_packed)
        del lstm
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize(
    ("match", "expected"),
    [
        ("*", ["0.fc.weight"]),
        ("0.*", ["0.fc.weight"]),
        ("class:Mixer", ["0.fc.weight"]),
        ("*.{table,fc}", ["0.table", "0.fc.weight"]),
        (r"re:.*\.(gain|fc)", ["0.gain", "0.fc.weight"]),
        (["0", "!*.fc"], ["0.table", "0.heads", "0.kernel"]),
    ],
)
def test_a_wildcard_does_not_name_a_bare_parameter(match, expected):
    assert packed(nn.Sequential(Mixer()), rule(match)) == expected


def test_rules_for_many_weights_spare_what_is_not_a_matmul():
    assert not any("A_log" in name for name in packed(meta_model("mamba"), rule("*.mixer.*")))
    names = packed(meta_model("gpt_oss"), rule(r"re:.*\.mlp\..*(proj|weight).*"))
    assert {name.partition(".mlp.")[2] for name in names} == {"experts.gate_up_proj", "experts.down_proj"}


def test_a_plan_says_what_no_rule_names():
    plan = plan_model(nn.TransformerEncoderLayer(32, 4, 64), parse_scheme("int8"))
    assert plan.entries[0].reason == "a bare parameter of MultiheadAttention, which no rule names"
    assert "self_attn.in_proj_weight" in plan.notices[0]


def test_a_parameter_under_two_names_is_packed_once():
    module = Mixer()
    module.fc.again = module.table
    plan = quantize(module, rule("table", weights="fp8") | {"weights": "int8"})
    assert module.fc.again_packed is module.table_packed
    assert plan.entries[0].aliases == ("fc.again",)
    assert str(module.fc).count(" bpw]") == 2
    assert torch.equal(run(pickle.loads(pickle.dumps(module))), run(module))


def test_a_sequential_would_call_a_packed_parameter_so_it_is_refused():
    model = nn.Sequential(nn.ReLU())
    model.table = nn.Parameter(torch.randn(4, 32))
    with pytest.raises(QbenchError, match="container Sequential"):
        quantize(model, rule("table"))


def test_a_packed_parameter_is_read_only():
    module = Mixer()
    quantize(module, rule("table"))
    with pytest.raises(QbenchError, match="read-only"):
        module.table.zero_()
    with pytest.raises(QbenchError, match=r"Mixer\.table: a packed weight cannot be replaced"):
        module.table = nn.Parameter(torch.zeros(32, 32))


def test_printing_keeps_a_modules_own_description():
    class Terse(Mixer):
        def __repr__(self):
            return "<mixer>"

    class Scaled(nn.Linear):
        def extra_repr(self):
            return f"scaled, {self.weight.shape[0]} wide"

    model = nn.Sequential(Mixer(), Terse(), Scaled(32, 4), nn.GRU(32, 32))
    quantize(model, rule("{*.table,2,*.weight_ih_l0}"))
    entry = "int8[per-channel, 9.00 bpw]"
    assert str(model).splitlines()[1:-1] == [
        "  (0): Mixer(",
        f"    width=32, table={entry}",
        "    (fc): Linear(in_features=32, out_features=32, bias=True)",
        "  )",
        f"  (1): <mixer> [table={entry}]",
        f"  (2): PackedScaled(scaled, 4 wide, weight={entry})",
        f"  (3): GRU(32, 32, weight_ih_l0={entry})",
    ]
