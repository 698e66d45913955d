"""Schemes in ONNX Runtime, ONNX files as models, and `qbench export --to onnx`."""

import copy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from scipy import special

import qbench
from onnx_graphs import node, normal, run, save
from qbench.execute import local
from suite_files import language_model, tiny_tokenizer, write_suite
from tiny_models import decoded_twin
from workload_files import RESNET, TIMED, entry, pictures, pixels, save_bert, save_pictures, save_rows, save_t5, texts

pytestmark = pytest.mark.slow

ORT = "[scheme.ort]\nruntime = 'onnxruntime'\n"


def cells_of(*sections, **suite):
    results = qbench.run(write_suite(".", *sections, **suite))
    assert results.passed, [cell.reason for cell in results.cells]
    return results.cells


def mean_kl(floats, own):
    return special.rel_entr(special.softmax(floats, 1), special.softmax(own, 1)).sum(1).mean()


def test_a_scheme_gives_the_same_figures_in_both_runtimes(resnet):
    _, here, there = cells_of(TIMED, f"{ORT}weights = 'int8'", models=[RESNET], schemes=["int8", "ort"])
    assert there.value("kl") == pytest.approx(here.value("kl"), rel=0.05)
    assert there.value("coverage") == pytest.approx(here.value("coverage"), abs=0.02)
    assert (there.runtime, there.timed_against) == ("onnxruntime", "onnxruntime's float32")
    assert there.samples.speed[0].baseline.decode
    assert there.protocol["runtime"]["version"] == f"ONNX Runtime {onnxruntime.__version__}"
    assert "runtime_kl" not in there.metrics
    assert there.value("weight_mse") == pytest.approx(here.value("weight_mse"), rel=0.01)  # though norms are folded
    assert "against onnxruntime's own float32" in Path("results/suite/report.md").read_text()


def test_a_convolution_that_the_integer_kernel_cannot_take_is_refused(resnet):
    scheme = f"{ORT}weights = 'int8:symmetric=false'\nactivations = 'int8:static'"
    cell = qbench.run(write_suite(".", scheme, models=[RESNET], schemes=["ort"])).cells[1]
    assert "use symmetric weights" in cell.reason


def test_the_export_is_the_file_that_the_suite_scored(resnet, cli):
    save_pictures([0] * 16, split="train", seed=1)
    _, cell = cells_of(f"{ORT}weights = 'int8'\nactivations = 'int8:static'", models=[RESNET], schemes=["ort"])
    done = cli("export", "resnet", "suite.toml::ort", "--to", "onnx", "-o", "out.onnx")
    assert done.code == 0, done.output
    onnx.checker.check_model("out.onnx", full_check=True)
    own = run("out.onnx", True, "optimized.onnx", pixel_values=pixels().numpy())
    assert mean_kl(resnet(pixels()).logits.detach().numpy(), own) == pytest.approx(cell.value("kl"), rel=0.02)
    assert not {"Conv", "BatchNormalization"} & {one.op_type for one in onnx.load("optimized.onnx").graph.node}
    assert "already exists" in cli("export", "resnet", "int8", "--to", "onnx", "-o", "out.onnx").output


@pytest.mark.parametrize("scheme", ["int8", "int4", "fp8", "int6:group=32"])
@torch.no_grad()
def test_an_exported_encoder_computes_with_torchs_codes_at_any_shape(project, cli, scheme):
    model = save_bert("bert")
    done = cli("export", "bert", scheme, "--to", "onnx", "-o", "out.onnx")
    assert done.code == 0, done.output
    packed, batch = copy.deepcopy(model), tiny_tokenizer("added")(texts(5), padding=True, return_tensors="pt")
    twin = decoded_twin(model, packed, qbench.quantize(packed, scheme))
    own = run("out.onnx", **{name: batch[name].numpy() for name in ("input_ids", "attention_mask")})
    np.testing.assert_allclose(own, twin(**batch).logits, atol=1e-4)


