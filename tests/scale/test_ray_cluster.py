"""`--executor ray` on a cluster that is already running."""

import os
import shutil
import subprocess
import sys
import threading

import pytest

from gguf_models import run_llama
from onnx_graphs import cnn
from qbench_kernels.errors import QbenchError
from ray_cluster import Cluster
from runtime_suites import gguf_of, require_llama_cpp_python, scheme_table
from scale_runs import LOCAL_TASKS, Watcher, quality, run, statuses, still_running, write_local_tasks
from suite_files import FIDELITY, SPEED, write_suite
from workload_files import SIDE, entry, save_pictures, save_resnet

CPUS = os.cpu_count()
LONG_SPEED = "[speed]\nprompt = 8\ngenerate = 3\nrounds = 30\n"  # long enough to be interrupted


@pytest.fixture(scope="module")
def _running_cluster(tmp_path_factory):
    cluster = Cluster(hidden=tmp_path_factory.getbasetemp())
    yield cluster
    cluster.close()


@pytest.fixture
def bare_cluster(_running_cluster, project, monkeypatch):
    for name, value in _running_cluster.environment.items():
        monkeypatch.setenv(name, value)
    yield _running_cluster
    for name in list(_running_cluster.nodes):
        _running_cluster.remove(name)


@pytest.fixture
def cluster(bare_cluster):
    bare_cluster.add("worker", CPUS)
    return bare_cluster


def test_nodes_without_the_drivers_disk_give_the_local_figures(cluster, project):
    write_local_tasks(project)
    suite = write_suite(project, FIDELITY, LOCAL_TASKS, SPEED)
    local = run(suite, out=project / "local")
    remote = run(suite, executor="ray", use_cache=False, out=project / "ray")

    assert statuses(remote) == {"tiny::baseline": "passed", "tiny::int8": "passed"}, remote.cells[0].reason
    assert set(remote.cells[1].samples.tasks) == {"arc_easy", "own"}
    assert quality(remote) == quality(local)
    assert remote.environment == local.environment  # the thread count is among it
    timed = remote.cells[1].samples.speed[0]
    assert timed.alternated
    assert timed.cell.decode != local.cells[1].samples.speed[0].cell.decode
    shipped = {file.name for file in (cluster.cache("worker") / "shipped").glob("*/*")}
    assert {"model.safetensors", "rows.jsonl", "own.jsonl", "preamble.txt"} <= shipped
    assert "arc_easy.yaml" not in shipped


def test_an_onnx_file_goes_to_a_node_with_its_side_file_processor_and_data(cluster, project):
    save_resnet()
    save_pictures([0] * 8)
    cnn("net.onnx", shape=("n", 3, SIDE, SIDE), save_as_external_data=True, location="net.data")
    suite = write_suite(project, models=[entry("net.onnx", "image-classification", "'pictures'", processor="'resnet'")])
    local, remote = run(suite, out=project / "local"), run(suite, executor="ray", use_cache=False, out=project / "ray")
    assert remote.passed, remote.cells[0].reason
    assert remote.cells[1].value("kl") == local.cells[1].value("kl") > 0

    watcher = Watcher()
    assert run(suite, watcher, executor="ray", out=project / "ray").cells == remote.cells
    assert watcher.started == []


def test_a_split_gguf_file_reaches_a_node_and_runs_in_llama_cpp_there(cluster, project):
    require_llama_cpp_python()
    run_llama("llama-gguf-split", "--split-max-tensors", 12, gguf_of(project / "tiny", "Q8_0"), project / "part")
    file = scheme_table("file", file="part-00001-of-00002.gguf", runtime="llama.cpp")
    mix = scheme_table("mix", mix="q4_0", method="imatrix", runtime="llama.cpp")
    suite = write_suite(project, file, mix, FIDELITY, "[calibration]\ntokens = 256", schemes=["file", "mix"])
    local = run(suite, out=project / "local")
    remote = run(suite, executor="ray", use_cache=False, out=project / "ray")

    assert set(statuses(remote).values()) == {"passed"}, [cell.reason for cell in remote.cells]
    assert quality(remote) == quality(local)
    assert [cell.protocol for cell in remote.cells] == [cell.protocol for cell in local.cells]
    assert remote.environment == local.environment
    assert len(list(cluster.cache("worker").glob("shipped/*/part-*.gguf"))) == 2


