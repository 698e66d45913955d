"""Drives the engine a cell at a time, in whatever order pytest asks, and sums up the run."""

import io
from dataclasses import dataclass
from pathlib import Path

import pytest
from rich.console import Console

from qbench.execute.engine import Options, Run
from qbench.execute.listener import Listener
from qbench.protocols.jobs import CellSpec
from qbench.pytest_plugin.options import with_pytest_flags
from qbench.report.files import PAGE
from qbench.report.gates import explain_cell
from qbench.report.text import listed, visible
from qbench.report.views.terminal import print_comparison
from qbench.store.results import Cell, Results
from qbench_kernels.errors import QbenchError


@dataclass(frozen=True)
class Finished:
    cell: Cell
    cached: bool
    detail: str  # the traceback or the last output of a crash


class Driver(Listener):
    """Runs one suite's cells. The constructor checks the suite, and nothing starts until a cell is asked for."""

    def __init__(self, path: Path, options: Options) -> None:
        self._path, self._options = path, options
        self._unused: Run | None = Run(path, options, self)
        self._run: Run | None = None
        self.suite, self.folder = self._unused.suite, self._unused.folder.path
        self.wanted: list[CellSpec] = []
        self.done: dict[str, Finished] = {}  # by id, with the baselines that no test asked for
        self.notices = list(self.suite.notices)
        self.results: Results | None = None
        self.refusal: str | None = None  # why the suite cannot start

    def notice(self, text: str) -> None:
        self.notices.append(text)

    def finished(self, cell: Cell, *, cached: bool, detail: str) -> None:
        self.done[cell.id] = Finished(cell, cached, detail)

    def result(self, spec: CellSpec) -> Finished:
        if spec.id not in self.done:
            if self._run is None or spec not in self._run.selected:
                self.close()
                self._run = self._start([spec, *self._remaining()])
            try:
                self._run.result(spec)
            except BaseException:
                # A time-out or Ctrl-C can leave a worker in mid-call. Its late answer must not reach another cell.
                self.close()
                raise
        if not self._remaining():
            self.close()  # the tests that follow get the memory back
        return self.done[spec.id]

    def close(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            run.close()
            self.results = run.save()

    def _remaining(self) -> list[CellSpec]:
        return [spec for spec in self.wanted if spec.id not in self.done]

    def _start(self, cells: list[CellSpec]) -> Run:
        if self.refusal is not None:
            raise QbenchError(self.refusal)
        run, self._unused = self._unused or Run(self._path, self._options, self), None
        run.selected = run.with_baselines(cells)
        try:
            run.start()
        except BaseException as error:
            run.close()
            self.refusal = str(error) if isinstance(error, QbenchError) else None
            raise
        return run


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
