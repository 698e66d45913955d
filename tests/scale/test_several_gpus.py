"""The local executor on a machine with several GPUs, which the CPU stands in for."""

import signal
import threading
import time
from collections import Counter
from functools import partial

import psutil
import pytest
import torch

from qbench.execute import engine, local, runner
from qbench.system import devices
from qbench.workers.client import ForkServer
from scale_runs import Watcher, quality, run, still_running
from suite_files import FIDELITY, SPEED, write_suite
from worker_requests import before_request

SCHEMES = ["int8", "fp8", "q8_0"]


@pytest.fixture
def seats(project, monkeypatch):
    """Lends the machine three GPUs, one unlike the others. Holds each worker's device and real thread count."""
    seats = []

    def on_the_cpu(request):
        if request.name == "occupy":
            device, threads = request.arguments
            request.ask(request.target, "cpu", threads)
            seats.append((device, request.ask("torch:get_num_threads")))
            return True
        if request.name == "load":
            backend, artifact, options, capabilities = request.arguments
            request.arguments = backend, artifact, options._replace(device="cpu"), capabilities
        return {
            "describe_runtime": {"device": "cuda", "device_name": "A", "devices": 3, "threads": 2, "kernels": "k"},
            "gpu_names": ["A", "B", "A"],
        }.get(request.name)

    before_request(monkeypatch, on_the_cpu)
    return seats


def test_each_gpu_of_one_kind_runs_one_cell_at_a_time(project, seats, monkeypatch):
    real_run, busy, crowding, both = runner.Runner.run, Counter(), [], threading.Barrier(2, timeout=60)

    def counted_run(self, job, sink):
        busy[self._pool._device] += 1
        crowding.append(busy[self._pool._device])
        both.wait()  # passes only if two cells are under way together
        real_run(self, job, sink)
        busy[self._pool._device] -= 1

    suite, watcher = write_suite(project, FIDELITY, SPEED, schemes=SCHEMES), Watcher()
    with monkeypatch.context() as patch:
        patch.setattr(runner.Runner, "run", counted_run)
        results = run(suite, watcher)

    assert results.passed
    assert crowding == [1, 1, 1, 1]
    assert set(seats) == {("cuda:0", 1), ("cuda:2", 1)}
    assert results.environment["threads"] == 1
    assert all(cell.samples.speed[0].baseline for cell in results.cells[1:])
    assert any("leaves out cuda:1 (B)" in notice for notice in watcher.notices)

    monkeypatch.setattr(local.LocalExecutor, "_devices", ["cuda:0"])
    monkeypatch.setattr(local, "Runner", partial(runner.Runner, threads=1))
    assert quality(run(suite, use_cache=False)) == quality(results)


def test_ctrl_c_ends_every_gpus_worker_promptly(project, seats, monkeypatch):
    monkeypatch.setattr(engine, "ForkServer", ForkServer)  # one that the run really closes
    monkeypatch.setattr("qbench.measurements.speed._SETTLE_SECONDS", 0.02)
    before, started, interrupted = set(psutil.Process().children(recursive=True)), [], []

    def interrupt():
        started.extend(set(psutil.Process().children(recursive=True)) - before)
        interrupted.append(time.monotonic())
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    suite = write_suite(project, "[speed]\nprompt = 8\ngenerate = 3\nrounds = 1000\n", schemes=SCHEMES)
    signal.siginterrupt(signal.SIGINT, False)  # as some libraries leave it: the kernel then resumes an untimed wait
    with pytest.raises(KeyboardInterrupt):
        run(suite, Watcher("tiny::int8", "speed", interrupt))
    signal.siginterrupt(signal.SIGINT, True)

    assert time.monotonic() - interrupted[0] < 15  # each of the four cells would take over 20 s
    assert len(started) >= 3
    assert not still_running(started, seconds=5)
    assert len(engine.load_results(project / "results" / "suite").pending) == 4


def test_a_worker_makes_its_gpu_the_current_one(monkeypatch):
    current = []
    monkeypatch.setattr(torch.cuda, "set_device", current.append)
    for device in ("cpu", "auto", "cuda:1"):
        devices.occupy(device, None)
    assert current == ["cuda:1"]
