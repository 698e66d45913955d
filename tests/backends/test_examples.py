"""examples/plug_ins, installed with pip: a backend, a workload and a measurement, each one file and one entry point."""

import csv
import shutil
import sys
from pathlib import Path

import pytest
import torch
import transformers

import qbench
from installed_plugin import install_example
from qbench.backends import Logits, Timing
from qbench.data.python_docs import evaluation_text
from qbench.testing import backend_conformance
from qbench.workers.client import ForkServer
from runtime_suites import scheme_table
from suite_files import CLOZE, FIDELITY, SPEED, language_model, tiny_tokenizer, write_suite
from workload_files import entry, pictures, save_pictures, seeded

BFLOAT16 = scheme_table("narrow", weights="int8", runtime="bfloat16")
CONFIDENCE = 'measurements = ["Confidence"]'


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    return install_example("plug_ins", tmp_path_factory.mktemp("examples"))


@pytest.fixture(autouse=True)
def examples(installed, tmp_path, monkeypatch):
    """On the path of this process and of its workers."""
    site, fork = shutil.copytree(installed, tmp_path / "site"), ForkServer.fork

    def fork_with_site(server):
        worker = fork(server)
        worker.request("builtins:exec", f"import sys; sys.path.insert(0, {str(site)!r})")
        return worker

    monkeypatch.syspath_prepend(site)
    monkeypatch.setattr(ForkServer, "fork", fork_with_site)
    yield site
    for name in ("confidence", "image_embeddings"):
        sys.modules.pop(name, None)


test_the_backend_conforms = backend_conformance("bfloat16")


def log_probabilities(model):
    ids = torch.tensor(tiny_tokenizer()(evaluation_text()[:9000]).input_ids[:512]).view(8, 1, 64)
    with torch.no_grad():
        return torch.cat([model(input_ids=row).logits[0, :-1] for row in ids]).double().log_softmax(1)


@pytest.mark.slow
def test_the_backend_is_scored_and_says_why_it_is_not_timed(project):
    results = qbench.run(write_suite(project, BFLOAT16, FIDELITY, CLOZE, SPEED, schemes=["int8", "narrow"]))
    _, wide, narrow = results.cells
    model = language_model()
    qbench.quantize(model, "int8")
    qbench.save(model, "saved")
    log_p, log_q = log_probabilities(language_model()), log_probabilities(qbench.load("saved", dtype="bfloat16"))
    assert results.passed
    assert narrow.value("kl") == pytest.approx(float((log_p.exp() * (log_p - log_q)).sum(1).mean()), rel=0.02)
    assert narrow.value("kl") > wide.value("kl")
    assert narrow.value("builtin_cloze.perplexity") == pytest.approx(wide.value("builtin_cloze.perplexity"), rel=0.1)
    assert (narrow.runtime, narrow.kernels, narrow.plan) == ("bfloat16", {"int8": "bfloat16"}, wide.plan)
    assert narrow.value("file_bytes") > narrow.value("weight_bytes")
    assert narrow.metrics["decode_tps"].reason == "it needs Timing, which bfloat16 does not offer for this model"
    assert "against" not in narrow.protocol["speed"]


@pytest.mark.parametrize(
    ("sections", "model", "expected"),
    [
        ([SPEED, '[[gates]]\nmetric = "decode_tps"\nmin = 1'], "./tiny", "bfloat16 cannot measure decode_tps"),
        ([], entry("./tiny", "embeddings"), 'scheme.narrow: "tiny" cannot run it: it is for causal language models'),
        ([], '{ path = "./tiny", weights = "random" }', "the model has random weights"),
    ],
)
def test_what_the_backend_cannot_serve_is_refused_before_any_work(project, cli, monkeypatch, sections, model, expected):
    monkeypatch.delattr(ForkServer, "fork")
    result = cli("run", write_suite(project, BFLOAT16, *sections, models=[model], schemes=["narrow"]))
    assert (result.code, expected in " ".join(result.output.split())) == (4, True), result.output


