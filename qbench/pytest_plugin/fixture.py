"""The `qbench` fixture, which measures copies of the caller's models in the caller's process."""

from collections.abc import Mapping, Sequence
from typing import Any

import pytest

import qbench
from qbench.pytest_plugin import verdict
from qbench.pytest_plugin.in_memory import _run_check
from qbench.pytest_plugin.options import is_xdist_worker, path_option
from qbench.pytest_plugin.request import make_suite
from qbench.pytest_plugin.timings import record_timings
from qbench.store.results import Cell
from qbench_kernels.errors import QbenchError

Table = Mapping[str, Any]

_UNCHANGED = "the quantized model predicts exactly what the float one does. Check that your tool changed it."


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
            record_timings(item, one, cached=False, label=f"{repeat}{one.scheme}-")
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
