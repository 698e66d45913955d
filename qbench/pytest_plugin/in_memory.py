"""Takes a suite's measurements in this process, on copies of models that the caller holds."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qbench.artifacts.models import ModelSource
from qbench.execute.assemble import assemble, blank_cell
from qbench.execute.engine import checked_data_dir
from qbench.execute.inputs import Inputs
from qbench.execute.preflight import plan_model
from qbench.gates.judge import judge_cell
from qbench.gates.speed import enough_rounds
from qbench.measurements.registry import measurements_of
from qbench.protocols.jobs import MEMORY
from qbench.protocols.pool import WorkerPool
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell
from qbench.suite.load import Suite
from qbench.system.devices import describe_runtime
from qbench.system.errors import NotFiniteError
from qbench.system.machine import hardware
from qbench.workers.client import ThisProcess

_NO_MEMORY = "it needs a process that holds one model alone"


class _InMemory(ModelSource):
    def fetch(self, **_: Any) -> Path:
        return Path()


def run_check(suite: Suite, device: torch.device, data_dir: Path | None) -> tuple[Cell, Cell, list[str]]:
    """The float baseline's cell and the quantized one, both judged, and any notices."""
    server, cache, model = ThisProcess(), Cache(), suite.cells[0].model
    runtime, sources = hardware() | describe_runtime(str(device)), {model: _InMemory(model, "")}
    inputs = Inputs(suite, cache, server.fork, None, runtime, checked_data_dir(data_dir), sources=sources)
    pool = WorkerPool(server, cache, str(device))
    with _random_state_kept(device):
        jobs = [inputs.job(cell) for cell in suite.cells]
        jobs = [replace(job, steps=tuple(step.name for step in measurements_of(job))) for job in jobs]
        jobs = plan_model(inputs, server.fork(), jobs)
        jobs = [replace(job, enough_rounds=enough_rounds(blank_cell(job.cell), suite.document, None)) for job in jobs]
        # The cell is packed before the second copy is made, so that three float models are never in memory at once.
        loaded = [pool.open(job) for job in reversed(jobs)][::-1]
        results: list[dict[str, MeasurementResult]] = [{}, {}]
        for job, running, found in zip(jobs, loaded, results, strict=True):
            for step in measurements_of(job):
                reason = _NO_MEMORY if step.name == MEMORY else step.unavailable()
                try:
                    found[step.name] = (
                        MeasurementResult(unavailable=reason) if reason else step.run(running, pool, _idle)
                    )
                except NotFiniteError as error:
                    found[step.name] = MeasurementResult(failure=f"{step.name}: {error}")
    baseline, cell = (
        assemble(blank_cell(job.cell), job, own, results[0], {}) for job, own in zip(jobs, results, strict=True)
    )
    judge = partial(judge_cell, baseline=baseline, gates=suite.document.gates, earlier=None, machine=inputs.machine)
    return judge(baseline), judge(cell), inputs.skipped()


def _idle(_: float) -> None:
    pass


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    """Tasks seed the global generators, which belong to the caller's test."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
