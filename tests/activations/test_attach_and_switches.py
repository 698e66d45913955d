"""`attach`, `strict`, `disable_quantization`, and debugging inside a quantized forward."""

import copy
import io
import pdb
import sys
import threading

import pytest
import torch
from torch import nn

import qbench
from qbench import QbenchError
from tiny_models import images, tiny_llama, tiny_model, token_ids

X = torch.randn(4, 32, generator=torch.Generator().manual_seed(0))


def int8(x, axis=-1):
    scale = x.abs().amax(axis, keepdim=True) / 127
    return (x / scale).round() * scale


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8)).eval()


def test_any_module_takes_quantizers_and_a_sequential_keeps_its_layers():
    model, (first, _, last) = mlp(), mlp()
    assert list(qbench.attach(model, input="int8", output="int8")) == ["input", "output"]
    assert list(qbench.attach(model, "class:Tanh", output="int8")) == ["1.output"]
    assert torch.equal(model(X), int8(last(int8(first(int8(X)).tanh()))))
    assert (len(model), str(model).count("int8[per-token]")) == (3, 3)


def test_a_module_that_runs_its_children_does_not_run_the_quantizer():
    class Chain(nn.Module):
        def __init__(self):
            super().__init__()
            self.only = nn.Tanh()

        def forward(self, x):
            for child in self.children():
                x = child(x)
            return x

    qbench.attach(model := Chain(), input="int8")
    assert torch.equal(model(X), int8(X).tanh())


def test_keywords_tuples_and_model_outputs_are_reached():
    model, floats, ids = tiny_llama(), tiny_llama(), token_ids()
    qbench.attach(model, output="int8")
    output, expected = model(ids, labels=ids), floats(ids, labels=ids)
    assert torch.equal(output.logits, int8(expected.logits))
    assert (output["logits"] is output.logits, output.loss) == (True, expected.loss)

    qbench.attach(model, qbench.find(model, "*.self_attn"), input="int8", output="int8")
    for layer in floats.model.layers:
        layer.input_layernorm.register_forward_hook(lambda _, args, output: int8(output))
        layer.self_attn.o_proj.register_forward_hook(lambda _, args, output: int8(output))
    assert torch.equal(model(ids).logits, int8(floats(ids).logits))


def test_channels_are_found_in_images():
    convolution, relu = nn.Conv2d(3, 4, 3), nn.Identity()
    expected = convolution(int8(images(), 1))
    qbench.attach(convolution, input="int8")
    torch.testing.assert_close(convolution(images()), expected)
    quantizer = qbench.attach(relu, output="int8:scale=channel,axis=1")["output"]
    with qbench.estimate_ranges(relu):
        relu(images())
    assert torch.equal(quantizer.high, images().amax((0, 2, 3)))
    assert torch.equal(relu(images()), int8(images(), (0, 2, 3)))


@pytest.mark.parametrize(
    ("layers", "formats", "message"),
    [
        ("0", {}, "no format"),
        ("0", {"input": "int8", "output": "int9"}, "^output: unknown"),
        ("0", {"output": "upstream"}, "^output: unknown"),
        ("7", {"input": "int8"}, "^layers: .*matches no"),
        ("0.weight", {"input": "int8"}, "no module with a forward"),
        (nn.Tanh(), {"input": "int8"}, "not part of the model"),
        ("*", {"output": "fp8"}, r"2 \(output\): it already has"),
    ],
)
def test_a_mistaken_attach_changes_nothing(layers, formats, message):
    qbench.attach(model := mlp(), "2", output="int8")
    before = str(model)
    with pytest.raises(QbenchError, match=message):
        qbench.attach(model, layers, **formats)
    assert str(model) == before


def test_an_input_of_integers_is_not_passed_off_as_quantized():
    qbench.attach(model := nn.Embedding(9, 4), input="int8")
    with pytest.raises(QbenchError, match="no float tensor"):
        model(torch.tensor([1]))


@pytest.mark.parametrize(
    ("scheme", "place"),
    [
        ({"weights": "int8", "activations": "int8:static"}, r"self_attn\.q_proj \(input\)"),
        ({"activations": "fp8:static"}, r"self_attn\.q_proj \(input\)"),
        ({"kv_cache": "fp8:static"}, r"self_attn \(kv_cache\)"),
        ({"matmuls": "int8:static"}, r"self_attn \(matmuls, operand 0_left\)"),
        ({"rules": [{"match": "*.mlp", "output": "int8:static"}]}, r"mlp \(output\)"),
    ],
)
def test_an_uncalibrated_quantizer_names_its_layer_unless_strict_mode_is_off(scheme, place):
    model, ids = tiny_llama(), token_ids()
    qbench.quantize(model, scheme)
    assert "uncalibrated" in str(model)
    with qbench.disable_quantization(model, weights=False):
        expected = model(ids).logits
    with qbench.strict(False), pytest.warns(UserWarning, match="runs in floats"):
        torch.testing.assert_close(model(ids).logits, expected)
    with pytest.raises(QbenchError, match=rf"^model\.layers\.0\.{place}: its static quantizer is not calibrated"):
        model(ids)


