"""Layer by layer: what each layer is calibrated on, and what is held meanwhile."""

import copy
import weakref
from collections import Counter

import pytest
import torch
from torch import nn

import qbench
from qbench import QbenchError
from qbench_quantizers.dispatch import quantize
from qbench_quantizers.formats import get_format
from qbench_quantizers.methods import layerwise
from qbench_quantizers.planning.methods import Gptq
from qbench_quantizers.quantize import kernel_paths
from tiny_models import tiny_llama, tiny_model, token_ids

GPTQ = {"weights": "int4", "method": "gptq"}


@pytest.fixture
def hessians(monkeypatch):
    found, encode = [], Gptq.encode
    monkeypatch.setattr(Gptq, "encode", lambda self, *given: found.append(given[2]) or encode(self, *given))
    return found


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.shift = nn.Linear(32, 32), 0

    def forward(self, x, carried=None):
        if carried is not None:
            return self.linear(x + carried).tanh(), x
        x += self.linear(x + self.shift).tanh()
        return x


class Looped(nn.Module):
    def __init__(self, loop):
        super().__init__()
        torch.manual_seed(0)
        self.blocks, self.loop = nn.ModuleList(Block() for _ in range(3)), loop

    def forward(self, x):
        return self.loop(self.blocks, x)


def plain(blocks, x):
    for block in blocks:
        x = block(x)
    return x


def in_pairs(blocks, x):
    carried = x.cos()
    for block in blocks:
        x, carried = block(x, carried=carried)
    return x


def with_glue(blocks, x):
    for block in blocks:
        x = 2 * block(x)
    return x


def with_glue_in_place_on_some_inputs(blocks, x):
    for block in blocks:
        x = block(x).mul_(2 if len(x) == 41 else 1)
    return x


def with_state(blocks, x):
    for block in blocks:
        block.shift = x.mean(0)
        x = block(x)
        block.shift = 0
    return x


def twice(blocks, x):
    return plain(blocks, plain(blocks, x))


@pytest.mark.parametrize("loop", [plain, in_pairs, with_glue, with_glue_in_place_on_some_inputs, with_state, twice])
def test_each_block_is_calibrated_on_what_the_packed_blocks_before_it_give(loop, hessians):
    model = Looped(loop)
    twin, inputs = copy.deepcopy(model), [torch.randn(40, 32), torch.randn(41, 32)]
    quantize(model, GPTQ, calibration=inputs)
    assert len(hessians) == 3
    for block, packed, found in zip(twin.blocks, model.blocks, hessians, strict=True):
        rows = []
        with torch.no_grad(), block.linear.register_forward_pre_hook(lambda _, args, rows=rows: rows.append(args[0])):
            for x in inputs:
                twin(x.clone())
        x = torch.cat(rows)
        torch.testing.assert_close(found, x.T @ x / len(x), atol=1e-4, rtol=1e-4)
        block.linear.weight.data = packed.linear.weight + 0


def test_the_work_grows_with_depth_and_not_with_its_square_and_one_blocks_statistics_are_held(monkeypatch):
    model, calls, alive, most = tiny_llama(num_hidden_layers=6), Counter(), weakref.WeakSet(), []

    class Counted(layerwise.Inputs):
        def __init__(self, *given):
            super().__init__(*given)
            alive.add(self)
            most.append(len(alive))

    monkeypatch.setattr(layerwise, "Inputs", Counted)
    for block in model.model.layers:
        block.register_forward_hook(lambda block, *_: calls.update([block]))
    quantize(model, GPTQ, calibration=[token_ids(seed=seed) for seed in range(4)])
    assert max(calls.values()) == 3 * 4 + 1
    assert max(most) == 4  # q, k and v share theirs, as do gate and up


@pytest.mark.parametrize("method", ["gptq", "smoothquant+gptq"])
def test_a_small_budget_for_hessians_changes_no_byte(method, monkeypatch):
    whole, parted, scheme = tiny_llama(), tiny_llama(), GPTQ | {"method": method}
    quantize(whole, scheme, calibration=[token_ids(2, 40)])
    monkeypatch.setattr(layerwise, "HESSIAN_BYTES", 1)
    quantize(parted, scheme, calibration=[token_ids(2, 40)])
    torch.testing.assert_close(parted.state_dict(), whole.state_dict(), atol=0, rtol=0)


def test_a_bare_layer_is_a_model_too():
    torch.manual_seed(0)
    layer, x = nn.Linear(64, 16), torch.randn(200, 64).cumsum(1)
    expected = Gptq().encode(layer.weight.detach(), get_format("int4"), x.T @ x / len(x))
    qbench.quantize(layer, GPTQ, calibration=iter([x]))
    assert (layer.weight + 0).equal(expected.decode())


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_padding_on_either_side_never_enters_a_hessian(architecture, hessians):
    long, short, other = token_ids(3, 40)
    mask = torch.tensor([[1] * 40, [1] * 9 + [0] * 31, [0] * 20 + [1] * 20, [0] * 40])
    padded = {"input_ids": torch.stack([long, short, other, long]), "attention_mask": mask}
    quantize(tiny_model(architecture), GPTQ, calibration=[padded])
    count = len(hessians)
    quantize(tiny_model(architecture), GPTQ, calibration=[long, short[:9], other[20:]])
    torch.testing.assert_close(hessians[:count], hessians[count:])


