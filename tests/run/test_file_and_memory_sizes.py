"""`file_bytes` and `model_memory_bytes`."""

from pathlib import Path

import pytest

import qbench
from qbench.stats.metrics import memory_metrics, speed_metrics
from qbench.store.samples import MemorySamples, SpeedSamples, Timings
from qbench_quantizers.gguf.conversion.convert import convert
from runtime_suites import scheme_table
from suite_files import SPEED, language_model, write_suite
from workload_files import entry, save_bert


def size(pattern):
    return sum(file.stat().st_size for file in Path().glob(pattern))


@pytest.mark.slow
def test_files_are_weighed_on_disk_gated_and_shown(project, cli):
    convert(project / "tiny", project / "half.gguf", "f16")
    qbench.quantize(model := language_model(), "int8")
    qbench.save(model, "saved")
    schemes = scheme_table("half", file="half.gguf") + scheme_table("saved", checkpoint="./saved")
    limit = size("half.gguf")  # the saved model's float32 head makes it the larger
    gate = f'[[gates]]\nschemes = ["half", "saved"]\nmetric = "file_bytes"\nmax = {limit}\n'
    results = qbench.run(write_suite(project, schemes, gate, schemes=["int8", "half", "saved"]))
    assert {cell.scheme: (cell.value("file_bytes"), cell.status) for cell in results.cells} == {
        "baseline": (size("tiny/*.safetensors"), "passed"),
        "int8": (None, "passed"),
        "half": (size("half.gguf"), "passed"),
        "saved": (size("saved/*.safetensors"), "failed"),
    }
    assert cli("leaderboard", "results/suite", "--out", "site").code == 0
    for page in ("results/suite/report.md", "site/leaderboard.md"):
        assert " file |" in Path(page).read_text()
        assert f"{size('half.gguf') / 1000:.1f} kB" in Path(page).read_text()


@pytest.mark.slow
def test_an_onnx_export_is_weighed_and_a_cast_baseline_has_no_file(project):
    save_bert("bert")
    models = [entry("./bert", "text-classification"), '{ path = "./tiny", dtype = "bfloat16" }']
    table = scheme_table("ort", weights="int8", runtime="onnxruntime", models="bert")
    results = qbench.run(write_suite(project, table, models=models, schemes=["ort"]))
    sizes = {cell.id: cell.value("file_bytes") for cell in results.cells}
    assert sizes["bert::ort"] == sum(file.stat().st_size for file in project.parent.glob("cache/onnx/*/*"))
    assert sizes["tiny::baseline"] is None


def test_a_gate_on_a_file_that_a_scheme_lacks_is_refused(project):
    with pytest.raises(qbench.QbenchError, match='"int8" is quantized in memory'):
        qbench.run(write_suite(project, '[[gates]]\nmetric = "file_bytes"\nmax = 1\n'))


def test_model_memory_is_the_peak_less_the_idle_worker(project):
    gate = '[[gates]]\nmetric = "model_memory_bytes"\nmax = 1\n'
    cell = qbench.run(write_suite(project, SPEED, gate)).cells[1]
    assert cell.value("model_memory_bytes") == cell.value("peak_memory_bytes") - cell.samples.memory.idle_bytes
    assert (cell.status, cell.gates[0].observed.value) == ("failed", cell.value("model_memory_bytes"))
    assert " model memory |" in Path("results/suite/report.md").read_text()


def test_each_batch_has_its_own_and_none_is_negative():
    found = memory_metrics(MemorySamples(machine="m", batch=[1, 4], peak_bytes=[90, 130], idle_bytes=100))
    assert (found["model_memory_bytes"].value, found["model_memory_bytes@4"].value) == (None, 30)


def test_energy_is_a_metric_only_where_it_was_read():
    rounds = Timings(first_token=[1.0] * 4, prefill=[1.0] * 4, decode=[1.0] * 4)
    shape = {"prompt": 1, "generate": 1, "machine": "m", "cell": rounds}
    found = speed_metrics([SpeedSamples(batch=1, **shape), SpeedSamples(batch=4, joules_per_token=0.5, **shape)], True)
    assert {name: one.value for name, one in found.items() if "joules" in name} == {"joules_per_token@4": 0.5}