@pytest.mark.filterwarnings("ignore:.*floats")
def test_strict_mode_is_switched_by_call_by_context_and_by_scheme():
    def raises(model):
        try:
            model(X)
        except QbenchError:
            return True
        return False

    model, lenient, elsewhere = mlp(), mlp(), []
    qbench.quantize(model, {"activations": "int8:static"})
    qbench.quantize(lenient, {"activations": "int8:static", "strict": False})
    try:
        qbench.strict(False)
        assert not raises(model)
        with qbench.strict():
            assert (raises(model), raises(lenient)) == (True, False)
        assert not raises(model)
        (thread := threading.Thread(target=lambda: elsewhere.append(raises(model)))).start()
        thread.join()
    finally:
        qbench.strict(True)
    assert (raises(model), elsewhere) == (True, [True])


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_layer_that_expects_quantized_input_refuses_floats(mode):
    model = mlp()
    rules = [{"match": "1", "output": "int8:static"}, {"match": "2", "activations": "upstream"}]
    qbench.quantize(model, {"weights": "int8", "rules": rules}, calibration=[X])
    with mode():
        hidden = model[:2](X)
        assert torch.equal(model[2](hidden.view(2, 2, 32)).view(4, 8), model(X))
        with pytest.raises(QbenchError, match=r"^2 \(input\): it expects quantized input, and got floats"):
            model[2](hidden + 0.001)
        with qbench.disable_quantization(model, "1"), pytest.raises(QbenchError, match="expects quantized"):
            model(X)


def test_a_write_makes_a_quantized_tensor_float_again():
    model = nn.Sequential(nn.Identity(), nn.SiLU(inplace=True), nn.Identity())
    qbench.attach(model, "0", output="int8")
    qbench.attach(model, "2", input="upstream")
    with torch.no_grad(), pytest.raises(QbenchError, match="expects quantized"):
        model(X)


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral"])
def test_a_disabled_model_is_the_float_model_to_the_bit(architecture):
    model, ids = tiny_model(architecture), token_ids()
    expected = model(ids).logits
    scheme = {"weights": "int4", "head": "int8", "activations": "int8", "kv_cache": "int4", "matmuls": "fp8"}
    qbench.quantize(model, scheme, keep_float=True)
    quantized = model(ids).logits
    with qbench.disable_quantization(model):
        with pytest.raises(ZeroDivisionError), qbench.disable_quantization(model, "*.0"):
            divmod(1, 0)
        assert torch.equal(model(ids).logits, expected)
    assert torch.equal(model(ids).logits, quantized)
    assert not torch.equal(quantized, expected)


def test_disabling_some_layers_equals_a_rule_that_keeps_them():
    model, other, scheme = tiny_llama(), tiny_llama(), {"weights": "int8", "activations": "int8", "kv_cache": "int4"}
    qbench.quantize(model, scheme, keep_float=True)
    qbench.quantize(other, scheme | {"rules": [{"match": "*.layers.1", "weights": "keep", "kv_cache": "keep"}]})
    with qbench.disable_quantization(model, "*.layers.1"):
        assert torch.equal(model(token_ids()).logits, other(token_ids()).logits)


def test_disabling_needs_kept_floats_and_something_to_disable():
    qbench.quantize(model := mlp(), "int8-w8a8")
    expected = model(X)
    for layers, message in [(None, r"^0\.weight: .*keep_float=True"), ("1", "nothing is quantized"), ("9", "matches")]:
        with pytest.raises(QbenchError, match=message), qbench.disable_quantization(model, layers):
            pass
    assert torch.equal(model(X), expected)


