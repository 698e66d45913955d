"""The text that a command works on: from its options, or else from the suite that declares its scheme."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qbench.data.held_out import CalibrationText, ScoredText, calibration_reach, hold_out
from qbench.data.sources import data_roots
from qbench.data.text import read_source, text_request
from qbench.protocols.inputs import DataAccess, TaskRequest
from qbench.store.cache import Cache
from qbench.store.suite_schema import BUILTIN_TEXT, Calibration, Fidelity
from qbench.suite.load import Suite
from qbench.suite.messages import at
from qbench.workers.calls import Worker
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.files import user_path
from qbench_quantizers.planning.scheme import Scheme

PREPARE_DATA = "qbench.execute.prepare_data:prepare_data"


@dataclass(frozen=True)
class Text:
    section: Calibration | Fidelity
    content: str | None  # None: it is in a data set
    file: Path | None
    reach: int  # how many of its tokens may be needed

    def read(self, worker: Worker, suite: Suite | None, data_dir: Path | None) -> str:
        if self.content is not None:
            return self.content
        assert suite is not None
        request = text_request(self.section.model_copy(update={"tokens": self.reach}))
        with at(suite.path, f"{type(self.section).__name__.lower()}.text"):
            prepared = worker.request(PREPARE_DATA, request, data_access(suite, data_dir), Cache())
            if prepared["unavailable"] is not None:
                raise QbenchError(prepared["unavailable"])
        return str(prepared["content"])


def read_calibration(
    calibration: Text,
    worker: Worker,
    suite: Suite | None,
    data_dir: Path | None,
    scored: tuple[Text | None, Sequence[TaskRequest]] | None = None,
) -> CalibrationText:
    """With what must be left out of it: the fidelity text and the tasks that are `scored`, or else the suite's."""
    if scored is None:
        section = suite and suite.document.fidelity
        scored = (find_text(section, suite) if section else None), (suite.task_requests() if suite else ())
    (fidelity, tasks), access = scored, data_access(suite, data_dir)
    content = calibration.read(worker, suite, data_dir)
    passages = {
        task.name: worker.request("qbench.measurements.harness.tasks:scored_passages", task, access, Cache(), content)
        for task in tasks
        if worker.request(PREPARE_DATA, task, access, Cache())["unavailable"] is None
    }
    text = ScoredText(fidelity.read(worker, suite, data_dir), fidelity.section.tokens) if fidelity else None
    return hold_out(content, text, passages)


def data_access(suite: Suite | None, data_dir: Path | None) -> DataAccess:
    roots = data_roots(data_dir, suite.folder if suite else None)
    return DataAccess(roots, Cache().datasets, {})


def read_option(option: str, text: str, tokens: int | None, *, calibration: bool = False) -> str:
    """Enough of the text for `tokens`, or else all of it."""
    with at(option):
        if not text.lower().startswith("builtin:") and not user_path(text).is_file():
            raise QbenchError(f"no such file: {text}. Name a text file, or {BUILTIN_TEXT}.")
        return read_source(text, Path(), tokens=tokens, calibration=calibration)


def find_text(section: Calibration | Fidelity, suite: Suite | None, **options: Any) -> Text:
    """`options` that are not None take the place of the section's keys."""
    given = {key: value for key, value in options.items() if value is not None}
    section, calibration = section.model_copy(update=given), isinstance(section, Calibration)
    reach = section.tokens
    if isinstance(section, Calibration) and suite is not None:
        reach = calibration_reach(section, suite.document.fidelity)
    if not isinstance(section.text, str):
        return Text(section, None, None, reach)
    if "text" in given or suite is None:
        content = read_option("--text", section.text, reach, calibration=calibration)
        return Text(section, content, user_path(section.text), reach)
    with at(suite.path, f"{type(section).__name__.lower()}.text"):
        content = read_source(section.text, suite.folder, tokens=reach, calibration=calibration)
    return Text(section, content, suite.folder / user_path(section.text), reach)


def find_calibration(
    scheme: Scheme, suite: Suite | None, text: str | None = None, tokens: int | None = None, context: int | None = None
) -> Text | None:
    options = {"text": text, "tokens": tokens, "context": context}
    if scheme.takes_calibration:
        return find_text((suite and suite.document.calibration) or Calibration(), suite, **options)
    if given := next((key for key, value in options.items() if value is not None), None):
        raise QbenchError(f'--{given}: "{scheme.name}" uses no calibration. Add a --method, or leave this out.')
    return None
