import pytest
import torch
from torch import nn

import qbench
from qbench import QbenchError
from qbench_quantizers.dispatch import quantize
from tiny_models import tiny_llama, tiny_model, token_ids

pytestmark = pytest.mark.filterwarnings("ignore:calibration gave")

CALIBRATION = [token_ids(2, 24, 1)]
SMOOTH = {"weights": "f16", "method": "smoothquant"}


def holding(model):
    """The layers that hold scales, by their last name."""
    packed = {name: one.weight_packed for name, one in model.named_modules() if hasattr(one, "weight_packed")}
    return {name.rpartition(".")[2] for name, weight in packed.items() if weight.transform is not None}


class Wired(nn.Module):
    def __init__(self, wiring):
        super().__init__()
        torch.manual_seed(0)
        self.norm, self.first, self.second = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32)
        nn.init.normal_(self.norm.weight)
        nn.init.normal_(self.norm.bias)
        self.wiring = wiring

    def forward(self, x):
        return self.wiring(self, self.norm(x))


@pytest.mark.parametrize(
    ("architecture", "options", "held"),
    [
        ("llama", {}, set()),
        ("llama", {"num_key_value_heads": 4}, set()),
        ("qwen2", {}, set()),
        ("phi3", {}, set()),
        ("opt", {}, set()),
        ("opt", {"do_layer_norm_before": False}, {"q_proj", "k_proj", "v_proj", "fc1"}),
        ("gpt2", {}, {"c_proj"}),
        ("gemma2", {}, {"q_proj", "k_proj", "v_proj", "gate_proj", "up_proj"}),
        ("olmo", {"clip_qkv": 8.0}, {"q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj"}),
    ],
)
def test_scales_fold_wherever_that_is_exact_and_nowhere_else(architecture, options, held):
    model = tiny_model(architecture, **options)
    quantize(model, SMOOTH, calibration=CALIBRATION)
    assert holding(model) == held


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    ("wiring", "held"),
    [
        (lambda m, x: m.second(m.first(x).relu()), set()),
        (lambda m, x: m.second(input=m.first(x)), set()),
        (lambda m, x: m.second(m.first(x).tanh()), {"second"}),
        (lambda m, x: m.second(m.first(x).clamp(-100, 100)), {"second"}),
        (lambda m, x: m.second(m.first(x)) + x, {"first"}),
        (lambda m, x: (m.second(m.first(x)), x)[0] + m.norm.weight, {"first"}),
        (lambda m, x: m.second(m.first(x).flip(-1)), {"second"}),
        (lambda m, x: m.second(m.first(x)) + torch.ones_like(x) @ m.second.weight.T, {"second"}),
    ],
)
def test_any_other_use_of_the_values_stops_a_fold(wiring, held, dtype):
    model, x = Wired(wiring).to(dtype), torch.randn(50, 32, dtype=dtype)
    expected = model(x)
    quantize(model, SMOOTH, calibration=[x])
    assert holding(model) == held
    torch.testing.assert_close(model(x), expected, atol=0.02, rtol=0)


def test_a_branch_that_calibration_never_took_stops_a_fold():
    model = Wired(lambda m, x: m.first(x) if len(x) > 1 else m.second(x))
    x = torch.randn(50, 32)
    expected = model(x[:1])
    plan = quantize(model, SMOOTH, calibration=[x])
    assert "1 weights no input, such as second.weight" in plan.notices[0]
    torch.testing.assert_close(model(x[:1]), expected, atol=0.01, rtol=0)