class Talks(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(32, 32)

    def forward(self, x):
        hidden = self.layer(x)
        print(hidden)
        breakpoint()
        return hidden @ hidden.T


def test_breakpoints_prints_and_hooks_see_plain_tensors_and_change_nothing(monkeypatch, capsys):
    model, seen, screen = Talks(), {}, io.StringIO()
    qbench.quantize(model, {"weights": "int8", "activations": "int8:static"})
    monkeypatch.setattr(sys, "breakpointhook", lambda: None)
    with qbench.estimate_ranges(model):
        model(X)
    hidden, expected = model.layer(X), model(X)
    capsys.readouterr()

    typed = io.StringIO("p type(hidden), float(hidden[0, 0])\np self.layer\np float((x @ x.T)[0, 0])\ncontinue\n")
    debugger = pdb.Pdb(stdin=typed, stdout=screen, nosigint=True, readrc=False)
    monkeypatch.setattr(sys, "breakpointhook", lambda: debugger.set_trace(sys._getframe(1)))
    model.layer.register_forward_hook(lambda _, args, output: seen.update(layer=(args[0], output)))
    tracer = sys.gettrace()
    try:
        assert torch.equal(model(X), expected)
    finally:
        sys.settrace(tracer)
    assert capsys.readouterr().out == f"{hidden}\n"
    assert f"<class 'torch.Tensor'>, {hidden[0, 0].item()}" in screen.getvalue()
    assert "activations=int8[per-tensor, static]" in screen.getvalue()
    assert str((X @ X.T)[0, 0].item()) in screen.getvalue()
    torch.testing.assert_close(seen["layer"], (X, hidden))


def test_a_hook_on_a_quantizer_sees_the_rounded_input_even_under_a_fused_kernel():
    qbench.quantize(model := mlp(), "int8-w8a8")
    expected, seen = model[0](X), []
    with model[0].weight_packed.activations.register_forward_hook(lambda _, args, output: seen.append(output)):
        torch.testing.assert_close(model[0](X), expected)
    assert torch.equal(seen[0], int8(X))


def test_a_shared_layer_answers_to_each_of_its_names():
    layer = nn.Linear(32, 32)
    model = nn.Sequential(layer, nn.Tanh(), layer)
    expected = model(X)
    qbench.quantize(model, {"activations": "int8:static"})
    with qbench.estimate_ranges(model, layers="2"):
        model(X)
    assert not torch.equal(model(X), expected)
    with qbench.disable_quantization(model, "2"):
        assert torch.equal(model(X), expected)


def test_a_tied_head_is_named_and_calibrated_as_the_head():
    model = tiny_llama(tied=True)
    qbench.quantize(model, {"rules": [{"match": "lm_head", "weights": "int8", "activations": "int8:static"}]})
    with pytest.raises(QbenchError, match=r"^lm_head \(input\)"):
        model(token_ids())
    with qbench.estimate_ranges(model, layers="lm_head"):
        model(token_ids())
    assert model(token_ids()).logits.isfinite().all()


def test_a_copy_that_is_made_while_quantization_is_off_is_quantized():
    model = mlp()
    qbench.quantize(model, "int8-w8a8", keep_float=True)
    with qbench.disable_quantization(model):
        twin = copy.deepcopy(model)
    assert torch.equal(twin(X), model(X))


@pytest.mark.parametrize("key", ["input", "output"])
def test_a_rule_that_keeps_a_module_keeps_those_under_it(key):
    rules = [{"match": "*.layers.0", key: "keep"}, {"match": "*.mlp", key: "int8"}]
    assert [one.module for one in qbench.quantize(tiny_llama(), {"rules": rules}).quantizers] == ["model.layers.1.mlp"]


def test_a_containers_ranges_outlive_its_end_layers():
    model = mlp()
    qbench.attach(model, input="int8:static")
    with qbench.estimate_ranges(model):
        model(X)
    qbench.find(model, "0").replace(lambda _: nn.Identity())
    assert model.state_dict()["0.outer_input_quantizer.high"] == X.max()


@pytest.mark.parametrize("part", ["", "0"])
def test_a_second_scheme_is_refused_even_if_the_first_packed_nothing(part):
    model = mlp()
    qbench.quantize(model.get_submodule(part), {"activations": "int8"})
    with pytest.raises(QbenchError, match="already has the quantizers of a scheme"):
        qbench.quantize(model, "int8-w8a8")


def test_a_scheme_does_not_double_an_attached_quantizer():
    model = mlp()
    qbench.attach(model, "0", input="fp8")
    with pytest.raises(QbenchError, match=r"^0 \(input\): it already has a quantizer"):
        qbench.quantize(model, {"activations": "int8"})


@pytest.mark.parametrize("scheme", ["int4", "int8-w8a8"])
def test_a_model_that_was_quantized_in_inference_mode_runs_outside_it(scheme):
    model, twin, x = mlp(), mlp(), X.clone().requires_grad_()
    with torch.inference_mode():
        qbench.quantize(model, scheme)
    qbench.quantize(twin, scheme)
    assert torch.equal(*(torch.autograd.grad(one(x).square().sum(), x)[0] for one in (model, twin)))


def test_kept_floats_do_not_outlive_their_weights():
    model, other = mlp(), nn.Sequential(nn.Linear(32, 32), nn.Tanh(), nn.Linear(32, 8))
    qbench.quantize(model, "int8", keep_float=True)
    qbench.quantize(other, "int8")
    model.load_state_dict(model.state_dict())
    with qbench.disable_quantization(model):
        assert torch.equal(model(X), mlp()(X))
    model.load_state_dict(other.state_dict())
    with pytest.raises(QbenchError, match="was not kept"), qbench.disable_quantization(model):
        pass
