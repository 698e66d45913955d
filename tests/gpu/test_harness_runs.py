"""Whole runs on a GPU, through the fork server. Without one, all that can runs on the CPU."""

import pytest
import torch

from gpu_device import ON_GPU, needs_gpu

pytest.importorskip("pydantic")
pytest.importorskip("transformers")

from qbench.execute.engine import Options, Run
from qbench.execute.listener import Listener
from qbench.workers.client import ForkServer
from suite_files import FIDELITY, language_model, save_checkpoint, write_suite

SIZES = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}


def random_model(name, **sizes):
    keys = {"num_hidden_layers": 2, "vocab_size": 256, **SIZES, **sizes}
    config = ", ".join(f"{key} = {value}" for key, value in keys.items())
    return (
        f'{{ name = "{name}", weights = "random", dtype = "bfloat16", config = {{ model_type = "llama", {config} }} }}'
    )


class Printer(Listener):
    def finished(self, cell, *, cached, detail):
        print(cell.id, cell.status, cell.reason, cell.kernels, cell.notices, cell.protocol, detail, sep="\n  ")
        print("  ", {name: metric.value for name, metric in cell.metrics.items()}, cell.samples.memory)


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.setenv("QBENCH_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")

    def run(*sections, **suite):
        options = Options(device="cuda:0" if ON_GPU else "cpu", out=tmp_path / "results")
        with Run(write_suite(tmp_path, *sections, **suite), options, Printer()) as session:
            results = session.execute()
        print(results.environment)
        return results

    return run


@needs_gpu
def test_the_fork_server_imports_transformers_and_leaves_cuda_unstarted():
    with ForkServer() as server:
        worker = server.fork()
        assert not worker.request("qbench.system.driver:cuda_has_started")
        assert worker.request("builtins:eval", "'transformers.modeling_utils' in __import__('sys').modules", {})
        assert worker.request("qbench.system.devices:gpu_names")[0] == torch.cuda.get_device_name(0)
        assert worker.request("qbench.system.driver:cuda_has_started")


def test_a_random_model_is_timed_in_a_graph_and_its_memory_is_the_packed_models(run):
    results = run("[speed]\nprompt = 8\ngenerate = 4\nrounds = 2", models=[random_model("shape")])
    baseline, cell = results.cells
    assert results.passed
    assert 38 < cell.value("weight_sqnr_db") < 48
    assert cell.value("peak_memory_bytes") > 0
    if not ON_GPU:
        return
    assert results.environment["device_name"] == torch.cuda.get_device_name(0)
    assert results.environment["driver"][0].isdigit()
    assert results.environment["kernels"].startswith("triton ")
    for one in (baseline, cell):
        assert (one.protocol["speed"]["loop"], one.protocol["speed"]["clock"]) == ("fused-cuda-graph", "CUDA events")
        # Beside the weights there is little but cuBLAS's workspace. Tuning a kernel takes far more.
        assert 0 < one.value("peak_memory_bytes") - one.value("weight_bytes") < 48 << 20
        assert one.value("peak_reserved_bytes") >= one.value("peak_memory_bytes")
    assert cell.value("peak_memory_bytes") < baseline.value("peak_memory_bytes")
    assert cell.value("quantize_seconds") < 0.5
    assert cell.kernels == {"int8": "cuda"} or torch.cuda.get_device_capability()[0] != 9


def test_a_model_that_does_not_fit_fails_alone(run):
    huge = random_model("huge", vocab_size=1 << 31)
    results = run(models=[huge, random_model("small")], schemes=["baseline"])
    assert [cell.status for cell in results.cells] == ["error", "passed"]
    assert results.cells[0].reason.startswith("out of GPU memory: 1024.00 GiB more were" if ON_GPU else "out of memory")


def test_a_checkpoint_is_scored_against_its_baseline(run, tmp_path):
    save_checkpoint(tmp_path / "tiny", language_model(**SIZES).bfloat16())
    results = run(FIDELITY, '[scheme.int8]\nweights = "int8"\nhead = "int8"')
    baseline, cell = results.cells
    assert results.passed
    assert (baseline.value("kl"), baseline.dtype == "bfloat16" or not ON_GPU) == (0, True)
    assert 0 < cell.value("kl") < 0.02


def test_a_scheme_calibrates_on_the_device(run):
    scheme = '[scheme.steered]\nweights = "q4_k"\nmethod = "imatrix"\n[calibration]\ntokens = 128\ncontext = 64'
    results = run(scheme, models=[random_model("shape")], schemes=["steered"])
    assert results.passed
    assert 18 < results.cells[1].value("weight_sqnr_db") < 26


def test_a_cell_in_onnx_runtime_goes_to_the_cpu_by_itself(run, tmp_path):
    pytest.importorskip("onnxruntime")
    from workload_files import TIMED, entry, save_resnet

    save_resnet(tmp_path / "resnet")
    scheme = "[scheme.ort]\nruntime = 'onnxruntime'\nweights = 'int8'"
    results = run(TIMED, scheme, models=[entry("./resnet", "image-classification")], schemes=["int8", "ort"])
    assert results.passed
    assert [cell.value("items_per_second") > 0 for cell in results.cells] == [True] * 3
