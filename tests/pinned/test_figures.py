"""Each way of measuring a model still gives the figures, names and messages in figures.json.

These tests use the public surface alone, so they hold across any change behind it.
"""

import json
import re
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
import transformers as hf

import pinned_files as files
import qbench
from runtime_suites import require_llama_cpp_python, scheme_table
from suite_files import SPEED, stored_cells, write_suite
from task_kinds import tasks_section, write_tasks
from workload_files import entry

FIDELITY = "[fidelity]\ntext = 'scored.txt'\ntokens = 400\ncontext = 64\n"
CALIBRATION = "[calibration]\ntext = 'calibration.txt'\ntokens = 512\ncontext = 64\n"
GATE = "[[gates]]\nschemes = 'int*'\nmetric = 'kl'\nmax = 0.005\n"
TIMED = re.compile(r"_tps|_ms\b|_speedup|_seconds|_per_second|_bandwidth|_memory_bytes")
# A rounding that flips on another processor moves these cells: calibration chooses codes, or activations are rounded.
ROUNDING = 0.05

NETWORK = """
import numpy as np
import torch
from torch import nn

def build():
    layers = nn.Conv2d(3, 32, 3, stride=2), nn.ReLU(), nn.Flatten(), nn.Linear(288, 64), nn.ReLU(), nn.Linear(64, 8)
    net = nn.Sequential(*layers)
    net.load_state_dict(torch.load("network.pt"))
    return net, lambda image: np.asarray(image, np.float32).transpose(2, 0, 1) / 128 - 1
"""
GRAPH = """
<ir_version: 9, opset_import: ["": 17]>
network (float[batch, 3, 8, 8] images) => (float[batch, 8] logits) {
    patches = Conv<strides = [2, 2]>(images, w0, b0)
    positive = Relu(patches)
    flat = Flatten(positive)
    product = Gemm<transB = 1>(flat, w3, b3)
    hidden = Relu(product)
    logits = Gemm<transB = 1>(hidden, w5, b5)
}
"""


def portable(value):
    """Without the instruction sets and library versions that its texts name."""
    text = re.sub(r"\b(fused|w8a8 fused) (avx512|avx2|baseline)\b", r"\1 ISA", json.dumps(value))
    return json.loads(re.sub(r"\b\d+\.\d+\.\d+[\w+]*", "VERSION", text))


def pinned(cell):
    """What must not change in a stored cell. Of a timing or a memory figure, that is only which parts it has."""
    found = {key: cell.get(key) for key in ("status", "reason", "failure", "notices", "kernels", "dtype", "rules")}
    found["gates"] = [gate["status"] for gate in cell["gates"]]
    found["formats"] = " ".join(row["format"] or "-" for row in cell["plan"])
    found["protocol"] = {
        section: {key: value for key, value in settings.items() if not re.search("fingerprint|threads", key)}
        for section, settings in cell["protocol"].items()
        if section in ("fidelity", "speed", "calibration") and settings
    }
    for name, metric in sorted(cell["metrics"].items()):
        parts = [metric.get(part) for part in ("value", "low", "high")]
        if TIMED.search(name):
            parts = [None if part is None else "varies" for part in parts]
        found[name] = [*parts, metric["reason"]] if metric.get("reason") else parts
    return portable(found)


def run(*sections, **suite):
    qbench.run(write_suite(".", *sections, **suite), device="cpu")
    return {name: pinned(cell) for name, cell in stored_cells().items()}


@pytest.fixture
def llama(project):
    files.save(files.llama(), "llama")
    files.write_texts()
    write_tasks(project / "tasks", project / "quiz")


def write_gguf(cli):
    assert cli("gguf", "convert", "llama", "-o", "f32.gguf", "--outtype", "f32").code == 0
    assert cli("gguf", "quantize", "f32.gguf", "q4.gguf", "q4_k_m").code == 0


@pytest.mark.slow
def test_causal_lm_in_torch(llama, assert_pinned):
    tasks, speed = tasks_section("pick", "guess", "roll", "write"), SPEED + "batch = [1, 2]"
    assert_pinned(run(FIDELITY, tasks, speed, GATE, models=["./llama"], schemes=["int4"]))


@pytest.mark.slow
def test_calibrated_schemes_files_and_torchao(llama, cli, assert_pinned):
    write_gguf(cli)
    schemes = {
        "gptq": {"weights": "int4", "method": "gptq"},
        "imatrix": {"mix": "q4_k_m", "method": "imatrix"},
        "static": {"weights": "int8", "activations": "int8:static"},
        "file": {"file": "q4.gguf"},
        "torchao": {"torchao": "Int8WeightOnlyConfig"},
    }
    tables = [scheme_table(name, **keys) for name, keys in schemes.items()]
    found = run(*tables, FIDELITY, CALIBRATION, models=["./llama"], schemes=schemes)
    assert_pinned(found, {"gptq|imatrix|static": ROUNDING})


@pytest.mark.slow
def test_llama_cpp(llama, cli, assert_pinned):
    require_llama_cpp_python()
    write_gguf(cli)
    tables = (
        scheme_table("file", file="q4.gguf", runtime="llama.cpp"),
        scheme_table("mix", mix="q4_0", runtime="llama.cpp"),
    )
    fidelity = FIDELITY + "protocol = 'llama-perplexity'"
    found = run(*tables, fidelity, tasks_section("guess"), SPEED, models=["./llama"], schemes=["file", "mix"])
    # llama.cpp is compiled for this processor, and these two are small differences between its figures and torch's.
    assert_pinned(found, {"file|mix": ROUNDING, "runtime_kl|delta": 0.4})