def test_padding_is_left_out_in_a_model_of_ones_own_with_experts(hessians):
    class Own(nn.Module):
        def __init__(self):
            super().__init__()
            self.linear, self.mlp = nn.Linear(64, 64), tiny_model("mixtral").model.layers[0].mlp

        def forward(self, x, attention_mask=None):
            return self.mlp(self.linear(x))

    model, x, mask = Own(), torch.randn(2, 30, 64), torch.tensor([[1] * 30, [1] * 5 + [0] * 25])
    quantize(copy.deepcopy(model), GPTQ, calibration=[(x, mask)])
    count = len(hessians)
    quantize(model, GPTQ, calibration=[x[mask == 1][None]])
    assert count > 8
    torch.testing.assert_close(hessians[:count], hessians[count:], atol=1e-5, rtol=1e-4)


def test_a_cache_that_the_user_asks_for_changes_nothing():
    plain, cached, ids = tiny_llama(), tiny_llama(), token_ids(2, 40)
    quantize(plain, GPTQ, calibration=[ids])
    quantize(cached, GPTQ, calibration=[{"input_ids": ids, "use_cache": True}])
    torch.testing.assert_close(cached.state_dict(), plain.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("method", ["smoothquant+gptq", "yaqa"])
def test_modes_hooks_and_the_inputs_are_left_as_they_were(method):
    model, x = Looped(plain).train(), torch.randn(40, 32)
    before = x.clone()
    with torch.inference_mode():
        quantize(model, GPTQ | {"method": method}, calibration=[x])
    assert x.equal(before)
    assert all(one.training and not one._forward_hooks and not one._forward_pre_hooks for one in model.modules())


@pytest.mark.parametrize("method", ["gptq", "awq", "yaqa"])
@pytest.mark.parametrize(
    ("last", "words"),
    [
        (torch.randn(4, 31), r"^calibration\[1\]: the model fails on it"),
        ("text", r"^calibration\[1\]: .* must be tokenized"),
        (torch.full((4, 32), torch.nan), "the input of blocks.0.linear.weight is NaN or overflows"),
        (torch.full((4, 32), 1e30), "NaN or overflows"),
    ],
)
def test_a_faulty_input_is_refused_before_the_model_changes(method, last, words):
    model = Looped(plain)
    with pytest.raises(QbenchError, match=words):
        quantize(model, GPTQ | {"method": method}, calibration=[torch.randn(4, 32), last])
    assert not kernel_paths(model)
    assert not any(one._forward_hooks or one._forward_pre_hooks for one in model.modules())


@pytest.mark.parametrize(("inputs", "words"), [([], "it is empty"), ([torch.empty(0, 32)], "no token reached")])
def test_calibration_with_no_tokens_is_refused(inputs, words):
    with pytest.raises(QbenchError, match=words):
        quantize(Looped(plain), GPTQ, calibration=inputs)


@pytest.mark.parametrize("as_dict", [False, True])
@pytest.mark.parametrize("once", [False, True])
def test_inputs_that_arrive_in_one_reused_buffer_all_count(as_dict, once):
    windows, listed, streamed = token_ids(4, 16).split(1), tiny_llama(), tiny_llama()

    class Loader:
        def __iter__(self):
            buffer = torch.empty_like(windows[0])
            for ids in windows:
                yield {"input_ids": buffer.copy_(ids)} if as_dict else buffer.copy_(ids)

    quantize(listed, GPTQ, calibration=windows)
    quantize(streamed, GPTQ, calibration=iter(Loader()) if once else Loader())
    torch.testing.assert_close(streamed.state_dict(), listed.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("method", ["awq+hadamard+gptq", "qronos"])
def test_autocast_narrows_none_of_a_methods_own_arithmetic(method):
    torch.manual_seed(0)
    outside, x = nn.Linear(160, 32), torch.randn(200, 160) @ torch.randn(160, 160) * torch.randn(160).exp()
    inside, scheme = copy.deepcopy(outside), {"weights": "int8", "method": method}
    quantize(outside, scheme, calibration=[x])
    with torch.autocast("cpu", torch.bfloat16):
        quantize(inside, scheme, calibration=[x])
        assert torch.is_autocast_cache_enabled()
    torch.testing.assert_close(inside.state_dict(), outside.state_dict(), atol=0, rtol=0)


def test_autocast_keeps_no_cast_of_a_layer_that_scales_were_folded_into():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 32), nn.Linear(32, 32)), torch.randn(64, 32)
    model[0].weight.data *= torch.randn(32, 1).exp()
    scheme = {"weights": "int8", "method": "smoothquant", "rules": [{"match": "0", "weights": "keep"}]}
    with torch.autocast("cpu", torch.bfloat16):
        expected = model(x).float()
        quantize(model, scheme, calibration=[x])
        assert (model(x) - expected).norm() < 0.03 * expected.norm()
    assert model[1].weight_packed.transform is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
@pytest.mark.parametrize("method", ["awq:steps=3+gptq", "qronos", "yaqa", "hadamard+finetune:steps=2"])
def test_torchs_default_dtype_changes_no_byte(dtype, method):
    usual, other, inputs = tiny_model("gpt2"), tiny_model("gpt2"), [token_ids(2, 16)]
    quantize(usual, GPTQ | {"method": method}, calibration=inputs)
    torch.set_default_dtype(dtype)
    try:
        quantize(other, GPTQ | {"method": method}, calibration=inputs)
    finally:
        torch.set_default_dtype(torch.float32)
    torch.testing.assert_close(other.state_dict(), usual.state_dict(), atol=0, rtol=0)