def test_gptqs_codes_reach_onnx(project):
    save_bert("bert")
    save_rows("reviews", text=texts())
    gptq = "weights = 'int8'\nmethod = 'gptq'\n"
    bert = entry("./bert", "text-classification", "'reviews'")
    _, here, there = cells_of(f"[scheme.gptq]\n{gptq}{ORT}{gptq}", models=[bert], schemes=["gptq", "ort"])
    assert there.value("weight_mse") == pytest.approx(here.value("weight_mse"), rel=1e-6)


@torch.no_grad()
def test_a_causal_model_exports_its_logits(project, cli):
    done = cli("export", "tiny", "int8", "--to", "onnx", "-o", "out.onnx")
    assert done.code == 0, done.output
    assert "no KV cache" in done.output
    qbench.quantize(model := language_model(), "int8")
    ids = torch.arange(3, 25).view(2, 11)
    own = run("out.onnx", input_ids=ids.numpy(), attention_mask=np.ones((2, 11), np.int64))
    np.testing.assert_allclose(own, model(ids).logits, atol=1e-3)


def softmax_classifier(**options):
    nodes = [node("Flatten", ["x"], ["a"]), node("MatMul", ["a", "w"], ["b"]), node("Softmax", ["b"], ["y"])]
    return save("net.onnx", nodes, {"w": normal(3 * 8 * 8, 12) / 4}, (4, 3, 8, 8), **options)


def test_an_onnx_file_is_a_model_even_with_a_fixed_batch_a_softmax_and_a_side_file(resnet, measured, cli):
    softmax_classifier(save_as_external_data=True, location="net.data", size_threshold=0)
    net = entry("net.onnx", "image-classification", "{ dataset = 'pictures', limit = 10 }", processor="'small'")
    Path("small").mkdir()
    Path("small/preprocessor_config.json").write_text('{"image_processor_type": "ViTImageProcessor", "size": 8}')
    baseline, cell = cells_of(TIMED, "batch = 4", models=[net], schemes=["int4"])
    assert cli("export", "net.onnx", "int4", "--to", "onnx", "-o", "out.onnx").code == 0
    small = [np.asarray(one.resize((8, 8), 2), np.float32).transpose(2, 0, 1) / 127.5 - 1 for one in pictures()[::4]]
    floats, own = (np.stack([run(file, x=np.stack([x] * 4))[0] for x in small]) for file in ("net.onnx", "out.onnx"))
    assert cell.value("kl") == pytest.approx(special.rel_entr(floats, own).sum(1).mean(), rel=0.1)
    assert (baseline.runtime, cell.runtime, cell.timed_against) == ("onnxruntime", "onnxruntime", "the baseline")
    assert baseline.value("weight_bytes") == 192 * 12 * 4
    assert cell.value("items_per_second") == pytest.approx(4000 / cell.value("latency_ms"))

    measured.clear()
    Path("log.txt").write_text("not the model's")
    cells_of(models=[net], schemes=["int4"])
    assert measured == []
    Path("net.data").write_bytes(normal(192, 12, seed=3).tobytes())
    assert cells_of(models=[net], schemes=["int4"])[1].value("kl") != cell.value("kl")


def test_an_onnx_file_that_ends_in_a_sigmoid_is_multi_label(resnet, cli):
    nodes = [node("Flatten", ["x"], ["a"]), node("MatMul", ["a", "w"], ["b"]), node("Sigmoid", ["b"], ["y"])]
    save("net.onnx", nodes, {"w": normal(3 * 32 * 32, 12) / 64}, (40, 3, 32, 32))
    net = entry("net.onnx", "image-classification", "'pictures'", processor="'resnet'")
    _, cell = cells_of(models=[net], schemes=["int4"])
    assert cli("export", "net.onnx", "int4", "--to", "onnx", "-o", "out.onnx").code == 0
    floats, own = (run(file, x=pixels().numpy()).astype(float) for file in ("net.onnx", "out.onnx"))
    kl = special.rel_entr(floats, own) + special.rel_entr(1 - floats, 1 - own)
    assert cell.value("kl") == pytest.approx(kl.sum(1).mean(), rel=0.05)


