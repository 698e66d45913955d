"""`qbench run`."""

import time
from collections import Counter
from pathlib import Path

from rich.console import Console

from qbench.cli.exits import Exit
from qbench.cli.progress import Progress, duration, make_console
from qbench.execute.engine import Options, Run
from qbench.report.files import PAGE
from qbench.report.gates import print_gates, remove_junit, unconfirmed, write_junit
from qbench.report.text import counted, visible
from qbench.report.views.terminal import print_comparison
from qbench.store.files import check_writable
from qbench.store.results import Cell
from qbench.suite.messages import at
from qbench_kernels.errors import QbenchError


def run_suite(suite: str, options: Options, *, exit_first: bool, junit_xml: Path | None) -> Exit:
    console, progress = make_console(), Progress()
    if junit_xml is not None and not options.collect_only:
        remove_junit(junit_xml)
    with Run(suite, options, progress) as run:
        _check_junit_path(junit_xml)
        total, selected = len(run.suite.cells), [cell.id for cell in run.selected]
        deselected = f", {total - len(selected)} deselected" if len(selected) < total else ""
        console.print(visible(f"{run.suite.path}: collected {counted(total, 'cell')}{deselected}"), style="bold")
        for notice in run.suite.notices:
            progress.notice(notice)
        if not selected:
            return Exit.NOTHING_SELECTED
        if options.collect_only:
            console.print("\n".join(map(visible, selected)))
            return Exit.PASSED
        progress.expect(selected)
        try:
            results = run.execute(exit_first=exit_first)
        except KeyboardInterrupt:
            progress.clear()
            console.print(f"\n{len(run.finished)} of {len(selected)} cells finished. Run again to measure the rest.")
            raise
        finally:
            progress.clear()
            cells, reached = run.finished, {cell.id for cell in run.finished}
            unreached = [cell_id for cell_id in selected if cell_id not in reached]
            if junit_xml is not None:
                write_junit(junit_xml, run.suite.name, cells, unreached)
    for cell_id, detail in progress.details.items():
        console.print(f"\nError in {visible(cell_id)}", style="bold red")
        console.print("\n".join(map(visible, detail.splitlines()[-30:])))
    print_comparison(results, console)
    if any(cell.gates or not cell.accepted for cell in cells):
        console.print("\nGates and failures", style="bold underline")
        print_gates(cells, console)
    console.print(f"\nReport: {visible(str(run.folder.path / PAGE))}")
    return print_tally(cells, len(unreached), console, f" in {duration(time.monotonic() - progress.started)}")


def print_tally(cells: list[Cell], unreached: int, console: Console, ending: str = "") -> Exit:
    counts = Counter[str](cell.status for cell in cells)
    counts["not run"] = unreached
    passed = bool(cells) and not unreached and all(cell.accepted for cell in cells)
    tally = ", ".join(f"{count} {status}" for status, count in counts.items() if count) or "no cells"
    if warning := unconfirmed(cells):
        console.print(f"{'WARNING':<12} {warning}", style="bold yellow", soft_wrap=True)
    console.print(tally + ending, style="bold green" if passed else "bold red")
    return Exit.PASSED if passed else Exit.FAILED


def _check_junit_path(path: Path | None) -> None:
    if path is None:
        return
    if path.is_dir() or path.suffix.lower() in (".json", ".toml", ".csv", ".md", ".html"):
        raise QbenchError(f"--junit-xml {path}: that could replace a folder, a suite or results. Name an .xml file.")
    with at("--junit-xml"):
        check_writable(path)
