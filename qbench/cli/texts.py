"""The text that a command works on: from its options, or else from the suite that declares its scheme."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from qbench.data.sources import data_roots
from qbench.data.text import read_source
from qbench.execute.workers import Worker
from qbench.measure.inputs import DataAccess
from qbench.store.cache import Cache
from qbench.store.files import user_path
from qbench.suite.load import Suite
from qbench.suite.messages import at
from qbench.suite.schema import BUILTIN_TEXT, Calibration, Fidelity
from qbench_kernels.errors import QbenchError
from qbench_quantizers.scheme import Scheme

PREPARE_DATA = "qbench.measure.preflight:prepare_data"


@dataclass(frozen=True)
class Text:
    section: Calibration | Fidelity
    content: str | None  # None: it is in a data set
    file: Path | None

    def read(self, worker: Worker, suite: Suite | None, data_dir: Path | None) -> str:
        if self.content is not None:
            return self.content
        assert suite is not None
        with at(suite.path, f"{type(self.section).__name__.lower()}.text"):
            prepared = worker.call(PREPARE_DATA, self.section.text, data_access(suite, data_dir), Cache())
            if prepared["unavailable"] is not None:
                raise QbenchError(prepared["unavailable"])
        return str(prepared["content"])


def data_access(suite: Suite | None, data_dir: Path | None) -> DataAccess:
    roots = data_roots(data_dir, suite.folder if suite else None)
    return DataAccess(roots, Cache().datasets, {})


def read_option(option: str, text: str, *, calibration: bool = False) -> str:
    with at(option):
        if not text.lower().startswith("builtin:") and not user_path(text).is_file():
            raise QbenchError(f"no such file: {text}. Name a text file, or {BUILTIN_TEXT}.")
        return read_source(text, Path(), calibration=calibration)


def find_text(section: Calibration | Fidelity, suite: Suite | None, **options: Any) -> Text:
    """`options` that are not None take the place of the section's keys."""
    given = {key: value for key, value in options.items() if value is not None}
    section, calibration = section.model_copy(update=given), isinstance(section, Calibration)
    if not isinstance(section.text, str):
        return Text(section, None, None)
    if "text" in given or suite is None:
        return Text(section, read_option("--text", section.text, calibration=calibration), user_path(section.text))
    with at(suite.path, f"{type(section).__name__.lower()}.text"):
        content = read_source(section.text, suite.folder, calibration=calibration)
    return Text(section, content, suite.folder / user_path(section.text))


def find_calibration(
    scheme: Scheme, suite: Suite | None, text: str | None = None, tokens: int | None = None, context: int | None = None
) -> Text | None:
    options = {"text": text, "tokens": tokens, "context": context}
    if scheme.takes_calibration:
        return find_text((suite and suite.document.calibration) or Calibration(), suite, **options)
    if given := next((key for key, value in options.items() if value is not None), None):
        raise QbenchError(f'--{given}: "{scheme.name}" uses no calibration. Add a --method, or leave this out.')
    return None
