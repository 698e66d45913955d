import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qbench
from exported import IDS, distance, loaded, logits
from llama_cpp_runner import llama_logits, llama_token_ids
from qbench.data.python_docs import calibration_text
from qbench.workers.client import ProcessWorker
from qbench_kernels.errors import QbenchError
from suite_files import language_model, save_checkpoint, write_suite

TEXT = calibration_text()[:4000]
FOLDER, FILE = ("--to", "compressed-tensors", "-o", "out"), ("--to", "gguf", "-o", "out.gguf")


@pytest.fixture(autouse=True)
def _in_a_project(project):
    (project / "text.txt").write_text(TEXT, encoding="utf-8")


def calibrated(scheme, windows, context):
    model, ids = AutoModelForCausalLM.from_pretrained("tiny"), AutoTokenizer.from_pretrained("tiny").encode(TEXT)
    qbench.quantize(model, scheme, calibration=torch.tensor(ids[: windows * context]).view(windows, 1, context))
    return model


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.mark.slow
def test_flags_give_the_codes_that_python_gives(cli, project):
    done = cli("export", "tiny", "INT4", *FOLDER, "--method", "gptq", "--text", "text.txt", "--tokens", 96, "-c", 32)
    assert done.code == 0, done.output
    assert "Wrote out: tiny::int4+gptq, calibrated on 96 tokens" in done.output
    assert distance(logits(loaded("out")), logits(calibrated({"weights": "int4", "method": "gptq"}, 3, 32))) < 1e-5
    for name in ("tokenizer.json", "tokenizer_config.json"):
        assert (project / "out" / name).read_bytes() == (project / "tiny" / name).read_bytes()
    assert json.loads((project / "out" / "generation_config.json").read_text())["eos_token_id"] == 2
    assert not list(project.glob(".*"))


def test_a_suites_scheme_is_calibrated_as_the_suite_says(cli, project):
    sections = (
        '[scheme.mine]\nmix = "q4_0"\nmethod = "imatrix"',
        '[calibration]\ntext = "text.txt"\ntokens = 64\ncontext = 16',
    )
    write_suite(project, *sections, schemes=["mine"])
    done = cli("export", "./tiny", "suite.toml::mine", *FILE)
    assert done.code == 0, done.output
    expected, from_file = (
        calibrated({"mix": "q4_0", "method": "imatrix"}, 4, 16),
        AutoModelForCausalLM.from_pretrained("tiny"),
    )
    qbench.quantize(from_file, {"file": "out.gguf"})
    assert torch.equal(logits(from_file), logits(expected))
    assert distance(llama_logits("out.gguf", IDS[0].tolist()), logits(expected)) < 0.03
    assert llama_token_ids("out.gguf", [TEXT[:200]]) == [AutoTokenizer.from_pretrained("tiny").encode(TEXT[:200])]


def test_a_suites_data_set_and_dtype_are_used(cli, project):
    (data := project / "data" / "org" / "texts").mkdir(parents=True)
    (data / "train.jsonl").write_text(json.dumps({"text": TEXT}))
    sections = (
        '[scheme.mine]\nweights = "fp8"\nmethod = "gptq"',
        '[calibration]\ntext = { dataset = "org/texts" }\ntokens = 64',
    )
    write_suite(project, *sections, schemes=["mine"], models=['{ path = "tiny", dtype = "float16" }'])
    done = cli("export", "tiny", "suite.toml::mine", *FOLDER, "--data-dir", "data")
    assert done.code == 0, done.output
    assert "calibrated on 64 tokens" in done.output
    assert json.loads((project / "out" / "config.json").read_text())["dtype"] == "float16"


