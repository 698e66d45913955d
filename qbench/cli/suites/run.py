"""What `qbench run`, `report` and `gate` print."""

import time
from collections import Counter
from pathlib import Path

from rich.console import Console

from qbench.cli.output import Exit
from qbench.cli.progress import Progress, make_console
from qbench.execute.engine import Options, Run
from qbench.execute.folder import suite_of
from qbench.gates.judge import judge_stored
from qbench.report.files import PAGE, check_replaceable, write_reports
from qbench.report.gates import print_gates, remove_junit, unconfirmed, write_junit
from qbench.report.next_steps import NextSteps
from qbench.report.text import counted, duration, visible
from qbench.report.views.terminal import print_comparison, print_examples
from qbench.store.examples import Examples, load_examples
from qbench.store.files import check_writable, from_here
from qbench.store.results import Cell, Results, UnfinishedError, check_file, load_results, results_file
from qbench_quantizers.common.errors import QbenchError, at

_MORE = "  (-v prints every table)"


def run_suite(
    suite: str, options: Options, *, exit_first: bool, junit_xml: Path | None, verbose: bool, is_listed: bool = False
) -> Exit:
    """`is_listed` says that the sizes of the suite's files have been shown."""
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
        if run.suite.files.on_the_hub and not is_listed:
            progress.files(run.suite.files.rows())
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
                write_junit(junit_xml, cells, unreached, run.next_steps())
    for cell_id, detail in progress.details.items():
        console.print(f"\nError in {visible(cell_id)}", style="bold red")
        console.print("\n".join(map(visible, detail.splitlines()[-30:])))
    print_comparison(results, console, run.next_steps(), verbose=verbose)
    if options.show:
        stored = _first_examples(run.folder.path, results, options.show)
        print_examples(results, {name: own for name, own in stored.items() if name in selected}, console)
        if not stored.keys() & set(selected):
            console.print(
                "\nNo example to show: no cell has a KL above 0 on [fidelity], or an item of [tasks] that flipped."
            )
    console.print(f"\nReport: {visible(str(run.folder.path / PAGE))}{'' if verbose else _MORE}")
    return _print_tally(cells, len(unreached), console, f" in {duration(time.monotonic() - progress.started)}")


def _print_tally(cells: list[Cell], unreached: int, console: Console, ending: str = "") -> Exit:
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


def rewrite_reports(path: Path, figures: str | None, show: int | None, *, verbose: bool) -> None:
    results, console = load_results(path), make_console()
    check_replaceable(results_file(path).parent)
    examples = {} if show == 0 else _first_examples(results_file(path).parent, results, show)
    written = write_reports(results, results_file(path).parent, examples, figures=figures)
    print_comparison(results, console, _next_steps(results, path), verbose=verbose)
    if show:
        print_examples(results, examples, console)
        most = max((len(one.replies) for one in examples.values()), default=0)
        if most < show and any(cell.generates and cell.value("kl") for cell in results.cells):
            stored = f"at most {most} of each cell's replies" if most else "no replies"
            console.print(f"\nThe run stored {stored}. To generate {show}, give `qbench run` the option --show {show}.")
        elif not examples:
            console.print("\nNo example is stored beside these results.")
    console.print("\n" + visible(f"Wrote {', '.join(map(str, written))}{'' if verbose else _MORE}"))


def _next_steps(results: Results, path: Path, baseline: Path | None = None) -> NextSteps:
    out = from_here(results_file(path).parent)
    return NextSteps.of(results, suite_of(path, results.suite), baseline and from_here(baseline), out)


def _first_examples(folder: Path, results: Results, count: int | None) -> Examples:
    return {name: own.head(count) for name, own in load_examples(folder, results).items()}


def judge(path: Path, baseline: Path | None) -> Exit:
    console = make_console()
    try:
        check_file(results_file(path))
    except UnfinishedError as error:
        console.print(visible(str(error)), style="bold red", soft_wrap=True)
        return Exit.FAILED
    results = judge_stored(path, baseline)
    # A cell that the run did not reach may be there with an earlier run's figures.
    reached = [cell for cell in results.cells if cell.id not in results.pending]
    print_gates(reached, console, _next_steps(results, path, baseline))
    if baseline is not None:
        if all(gate.kind != "max_regression" for cell in results.cells for gate in cell.gates):
            console.print("--baseline is not used by any gate: the suite has no max_regression gate.", style="yellow")
        elif results_file(baseline).samefile(results_file(path)):
            console.print("--baseline is these same results, so no regression can show.", style="yellow")
    return _print_tally(reached, len(results.pending), console)
