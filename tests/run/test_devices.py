"""What a run does about its device, with the CPU standing in for a GPU."""

from pathlib import Path

import pytest

import qbench
from qbench.execute import identity
from qbench.stats.metrics import memory_metrics
from qbench.store.cache import Cache
from qbench.store.samples import MemorySamples
from qbench.system import machine
from qbench.system.errors import shortage
from qbench.workers.client import ForkServer
from suite_files import FIDELITY, SPEED, start_cli, stored_cells, write_fake_suite, write_suite
from worker_requests import before_request

pytestmark = pytest.mark.slow


def test_cuda_without_a_gpu_is_a_usage_error(project):
    with start_cli("run", "gpu", "--device", "cuda", CUDA_VISIBLE_DEVICES="") as process:
        output = process.communicate()[0]
    assert process.returncode == 4
    assert "--device cuda: there is no CUDA GPU to run on: torch " in output
    assert "or use --device cpu." in output
    assert "Traceback" not in output


def test_a_model_or_a_batch_that_does_not_fit_fails_its_own_cells(project, cli):
    config = f'{{ model_type = "gpt2", n_embd = 65536, n_head = 1, vocab_size = {1 << 30} }}'
    result = cli("run", write_suite(project, models=[f'{{ weights = "random", config = {config} }}', "./tiny"]))
    cells = stored_cells()
    assert (result.code, [cell["status"] for cell in cells.values()]) == (1, ["error", "error", "passed", "passed"])
    assert cells["gpt2::int8"]["reason"].startswith("out of memory: one block and the work on it take 281,")
    result = cli("run", write_suite(project, FIDELITY, f"{SPEED}batch = {1 << 50}"))
    cell = stored_cells()["tiny::int8"]
    assert cell["reason"].startswith("memory: out of memory")
    assert (cell["metrics"]["decode_tps"]["value"], cell["metrics"]["kl"]["value"] > 0) == (None, True)
    assert "Traceback" not in result.output


@pytest.mark.parametrize("step", ["load", "peak_memory", "compare_with_reference", "time_round"])
def test_a_cell_that_fits_only_without_its_baseline_is_measured_alone(project, monkeypatch, step):
    models, refused = [], []

    def one_at_a_time(request):
        if request.name == "load":
            models.append(request.worker)
        if request.name == step and sum(not model.closed for model in models) > 1:
            refused.append(step)
            raise shortage("GPU memory", "")

    before_request(monkeypatch, one_at_a_time)
    results = qbench.run(write_suite(project, FIDELITY, SPEED))
    cell = results.cells[1]
    assert (results.passed, set(refused)) == (True, {step})
    assert min(cell.value(name) for name in ("kl", "peak_memory_bytes", "decode_speedup")) > 0
    in_turn = step in ("load", "time_round")  # timing needs both of these from both models
    assert (len(cell.samples.speed[0].cell.decode), cell.samples.speed[0].alternated) == (4, not in_turn)
    assert any("timed in turn" in notice for notice in cell.notices) == in_turn


def test_a_cell_is_loaded_again_when_only_its_absent_baseline_cannot_be_captured(project, monkeypatch):
    packed = {}

    def crowded(request):
        if request.name == "load":
            packed[request.worker] = request.artifact.scheme is not None
        if request.name == "time_round" and request.arguments[0].cuda_graph:
            timed = request.send()
            change = {"loop": "cuda-graph"} if packed[request.worker] else {"uncaptured": "it waits"}
            return timed._replace(setup=timed.setup._replace(**change))
        return False if request.name == "has_room" else None

    before_request(monkeypatch, crowded)
    cell = qbench.run(write_suite(project, SPEED)).cells[1]
    assert (cell.status, cell.protocol["speed"]["loop"], sum(packed.values())) == ("passed", "static", 2)
    assert "because the baseline cannot be captured: it waits" in Path("results/suite/report.md").read_text()


