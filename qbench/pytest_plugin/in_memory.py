"""Takes a suite's measurements in this process, on copies of models that the caller holds."""

import copy
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qbench.backends.torch.decode.speed import time_generation
from qbench.backends.torch.importance import model_inputs
from qbench.backends.torch.kernel_log import KernelLog
from qbench.backends.torch.loading.model_classes import check_causal
from qbench.backends.torch.preflight import describe_runtime, prepare_data
from qbench.backends.torch.scoring.reference import window_logits
from qbench.backends.torch.weights import quantize_and_weigh
from qbench.data.held_out import CalibrationText, ScoredText, calibration_reach, hold_out
from qbench.data.sources import DataRoots
from qbench.data.text import read_source, text_request
from qbench.execute import identity
from qbench.execute.assemble import assemble
from qbench.execute.engine import checked_data_dir
from qbench.execute.jobs import FIDELITY, MEMORY, SPEED, WEIGHTS, task_step
from qbench.gates.judge import judge_cell
from qbench.gates.speed import enough_rounds
from qbench.measurements.divergence import LogitPairs, measure_fidelity
from qbench.measurements.rounds import Rounds
from qbench.protocols.inputs import CalibrationWindows, DataAccess, TaskRequest, Windows
from qbench.pytest_plugin.request import Request
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult
from qbench.store.results import BASELINE, RULES, Cell
from qbench.store.suite_schema import Calibration, DatasetText, Fidelity
from qbench.suite.messages import at
from qbench.system.errors import NotFiniteError
from qbench.workloads.text.windows import calibration_windows, text_windows
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.scheme import Scheme

Step = Callable[[Any, Any], MeasurementResult]  # (the model to measure, the float model)


