"""Code that reads a weight directly must agree with the layer, whatever has been done to the weight."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional

from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.layers.parameters import parameter_ref, recount
from qbench_quantizers.methods.transforms import Transform
from qbench_quantizers.packed import encode, linear
from qbench_quantizers.packed_weight import PackedWeight
from tiny_models import tiny_model

STATES = ["transformed", "quantizing", "both", "disabled"]


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Halves(nn.Module):
    def forward(self, x, matrix=None):
        return (2 * x).round() / 2

    def multiply(self, x, packed, bias, matrix):
        return linear(self(x), packed, bias)

    def extra_repr(self):
        return "halves"


def install(module, name, state):
    """Packs one parameter. Returns its product with an input [..., in], written from the definition."""
    site = parameter_ref(module, next(entry for entry in plan_model(module, None).entries if entry.name == name))
    floats = site.weight().clone()
    scales = torch.ones(*floats.shape[:-2], floats.shape[-1])
    if state != "quantizing":
        scales += 3 * torch.rand_like(scales)
    packed = encode(floats * scales[..., None, :], "int8")
    weight = PackedWeight(packed, like=floats, keep_float=True)
    weight.transform = None if state == "quantizing" else Transform(scales)
    weight.activations = None if state == "transformed" else Halves()
    weight.enabled = state != "disabled"
    site.install(weight)
    values = packed.decode()

    def product(x, matrix=...):
        if state == "disabled":
            return x @ floats[matrix].T
        x = x / scales[matrix]
        return (x if state == "transformed" else Halves()(x)) @ values[matrix].T

    return product


PRODUCTS = {
    "linear": lambda x, w: functional.linear(x, w),
    "keywords": lambda x, w: functional.linear(input=x, weight=w),
    "at": lambda x, w: x @ w.T,
    "transpose": lambda x, w: torch.matmul(x, w.transpose(0, 1)),
    "on the left": lambda x, w: (w @ x.T).T,
    "vectors": lambda x, w: torch.stack([w @ row for row in x]),
    "mm": lambda x, w: x.mm(w.data.t()),
    "addmm": lambda x, w: torch.addmm(torch.ones(8), x, w.mT, alpha=2, beta=3) / 2 - 1.5,
    "einsum": lambda x, w: torch.einsum("...i, oi -> ...o", x, w),
    "einsum on the left": lambda x, w: torch.einsum("io,i...->...o", [w.T, x.T]),
    "rows": lambda x, w: torch.cat([functional.linear(x, w[:3]), x @ w[3:6, :].T, x @ w.T[:, 6:]], -1),
    "chunks": lambda x, w: torch.cat([functional.linear(x, part) for part in w.chunk(3)], -1),
    "splits": lambda x, w: torch.cat([x @ part for part in torch.split(w.T, [2, 6], dim=1)], -1),
    "cast": lambda x, w: functional.linear(x.double(), w.double()).float(),
    "cast like": lambda x, w: x @ w.to(x).T.contiguous(),
}


@pytest.mark.parametrize("state", STATES)
def test_products_with_the_weight_are_the_layers(state):
    layer, x = nn.Linear(32, 8, bias=False), torch.randn(5, 32)
    expected = install(layer, "weight", state)(x)
    torch.testing.assert_close(layer(x), expected)
    for name, product in PRODUCTS.items():
        torch.testing.assert_close(product(x, layer.weight), expected, msg=name)


@pytest.mark.parametrize("state", STATES)
def test_values_and_lookups_are_those_of_the_weight_that_the_layer_acts_as(state):
    layer = nn.Linear(32, 8)
    floats = layer.weight.clone()
    install(layer, "weight", state)
    tolerance = 0 if state == "disabled" else 0.004
    torch.testing.assert_close(layer.weight.clone(), floats, rtol=0, atol=tolerance)
    rows = torch.tensor([7, 0])
    torch.testing.assert_close(functional.embedding(rows, layer.weight), layer.weight[rows])
    layer.weight[:, 2:].zero_()
    assert layer.weight[:, 2:].any()
    for use in (lambda w: w[1:7:2], lambda w: w[3], lambda w: w.chunk(2, 1)[1], lambda w: w.T[4:], lambda w: w[None]):
        assert torch.equal(use(layer.weight), use(layer.weight.clone()))


@pytest.mark.parametrize("state", STATES)
def test_a_compiled_reader_agrees(state):
    class Reader(nn.Linear):
        def forward(self, x):
            return x @ self.weight.T

    layer, x = Reader(32, 8), torch.randn(5, 32)
    expected = install(layer, "weight", state)(x)
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(layer, backend="eager")(x), expected)


@pytest.mark.parametrize("state", STATES)
def test_torchs_attention_projects_as_its_out_proj_would(state):
    attention, x = nn.MultiheadAttention(32, 4, batch_first=True).eval(), torch.randn(2, 5, 32)
    bias = attention.out_proj.bias.normal_()
    unprojected = copy.deepcopy(attention)
    unprojected.out_proj.weight.copy_(torch.eye(32))
    unprojected.out_proj.bias.zero_()
    product = install(attention, "out_proj.weight", state)
    torch.testing.assert_close(attention(x, x, x)[0], product(unprojected(x, x, x)[0]) + bias)


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("name", ["in_proj_weight", "k_proj_weight"])
def test_torchs_attention_projects_its_inputs_through_a_packed_weight(state, name):
    attention = nn.MultiheadAttention(32, 4, kdim=32 if name == "in_proj_weight" else 64).eval()
    q, k, v = torch.randn(5, 2, 32), torch.randn(3, 2, attention.kdim), torch.randn(3, 2, 32)
    biases = attention.in_proj_bias.normal_().chunk(3)
    product = install(attention, name, state)
    if name == "in_proj_weight":
        parts = [product(x).chunk(3, -1)[part] for part, x in enumerate((q, k, v))]
    else:
        parts = [q @ attention.q_proj_weight.T, product(k), v @ attention.v_proj_weight.T]
    heads = [(x + bias).unflatten(-1, (4, 8)).permute(1, 2, 0, 3) for x, bias in zip(parts, biases, strict=True)]
    attended = functional.scaled_dot_product_attention(*heads).permute(2, 0, 1, 3).flatten(2)
    torch.testing.assert_close(attention(q, k, v)[0], attention.out_proj(attended))


def test_watching_sees_each_input_once_whether_the_layer_is_called_or_its_weight_is_read():
    layer, x, seen, seen_too = nn.Linear(32, 8), torch.randn(3, 32), [], []
    site = parameter_ref(layer, plan_model(layer, None).entries[0])
    with site.watching(lambda x, _: seen.append(x)), site.watching(lambda x, _: seen_too.append(x)):
        layer(x[:1])
        with pytest.raises(RuntimeError):
            layer(x[:0, :5])
        layer.weight @ x[1:].T
    assert torch.equal(torch.cat(seen[::2]), x)
    assert len(seen) == len(seen_too) == 3
    assert type(layer.weight) is nn.Parameter


@pytest.mark.parametrize("state", STATES)
@pytest.mark.parametrize("groups", [1, 2])
def test_a_convolution_agrees(state, groups):
    layer, x = nn.Conv2d(4, 6, 3, groups=groups, bias=False), torch.randn(2, 4, 5, 5)
    product = install(layer, "weight", state)
    patches = functional.unfold(x, 3).mT.chunk(groups, -1)
    expected = torch.cat([product(part).chunk(groups, -1)[group] for group, part in enumerate(patches)], -1)
    torch.testing.assert_close(layer(x), expected.mT.reshape(2, 6, 3, 3))


@pytest.mark.parametrize("state", STATES)
def test_each_expert_has_its_own_transform(state):
    experts, x = tiny_model("gpt_oss").model.layers[0].mlp.experts, torch.randn(4, 64)
    product = install(experts, "gate_up_proj", state)
    outputs = experts(x, torch.arange(4)[:, None], torch.ones(4, 1))
    for expert, row in enumerate(x):
        torch.testing.assert_close(row @ experts.gate_up_proj[expert], product(row, expert))
        inner = experts._apply_gate(product(row, expert) + experts.gate_up_proj_bias[expert])
        torch.testing.assert_close(outputs[expert], inner @ experts.down_proj[expert] + experts.down_proj_bias[expert])


def test_what_a_weight_carries_is_printed_and_counted():
    layer = nn.Linear(32, 8, bias=False)
    plan = quantize(copy.deepcopy(layer), "int8")
    install(layer, "weight", "both")
    assert (
        str(layer) == "PackedLinear(32 -> 8, weight=int8[per-channel, 9.00 bpw], activations=halves, transform=scales)"
    )
    assert recount(layer, plan).nbytes == 8 * (32 + 4) + 32 * 4
