"""Other runtimes load a rotated model as they would any other."""

import pytest
import torch
from safetensors.torch import load_file

import qbench
import split_models
from exported import IDS, distance, loaded, logits, quantized
from gguf_models import llama_quantized, uneven_model
from llama_cpp_runner import llama_logits
from qbench.backends.torch.loading import checkpoints
from qbench_quantizers.export.api import export_model
from runtime_suites import scheme_table

pytestmark = pytest.mark.slow

TIED = {"tie_word_embeddings": True}
CASES = [
    ("rotate", "llama", {"attention_bias": True}),
    ("rotate:untie", "qwen2", TIED),
    ("spinquant:steps=2+gptq", "llama", TIED),
]


@pytest.mark.parametrize(("method", "architecture", "config"), [*CASES, ("spinquant:steps=2,untie", "gpt2", {})])
def test_llama_cpp_computes_the_float_model_from_a_rotated_file(tmp_path, method, architecture, config):
    model = quantized({"weights": "q8_0", "method": method}, architecture, **config)
    export_model(model, tmp_path / "model.gguf", "gguf", tokenizer=False)
    theirs = llama_logits(llama_quantized(tmp_path / "model.gguf", "F32", "--allow-requantize"), IDS[0].tolist())
    assert distance(theirs, logits(model)) < (2e-3 if architecture == "gpt2" else 1e-4)
    assert distance(theirs, logits(uneven_model(architecture, **config))) < 0.05


@pytest.mark.parametrize(("method", "architecture", "config"), CASES)
def test_transformers_and_qbench_load_a_rotated_model(tmp_path, method, architecture, config):
    model = quantized({"weights": "int4", "method": method}, architecture, **config)
    export_model(model, tmp_path / "export", "compressed-tensors", tokenizer=False)
    assert distance(logits(loaded(tmp_path / "export")), logits(model)) < 1e-5
    qbench.save(model, tmp_path / "saved", tokenizer=False)
    assert logits(qbench.load(tmp_path / "saved")).equal(logits(model))


def test_a_bfloat16_checkpoint_is_rotated_alike_block_by_block(tmp_path):
    uneven_model("qwen2", **TIED).bfloat16().save_pretrained(tmp_path / "float")
    scheme = {"weights": "int8", "method": "rotate:untie+gptq"}
    whole, split = (split_models.load(tmp_path / "float", scheme, split=one) for one in (False, True))
    assert split_models.weights(split) == split_models.weights(whole)
    assert logits(split.module).equal(logits(whole.module))
    with pytest.raises(qbench.QbenchError, match="takes gradients through"):
        split_models.load(tmp_path / "float", scheme | {"method": "spinquant"}, split=True)


def test_what_stays_float_ships_in_the_checkpoints_bfloat16(tmp_path):
    uneven_model("qwen2", **TIED).bfloat16().save_pretrained(tmp_path / "float")
    model, _ = checkpoints.load_model(tmp_path / "float", None, torch.device("cpu"), False)
    expected = logits(model)
    plan = qbench.quantize(model, {"weights": "int8:group=32", "method": "rotate:untie"})
    export_model(model, tmp_path / "export", "compressed-tensors", tokenizer=False)
    stored = load_file(tmp_path / "export" / "model.safetensors")
    assert {stored[entry.name].dtype for entry in plan.entries if not entry.format} == {torch.bfloat16}
    assert distance(logits(loaded(tmp_path / "export", dtype=torch.float32)), logits(model)) < 1e-5
    assert distance(logits(model), expected) < 0.05


def test_a_suite_and_the_command_agree_on_a_model_whose_head_was_untied(project, cli):
    uneven_model(**TIED).save_pretrained(project / "tiny")
    table = scheme_table("spun", weights="q8_0", method="spinquant:steps=2,untie")
    head = 'models = ["./tiny"]\nschemes = ["spun", "file"]\n[calibration]\ntokens = 256\ncontext = 64\n'
    scored = "[fidelity]\ntokens = 256\ncontext = 64\n"
    (project / "suite.toml").write_text("\n".join([head, scored, table, scheme_table("file", file="spun.gguf")]))
    (project / "one.toml").write_text("\n".join([head.replace(', "file"', ""), scored, table]))
    done = cli("export", "./tiny", "one.toml::spun", "--to", "gguf", "--no-tokenizer", "-o", "spun.gguf")
    assert done.code == 0
    kl = {
        cell.scheme: cell.value("kl")
        for cell in qbench.run(project / "suite.toml").cells
        if cell.scheme in ("spun", "file")
    }
    assert kl["file"] == pytest.approx(kl["spun"], rel=0.01)
    assert kl["spun"] < 1e-3
