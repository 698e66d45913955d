"""A suite as pytest's tree: the file, a collector for each model, and a test for each cell."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import pytest

from qbench.execute.engine import results_folder
from qbench.protocols.jobs import CellSpec
from qbench.pytest_plugin import verdict
from qbench.pytest_plugin.driver import Driver, write_summary
from qbench.pytest_plugin.options import engine_options, is_xdist_worker
from qbench.pytest_plugin.verdict import record_timings
from qbench.report.text import visible
from qbench_kernels.errors import QbenchError

_PLUGIN_NAME = "qbench-suites"
_DRY_RUNS = ("collectonly", "setuponly", "showfixtures", "show_fixtures_per_test")  # these collect, and run no test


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
        record_timings(self, finished.cell, cached=finished.cached)
        verdict.conclude(self, [finished.cell])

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