@pytest.mark.slow
def test_a_backend_with_no_float_model_has_rates_and_no_speed_up(project, cli, examples):
    with (examples / "bfloat16_backend.py").open("a") as source:
        source.write("from qbench.backends import Round\nBfloat16Model.time_round = lambda *_: Round(1, 1, 1)\n")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("bfloat16_backend.Bfloat16Backend.capabilities", {Logits, Timing})
        cell = qbench.run(write_suite(project, BFLOAT16, SPEED, schemes=["narrow"])).cells[1]
        gated = write_suite(
            project, BFLOAT16, SPEED, '[[gates]]\nmetric = "decode_speedup"\nmin = 1', schemes=["narrow"]
        )
        assert cli("run", gated, "--out", "gated").code == 4
    assert cell.value("decode_tps") == pytest.approx(3)
    assert "bfloat16 has no float model" in cell.metrics["decode_speedup"].reason
    assert "bfloat16's" not in Path("results/suite/report.md").read_text()


@pytest.mark.slow
def test_the_measurement_is_paired_gated_reported_and_keyed_apart(project, cli, examples, measured, monkeypatch):
    gate = '[[gates]]\nmetric = "confidence.entropy.delta"\nmax = 0.5'
    suite = write_suite(project, CONFIDENCE, FIDELITY, gate)
    baseline, cell = qbench.run(suite).cells
    log_p = log_probabilities(language_model())
    assert baseline.value("confidence.entropy") == pytest.approx(float(-(log_p.exp() * log_p).sum(1).mean()), rel=1e-5)
    delta = cell.metrics["confidence.entropy.delta"]
    assert delta.value == pytest.approx(cell.value("confidence.entropy") - baseline.value("confidence.entropy"))
    assert (delta.low < delta.value < delta.high, [one.status for one in cell.gates]) == (True, ["passed"])

    measured.clear()
    with (examples / "confidence.py").open("a") as source:
        source.write("# edited\n")
    qbench.run(suite)
    assert measured == [("tiny::baseline", "confidence"), ("tiny::int8", "confidence")]

    shutil.rmtree(examples)
    assert cli("report", "results/suite").code == 0
    assert cli("leaderboard", "results/suite", "--out", "board").code == 0
    assert 'measurements = [\\"confidence\\"]' in Path("board/leaderboard.json").read_text()
    assert "entropy" in Path("results/suite/report.html").read_text()
    assert "confidence.entropy" in next(csv.reader(Path("results/suite/results.csv").read_text().splitlines()))


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ('measurements = "confidense"', 'measurements[0]: unknown measurement "confidense". Did you mean "confidence"'),
        ('measurements = ["speed"]', '"speed" is built in'),
        ('measurements = ["confidence", "CONFIDENCE"]', 'measurements[1]: "confidence" is listed twice'),
    ],
)
def test_a_mistaken_measurement_stops_the_run(project, cli, line, expected):
    result = cli("run", write_suite(project, line))
    assert (result.code, expected in " ".join(result.output.split())) == (4, True), result.output


def test_a_measurement_without_its_text_is_null_with_a_reason(project):
    Path("m.fake").write_text("{}")
    cell = qbench.run(write_suite(project, CONFIDENCE, models=["m.fake"])).cells[1]
    assert cell.metrics["confidence.entropy"].reason == "it needs a [fidelity] section"


@pytest.mark.slow
def test_the_workload_scores_an_image_encoder(project):
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = seeded(transformers.ViTModel, transformers.ViTConfig(image_size=32, patch_size=16, **sizes))
    model.save_pretrained("vit")
    (processor := transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})).save_pretrained("vit")
    save_pictures([0] * 6)
    table, vit = scheme_table("coarse", weights="int4:group=32"), entry("./vit", "image-embeddings", "'pictures'")
    cell = qbench.run(write_suite(project, table, SPEED, models=[vit], schemes=["coarse"])).cells[1]
    pixels = processor(pictures(6), return_tensors="pt")["pixel_values"]
    floats = model(pixels).last_hidden_state[:, 0].detach()
    qbench.quantize(model, {"weights": "int4:group=32"})
    cosine = torch.cosine_similarity(model(pixels).last_hidden_state[:, 0].detach(), floats).mean()
    assert 1 - cell.value("pictures.cosine") == pytest.approx(1 - float(cosine), rel=0.01)
    assert cell.value("items_per_second") > 0