@pytest.mark.parametrize("where", [FOLDER, FILE])
def test_an_earlier_output_is_replaced_only_when_asked(cli, project, where):
    assert cli("export", "tiny", "int4", *where).code == 0
    before, refused = contents(project), cli("export", "tiny", "mxfp4", *where)
    assert (refused.code, "pass --overwrite" in refused.output, contents(project)) == (4, True, before)
    assert cli("export", "tiny", "mxfp4", *where, "--overwrite").code == 0
    assert contents(project).keys() == before.keys()
    assert contents(project) != before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("int8", "--to", "tflite", "-o", "out"), '--to: unknown target "tflite"'),
        (("int8", "-o", "out"), "Missing option '--to'"),
        (("int9", *FOLDER), 'unknown scheme "int9"'),
        (("int9", *FOLDER, "--method", "gptq"), 'unknown scheme "int9"'),
        (("baseline", *FOLDER), "nothing in it is quantized"),
        (("iq2_xxs", *FILE), "Pass --method imatrix"),
        (("int4", *FOLDER, "--method", "gptqq"), 'Did you mean "gptq"'),
        (("int4", *FOLDER, "--text", "text.txt"), '--text: "int4" uses no calibration'),
        (("int4", *FOLDER, "--method", "gptq", "--text", "none.txt"), "--text: no such file"),
        (("int4", *FOLDER, "--method", "gptq", "-c", "999"), "--context: the model holds only 128"),
        (("int4", *FOLDER, "--dtype", "int8"), "--dtype"),
        (("fp8", *FILE, "--method", "gptq"), "GGUF cannot express fp8"),
        (("q4_k_m", *FOLDER, "--method", "imatrix"), "compressed-tensors cannot express"),
        (("int4", *FOLDER[:3], "tiny/../tiny", "--overwrite"), "would overwrite the input"),
        (("int4", *FOLDER[:3], "text.txt", "--overwrite"), "this is a file"),
        (("int4", *FOLDER[:3], ".", "--overwrite"), "the working folder"),
        (("int4", *FOLDER[:3], "no/such"), "does not exist"),
        (("int4", *FILE[:3], "tiny/model.safetensors", "--overwrite"), "would overwrite the input"),
        (("int4", *FILE[:3], "text.txt", "--overwrite", "--method", "gptq", "--text", "text.txt"), "the input"),
    ],
)
def test_mistakes_are_refused_before_the_weights_are_read(cli, project, arguments, message):
    (project / "tiny" / "model.safetensors").write_bytes(b"not weights")
    before, done = contents(project), cli("export", "tiny", *arguments)
    assert done.code == 4
    assert message in done.output
    assert contents(project) == before


def test_an_interruption_leaves_the_earlier_output_and_no_draft(cli, project, monkeypatch):
    assert cli("export", "tiny", "int8", *FOLDER).code == 0
    before, call = contents(project), ProcessWorker.request

    def interrupted(worker, target, *arguments, **options):
        result = call(worker, target, *arguments, **options)
        if target == "write":
            raise KeyboardInterrupt
        return result

    monkeypatch.setattr(ProcessWorker, "request", interrupted)
    assert cli("export", "tiny", "int4", *FOLDER, "--overwrite").code == 2
    assert contents(project) == before


def test_help_imports_nothing_heavy():
    code = "import sys; from qbench.cli.app import invoke; invoke(['export', '--help']); print(*sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--overwrite" in printed.stdout
    assert not {"torch", "transformers", "numpy", "gguf"} & set(printed.stdout.splitlines()[-1].split())


@pytest.mark.parametrize(
    ("architecture", "stored", "flags", "declared"),
    [
        ("llama", "bfloat16", (), "bfloat16"),
        ("llama", "bfloat16", ("--dtype", "float32"), "float32"),
        ("qwen3_moe", "bfloat16", (), "bfloat16"),
        ("qwen3_moe", "float16", (), "float16"),
    ],
)
def test_the_config_names_the_dtype_that_floats_are_measured_in(cli, project, architecture, stored, flags, declared):
    save_checkpoint("half", language_model(architecture).to(getattr(torch, stored)))
    done = cli("export", "half", scheme := "int4:symmetric=true", *FOLDER, "--device", "cpu", *flags)
    assert (done.code, f"to load in {declared}" in " ".join(done.output.split())) == (0, True), done.output
    qbench.quantize(measured := AutoModelForCausalLM.from_pretrained("half", dtype=torch.float32), scheme)
    assert (theirs := loaded("out")).get_input_embeddings().weight.dtype == getattr(torch, declared)
    assert distance(logits(theirs), logits(measured)) < 0.05
    limit = 1e-5 if architecture == "llama" else 1e-3  # transformers decodes experts in their scales' float16
    assert distance(logits(loaded("out", dtype=torch.float32)), logits(measured)) < limit


def test_every_target_takes_the_revision_that_the_suite_lists(cli, project, monkeypatch):
    Path("pinned.toml").write_text('models = [{ path = "org/model", revision = "v1" }]\nschemes = ["int8"]\n')
    asked = []

    def locate(ref, *_):
        asked.append(ref.revision)
        raise QbenchError("no further")

    monkeypatch.setattr("qbench.artifacts.models.locate", locate)
    for target, out in (("compressed-tensors", "out"), ("gguf", "out.gguf"), ("onnx", "out.onnx")):
        assert "no further" in cli("export", "org/model", "pinned.toml::int8", "--to", target, "-o", out).output
    assert asked == ["v1"] * 3
