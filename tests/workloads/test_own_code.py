"""Models that a user's function builds, workloads that a package adds, and suites that are refused."""

import os
import sys
from pathlib import Path

import pytest
import torch
import transformers as hf

import qbench
from qbench.artifacts import functions
from qbench.workers.client import ForkServer
from suite_files import FIDELITY, write_suite
from workload_files import RESNET, TIMED, entry, save_bert, save_pictures, save_rows, texts

pytestmark = pytest.mark.slow

NETWORK = """
import numpy as np
import torch
from torch import nn

class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = nn.Linear(192, 64), nn.Linear(64, 12)

    def forward(self, images):
        hidden = self.hidden(images.flatten(1)).relu()
        return self.out(hidden)

def build():
    net = Net()
    net.out.bias.data = torch.load("bias.pt")
    return net, lambda image: np.asarray(image.resize((8, 8)), np.float32) / 255
"""
OWN = entry("network:build", "image-classification", "'pictures'")

PLUG_IN = """
import numpy as np

class Regression:
    model_class = "AutoModelForSequenceClassification"
    output, unit, column, scores = "value", "texts", "text", ["close"]

    def __init__(self, within=0.1):
        self.within = within

    def inputs(self, item, processor):
        return processor.tokens(item)

    def made_up(self, processor, tokens, rng):
        return processor.random_tokens(tokens, rng)

    def vectors(self, output, feed):
        return output

    def score(self, vectors, baseline, labels):
        return {"close": np.abs(vectors - baseline)[:, 0] <= self.within}
"""


@pytest.fixture
def network(project):
    Path("network.py").write_text(NETWORK)
    torch.save(100 * torch.eye(12)[3], "bias.pt")
    save_pictures([3] * 6 + [4] * 2)


def test_a_function_is_measured_again_when_what_it_reads_changes(network, measured):
    suite = write_suite(
        ".", TIMED, "[scheme.ort]\nweights = 'int8'\nruntime = 'onnxruntime'", models=[OWN], schemes=["int8", "ort"]
    )
    results = qbench.run(suite)
    assert [cell.value("pictures.acc") for cell in results.cells] == [0.75] * 3, [cell.reason for cell in results.cells]
    assert results.cells[1].value("coverage") > 0.99
    measured.clear()
    assert qbench.run(suite).passed
    assert measured == []
    torch.save(100 * torch.eye(12)[4], "bias.pt")
    assert qbench.run(suite, keyword="int8").cells[1].value("pictures.acc") == 0.25


def test_a_function_is_measured_again_when_the_processor_beside_it_changes(network):
    Path("network.py").write_text(NETWORK.replace("return net, lambda", "return net  #"))
    torch.save(torch.zeros(12), "bias.pt")
    found = set()
    for mean in (0.5, 5.0):
        hf.ViTImageProcessorPil(size={"height": 8, "width": 8}, image_mean=mean).save_pretrained(".")
        found.add(qbench.run(write_suite(".", models=[OWN], schemes=["int4"])).cells[1].value("kl"))
    assert len(found - {None}) == 2


def test_a_named_processor_replaces_the_functions_own(network):
    Path("network.py").write_text(NETWORK.replace("(8, 8)", "(9, 9)"))
    hf.ViTImageProcessorPil(size={"height": 8, "width": 8}).save_pretrained("eight")
    model = entry("network:build", "image-classification", "'pictures'", processor="'eight'")
    assert qbench.run(write_suite(".", models=[model], schemes=["baseline"])).cells[0].value("pictures.acc") == 0.75


def test_a_trace_that_froze_a_branch_is_refused(network, cli):
    Path("network.py").write_text(NETWORK.replace("return self.out(hidden)", "return self.out(hidden) * len(images)"))
    done = cli("export", "network:build", "int8", "--to", "onnx", "--workload", "image-classification", "-o", "n.onnx")
    assert "computes something else" in done.output
    assert not Path("n.onnx").exists()


def test_a_model_that_returns_nan_fails_its_cell(network):
    torch.save(torch.full((12,), torch.nan), "bias.pt")
    baseline = qbench.run(write_suite(".", models=[OWN], schemes=["baseline"])).cells[0]
    assert (baseline.status, baseline.value("pictures.acc")) == ("failed", None)