def test_a_killed_workers_cell_repeats_only_its_missing_steps(cluster, project):
    killed, copies = [], {}

    def weights():
        return {file: file.stat().st_ino for file in cluster.cache("worker").glob("shipped/*/model.safetensors")}

    def kill():
        (slot,) = cluster.processes("ray::DeviceActor")
        killed.extend([slot, *slot.children(recursive=True)])
        copies.update(weights())
        slot.kill()

    watcher = Watcher("tiny::int8", "speed", kill)
    results = run(write_suite(project, FIDELITY, LONG_SPEED), watcher, executor="ray")

    assert results.passed
    assert watcher.steps("tiny::int8") == ["weights", "memory", "fidelity", "speed", "weights", "speed"]
    assert len(results.cells[1].samples.speed[0].cell.decode) == 30
    assert any("tiny::int8 is retried" in notice for notice in watcher.notices)
    assert len(killed) == 4  # the actor, its fork server, the cell and the baseline beside it
    assert not still_running(killed, seconds=5)
    assert copies
    assert weights() == copies  # sent once


def test_a_cell_that_always_dies_is_an_error_and_unlike_nodes_are_left_out(cluster, project):
    cluster.add("stale", CPUS, packages={"transformers": "4.0.0"})
    shutil.copytree(project / "tiny", project / "doomed")
    (project / "doomed" / "doomed-vocab.txt").touch()
    watcher = Watcher()
    results = run(write_suite(project, models=["./doomed", "./tiny"]), watcher, executor="ray")

    assert list(statuses(results).values()) == ["error", "error", "passed", "passed"], [
        cell.reason for cell in results.cells
    ]
    assert "SIGKILL" in results.cells[1].reason
    assert watcher.steps("doomed::int8") == ["weights"] * 3
    assert any("left out: it has transformers 4.0.0 where the driver has" in notice for notice in watcher.notices)
    assert not (cluster.cache("stale") / "shipped").exists()


def test_a_node_that_joins_takes_over_from_one_that_dies(cluster, project):
    def replace_node():
        cluster.remove("worker", graceful=False)
        cluster.add("spare", CPUS)

    replacing = threading.Thread(target=replace_node)
    watcher = Watcher("tiny::baseline", "speed", replacing.start)
    results = run(write_suite(project, FIDELITY, LONG_SPEED), watcher, executor="ray")
    replacing.join()

    assert results.passed
    assert any("is retried" in notice for notice in watcher.notices)
    assert results.cells[1].value("kl") > 0
    assert len(list((cluster.cache("spare") / "references").iterdir())) == 1  # which it had to compute for itself


def test_each_gpu_gets_one_worker_and_a_run_keeps_to_one_kind(bare_cluster, project):
    bare_cluster.add("pair", 2, gpus=2, gpu_name="Card A")
    bare_cluster.add("single", 2, gpus=1, gpu_name="Card B")
    watcher = Watcher()
    results = run(write_suite(project, SPEED, schemes=["int8", "fp8", "q8_0"]), watcher, executor="ray")

    assert results.passed
    assert (results.environment["device_name"], results.environment["threads"]) == ("Card A", 1)
    assert {cell.samples.speed[0].machine for cell in results.cells} == {results.environment["machine"]}
    assert any("left out: it is Card B" in notice for notice in watcher.notices)
    assert not (bare_cluster.folder / "single" / "gpus.log").exists()
    workers = {tuple(line.split()) for line in (bare_cluster.folder / "pair" / "gpus.log").read_text().splitlines()}
    assert sorted(gpu for _, gpu in workers) == ["0", "1"]


def test_requests_that_the_cluster_cannot_meet_are_errors(bare_cluster, project):
    suite = write_suite(project)
    with pytest.raises(QbenchError, match="no node that offers a CPU"):
        run(suite, executor="ray")
    bare_cluster.add("stale", 1, packages={"transformers": "4.0.0"})
    with pytest.raises(QbenchError, match="no node of the cluster offers a GPU"):
        run(suite, executor="ray", device="cuda")
    with pytest.raises(QbenchError, match=r"no node of the cluster can run cells.\n.*transformers 4\.0\.0"):
        run(suite, executor="ray")


_CALLER = """
import os, ray, qbench
from qbench.execute.cluster import executor

ray.init(os.environ.pop("RAY_ADDRESS"))
neighbour = ray.remote(num_cpus=0.5)(type("Neighbour", (), {"ask": lambda self: "still here"})).remote()
ray.get(neighbour.ask.remote())
executor._WAIT_SECONDS = 2
print(qbench.run("suite.toml", executor="ray").cells[0].reason)
print(ray.get(neighbour.ask.remote()))
"""


def test_a_node_is_never_shared_and_the_callers_own_ray_stays_up(cluster, project):
    write_suite(project, SPEED)
    # Ray would put this process's working folder, which the nodes cannot read, on their import path.
    script = _CALLER.replace("suite.toml", str(project / "suite.toml"))
    done = subprocess.run(
        [sys.executable, "-c", script], cwd=cluster.folder, capture_output=True, text=True, timeout=240
    )
    assert "no whole node came free" in done.stdout, done.stderr
    assert "still here" in done.stdout
