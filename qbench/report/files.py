"""Writes the reports beside results.json."""

from collections.abc import Iterable
from pathlib import Path

from qbench.report.document import build_report
from qbench.report.markdown import render_markdown
from qbench.report.page import render_html
from qbench.report.spreadsheet import render_csv
from qbench.store.files import write_text
from qbench.store.results import Results
from qbench_kernels.errors import QbenchError

FILE_NAMES = {"csv": "results.csv", "md": "report.md", "html": "report.html"}


def write_reports(results: Results, folder: Path, only: Iterable[str] = tuple(FILE_NAMES)) -> list[Path]:
    """Writes each kind of report in `only`, and returns the paths."""
    kinds = list(dict.fromkeys([only] if isinstance(only, str) else only))
    for kind in kinds:
        if kind not in FILE_NAMES:
            raise QbenchError(f"unknown kind of report {kind!r}. Choose from {', '.join(FILE_NAMES)}.")
    report = build_report(results)
    renderers = {
        "csv": lambda: render_csv(results),
        "md": lambda: render_markdown(report),
        "html": lambda: render_html(report),
    }
    # All are rendered before any is written, so that a failure leaves no mix of old and new reports.
    contents = {folder / FILE_NAMES[kind]: renderers[kind]() for kind in kinds}
    for path, content in contents.items():
        write_text(path, content)
    return list(contents)
