"""Simulated weights: their values, their gradients, training and freezing."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import qbench
from qbench import QbenchError
from qbench_quantizers.grids import grid_of
from qbench_quantizers.simulated_weight import SimulatedWeight
from saved_models import NET_IDS, assert_same_state, meta_net, net
from tiny_models import images, tiny_cnn, tiny_llama, tiny_model, token_ids

GRIDS = [
    "int8",
    "int4",
    "int2",
    "int3:symmetric=true",
    "int4:scale=tensor",
    "int8:scale=4x16",
    "fp8",
    "fp8:scale=block",
]
GRIDS += ["mxfp4", "mxfp8", "mx4", "nvfp4"]
TEXT = [token_ids(2, 16, seed) for seed in range(3)]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def simulated_layer(scheme, rows=8, cols=64):
    layer = nn.Linear(cols, rows)
    qbench.simulate(layer, {"weights": scheme} if isinstance(scheme, str) else scheme)
    return layer, layer.weight_packed


@torch.no_grad()
def shake(model, size=0.3):
    for module in model.modules():
        if isinstance(module, SimulatedWeight):
            for parameter in module.parameters(recurse=False):
                parameter += size * torch.randn_like(parameter) * (parameter.std() if parameter is module.latent else 1)


def train(model, loss, steps, lr):
    optimizer, losses = torch.optim.Adam(model.parameters(), lr), []
    for _ in range(steps):
        optimizer.zero_grad()
        losses.append(value := loss())
        value.backward()
        optimizer.step()
    return [float(value.detach()) for value in losses]


@pytest.mark.parametrize("name", [*GRIDS, "q4_0"])
def test_it_starts_as_the_packed_model_and_freezes_to_its_own_values(name):
    packed = nn.Linear(64, 8)
    layer, floats = copy.deepcopy(packed), packed.weight.detach().clone()
    assert qbench.simulate(layer, {"weights": name}) == qbench.quantize(packed, {"weights": name})
    assert torch.equal(layer.weight_packed.latent, floats)
    assert torch.equal(layer.weight.clone(), packed.weight.clone())
    shake(layer)
    x = torch.randn(3, 64)
    values, output = layer.weight.clone(), layer(x)
    assert not torch.equal(values, packed.weight.clone())
    qbench.freeze(layer)
    assert torch.equal(layer.weight.clone(), values)
    torch.testing.assert_close(layer(x), output)
    assert repr(layer) == repr(packed)
    assert layer.state_dict().keys() == packed.state_dict().keys()


@pytest.mark.parametrize("name", ["int8", "int4", "int3:symmetric=true", "int2:scale=channel"])
def test_gradients_are_those_of_torchs_learnable_fake_quantizer(name):
    (_, weight), grid = simulated_layer(name), grid_of(name)
    shake(weight)
    upstream = torch.randn(8, 64)
    values = weight.values()
    (values * upstream).sum().backward()

    # Each tile is a channel of torch's operator.
    stored = grid.unpack(weight.tensor())[1]
    scale = stored.scale.flatten().requires_grad_()
    zero = (torch.zeros_like(scale) if stored.zero is None else stored.zero.flatten()).requires_grad_()
    latent = weight.latent.detach().reshape(len(scale), -1).requires_grad_()
    wanted = torch._fake_quantize_learnable_per_channel_affine(
        latent, scale, zero, 0, int(grid.lowest), int(grid.highest)
    )
    (wanted.view(8, 64) * upstream).sum().backward()
    assert 0 < (latent.grad == 0).sum() < latent.numel()
    torch.testing.assert_close(values, wanted.view(8, 64))
    torch.testing.assert_close(weight.latent.grad, latent.grad.view(8, 64))
    step = (weight.first_step * weight.log_scale.exp()).flatten()
    torch.testing.assert_close(weight.log_scale.grad.flatten(), scale.grad * step, atol=1e-5, rtol=1e-4)
    if stored.zero is not None:
        torch.testing.assert_close(weight.zero_point.grad.flatten(), zero.grad)


def test_fp8_gradients_are_those_of_a_straight_through_cast():
    _, weight = simulated_layer("fp8")
    with torch.no_grad():
        weight.latent[:, :4] *= 4
        weight.latent[weight.latent.abs().div(weight.first_step).sub(456).abs() < 9] = 0  # within rounding of the end
    upstream = torch.randn(8, 64)
    (weight.values() * upstream).sum().backward()
    latent, scale = weight.latent.detach().clone().requires_grad_(), weight.first_step.clone().requires_grad_()
    units = (latent / scale).clamp(-448, 448)
    ((units + (units.to(torch.float8_e4m3fn).float() - units).detach()) * scale * upstream).sum().backward()
    assert (latent.grad == 0).any()
    torch.testing.assert_close(weight.latent.grad, latent.grad)
    torch.testing.assert_close(weight.log_scale.grad, scale.grad * scale.detach(), atol=1e-5, rtol=1e-4)


def test_the_scales_alone_can_learn():
    teacher, x = nn.Linear(64, 16, bias=False), torch.randn(256, 64)
    teacher.weight.data.normal_()
    student, wanted = copy.deepcopy(teacher), teacher(x).detach()
    qbench.simulate(student, "int2:symmetric=true,scale=channel")
    student.weight_packed.latent.requires_grad_(False)
    losses = train(student, lambda: nn.functional.mse_loss(student(x), wanted), 40, 0.03)
    # The best scale for each row, by search. Straight-through gradients are biased, and stop a little short of it.
    steps = torch.linspace(0.3, 2, 100)[:, None, None]
    searched = ((teacher.weight / steps).round().clamp(-2, 1) * steps - teacher.weight) @ x.T
    best = searched.square().mean(-1).amin(0).mean()
    assert losses[-1] < 1.15 * best < 0.8 * losses[0]


def test_a_layer_of_zeros_can_learn():
    layer, x = nn.Linear(32, 4, bias=False), torch.randn(64, 32)
    nn.init.zeros_(layer.weight)
    qbench.simulate(layer, "int4")
    assert not layer.weight.any()
    wanted = x @ torch.randn(32, 4) * 0.03
    losses = train(layer, lambda: nn.functional.mse_loss(layer(x), wanted), 40, 0.005)
    assert losses[-1] < 0.2 * losses[0]


@pytest.mark.parametrize(
    ("architecture", "scheme"),
    [
        ("gpt2", {"weights": "int3", "head": "int4"}),
        ("gpt_oss", {"weights": "mxfp4"}),
        ("llama", {"weights": "int4", "method": "hadamard", "activations": "int8", "kv_cache": "int8"}),
    ],
)
def test_a_language_model_trains_freezes_and_saves(tmp_path, architecture, scheme):
    model, ids = tiny_model(architecture), token_ids(4, 16)
    qbench.simulate(model, scheme)
    model(ids, labels=ids).loss.backward()
    weights = [module for module in model.modules() if isinstance(module, SimulatedWeight)]
    assert all(weight.latent.grad.any() and weight.log_scale.grad.any() for weight in weights)
    losses = train(model, lambda: model(ids, labels=ids).loss, 8, 3e-3)
    with pytest.raises(QbenchError, match="freeze"):
        qbench.save(model, tmp_path)
    last = model(ids, labels=ids).loss
    qbench.freeze(model)
    assert last < 0.9 * losses[0]
    torch.testing.assert_close(model(ids, labels=ids).loss, last, atol=0.01, rtol=0)
    qbench.save(model, tmp_path)
    assert torch.equal(qbench.load(tmp_path)(ids).logits, model(ids).logits)


@pytest.mark.parametrize("activations", ["keep", "int8"])
def test_convolutions_ties_and_bare_parameters(activations):
    rules = [{"match": "mix", "weights": "int4"}]
    for model, x, scheme in [(tiny_cnn(), images(), {}), (net(), NET_IDS, {"head": "int8", "rules": rules})]:
        qbench.simulate(model, {"weights": "int8", "activations": activations, **scheme})
        shake(model, 0.1)
        output = model(x)
        output.square().sum().backward()
        assert all(one.latent.grad.any() for one in model.modules() if isinstance(one, SimulatedWeight))
        qbench.freeze(model)
        torch.testing.assert_close(model(x), output, atol=0.02 * float(output.detach().std()), rtol=0)
    assert model.head.weight_packed is model.embed.weight_packed


@pytest.mark.parametrize("method", ["gptq", "awq", "hadamard+gptq"])
def test_a_methods_codes_are_the_starting_point(method):
    packed, simulated = tiny_llama(), tiny_llama()
    qbench.quantize(packed, {"weights": "int3", "method": method}, calibration=TEXT)
    qbench.simulate(simulated, {"weights": "int3", "method": method}, calibration=TEXT)
    later = copy.deepcopy(packed)
    qbench.simulate(later)
    for model in (simulated, later):
        torch.testing.assert_close(model(token_ids()).logits, packed(token_ids()).logits)
        qbench.freeze(model)
        assert_same_state(model, packed)


def test_what_is_trained_stays_float32_in_a_half_model():
    layer, weight = simulated_layer("int4")
    before = weight.latent.clone()
    layer.to(torch.bfloat16)
    assert torch.equal(weight.latent, before)
    layer(torch.randn(2, 64, dtype=torch.bfloat16)).sum().backward()
    assert (weight.latent.grad.dtype, layer.weight.dtype) == (torch.float32, torch.bfloat16)


def test_training_resumes_from_a_state_dict():
    (first, _), (second, _), x = simulated_layer("int4"), simulated_layer("int4"), torch.randn(2, 64)
    shake(first)
    second.load_state_dict(first.state_dict())
    assert torch.equal(second(x), first(x))
    assert torch.equal(copy.deepcopy(first)(x), first(x))


def test_a_diverged_weight_is_named_and_nothing_is_frozen():
    model = net()
    qbench.simulate(model, "int4")
    model.first.weight_packed.latent.data[0, 0] = torch.nan
    with pytest.raises(QbenchError, match=r"first\.weight: .*NaN"):
        qbench.freeze(model)
    assert isinstance(model.conv.weight_packed, SimulatedWeight)


def test_wrong_calls_leave_the_model_alone():
    model, packed, simulated = net(), net(), net()
    qbench.quantize(packed, "q8_0")
    qbench.simulate(simulated, "int8")
    for call, message in [
        (lambda: qbench.freeze(model), "nothing in it is simulated"),
        (lambda: qbench.simulate(model), "no packed weights"),
        (
            lambda: qbench.simulate(model, {"weights": "q4_0", "method": "imatrix"}, calibration=[NET_IDS]),
            "q4_0 can be",
        ),
        (lambda: qbench.simulate(packed), "q8_0 can be simulated only"),
        (lambda: qbench.simulate(simulated), "simulated already"),
        (lambda: qbench.simulate(meta_net(), "int8"), "meta device"),
        (lambda: qbench.simulate("gpt2", "int8"), "expected a torch.nn.Module"),
    ]:
        with pytest.raises(QbenchError, match=message):
            call()
    assert_same_state(model, net())


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    name=st.sampled_from([*GRIDS, "mx4:stochastic_casting=true"]),
    size=st.sampled_from([0.0, 1e-30, 1e-6, 1.0, 100.0]),
    stacked=st.booleans(),
    seed=st.integers(0, 99),
)
def test_frozen_values_are_exactly_the_simulated_ones(name, size, stacked, seed):
    torch.manual_seed(seed)
    floats = torch.randn(*[2] * stacked, 5, 64) * size * (torch.rand(5, 1) > 0.3)
    module = nn.Module()
    module.w = nn.Parameter(floats)
    qbench.simulate(module, {"rules": [{"match": "w", "weights": name}]})
    shake(module)
    values = module.w.clone()
    values.sum().backward()
    assert all(one.grad.isfinite().all() for one in module.parameters() if one.requires_grad)
    qbench.freeze(module)
    assert torch.equal(module.w.clone(), values)


def test_a_static_activation_scale_learns_and_freezes_to_its_value():
    teacher, x = nn.Linear(64, 16), torch.randn(256, 64)
    student, wanted = copy.deepcopy(teacher), teacher(x).detach()
    qbench.simulate(student, {"weights": "int8", "activations": "int3:static"}, calibration=[x])
    quantizer = student.weight_packed.activations
    student.requires_grad_(False)
    quantizer.requires_grad_(True)
    losses = train(student, lambda: nn.functional.mse_loss(student(x), wanted), 30, 0.05)
    rounded, output = quantizer(x), student(x)
    qbench.freeze(student)
    assert losses[-1] < 0.6 * losses[0]
    assert not list(quantizer.parameters())
    assert torch.equal(quantizer(x), rounded)
    torch.testing.assert_close(student(x), output)


@pytest.mark.parametrize(("first", "then"), [(qbench.quantize, qbench.simulate), (qbench.simulate, qbench.freeze)])
def test_no_weight_is_replaced_while_it_is_switched_off(first, then):
    model = nn.Sequential(nn.Linear(32, 8))
    first(model, "int4", keep_float=True)
    with qbench.disable_quantization(model), pytest.raises(QbenchError, match=r"0\.weight: .* switched off"):
        then(model)
    then(model)
    assert model[0].weight_packed.enabled


def test_an_embeddings_padding_row_does_not_learn():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Embedding(6, 32, padding_idx=2))
    qbench.simulate(model, {"rules": [{"match": "0.weight", "weights": "int4"}]})
    before, optimizer = model(torch.arange(6)).detach(), torch.optim.SGD(model.parameters(), lr=0.5)
    model(torch.arange(6)).sum().backward()
    optimizer.step()
    qbench.freeze(model)
    assert (model(torch.arange(6)) == before).all(1).tolist() == [row == 2 for row in range(6)]