# In a worker: the first matmul finds the kernel wrong, as a GPU's first-use check would.
FAILING_KERNEL = """
from qbench_kernels.gpu import trust
from qbench_kernels.matmul import BoundWeight
real = BoundWeight.linear
def linear(self, x, bias=None):
    trust.trusted("int8", x.device, lambda: False)
    BoundWeight.path = lambda *_: "torch reference"
    return real(self, x, bias)
BoundWeight.linear = linear
"""


@pytest.mark.parametrize("section", [FIDELITY, SPEED])
def test_a_kernel_that_fails_on_first_use_is_named_and_nothing_of_it_is_cached(
    project, cli, monkeypatch, measured, section
):
    def break_the_kernel(request):
        if request.name == "load":
            request.ask("builtins:exec", FAILING_KERNEL, {})

    before_request(monkeypatch, break_the_kernel)
    result = cli("run", write_suite(project, section))
    cell = stored_cells()["tiny::int8"]
    assert cell["kernels"] == {"int8": "torch reference"}
    assert cell["notices"] == ["On cpu, the kernel for int8 does not match its reference. A slower path runs instead."]
    assert "in place of a fused kernel in tiny::int8" in result.output
    assert cell["notices"][0] in result.output
    cli("leaderboard", "results/suite", "--out", "board")
    assert "int8 (reference kernel)" in Path("board/leaderboard.md").read_text()

    before_request(monkeypatch, lambda _: None)
    measured.clear()
    cell = qbench.run("suite.toml").cells[1]
    assert (cell.notices, cell.kernels["int8"].startswith("fused")) == ([], True)
    assert {cell_id for cell_id, _ in measured} == {"tiny::int8"}


def test_reserved_memory_is_a_metric_beside_allocated_and_passes_no_gate_on_a_cpu(project):
    samples = MemorySamples(machine="", batch=[1, 4], peak_bytes=[5, 6], reserved_bytes=[7, 8], idle_bytes=0)
    assert {name: metric.value for name, metric in memory_metrics(samples).items()} == {
        "model_memory_bytes": 5,
        "model_memory_bytes@4": 6,
        "peak_memory_bytes": 5,
        "peak_memory_bytes@4": 6,
        "peak_reserved_bytes": 7,
        "peak_reserved_bytes@4": 8,
    }
    cell = qbench.run(write_fake_suite(project, SPEED, '[[gates]]\nmetric = "peak_reserved_bytes"\nmax = 1e15')).cells[
        1
    ]
    assert (cell.status, "only a run on CUDA measures it" in cell.reason) == ("failed", True)


def test_another_gpu_driver_triton_or_precision_setting_is_another_device(monkeypatch):
    gpu = {"device": "cuda", "device_name": "A", "driver": "1.1", "cuda": "13.0", "kernels": "triton 3.6.0"}
    found = [machine.device_identity(gpu | change) for change in ({}, *({key: "other"} for key in list(gpu)[1:]))]
    monkeypatch.setenv("NVIDIA_TF32_OVERRIDE", "1")
    assert len({str(one) for one in (*found, machine.device_identity(gpu))}) == 6


def test_the_device_is_described_again_under_a_new_driver(monkeypatch):
    before = machine.runtime_settings()
    monkeypatch.setattr(machine, "driver_version", lambda: "999.1")
    assert machine.runtime_settings() != before


@pytest.mark.parametrize("source", ["qbench_kernels/gpu/matmul.py", "qbench_kernels/cuda/a.cu", "cuda/a.cu", "cpu/a.h"])
def test_an_edited_kernel_source_is_other_code(tmp_path, monkeypatch, source):
    file = tmp_path / "kernels" / source
    file.parent.mkdir(parents=True)
    monkeypatch.setattr("qbench_kernels.__file__", str(tmp_path / "kernels/qbench_kernels/__init__.py"))
    prints = set()
    for text in ("one", "two"):
        file.write_text(text)
        prints.add(identity.code_fingerprint(Cache(tmp_path / "cache")))
    assert len(prints) == 2


def test_a_server_in_which_an_import_started_cuda_starts_again_without_importing(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import sys, qbench.system.driver as driver\ndriver.cuda_has_started = lambda: 'torch' in sys.modules\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with ForkServer() as server:
        assert not server.fork().request("qbench.system.driver:cuda_has_started")
