"""`qronos` and `yaqa` on whole models."""

import copy

import pytest
import torch
from torch import nn

import qbench
from qbench import QbenchError
from qbench_quantizers.common import progress
from qbench_quantizers.dispatch import plan_model
from qbench_quantizers.layers.parameters import parameter_ref
from qbench_quantizers.methods import resume
from qbench_quantizers.methods.calibration import Batch, calibrating, read_batches
from qbench_quantizers.methods.curvature import Curvature
from qbench_quantizers.methods.matching import find_sums
from qbench_quantizers.methods.stages import plan_stages
from qbench_quantizers.planning.scheme import parse_scheme
from tiny_models import tiny_llama, tiny_model, token_ids

CALIBRATION = [token_ids(4, 64, seed) for seed in range(4)]


def refs_of(model):
    entries = plan_model(model, parse_scheme("int4")).entries
    return {entry.name: parameter_ref(model, entry) for entry in entries if entry.format}


@torch.no_grad()
def error(model, scheme, calibration, given):
    quantized = copy.deepcopy(model)
    qbench.quantize(quantized, scheme, calibration=calibration)
    found, expected = (getattr(output, "logits", output) for output in (quantized(given), model(given)))
    return float((found - expected).square().sum() / expected.square().sum())


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "mixtral"])
def test_each_rounder_beats_the_one_before_on_unseen_tokens(architecture):
    model, scheme = tiny_model(architecture), {"weights": "q4_0", "head": "q4_0"}
    gptq, qronos, yaqa = (
        error(model, scheme | {"method": method}, CALIBRATION, token_ids(16, 64, 9))
        for method in ("gptq", "qronos", "yaqa")
    )
    assert qronos < 0.9 * gptq
    assert yaqa < 0.9 * gptq


@pytest.mark.parametrize("batches", [1, 4])
def test_a_fine_layer_undoes_what_a_coarse_one_before_it_did(batches):
    """Both are linear and the first is invertible, so least squares can remove all of its error."""
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(32, 64, bias=False), nn.Linear(64, 32)), torch.randn(2048, 32)
    scheme = {"weights": "q8_0", "rules": [{"match": "0", "weights": "int3"}]}
    gptq, qronos = (
        error(model, scheme | {"method": one}, x[:1024].chunk(batches), x[1024:]) for one in ("gptq", "qronos")
    )
    assert qronos < 0.02 * gptq


def test_an_error_that_the_inputs_cannot_explain_is_not_fitted_to_few_tokens():
    """Plain least squares on 128 tokens would double the error here."""

    class Noisy(nn.Module):
        def forward(self, x):
            return x[:, :64] + (1e3 * x[:, 64:]).sin()

    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(128, 128), Noisy(), nn.Linear(64, 256)), torch.randn(2048, 128)
    model[0].weight.data[:64] *= 100
    gptq, qronos = (error(model, {"weights": "int8", "method": one}, [x[:128]], x[128:]) for one in ("gptq", "qronos"))
    assert qronos < 1.15 * gptq


@pytest.mark.parametrize(
    ("architecture", "expected"),
    [
        ("llama", {"o_proj": ("post_attention_layernorm", 1), "down_proj": ("", 1)}),
        ("gemma2", {}),  # a norm stands between each layer and the sum
    ],
)
def test_the_sums_with_the_residual_stream_are_found(architecture, expected):
    model = tiny_model(architecture)
    refs = refs_of(model)
    with calibrating(model):
        stage = plan_stages(model, refs, read_batches(model, CALIBRATION[:1]))[0]
        sums = find_sums(stage, refs)
    names = {module: name for name, module in stage.scope.named_modules()}
    assert {name.split(".")[-2]: (names[one.module], round(one.gain, 3)) for (name,), one in sums.items()} == expected


def test_the_curvature_is_that_of_the_kl():
    class Classifier(nn.Module):
        def __init__(self):
            super().__init__()
            self.inner, self.after = nn.Linear(32, 8), torch.randn(8, 5)

        def forward(self, x):
            return type("Output", (), {"logits": self.inner(x) @ self.after})

    torch.manual_seed(0)
    model, x = Classifier(), torch.randn(1, 32)
    curvature = Curvature(model, refs_of(model))
    curvature.run(0, Batch(0, (x.expand(20_000, 32),), {}, None))
    hidden = model.inner(x)[0].detach()
    p = (hidden @ model.after).softmax(0)
    expected = torch.autograd.functional.hessian(lambda h: -p @ (h @ model.after).log_softmax(0), hidden)
    [found] = curvature.take("inner.weight")
    assert torch.cosine_similarity(found.flatten(), expected.flatten(), 0) > 0.98
    assert curvature.mean_size("inner.weight") == pytest.approx(float(expected.trace()), rel=0.03)
    assert model.inner.weight.grad is None


def test_yaqa_refuses_a_model_without_gradients_before_it_changes():
    class Detached(nn.Sequential):
        def forward(self, x):
            return super().forward(x).detach()

    model = Detached(nn.Linear(32, 32))
    with pytest.raises(QbenchError, match=r'gradients, but .* Use "qronos"'):
        qbench.quantize(model, {"weights": "int4", "method": "yaqa"}, calibration=[torch.randn(64, 32)])
    assert type(model[0]) is nn.Linear


@pytest.mark.parametrize("method", ["gptq", "hadamard+qronos", "yaqa"])
def test_a_run_that_was_stopped_resumes_to_the_same_bytes(tmp_path, method):
    def run(folder, listener=lambda *_: None):
        model, scheme = tiny_llama(tied=True), {"weights": "int4", "head": "int4", "method": method}
        with resume.resuming(folder), progress.listening(listener):
            qbench.quantize(model, scheme, calibration=CALIBRATION[:2])
        return model.state_dict()

    def stop(step, _):
        if step == "rounding":
            raise KeyboardInterrupt

    expected, reports = run(None), []
    with pytest.raises(KeyboardInterrupt):
        run(tmp_path, stop)
    kept = {path: path.stat().st_ino for path in tmp_path.iterdir()}
    torch.testing.assert_close(run(tmp_path), expected, atol=0, rtol=0)
    assert len(kept) >= 7
    assert kept == {path: path.stat().st_ino for path in kept}
    torch.testing.assert_close(run(tmp_path, lambda *report: reports.append(report)), expected, atol=0, rtol=0)
    assert not reports  # the model did not run


def test_tokens_limits_the_inputs_that_are_read():
    limited, short = tiny_llama(), tiny_llama()
    qbench.quantize(limited, {"weights": "int4", "method": "qronos:tokens=257"}, calibration=CALIBRATION)
    qbench.quantize(short, {"weights": "int4", "method": "qronos"}, calibration=CALIBRATION[:2])
    torch.testing.assert_close(limited.state_dict(), short.state_dict(), atol=0, rtol=0)


def test_a_table_that_is_only_looked_up_is_rounded_by_what_its_errors_cost():
    """Only eight directions of a row reach the output, and feedback can move the errors out of those."""
    torch.manual_seed(0)
    model, ids = nn.Sequential(nn.Embedding(200, 64), nn.Linear(64, 8)), torch.randint(200, (8, 256))
    scheme = {"rules": [{"match": "0", "weights": "int4"}]}
    nearest = error(model, scheme, None, ids)
    qronos, yaqa = (error(model, scheme | {"method": method}, [ids], ids) for method in ("qronos", "yaqa"))
    assert qronos < 0.95 * nearest
    assert yaqa < 0.4 * qronos
