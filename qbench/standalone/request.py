"""What a command asks of its worker: a model, a scheme, and the texts and tasks that go with them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from qbench.artifacts.models import ModelRef
from qbench.data.conversations import Corpus
from qbench.data.sources import data_roots
from qbench.data.text import read_source
from qbench.execute.engine import checked_data_dir
from qbench.protocols.inputs import DataAccess, TaskRequest
from qbench.store.cache import Cache
from qbench.store.suite_schema import BUILTIN_TEXT, NAMED_TEXTS, Calibration, Fidelity
from qbench.suite.load import Suite
from qbench_quantizers.common.devices import parse_device
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import user_path
from qbench_quantizers.planning.scheme import Scheme

_Section = TypeVar("_Section", Calibration, Fidelity)


@dataclass(frozen=True)
class Request:
    model: ModelRef
    scheme: Scheme
    device: str
    trust_remote_code: bool
    access: DataAccess
    suite: Path | None  # the file that declares the scheme
    calibration: Calibration | None  # None: the scheme takes none
    fidelity: Fidelity | None  # this and the tasks are scored, and so are held out of the calibration text
    tasks: Sequence[TaskRequest]

    @property
    def folder(self) -> Path:
        """The folder that the paths of texts and tasks are relative to."""
        return self.suite.absolute().parent if self.suite else Path()


def make_request(
    model: ModelRef, scheme: Scheme, suite: Suite | None, device: str, data_dir: Path | None, trust_remote_code: bool
) -> Request:
    """Returns a request with the suite's texts and tasks, or without a suite the default calibration."""
    roots = data_roots(checked_data_dir(data_dir), suite.folder if suite else None)
    settings = parse_device(device), trust_remote_code, DataAccess(roots, Cache().datasets, {})
    calibration = ((suite and suite.document.calibration) or Calibration()) if scheme.takes_calibration else None
    if suite is None:
        return Request(model, scheme, *settings, None, calibration, None, ())
    return Request(model, scheme, *settings, suite.path, calibration, suite.document.fidelity, suite.task_requests())


def with_options(section: _Section, text: str | None, **options: int | None) -> _Section:
    """Returns a suite's section with the options that were given in place of its keys."""
    section = section.model_copy(update={key: value for key, value in options.items() if value is not None})
    if text is None:
        return section
    read_option("--text", text, section.tokens)  # so that a bad file is refused before anything is downloaded
    return section.model_copy(update={"text": str(file.absolute()) if (file := text_file(text)) else text})


@contextmanager
def as_flags(section: str) -> Iterator[None]:
    """Errors inside it name a command's options in place of the section's keys."""
    try:
        yield
    except QbenchError as error:
        raise QbenchError(str(error).replace(f"{section}.", "--")) from None


def text_file(text: str) -> Path | None:
    """Returns the path of a text, or None for a built-in one."""
    return None if text.lower().startswith(NAMED_TEXTS) else user_path(text)


def read_option(option: str, text: str, tokens: int | None, *, calibration: bool = False) -> Corpus:
    """Returns the text that an option names: enough of it for `tokens`, or else all of it."""
    with at(option):
        if (file := text_file(text)) and not file.is_file():
            raise QbenchError(f"no such file: {text}. Name a text file, or {BUILTIN_TEXT}.")
        return read_source(text, Path(), tokens=tokens, calibration=calibration)
