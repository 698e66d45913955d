"""A suite as pytest's tree: the file, a collector for each model, and a test for each cell, which a driver runs."""

import io
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest
from rich.console import Console

from qbench.execute.engine import Options, Run, results_folder
from qbench.execute.listener import Listener
from qbench.protocols.jobs import CellSpec
from qbench.pytest_plugin import verdict
from qbench.pytest_plugin.options import engine_options, is_xdist_worker, with_pytest_flags
from qbench.report.content.document import Report
from qbench.report.files import PAGE
from qbench.report.gates import explain_cell
from qbench.report.text import listed, visible
from qbench.report.views.terminal import print_comparison
from qbench.store.results import Cell, Results
from qbench_kernels.errors import QbenchError

_PLUGIN_NAME = "qbench-suites"
_DRY_RUNS = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test")  # these collect, and run no test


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
        self.next_steps = self._unused.next_steps()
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
    verbosity = terminal.config.get_verbosity()
    if driver.results is not None and verbosity >= 0:
        console = Console(file=(table := io.StringIO()), force_terminal=False, highlight=False, markup=False)
        print_comparison(driver.results, console, driver.next_steps, verbose=verbosity > 0)
        terminal.line(with_pytest_flags(table.getvalue().strip("\n")) + "\n")
    elif driver.results is not None:
        report = Report(driver.results)
        for model in report.models:
            terminal.line(visible(f"{model.name}: {model.answer.headline}"), bold=True)
        for caution in report.cautions:
            terminal.line(visible(caution), yellow=True)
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


class SuiteFile(pytest.File):
    def collect(self) -> Iterator["ModelCells"]:
        try:
            if is_xdist_worker(self.config):
                raise QbenchError(
                    f"{self.path.name}: a suite cannot run under pytest-xdist: each cell uses every core, "
                    "and a timed one needs the machine to itself. Run suites apart, with -n 0."
                )
            driver = Suites.of(self.config).driver(self.path)
        except QbenchError as error:
            with suppress(QbenchError):  # the first error is the one to show
                _withdraw_results(self.path, self.config)
            raise self.CollectError(verdict.printable(str(error))) from None
        by_model: dict[str, list[CellSpec]] = {}
        for spec in driver.suite.cells:
            by_model.setdefault(spec.model.name, []).append(spec)
        for name, specs in by_model.items():
            yield ModelCells.from_parent(self, name=visible(name), driver=driver, specs=specs)


class ModelCells(pytest.Collector):
    def __init__(self, *, driver: Driver, specs: list[CellSpec], **node: Any) -> None:
        super().__init__(**node)
        self._driver, self._specs = driver, specs

    def collect(self) -> Iterator["CellTest"]:
        for spec in self._specs:
            yield CellTest.from_parent(self, name=visible(spec.scheme_name), driver=self._driver, spec=spec)


class CellTest(pytest.Item):
    def __init__(self, *, driver: Driver, spec: CellSpec, **node: Any) -> None:
        super().__init__(**node)
        self.driver, self.spec = driver, spec
        self.extra_keyword_matches.add(spec.id)
        if driver.suite.document.speed is not None and self.config.getoption("benchmark_only", False):
            self.fixturenames = ["benchmark"]  # how --benchmark-only knows a benchmark

    def runtest(self) -> None:
        try:
            finished = self.driver.result(self.spec)
        except QbenchError as error:
            if self.driver.refusal and all(getattr(item, "driver", None) is self.driver for item in self.session.items):
                self.session.shouldfail = "the suite cannot start"  # every other test would say the same
            verdict.fail(str(error))
        self.add_report_section("call", "qbench worker", verdict.printable(finished.detail))
        verdict.record_metrics(self, finished.cell)
        verdict.record_timings(self, finished.cell, cached=finished.cached)
        verdict.conclude(self, [finished.cell], self.driver.next_steps.lines(finished.cell))

    def reportinfo(self) -> tuple[Path, int, str]:
        return self.path, 0, visible(self.spec.id)


class Suites:
    """The suites of one pytest session. It becomes a plug-in when the first is collected."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._drivers: dict[Path, Driver] = {}

    @classmethod
    def of(cls, config: pytest.Config) -> "Suites":
        suites: Suites | None = config.pluginmanager.get_plugin(_PLUGIN_NAME)
        if suites is None:
            config.pluginmanager.register(suites := cls(config), _PLUGIN_NAME)
        return suites

    def driver(self, path: Path) -> Driver:
        if path not in self._drivers:
            self._drivers[path] = Driver(path, engine_options(self._config, path.stem))
        return self._drivers[path]

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        """By now -k, --lf and --deselect have had their say."""
        for item in session.items:
            if isinstance(item, CellTest) and item.get_closest_marker("skip") is None:
                item.driver.wanted.append(item.spec)
        owners: dict[Path, Path] = {}
        for path, driver in self._drivers.items():
            if driver.wanted and (other := owners.setdefault(driver.folder.resolve(), path)) != path:
                raise pytest.UsageError(
                    visible(f"{other} and {path} would both write their results to {driver.folder}. Run them apart.")
                )
        for path in owners.values():
            try:
                _withdraw_results(path, self._config)
            except QbenchError as error:
                raise pytest.UsageError(verdict.printable(str(error))) from None

    @pytest.hookimpl(tryfirst=True)
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        for driver in self._drivers.values():
            try:
                driver.close()
            except QbenchError as error:
                driver.notice(str(error))
                session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: pytest.TerminalReporter) -> None:
        for driver in self._drivers.values():
            if driver.done:
                write_summary(terminalreporter, driver)


def _withdraw_results(suite: Path, config: pytest.Config) -> None:
    if not any(config.getoption(name, False) for name in _DRY_RUNS):
        results_folder(suite, engine_options(config, suite.stem), lambda _: None).withdraw()