class Check:
    def __init__(self, request: Request, model: Any, tokenizer: Any, data_dir: Path | None) -> None:
        self._request, self._model, self._tokenizer, self._cache = request, model, tokenizer, Cache()
        folders = dict.fromkeys(filter(None, (checked_data_dir(data_dir), request.folder, Path.cwd())))
        self._access = DataAccess(DataRoots(tuple(folders)), self._cache.datasets, {})
        self._machine = identity.machine_fingerprint(identity.hardware() | describe_runtime(str(model.device)))
        self._calibration: CalibrationWindows | None = None
        self.notices: list[str] = []

    def run(self) -> tuple[Cell, Cell]:
        """The float baseline's cell and the quantized one, both judged."""
        document, scheme = self._request.document, self._request.scheme
        kernels = KernelLog()
        with _random_state_kept(self._model.device), kernels.watching():
            steps = self._prepare()
            # Packed before the second copy is made, so that three float models are never in memory at once.
            if isinstance(scheme, Scheme):
                quantized = _copy(self._model)
                inputs = list(model_inputs(self._calibration)) if self._calibration else None
                own = {WEIGHTS: quantize_and_weigh(quantized, scheme, None, inputs)}
                if self._calibration is not None:
                    self._calibration.note_in(own[WEIGHTS])
                if scheme.path is not None:
                    from qbench.backends.torch.gguf_metadata import (
                        compare_with_model,  # It imports gguf, which is slow.
                    )

                    compare_with_model(scheme.path, self._model, self._tokenizer).note_in(own[WEIGHTS])
            else:
                quantized, own = _copy(scheme), {}
            original = _copy(self._model)
            floats = {WEIGHTS: quantize_and_weigh(original, None, None)}
            with at("model"):
                check_causal(original)  # It runs the model, so it takes the copy.
            for name, step in steps.items():
                for model, measurements in ((original, floats), (quantized, own)):
                    try:
                        measurements[name] = step(model, original)
                    except NotFiniteError as error:
                        measurements[name] = MeasurementResult(failure=f"{name}: {error}")
            for measurement in own.values():
                kernels.noted(measurement, quantized)
        tasks = tuple(task.entries[0] for task in self._request.tasks)
        baseline = assemble(self._blank(BASELINE), document, tasks, floats, floats, {})
        cell = assemble(self._blank(self._request.scheme_name), document, tasks, own, floats, {})
        if not isinstance(scheme, Scheme) and cell.value("kl") == 0:
            self.notices.append(
                "the quantized model predicts exactly what the float one does. Check that your tool changed it."
            )
        judge = partial(judge_cell, baseline=baseline, gates=document.gates, earlier=None, machine=self._machine)
        return judge(baseline), judge(cell)

    def _prepare(self) -> dict[str, Step]:
        """Reads all the data first, so that a mistake is found before any model is copied."""
        document, steps = self._request.document, dict[str, Step]()
        if any((document.fidelity, document.calibration, document.tasks)) and not hasattr(
            self._tokenizer, "convert_ids_to_tokens"
        ):
            raise QbenchError(f"tokenizer: expected a Hugging Face tokenizer, not a {type(self._tokenizer).__name__}.")
        if document.fidelity is not None:
            steps[FIDELITY] = partial(self._fidelity, self._windows(document.fidelity))
        scored = []
        for position, task in enumerate(self._request.tasks):
            with at(f"tasks.names[{position}]", task.name):
                prepared = prepare_data(task, self._access, self._cache)
            if prepared["unavailable"] is None:
                steps[task_step(task.name)] = partial(self._task, task, prepared["content"])
                scored.append(task)
            else:
                self.notices.append(f"task {task.name} is skipped: {prepared['unavailable']}")
                steps[task_step(task.name)] = partial(_unavailable, prepared["unavailable"])
        if (section := document.calibration) is not None:
            text = self._calibration_text(section, scored)
            self._calibration = calibration_windows(self._tokenizer, text, section, self._model)
        if document.speed is not None:
            steps[MEMORY] = partial(_unavailable, "it needs a process that holds one model alone")
            steps[SPEED] = self._time
        return steps

    def _text(self, name: str, section: Fidelity | Calibration) -> str:
        with at(f"{name}.text"):
            if not isinstance(section.text, DatasetText):
                calibration = isinstance(section, Calibration)
                return read_source(section.text, self._request.folder, tokens=section.tokens, calibration=calibration)
            prepared = prepare_data(text_request(section), self._access, self._cache)
            if prepared["unavailable"] is not None:
                raise QbenchError(prepared["unavailable"])
            return str(prepared["content"])

    def _calibration_text(self, section: Calibration, tasks: list[TaskRequest]) -> CalibrationText:
        """The calibration text, with the scored passages that it repeats."""
        fidelity, passages = self._request.document.fidelity, {}
        text = self._text("calibration", section.model_copy(update={"tokens": calibration_reach(section, fidelity)}))
        for task in tasks:
            from qbench.measurements.harness.tasks import scored_passages  # as in `_task`

            passages[task.name] = scored_passages(task, self._access, self._cache, text)
        scored = ScoredText(self._text("fidelity", fidelity), fidelity.tokens) if fidelity else None
        return hold_out(text, scored, passages)

    def _windows(self, section: Fidelity) -> Windows:
        text = self._text("fidelity", section)
        return text_windows(self._tokenizer, text, section.tokens, section.context, section.protocol, self._model)

    def _fidelity(self, windows: Windows, model: Any, original: Any) -> MeasurementResult:
        return measure_fidelity(_logit_pairs(windows, model, original), windows, _no_progress)

    def _task(self, task: TaskRequest, fingerprint: str, model: Any, original: Any) -> MeasurementResult:
        # Imported here, so that a check with no tasks needs neither lm-eval nor datasets.
        from qbench.measurements.harness.tasks import measure_task
        from qbench.workloads.datasets.loader import DataLoader

        loader = DataLoader(self._access, self._cache)
        return measure_task(model, self._tokenizer, task, loader, fingerprint, _no_progress)

    def _time(self, model: Any, original: Any) -> MeasurementResult:
        document, is_baseline = self._request.document, model is original
        assert document.speed is not None
        enough = enough_rounds(self._blank(BASELINE if is_baseline else self._request.scheme_name), document, None)
        beside = None if is_baseline else partial(time_generation, original)
        return Rounds(document.speed, self._machine, enough).alternate(partial(time_generation, model), beside)

    def _blank(self, scheme: str) -> Cell:
        model = self._request.model_name
        return Cell(id=f"{model}::{scheme}", model=model, scheme=scheme, status="passed", rules=RULES)


def _logit_pairs(windows: Windows, model: Any, original: Any) -> LogitPairs:
    for window in windows.ids:
        ids = torch.tensor([window], device=original.device)
        expected = window_logits(original, ids)[:, windows.first :]
        yield expected, expected if model is original else window_logits(model, ids)[:, windows.first :]


def _unavailable(reason: str, *_: Any) -> MeasurementResult:
    return MeasurementResult(unavailable=reason)


def _no_progress(_: float) -> None:
    pass


def _copy(model: Any) -> Any:
    """Even a forward pass can change a model: observers, rotary caches and RWKV's weights all move."""
    try:
        return copy.deepcopy(model).eval()
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # an attribute can refuse in any way
        raise QbenchError(f"the model is measured on a copy, and copy.deepcopy failed: {error}") from None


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
