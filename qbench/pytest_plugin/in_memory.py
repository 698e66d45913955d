"""Takes a suite's measurements in this process, on copies of models that the caller holds."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from qbench.execute.assemble import assemble, blank_cell
from qbench.execute.engine import checked_data_dir
from qbench.execute.in_process import open_in_process
from qbench.gates.judge import enough_rounds, judge_cell
from qbench.measurements.registry import measurements_of
from qbench.protocols.jobs import MEMORY
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell
from qbench.suite.load import Suite
from qbench.system.errors import NotFiniteError

_NO_MEMORY = "it needs a process that holds one model alone"


def _run_check(suite: Suite, device: torch.device, data_dir: Path | None) -> tuple[Cell, Cell, list[str]]:
    """The float baseline's cell and the quantized one, both judged, and any notices."""
    results: list[dict[str, MeasurementResult]] = [{}, {}]
    with _random_state_kept(device):
        inputs, pool, loaded = open_in_process(suite, Cache(), str(device), checked_data_dir(data_dir))
        for (job, running), found in zip(loaded, results, strict=True):
            enough = enough_rounds(blank_cell(job.cell), suite.document, None)
            for step in measurements_of(replace(job, enough_rounds=enough)):
                reason = _NO_MEMORY if step.name == MEMORY else step.unavailable()
                try:
                    own = MeasurementResult(unavailable=reason) if reason else step.run(running, pool, lambda _: None)
                except NotFiniteError as error:
                    own = MeasurementResult(failure=f"{step.name}: {error}")
                found[step.name] = own
    baseline, cell = (
        assemble(blank_cell(job.cell), job, own, results[0], {}) for (job, _), own in zip(loaded, results, strict=True)
    )
    judge = partial(judge_cell, baseline=baseline, gates=suite.document.gates, earlier=None, machine=inputs.machine)
    return judge(baseline), judge(cell), inputs.skipped()


@contextmanager
def _random_state_kept(device: torch.device) -> Iterator[None]:
    """Restores the global random generators, which tasks seed and which belong to the caller's test."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
