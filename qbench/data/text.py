"""The text that a suite names for fidelity or calibration."""

from pathlib import Path

from qbench.data import python_docs
from qbench.store.files import read_text, user_path
from qbench.suite.schema import BUILTIN_TEXT
from qbench_kernels.errors import QbenchError


def read_source(source: str, base: Path, *, calibration: bool = False) -> str:
    if source.lower() == BUILTIN_TEXT:
        return python_docs.calibration_text() if calibration else python_docs.evaluation_text()
    if source.lower().startswith("builtin:"):
        raise QbenchError(f'unknown built-in text "{source}". The only one is "{BUILTIN_TEXT}".')
    path = base / user_path(source)
    if not path.is_file():
        raise QbenchError(
            f"no such file: {path}. Name a text file relative to the suite, "
            f'"{BUILTIN_TEXT}", or a data set: {{ dataset = "org/name" }}.'
        )
    text = read_text(path)
    if not text.strip():
        raise QbenchError(f"{path} is empty. Name a file with text in it.")
    return text