def test_a_value_that_leaves_a_block_by_a_side_door_stops_its_fold():
    class Block(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.up, self.down = nn.LayerNorm(32), nn.Linear(32, 32), nn.Linear(32, 32)

        def forward(self, x):
            self.seen = self.norm(x)
            return x + self.down(self.up(self.seen).relu())

    class Model(nn.Sequential):
        def forward(self, x):
            return super().forward(x) + self[0].seen

    model, x = Model(Block(), Block()), torch.randn(50, 32)
    expected = model(x)
    quantize(model, SMOOTH, calibration=[x])
    assert holding(model) == {"up"}
    torch.testing.assert_close(model(x), expected, atol=0.01, rtol=0)


def test_a_sibling_that_stays_float_stops_a_fold_and_a_float_producer_takes_one():
    model = tiny_llama(attention_bias=True)
    expected = model(token_ids()).logits
    quantize(model, SMOOTH | {"rules": [{"match": "*.v_proj", "weights": "keep"}]}, calibration=CALIBRATION)
    assert holding(model) == {"q_proj", "k_proj"}
    torch.testing.assert_close(model(token_ids()).logits, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("alpha", [0.5, 0.8])
def test_smoothquants_scales_are_those_of_its_definition(alpha):
    model, x = Wired(lambda m, x: m.first(x) * m.second(x)), torch.randn(50, 32)
    largest = torch.cat([model.first.weight, model.second.weight]).abs().amax(0)
    expected, gains = model.norm(x).abs().amax(0) ** alpha / largest ** (1 - alpha), model.norm.weight.detach().clone()
    quantize(model, {"weights": "int8", "method": f"smoothquant:alpha={alpha}"}, calibration=[x])
    torch.testing.assert_close(gains / model.norm.weight, expected / expected.median())


def test_awq_takes_the_exponent_with_the_least_output_error():
    torch.manual_seed(0)
    model, x = nn.Linear(64, 48), torch.randn(300, 64) * (1.5 * torch.randn(64)).exp()
    weight, sizes = model.weight.detach(), x.abs().mean(0)
    candidates = [(sizes / sizes.median()) ** (step / 5) for step in range(5)]
    errors = [((x / s) @ qbench.encode(weight * s, "int4").decode().T - x @ weight.T).norm() for s in candidates]
    quantize(model, {"weights": "int4", "method": "awq:steps=5"}, calibration=x.split(50))
    assert min(errors) < errors[0]
    torch.testing.assert_close(model.weight_packed.transform.scales, candidates[errors.index(min(errors))])


def test_fold_never_leaves_every_float_parameter_alone():
    model = tiny_llama()
    quantize(model, {"weights": "int8", "method": "smoothquant:fold=never"}, calibration=CALIBRATION)
    assert len(holding(model)) == 7
    assert (model.model.layers[0].input_layernorm.weight == 1).all()


def test_fold_only_holds_nothing_and_says_what_it_left_out():
    model, scheme = tiny_model("gpt2"), {"weights": "int8", "method": "smoothquant:fold=only"}
    plan = quantize(model, scheme, calibration=CALIBRATION)
    assert not holding(model)
    assert "2 weights, such as transformer.h.0.mlp.c_proj.weight, are not scaled" in plan.notices[0]
    with pytest.raises(QbenchError, match="Remove fold=only"):
        quantize(nn.Linear(32, 8), scheme, calibration=[torch.randn(4, 32)])


def test_folding_never_writes_to_memory_that_another_model_shares():
    model = tiny_llama()
    shared = model.state_dict()
    before = {name: one.clone() for name, one in shared.items()}
    quantize(model, SMOOTH, calibration=CALIBRATION)
    assert all(shared[name].equal(one) for name, one in before.items())


@pytest.mark.parametrize(("rows", "flags"), [(40, {"skip": True}), (200, {})])
def test_a_branch_that_only_a_later_input_takes_stops_a_fold(rows, flags):
    class Branching(nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.linear = nn.LayerNorm(32), nn.Linear(32, 32)

        def forward(self, x, skip=False):
            normed = self.norm(x)
            return self.linear(normed) + (normed if skip or len(x) > 100 else 0)

    torch.manual_seed(0)
    model, x = Branching().requires_grad_(False), torch.randn(rows, 32) * torch.randn(32).exp()
    expected = model(x, **flags)
    qbench.quantize(model, {"weights": "int8", "method": "smoothquant"}, calibration=[{"x": x[:40]}, {"x": x, **flags}])
    assert (model(x, **flags) - expected).norm() < 0.02 * expected.norm()
