"""A suite's section in pytest's closing summary."""

import io

import pytest
from rich.console import Console

from qbench.pytest_plugin.driver import Driver
from qbench.pytest_plugin.options import with_pytest_flags
from qbench.report.files import PAGE
from qbench.report.gates import explain_cell
from qbench.report.text import listed, visible
from qbench.report.views.terminal import print_comparison


def write_summary(terminal: pytest.TerminalReporter, driver: Driver) -> None:
    """Writes a suite's closing section. Skips are shown at any verbosity, since their cells count as passed."""
    terminal.section(visible(f"qbench: {driver.suite.name}"))
    if driver.results is not None and terminal.config.get_verbosity() >= 0:
        table = io.StringIO()
        print_comparison(driver.results, Console(file=table, force_terminal=False, highlight=False, markup=False))
        terminal.line(with_pytest_flags(table.getvalue().strip("\n")) + "\n")
    for caveat in _caveats(driver):
        terminal.line(visible(with_pytest_flags(caveat)), yellow=True)
    if driver.results is not None:
        terminal.line(visible(f"Report: {driver.folder / PAGE}"))


def _caveats(driver: Driver) -> list[str]:
    tested, cells_by_caveat = {spec.id for spec in driver.wanted}, dict[str, list[str]]()
    for cell in (finished.cell for finished in driver.done.values()):
        caveats = [gate.message for gate in cell.gates if gate.status == "skipped"]
        if cell.id not in tested:
            caveats += [f"this baseline was not selected, and did not pass: {cause}" for cause in explain_cell(cell)]
        for caveat in caveats:
            cells_by_caveat.setdefault(caveat, []).append(cell.id)
    grouped = [f"{listed(ids, limit=3)}: {caveat}" for caveat, ids in cells_by_caveat.items()]
    return [*dict.fromkeys(driver.notices), *grouped]
