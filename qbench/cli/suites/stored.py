"""The commands that read stored results."""

from pathlib import Path

from qbench.cli.exits import Exit
from qbench.cli.progress import make_console
from qbench.cli.suites.run import print_tally
from qbench.gates.stored import judge_stored
from qbench.report.files import check_replaceable, write_reports
from qbench.report.gates import print_gates
from qbench.report.text import visible
from qbench.report.views.terminal import print_comparison
from qbench.store.results import UnfinishedError, check_file, load_results, results_file


def rewrite_reports(path: Path, figures: str | None) -> None:
    results, console = load_results(path), make_console()
    check_replaceable(results_file(path).parent)
    written = write_reports(results, results_file(path).parent, figures=figures)
    print_comparison(results, console)
    console.print(visible(f"Wrote {', '.join(map(str, written))}"))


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
    print_gates(reached, console)
    if baseline is not None:
        if all(gate.kind != "max_regression" for cell in results.cells for gate in cell.gates):
            console.print("--baseline is not used: the suite has no max_regression gate.", style="yellow")
        elif results_file(baseline).samefile(results_file(path)):
            console.print("--baseline is these same results, so no regression can show.", style="yellow")
    return print_tally(reached, len(results.pending), console)