def test_random_weights(project, assert_pinned):
    """Only its size is the same everywhere. The rest says which figures are missing, and why."""
    files.llama().config.save_pretrained("llama")
    found = run("[fidelity]\ncontext = 64", SPEED, GATE, models=["{ path = './llama', weights = 'random' }"])
    assert_pinned(found, {"weight_mse|weight_sqnr_db": ROUNDING})


@pytest.mark.slow
def test_seq2seq(llama, assert_pinned):
    files.save(files.t5(), "t5")
    assert_pinned(run(tasks_section("pick", "guess"), SPEED, models=[entry("./t5", "seq2seq")], schemes=["int4"]))


@pytest.mark.slow
def test_classifier_in_torch_and_onnx_runtime(project, assert_pinned):
    files.save(files.bert(hf.BertForSequenceClassification, num_labels=3), "bert")
    files.write_reviews()
    tables = (
        scheme_table("ort", weights="int8", runtime="onnxruntime"),
        scheme_table("gptq", weights="int4", method="gptq"),
    )
    model = entry("./bert", "text-classification", "'reviews'")
    found = run(*tables, SPEED, models=[model], schemes=["int4", "gptq", "ort"])
    assert_pinned(found, {"gptq|ort": ROUNDING})


def test_embedder(project, assert_pinned):
    files.save(files.bert(hf.BertModel), "bert")
    files.write_reviews()
    assert_pinned(run(models=[entry("./bert", "embeddings", "'reviews'")], schemes=["int3"]))


@pytest.mark.slow
def test_function_and_onnx_file(project, assert_pinned):
    """The same network twice. The file has no processor, so its images are prepared as for ImageNet."""
    rng, weights = np.random.RandomState(0), {}
    for layer, shape in {"0": (32, 3, 3, 3), "3": (64, 288), "5": (8, 64)}.items():
        weights[f"{layer}.weight"] = np.float32(rng.standard_normal(shape) * 2 / np.prod(shape[1:]) ** 0.5)
        weights[f"{layer}.bias"] = np.float32(0.1 * rng.standard_normal(shape[0]))
    Path("network.py").write_text(NETWORK)
    torch.save({name: torch.from_numpy(values) for name, values in weights.items()}, "network.pt")
    graph = onnx.parser.parse_model(GRAPH)
    graph.graph.initializer.extend(
        onnx.numpy_helper.from_array(values, f"{name[2]}{name[0]}") for name, values in weights.items()
    )
    onnx.save(graph, "graph.onnx")
    files.write_pictures(classes=8)
    models = [entry(path, "image-classification", "'pictures'") for path in ("network:build", "graph.onnx")]
    assert_pinned(run(SPEED, models=models, schemes=["int4"]))


def test_pytest_fixture(llama, request, monkeypatch, assert_pinned):
    model, tokenizer, rounded = files.llama(), files.tokenizer(), files.llama()
    for parameter in rounded.parameters():
        parameter.data = (parameter.data * 64).round() / 64
    common = {"gates": [{"metric": "kl", "max": 1}], **tomllib.loads(FIDELITY)}
    gptq = {"weights": "int4", "method": "gptq"}
    with monkeypatch.context() as patch:
        patch.setattr(request.node, "path", Path("test_own.py").absolute())  # paths are relative to the test's file
        patch.delattr(request.config, "workerinput", raising=False)  # under pytest-xdist, speed is refused
        patch.setattr(request.config.pluginmanager.get_plugin("pytest-benchmark"), "disabled", True)  # no table
        check = request.getfixturevalue("qbench").check
        cells = {
            "int4": check(model, tokenizer, "int4", **common, **tomllib.loads(tasks_section("pick") + SPEED)),
            "gptq": check(model, tokenizer, gptq, **common, **tomllib.loads(CALIBRATION)),
            "rounded": check(model, tokenizer, rounded, **common),
        }
    assert_pinned({name: pinned(cell.model_dump(mode="json")) for name, cell in cells.items()}, {"gptq": ROUNDING})


def test_explain(llama, cli, assert_pinned):
    write_suite(".", FIDELITY, tasks_section("pick"), models=["./llama"], schemes=["int3"])
    done = cli("explain", "llama", "suite.toml::int3", "--ablate", "--device", "cpu", "-o", "out")
    assert done.code == 0, done.output
    found = json.loads(Path("out/explain.json").read_text())
    del found["estimate_seconds"], found["ablation"]["seconds"]
    assert_pinned({"explain": found | {"tokens": found["tokens"][:4], "items": found["items"][:4]}}, {"shift": 1e-3})


@pytest.mark.slow
def test_search(llama, cli, assert_pinned):
    texts = "--text", "calibration.txt", "--held-out", "scored.txt", "--tokens", 256, "--held-out-tokens", 256, "-c", 64
    done = cli("search", "llama", "--bits", 5, "--formats", "int3,int4,int6", *texts, "--no-compare", "-o", "r.toml")
    assert done.code == 0, done.output
    found = json.loads(Path("r.json").read_text())
    assert_pinned({"search": found | {"front": found["front"][:1] + found["front"][-1:]}})
