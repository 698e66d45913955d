import copy
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from torch import nn

import qbench
from converter_models import family_checkpoint
from gguf_models import WIDE, converted, llama_quantized, run_llama, uneven_model
from qbench.data.python_docs import evaluation_text
from qbench_quantizers.gguf.container.importance import read_imatrix
from qbench_quantizers.gguf.conversion.convert import convert
from qbench_quantizers.methods.imatrix import collect_squares
from suite_files import tiny_tokenizer
from tiny_models import token_ids

TEXT = "A </s> is text here. " + evaluation_text()[:1500]
Q4_K = {"weights": "q4_k", "method": "imatrix"}


@pytest.fixture
def commands(project, cli):
    Path("text.txt").write_text(TEXT, encoding="utf-8")
    return cli


def arrays(file):
    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(file).tensors}


def assert_same_state(first, second):
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("architecture", "bos", "options"),
    [("gpt2", "unused", []), ("llama", "added", ["--process-output"]), ("qwen3", "unused", ["--chunks", 3])],
)
def test_the_values_are_llama_imatrixs(project, commands, architecture, bos, options):
    file = converted(project, uneven_model(architecture), bos=bos)
    assert commands("gguf", "imatrix", "model", "--text", "text.txt", "-c", 64, *options).code == 0
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1, "--no-ppl"]
    run_llama("llama-imatrix", "-m", file, "-f", "text.txt", "-c", 64, "-b", 64, "-o", "theirs.gguf", *exact, *options)
    ours, theirs = arrays("imatrix.gguf"), arrays("theirs.gguf")
    assert ours.keys() == theirs.keys()
    for name, expected in theirs.items():
        np.testing.assert_allclose(ours[name], expected, rtol=0 if "counts" in name else 2e-3, err_msg=name)
    for key in ("general.type", "imatrix.datasets", "imatrix.chunk_count", "imatrix.chunk_size"):
        assert len({str(gguf.GGUFReader(one).fields[key].contents()) for one in ("imatrix.gguf", "theirs.gguf")}) == 1


@pytest.mark.parametrize("kind", ["granitemoe", "gemma3"])
def test_each_experts_means_and_those_beside_a_tower_are_llama_imatrixs(project, commands, kind):
    convert(family_checkpoint("model", kind), Path("f32.gguf"), "f32")
    assert commands("gguf", "imatrix", "model", "--text", "text.txt", "-c", 64, "--chunks", 2).code == 0
    exact = ["-fa", "off", "-ctk", "f32", "-ctv", "f32", "-t", 1, "--no-ppl", "--chunks", 2]
    run_llama("llama-imatrix", "-m", "f32.gguf", "-f", "text.txt", "-c", 64, "-b", 64, "-o", "theirs.gguf", *exact)
    ours, theirs = read_imatrix("imatrix.gguf").entries, read_imatrix("theirs.gguf").entries
    assert ours.keys() == {name for name in theirs if "ffn_gate_inp" not in name}  # no mix packs a router
    for name, entry in ours.items():
        np.testing.assert_allclose(entry.read(), theirs[name].read(), rtol=5e-3, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "config", "mix"),
    [
        ("llama", {}, "iq2_xs"),
        ("gpt2", {}, "q4_k_m"),
        ("qwen2", {"num_hidden_layers": 8}, "q4_0"),
        ("mixtral", {}, "q3_k_m"),
    ],
)
def test_a_calibrated_mix_holds_the_bytes_of_llama_quantizes_file(project, commands, architecture, config, mix):
    model = uneven_model(architecture, **WIDE, **{"num_hidden_layers": 1} | config)
    source = converted(project, model)
    assert commands("gguf", "imatrix", "model", "--text", "text.txt", "-c", 64, "--chunks", 2).code == 0
    from_file = copy.deepcopy(model)
    qbench.quantize(from_file, {"file": llama_quantized(source, mix, "--imatrix", "imatrix.gguf")})
    windows = torch.tensor(tiny_tokenizer().encode(TEXT, split_special_tokens=True)[:128]).view(2, 64)
    qbench.quantize(model, {"mix": mix, "method": "imatrix"}, calibration=windows)
    assert_same_state(model, from_file)


def test_any_module_is_steered_by_the_mean_squares_of_its_inputs_without_dropout():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(), nn.Linear(256, 8))
    weight, inputs = model[1].weight.detach().clone(), torch.randint(-4, 5, (2, 16, 256)) * torch.arange(256.0) / 64
    qbench.quantize(model, Q4_K, calibration=((batch,) for batch in inputs))
    expected = qbench.encode(weight, "q4_k", inputs.square().mean((0, 1))).to_bytes()
    assert model[1].weight_packed.tensor().to_bytes() == expected != qbench.encode(weight, "q4_k").to_bytes()
    assert model[0].training
    assert not model[1]._forward_pre_hooks


