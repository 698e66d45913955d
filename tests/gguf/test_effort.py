"""Files of effort=high and of GPTQ, in stock llama.cpp."""

import pytest
import torch

import qbench
from gguf_models import WIDE, converted, llama_quantized, uneven_model
from llama_cpp_runner import llama_logits
from synthetic_gguf import assert_same_file, read_metadata, read_tensors
from tiny_models import token_ids


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return converted(tmp_path_factory.mktemp("effort"), uneven_model(**WIDE))


def assert_llama_cpp_computes(file, model):
    ids = token_ids(1, 24)
    with torch.no_grad():
        expected = model(ids).logits[0]
    found = torch.as_tensor(llama_logits(file, ids[0].tolist()))
    assert (found - expected).norm() < 0.08 * expected.norm()  # it rounds activations to 8 bits


@pytest.mark.parametrize("mix", ["q3_k_m", "q4_k_m", "iq4_xs"])
def test_only_the_codes_differ_from_llama_quantize_and_they_are_those_of_a_suite(cli, source, tmp_path, mix):
    theirs, ours = llama_quantized(source, mix), tmp_path / "ours.gguf"
    done = cli("gguf", "quantize", "--effort", "HIGH", source, ours, mix)
    assert (done.code, "at high effort" in done.output) == (0, True)
    assert (ours.stat().st_size, read_metadata(ours)) == (theirs.stat().st_size, read_metadata(theirs))
    model = uneven_model(**WIDE)
    qbench.quantize(model, f"{mix}:effort=high")
    qbench.save(model, tmp_path / "exported.gguf", to="gguf", tokenizer=False)
    assert read_tensors(ours) == read_tensors(tmp_path / "exported.gguf") != read_tensors(theirs)
    assert_llama_cpp_computes(ours, model)


def test_normal_effort_is_llama_quantize(cli, source, tmp_path):
    assert cli("gguf", "quantize", "--effort=normal", source, tmp_path / "ours.gguf", "q4_k_m").code == 0
    assert_same_file(tmp_path / "ours.gguf", llama_quantized(source, "q4_k_m"))


def test_a_file_of_gptq_runs_in_llama_cpp(tmp_path):
    model = uneven_model(**WIDE)
    qbench.quantize(model, {"mix": "q3_k_m", "method": "gptq", "effort": "high"}, calibration=[token_ids(8, 64, 1)])
    qbench.save(model, tmp_path / "gptq.gguf", to="gguf", tokenizer=False)
    assert_llama_cpp_computes(tmp_path / "gptq.gguf", model)


@pytest.mark.parametrize(
    ("words", "code", "message"),
    [
        (["--effort", "max", "q4_0"], 4, '--effort: unknown effort "max". Use normal or high.'),
        (["--effort", "high", "--device", "cuda", "q4_0"], 4, "runs on the CPU only"),
        (["--effort", "high", "f16"], 0, "warning: --effort high has no effect"),
    ],
)
def test_an_effort_that_cannot_apply_is_named(cli, source, tmp_path, words, code, message):
    done = cli("gguf", "quantize", *words[:-1], source, tmp_path / "out.gguf", words[-1])
    assert (done.code, message in done.output) == (code, True), done.output
