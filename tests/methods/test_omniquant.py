"""The method "omniquant"."""

import pytest
import torch
from torch import nn

import qbench
from exported import distance, loaded, logits, quantized
from gguf_models import uneven_model
from qbench import QbenchError
from qbench_quantizers.planning.scheme import parse_scheme
from split_models import load, weights


def test_it_clips_an_outlier_only_where_its_input_is_small():
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(64, 8, bias=False)), torch.randn(256, 64)
    weight = model[0].weight.data.uniform_(-1, 1)
    weight[:, [0, 32]], x[:, 0], x[:, 32] = 3, 0.01 * x[:, 0], 30 * x[:, 32]
    qbench.quantize(model, {"weights": "int3", "method": "omniquant:steps=60,lr=0.03"}, calibration=[x])
    values = model[0].weight_packed.decode()
    assert (values[:, 0] < 2).all()
    assert (values[:, 32] > 2.7).all()


@pytest.mark.parametrize(
    ("architecture", "before", "after"),
    [("gpt2", "", ""), ("mixtral", "", ""), ("llama", "awq:steps=2+hadamard+", ""), ("llama", "", "+gptq")],
)
def test_it_brings_the_logits_nearer(architecture, before, after):
    methods = (f"{before}omniquant:steps=12,lr=0.04{after}", f"{before}{after}".strip("+") or "rtn")
    expected = logits(uneven_model(architecture))
    clipped, plain = (logits(quantized({"weights": "int2", "method": one}, architecture)) for one in methods)
    assert distance(clipped, expected) < distance(plain, expected)


def test_clipping_that_does_harm_is_dropped():
    harmed, plain = (quantized({"weights": "int8", "method": one}) for one in ("omniquant:steps=1,lr=1", "rtn"))
    assert torch.equal(logits(harmed), logits(plain))


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["gpt2", "qwen3_moe"])
def test_block_by_block_it_gives_the_same_weights(tmp_path, architecture):
    uneven_model(architecture).bfloat16().save_pretrained(tmp_path)
    scheme = {"weights": "int3", "method": "omniquant:steps=4"}
    whole, split = (weights(load(tmp_path, scheme, split=split)) for split in (False, True))
    assert split == whole != weights(load(tmp_path, "int3", split=False))


def test_it_exports(tmp_path):
    model = quantized({"weights": "int4:symmetric=true", "method": "omniquant:steps=4"})
    assert not torch.equal(logits(model), logits(quantized("int4:symmetric=true")))
    qbench.save(model, tmp_path / "out", to="compressed-tensors", tokenizer=False)
    assert distance(logits(loaded(tmp_path / "out")), logits(model)) < 1e-5


@pytest.mark.parametrize(
    ("format", "method", "message"),
    [
        ("q4_0", "omniquant", "cannot choose codes for q4_0"),
        ("int4", "omniquant:steps=0", "steps is 0"),
        ("int4", "omniquant:lr=nan", "lr is nan"),
        ("int4", "gptq+omniquant", "acts before"),
    ],
)
def test_what_it_cannot_do_is_refused(format, method, message):
    with pytest.raises(QbenchError, match=message):
        parse_scheme({"weights": format, "method": method})