def test_every_form_of_input_counts_the_same_tokens_and_no_padding():
    model, (long, short) = uneven_model(), token_ids(2, 9)
    layers = {"down": [model.model.layers[1].mlp.down_proj], "head": [model.lm_head]}
    padded = {"input_ids": torch.stack([long, short]), "attention_mask": torch.tensor([[1] * 9, [1] * 4 + [0] * 5])}
    expected = collect_squares(model, layers, [long[None], short[None, :4]])
    unpadded = [[long.tolist(), short[:4]], [long.numpy(), {"input_ids": short[:4].tolist()}]]
    for inputs in ([padded], [tuple(padded.values())], *unpadded):
        for name, squares in collect_squares(model, layers, inputs).items():
            assert squares.tokens == 13
            np.testing.assert_allclose(squares.sums, expected[name].sums, rtol=1e-4)


def test_a_layer_that_no_input_reaches_gets_a_uniform_importance_and_a_notice():
    model = nn.Sequential(nn.Linear(256, 8))
    model[0].idle = nn.Linear(256, 8)
    expected = qbench.encode(model[0].idle.weight, "q4_k", torch.ones(256)).to_bytes()
    with pytest.warns(UserWarning, match="no input, such as 0.idle.weight"):
        qbench.quantize(model, Q4_K, calibration=[torch.randn(4, 256)])
    assert model[0].idle.weight_packed.tensor().to_bytes() == expected


@pytest.mark.parametrize(
    ("scheme", "calibration", "message"),
    [
        (Q4_K, None, '^calibration: method = "imatrix" needs data'),
        ("q4_k_m", [token_ids()], "^calibration: the scheme has no method"),
        ("iq2_xs", None, "needs an importance matrix"),
        ({"weights": "int8", "rules": [{"match": "*.mlp", "weights": "iq2_xxs"}]}, None, r"^rules\[0\].weights: "),
        ({"mix": "q8_0", "method": "imatrix"}, [token_ids()], "has nothing to steer"),
        (Q4_K | {"head": "iq2_xs"}, [token_ids()], "^model.embed_tokens.weight: .* only looked up"),
        ({"mix": "q4_0", "runtime": "llama.cpp"}, None, "^runtime: a torch model cannot run in llama.cpp"),
        (Q4_K, [], "^calibration: it is empty"),
        (Q4_K, "some text", "^calibration: got a str"),
        (Q4_K, {"input_ids": token_ids()}, "^calibration: got a dict"),
        (Q4_K, 3, "^calibration: got a int"),
        (Q4_K, [token_ids(), "text"], r"^calibration\[1\]: .* must be tokenized"),
        (Q4_K, [token_ids() + 1000], r"^calibration\[0\]: the model fails on it: index out of range"),
        (Q4_K, [{"inputs_embeds": torch.full((1, 2, 256), torch.nan)}], "is NaN or overflows"),
    ],
)
def test_calibration_that_cannot_work_is_refused_before_the_model_changes(scheme, calibration, message):
    model = uneven_model(**WIDE, num_hidden_layers=1)
    before = copy.deepcopy(model)
    with pytest.raises(qbench.QbenchError, match=message):
        qbench.quantize(model, scheme, calibration=calibration)
    assert_same_state(model, before)


def test_convert_and_plan_from_the_command_line(commands):
    done = commands("gguf", "convert", "tiny", "-o", "é b.gguf", "--outtype", "BF16")
    assert (done.code, done.output[:22]) == (0, "Wrote é b.gguf: llama,")
    assert gguf.GGUFReader("é b.gguf").fields["general.name"].contents() == "tiny"
    shown = commands("plan", "tiny", "é b.gguf")
    assert shown.code == 0
    assert any("bf16" in line and "file: blk.1.attn_v.weight" in line for line in shown.output.splitlines())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("convert tiny -o a.gguf --outtype q8_0", '--outtype: "q8_0" is not one of'),
        ("convert ./tinny -o a.gguf", 'Did you mean "tiny"'),
        ("convert tiny -o tiny/model.safetensors", "would overwrite the input"),
        ("convert tiny -o nowhere/a.gguf", "the folder nowhere does not exist"),
        ("imatrix tiny --text text.txt -o text.txt", "would overwrite the input"),
        ("imatrix tiny --text text.txt -o tiny/config.json", "would overwrite the input"),
        ("imatrix tiny --text text.txt --device gpu", '--device: unknown device "gpu"'),
        ("imatrix tiny --text none.txt", "--text: no such file"),
        ("imatrix tiny --text text.txt -c 512", "--context is 512, but the model holds 128"),
        ("imatrix tiny --text tiny/.short", "--text: it gives"),
    ],
)
def test_a_mistake_in_a_command_gets_one_line(commands, arguments, message):
    Path("tiny/.short").write_text("too short")
    done = commands("gguf", *arguments.split())
    assert (done.code, len(done.output.splitlines())) == (4, 1)
    assert message in done.output
    assert not list(Path().glob("*.gguf"))


def test_the_built_in_text_calibrates_without_a_file(commands):
    assert commands("gguf", "imatrix", "tiny", "--text", "builtin:python-docs", "--chunks", 2).code == 0
    counts = {float(values.item()) for name, values in arrays("imatrix.gguf").items() if name.endswith(".counts")}
    assert counts == {2 * 128}  # all that the model holds