def test_a_run_on_a_gpu_takes_onnx_cells_to_the_cpu(resnet, monkeypatch):
    softmax_classifier()
    gpu = {"device": "cuda", "device_name": "a GPU", "devices": 1}
    describe = local.describe_here
    monkeypatch.setattr(local, "describe_here", lambda *arguments: describe(*arguments) | gpu)
    monkeypatch.setattr(local.LocalExecutor, "_devices", ["cuda"])
    _, cell = cells_of(TIMED, "batch = 4", models=[entry("net.onnx", "image-classification", "'pictures'")])
    assert all(cell.value(name) for name in ("kl", "items_per_second", "peak_memory_bytes"))


def test_plan_knows_other_workloads(resnet, cli):
    softmax_classifier()
    assert "classifier.1.weight" in cli("plan", "resnet", "int8").output
    assert "coverage 100" in cli("plan", "net.onnx", "int8").output


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["resnet", "q4_k_m"], "ONNX cannot hold it"),
        (["resnet", "mxfp4"], "no DequantizeLinear for mxfp4"),
        (["resnet", "int8-w8a8"], '"int8:static"'),
        (["resnet", "int4", "--method", "gptq"], "calibrates on the model's `data`"),
        (["resnet", "int8", "--workload", "embedings"], 'Did you mean "embeddings"'),
        (["tiny", "int4", "--method", "gptq"], "without calibration"),
        (["t5", "int8"], "several graphs"),
    ],
)
def test_an_export_that_cannot_be_made_is_refused(resnet, cli, arguments, words):
    save_t5()
    done = cli("export", *arguments, "--to", "onnx", "-o", "out.onnx")
    assert (done.code, words in done.output) == (4, True), done.output
    assert not list(Path().glob("*out.onnx*"))


def test_an_export_is_scored_as_a_file_like_the_scheme_that_made_it(resnet, cli):
    save_pictures([0] * 16, split="train", seed=1)
    made = f"{ORT}weights = 'int5:group=32'\nmethod = 'gptq'\n"
    write_suite(".", made, models=[RESNET], schemes=["ort"])
    assert cli("export", "resnet", "suite.toml::ort", "--to", "onnx", "-o", "out.onnx").code == 0
    assert "BatchNormalization" not in {one.op_type for one in onnx.load("out.onnx").graph.node}
    file = "[scheme.file]\nfile = 'out.onnx'\nruntime = 'onnxruntime'\n"
    in_torch = "[scheme.torch]\nweights = 'int5:group=32'\nmethod = 'gptq'\n"
    _, here, there, loaded = cells_of(in_torch, made, file, models=[RESNET], schemes=["torch", "ort", "file"])
    assert there.value("kl") == pytest.approx(here.value("kl"), rel=0.05)
    assert loaded.value("file_bytes") == Path("out.onnx").stat().st_size
    for metric in ("kl", "file_bytes", "weight_bytes", "bits_per_weight", "coverage", "weight_mse"):
        assert loaded.value(metric) == pytest.approx(there.value(metric), rel=1e-4)
    assert "5-bit integers" in {row.format for row in loaded.plan}

    save_bert("bert")
    assert cli("export", "bert", "int8", "--to", "onnx", "-o", "out.onnx", "--overwrite").code == 0
    assert "did not export it from this model" in qbench.run("suite.toml").cells[3].reason
    write_suite(".", "[scheme.file]\nfile = 'out.onnx'\n", models=[RESNET], schemes=["file"])
    assert 'Add runtime = "onnxruntime"' in cli("run", "suite.toml").output
