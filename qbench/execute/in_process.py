"""Loads a suite's cells into the caller's own process, for the pytest fixture and for tests of a backend."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from qbench.artifacts.models import ModelRef, ModelSource
from qbench.execute.identity import code_fingerprint
from qbench.execute.inputs import Inputs
from qbench.execute.preflight import plan_model
from qbench.execute.replies import Replier
from qbench.measurements.registry import measurements_of
from qbench.protocols.jobs import Job
from qbench.protocols.pool import Running, WorkerPool
from qbench.store.cache import Cache
from qbench.suite.load import Suite
from qbench.system.devices import describe_runtime
from qbench.system.machine import hardware
from qbench.workers.calls import Worker
from qbench.workers.client import ThisProcess


class _InMemory(ModelSource):
    def fetch(self, **_: object) -> Path:
        return Path()


class _CallersPool(WorkerPool):
    def fork(self) -> Worker:
        """A worker that leaves torch's default GPU and its choice of attention kernels as the caller set them."""
        return self._server.fork()


def open_in_process(
    suite: Suite, cache: Cache, device: str, data_dir: Path | None = None
) -> tuple[Inputs, WorkerPool, list[tuple[Job, Running]]]:
    """Loads each cell of a suite of one model. A model with no path is in memory, and is never cached."""
    server, model = ThisProcess(), suite.cells[0].model
    sources: Mapping[ModelRef, ModelSource] = {} if model.path else {model: _InMemory(model, "")}
    runtime = hardware() | describe_runtime(device)
    replier = Replier(cache, device, suite.trust_remote_code)
    inputs = Inputs(suite, cache, server.fork, code_fingerprint(cache), runtime, data_dir, None, sources, replier)
    jobs = [replace(job, steps=tuple(one.name for one in measurements_of(job))) for job in map(inputs.job, suite.cells)]
    pool, jobs = _CallersPool(server, cache, device), plan_model(inputs, server.fork(), jobs)
    # The baseline is loaded last, so that a float copy is not held while another is being quantized.
    return inputs, pool, [(job, pool.open(job)) for job in reversed(jobs)][::-1]
