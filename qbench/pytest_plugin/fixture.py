"""The `qbench` fixture, which measures copies of the caller's models in the caller's process."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch

import qbench
from qbench.execute.assemble import assemble, blank_cell
from qbench.execute.engine import checked_data_dir
from qbench.execute.in_process import open_in_process
from qbench.gates.judge import enough_rounds, judge_cell
from qbench.measurements.registry import measurements_of
from qbench.protocols.jobs import MEMORY
from qbench.pytest_plugin import verdict
from qbench.pytest_plugin.options import is_xdist_worker, path_option
from qbench.pytest_plugin.request import make_suite
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import Cell
from qbench.suite.load import Suite
from qbench.system.errors import NotFiniteError
from qbench_kernels.errors import QbenchError

Table = Mapping[str, Any]

_UNCHANGED = "the quantized model predicts exactly what the float one does. Check that your tool changed it."
_NO_MEMORY = "it needs a process that holds one model alone"


class Checker:
    def __init__(self, item: pytest.Item) -> None:
        self._item = item
        self._timed = 0

    def check(
        self,
        model: Any,
        tokenizer: Any,
        scheme: Any,
        *,
        gates: Sequence[Table] | Table,
        fidelity: Table | None = None,
        calibration: Table | None = None,
        tasks: Table | None = None,
        speed: Table | None = None,
    ) -> Cell:
        """Measures a quantized copy of `model` beside the float one, and fails the test unless the gates pass.

        `scheme` is a name, a dict like a suite's `[scheme.*]`, or a copy of the model that is already quantized. The
        other arguments hold the keys of a suite's sections. `fidelity` and `speed` default to what the gates need.
        Neither model is changed.
        """
        __tracebackhide__ = True
        item, config = self._item, self._item.config
        sections = {"gates": gates, "fidelity": fidelity, "calibration": calibration, "tasks": tasks, "speed": speed}
        trust_remote_code = config.getoption("qbench_trust_remote_code")
        try:
            suite = make_suite(model, tokenizer, scheme, sections, item.path, trust_remote_code)
            if suite.document.speed is not None and is_xdist_worker(config):
                raise QbenchError("speed: timing needs the machine to itself, which pytest-xdist shares. Use -n 0.")
            baseline, cell, notices = _run_check(suite, model.device, path_option(config, "qbench_data_dir"))
        except QbenchError as error:
            raise QbenchError(verdict.printable(f"qbench.check: {error}")) from None
        verdict.record_metrics(item, cell)
        self._timed += bool(cell.samples.speed)
        for one in (baseline, cell):
            repeat = f"{self._timed}-" if self._timed > 1 else ""
            verdict.record_timings(item, one, cached=False, label=f"{repeat}{one.scheme}-")
        verdict.conclude(item, [cell, baseline])
        if not cell.plan and cell.value("kl") == 0:
            notices.append(_UNCHANGED)
        for notice in dict.fromkeys([*notices, *cell.notices]):
            verdict.warn(item, notice)
        return cell

    def __getattr__(self, name: str) -> Any:
        """Inside a test the fixture hides the package of the same name, so `qbench.quantize` is passed on to it."""
        if name in qbench.__all__:
            return getattr(qbench, name)
        raise AttributeError(f"the qbench fixture has no {name!r}. It has check, {', '.join(qbench.__all__)}.")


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
