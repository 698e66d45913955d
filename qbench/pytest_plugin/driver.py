"""Drives the engine a cell at a time, in whatever order pytest asks, and sums up the run."""

from dataclasses import dataclass
from pathlib import Path

from qbench.execute.engine import Options, Run
from qbench.execute.listener import Listener
from qbench.protocols.jobs import CellSpec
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
