"""Packed convolutions, against torch's own on weights rounded by the definition."""

import copy
import pickle

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.packed import linear
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import decoded_twin, images, tiny_cnn, tiny_model, token_ids

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


@pytest.fixture(autouse=True)
def _seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Quarters(nn.Module):
    """Rounds each value alone, so that rounding an input and rounding its patches are the same."""

    def forward(self, x, matrix=None):
        return (4 * x).round() / 4

    def multiply(self, x, packed, bias, matrix):
        return linear(self(x), packed, bias)


@st.composite
def convolutions(draw):
    axes = draw(st.integers(1, 3))

    def sizes(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * axes))

    padding = draw(st.sampled_from(["same", "valid", sizes(0, 2)]))
    groups = draw(st.sampled_from([1, 2, 4]))
    layer = (nn.Conv1d, nn.Conv2d, nn.Conv3d)[axes - 1](
        4,
        8,
        (draw(st.integers(2, 3)), *sizes(1, 3)[1:]),
        stride=1 if padding == "same" else sizes(1, 3),
        padding=padding,
        dilation=sizes(1, 2),
        groups=groups,
        bias=draw(st.booleans()),
        padding_mode=draw(st.sampled_from(["zeros", "reflect", "replicate", "circular"])),
    )
    return layer, torch.randn(*draw(st.sampled_from([(), (1,), (2,)])), 4, *sizes(5, 7))


@settings(derandomize=True, max_examples=80, deadline=None, database=None)
@given(convolutions())
def test_any_convolution_is_scaled_by_output_channel_and_may_quantize_its_input(case):
    layer, x = case
    layer.weight *= torch.logspace(-2, 0, 8).view(8, *[1] * (layer.weight.ndim - 1))
    twin = copy.deepcopy(layer)
    scales = twin.weight.abs().amax(dim=tuple(range(1, twin.weight.ndim)), keepdim=True) / 127
    twin.weight.copy_((twin.weight / scales).round() * scales)
    plan = quantize(layer, "int8")
    assert plan.nbytes == sum(tensor.nbytes for tensor in layer.state_dict().values())
    torch.testing.assert_close(layer(x), twin(x))
    layer.weight_packed.activations = Quarters()
    torch.testing.assert_close(layer(x), twin(Quarters()(x)))


@pytest.mark.parametrize("groups", [1, 2])
def test_watching_gives_the_patches_that_torch_unfolds(groups):
    options = {"kernel_size": (2, 3), "stride": (2, 1), "padding": 1, "dilation": (1, 2)}
    layer, x, seen = nn.Conv2d(4, 6, groups=groups, **options), torch.randn(2, 4, 6, 7), []
    expected = layer(x)
    site = parameter_ref(layer, plan_model(layer, None).entries[0])
    with site.watching(lambda rows, matrix: seen.append((rows, matrix))):
        torch.testing.assert_close(layer(x), expected)
        assert torch.equal(site.weight(), layer._parameters["weight"].flatten(1))
    ((rows, matrix),) = seen
    assert (matrix, rows.shape[-1]) == (None, 24 // groups)
    assert torch.equal(rows.reshape(2, -1, 24), nn.functional.unfold(x, **options).mT)
    assert type(layer.weight) is nn.Parameter


def test_a_subclass_that_pads_for_itself_is_watched_after_it_has():
    class Causal(nn.Conv1d):
        def forward(self, x):
            return super().forward(nn.functional.pad(x, (2, 0)))

    layer, seen = Causal(4, 4, 3), []
    with parameter_ref(layer, plan_model(layer, None).entries[0]).watching(lambda rows, _: seen.append(rows.shape)):
        layer(torch.randn(1, 4, 5))
    assert seen == [(1, 5, 12)]


@pytest.mark.parametrize(
    ("scheme", "formats"),
    [
        ("int8", ["int8", "int8", "int8", "int8"]),
        ("int4", ["int8", "int8", "int4", "int4"]),
        ("q8_0", ["f16", "f16", "q8_0", "q8_0"]),
    ],
)
def test_a_plain_scheme_covers_a_cnn(scheme, formats):
    model = tiny_cnn()
    plan = quantize(model, scheme)
    assert [entry.format for entry in plan.entries if entry.format] == formats
    torch.testing.assert_close(model(images()), decoded_twin(tiny_cnn(), model, plan)(images()))


def test_copies_casts_state_dicts_and_compiling():
    model, other = tiny_cnn(), tiny_cnn(seed=1)
    for one in (model, other):
        quantize(one, "int8")
    expected = model(images())
    other.load_state_dict(model.state_dict())
    compiled = torch.compile(model, backend="eager", fullgraph=True)
    for one in (other, copy.deepcopy(model), pickle.loads(pickle.dumps(model)), compiled):
        assert torch.equal(one(images()), expected)
    torch.testing.assert_close(model.to(memory_format=torch.channels_last)(images()), expected)
    torch.testing.assert_close(model.double()(images().double()).float(), expected)


def test_a_kernel_that_would_not_shrink_stays_float_unless_a_rule_is_aimed_at_it():
    model = nn.Sequential(nn.Conv1d(8, 8, 3, groups=8), nn.Conv1d(8, 8, 3)).bfloat16()

    def weights(spec):
        return plan_model(model, parse_scheme(spec)).entries[::2]

    assert weights("int8")[0].reason == "a convolution that int8 would not make smaller"
    assert [entry.format for entry in weights({"rules": [{"match": "*", "weights": "int8"}]})] == [None, "int8"]
    assert [entry.format for entry in weights({"rules": [{"match": "0", "weights": "int8"}]})] == ["int8", None]


def test_mambas_short_convolution_stays_float_and_works_when_a_rule_packs_it():
    model = tiny_model("mamba")
    entries = plan_model(model, parse_scheme("int8")).entries
    assert {entry.reason for entry in entries if entry.name.endswith("conv1d.weight")} == {"short convolution"}
    plan = quantize(model, {"rules": [{"match": "*.conv1d", "weights": "int8"}]})
    twin = decoded_twin(tiny_model("mamba"), model, plan)
    torch.testing.assert_close(model(token_ids()).logits, twin(token_ids()).logits)
    options = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(token_ids(), **options), twin.generate(token_ids(), **options))


def test_a_transposed_convolution_that_a_rule_names_is_scaled_by_output_channel():
    layer, x = nn.ConvTranspose2d(4, 4, 3, stride=2), torch.randn(2, 4, 5, 5)
    twin = copy.deepcopy(layer)
    scales = twin.weight.abs().amax(dim=(0, 2, 3), keepdim=True) / 127
    twin.weight.copy_((twin.weight / scales).round() * scales)
    quantize(layer, {"rules": [{"match": "weight", "weights": "int8"}]})
    torch.testing.assert_close(layer(x), twin(x))


def test_a_printed_convolution_keeps_its_description():
    layer = nn.Conv2d(8, 4, 2, stride=2, bias=False)
    own = layer.extra_repr()
    quantize(layer, "int8")
    assert str(layer) == f"PackedConv2d({own}, weight=int8[per-channel, 9.00 bpw])"
