"""Writes the reports beside results.json."""

from contextlib import suppress
from pathlib import Path

from qbench.report.content.document import Report
from qbench.report.local_paths import without_local_paths
from qbench.report.plots.data import model_plots
from qbench.report.views.markdown import render_markdown
from qbench.report.views.page import render_html, write_figures
from qbench.report.views.spreadsheet import render_csv
from qbench.store.examples import Examples
from qbench.store.files import previous
from qbench.store.results import FILE_NAME, Results
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_text

CSV, MARKDOWN, PAGE = "results.csv", "report.md", "report.html"
_MARKS = {CSV: b"id,model,scheme,status,", MARKDOWN: b"# qbench report: ", PAGE: b"<title>qbench report: "}


def write_reports(
    results: Results, folder: Path, examples: Examples | None = None, *, plots: bool = True, figures: str | None = None
) -> list[Path]:
    """Without `plots` the page has none, which is far quicker. With `figures`, each is also a file of that type."""
    results = without_local_paths(results)
    report = Report(results, examples)
    # All are rendered before any is written, so that a failure leaves no mix of old and new reports.
    contents = {CSV: render_csv(results), MARKDOWN: render_markdown(report), PAGE: render_html(report, plots=plots)}
    for name, content in contents.items():
        write_text(folder / name, content)
    written = [folder / name for name in contents]
    if figures:
        named = [(model.name, plot) for model in report.models for plot in model_plots(model.cells, model.fronts)]
        written += write_figures(named, folder / "figures", figures)
    return written


def remove_reports(folder: Path) -> None:
    for name in _MARKS:
        if _is_ours(folder / name):
            (folder / name).unlink()


def check_replaceable(folder: Path) -> None:
    """The reports have common names, so outside a results folder one may be somebody's own work.

    Other programs write a results.json too.
    """
    for results in (folder / FILE_NAME, previous(folder / FILE_NAME)):
        with suppress(OSError):  # writing reports that, with its cause
            if b'"format_version"' in results.read_bytes():
                return
    for name in _MARKS:
        if _is_ours(folder / name) is False:
            raise QbenchError(f"{folder / name}: qbench did not write this file. Move it, or use another folder.")


def _is_ours(report: Path) -> bool | None:
    """None when it is missing, empty or unreadable."""
    with suppress(OSError), report.open("rb") as file:
        if start := file.read(1024):
            return _MARKS[report.name] in start
    return None