def test_an_installed_workload_runs_in_a_suite(project, tmp_path, monkeypatch):
    (info := tmp_path / "site/regression-1.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: regression\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[qbench.workloads]\nregression = regression:Regression\n")
    (info.parent / "regression.py").write_text(PLUG_IN)
    monkeypatch.syspath_prepend(info.parent)
    monkeypatch.setenv("PYTHONPATH", str(info.parent), prepend=os.pathsep)
    monkeypatch.setattr("qbench.execute.engine.ForkServer", ForkServer)  # The shared one was started without it.
    save_bert("bert", num_labels=1)
    save_rows("notes", text=texts())
    suite = write_suite(".", models=[entry("./bert", "Regression:within=0.05", "'notes'")], schemes=["int8", "int2"])
    _, fine, coarse = qbench.run(suite).cells
    assert fine.value("notes.close") > 0.5 > coarse.value("notes.close")


def with_data(table):
    return entry("./resnet", "image-classification", f"{{ dataset = 'pictures', {table} }}")


@pytest.mark.parametrize(
    ("model", "section", "words"),
    [
        ("./resnet", "", "needs a `workload`"),
        ("network:build", "", "a function needs a workload"),
        ("{ path = './tiny', data = 'pictures' }", "", "`data` needs a workload"),
        (entry("./resnet", "image-clasification"), "", 'Did you mean "image-classification"'),
        (entry("./resnet", "text-classification"), "", "Check `workload`"),
        (entry("./resnet", "embeddings:pooling=max"), "", "pooling"),
        (entry("os:getcwd", "embeddings"), "", "--trust-remote-code"),
        (entry("network:absent", "embeddings"), "", 'has no "absent"'),
        (entry("absent.onnx", "embeddings"), "", "no such file"),
        (with_data("column = 'images'"), "", 'Did you mean "image"'),
        (with_data("colum = 'image'"), "", 'Did you mean "column"'),
        (with_data("column = 'label'"), "", "no image"),
        (with_data("split = 'validation'"), "", "validation"),
        (RESNET, "[[gates]]\nmetric = 'perplexity'\nmax = 1", 'does not measure "perplexity" for "resnet"'),
        (RESNET, "[scheme.int8]\nweights = 'int8'\nkv_cache = 'int8'\nruntime = 'onnxruntime'", "kv_cache: in ONNX"),
        (RESNET, "[scheme.int8]\nmix = 'q8_0'\nruntime = 'llama.cpp'", "for causal language models"),
        ("./tiny", "[scheme.int8]\nweights = 'int8'\nruntime = 'onnxruntime'", "without a KV cache"),
    ],
)
def test_a_suite_that_cannot_run_is_refused_before_any_measurement(resnet, measured, model, section, words):
    Path("network.py").write_text(NETWORK)
    with pytest.raises(qbench.QbenchError) as refusal:
        qbench.run(write_suite(".", section, models=[model]))
    assert words in str(refusal.value)
    assert measured == []


@pytest.mark.parametrize(
    ("model", "labels", "words"),
    [
        (RESNET, [0, 12], "row 2: a label is 12, and the model has 12 classes"),
        (RESNET, [-1, 0], "no class"),
        (OWN, [0, 99], "row 2: a label is 99"),
    ],
)
def test_labels_that_are_not_the_models_are_refused_before_any_measurement(
    resnet, network, measured, model, labels, words
):
    save_pictures(labels)
    with pytest.raises(qbench.QbenchError, match=words):
        qbench.run(write_suite(".", models=[model]))
    assert measured == []


def test_a_section_that_no_model_uses_is_noted(resnet, cli):
    assert "[fidelity] is not used" in cli("run", write_suite(".", FIDELITY, models=[RESNET])).output


@pytest.mark.parametrize(
    ("link", "target", "module"),
    [("far.py", "code/net.py", "far"), ("away", "code", "away.net"), ("near/net.py", "code/net.py", "near.net")],
)
def test_a_module_outside_the_folder_is_refused_before_it_runs(tmp_path, monkeypatch, link, target, module):
    monkeypatch.setattr("sys.path", list(sys.path))
    monkeypatch.setattr("sys.dont_write_bytecode", True)
    for folder in ("code", "suite/near"):
        (tmp_path / folder).mkdir(parents=True)
    for name in ("code/__init__.py", "code/net.py", "suite/near/__init__.py"):
        (tmp_path / name).write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    (tmp_path / "suite" / link).symlink_to(tmp_path / target)
    with pytest.raises(qbench.QbenchError, match="--trust-remote-code"):
        functions.call(f"{module}:build", tmp_path / "suite", trust_remote_code=False)
    assert not (tmp_path / "ran").exists()
