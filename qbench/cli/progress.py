"""A line for each finished cell, and on a terminal a status line beneath them."""

import sys
import threading
import time
from collections.abc import Iterable
from typing import Self

from rich.cells import cell_len, set_cell_size
from rich.console import Console
from rich.text import Text

from qbench.cli.output import aligned
from qbench.execute.forecast import Forecast
from qbench.execute.listener import Listener
from qbench.protocols.jobs import WEIGHTS, Job
from qbench.report import text
from qbench.report.content.runtimes import large_gap
from qbench.report.gates import STATUS_STYLES
from qbench.store.results import Cell

_LOG_SECONDS = 15


def make_console() -> Console:
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    return Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def print_notices(notices: Iterable[str]) -> None:
    for notice in notices:
        make_console().print(text.visible(f"Notice: {text.sentence(notice)}"), style="yellow")


def finish(summary: str, notices: Iterable[str]) -> None:
    """Prints a command's notices, and then its last line."""
    print_notices(notices)
    make_console().print(text.visible(summary))


class Progress(Listener):
    """Shows a run on the console. It redraws only on an event: an animation would take a core from the timed worker."""

    def __init__(self, console: Console | None = None) -> None:
        self._console, self._lock = console or make_console(), threading.RLock()
        self._forecast = Forecast([])
        self._total = self._done = self._width = 0
        self.started = time.monotonic()
        self.details: dict[str, str] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def expect(self, cell_ids: list[str]) -> None:
        self._total, self._done = len(cell_ids), 0
        self._width = max((cell_len(text.visible(cell_id)) for cell_id in cell_ids), default=0)

    def activity(self, words: str) -> None:
        self._status(words)

    def notice(self, words: str) -> None:
        self._line(Text(text.visible(words), "yellow"))

    def announce(self, words: str) -> None:
        self._line(Text(text.visible(words)))

    def files(self, rows: list[tuple[str, str, str]]) -> None:
        for line in aligned(rows, right=[1]):
            self.announce(f"  {line}")

    def planned(self, jobs: list[Job]) -> None:
        self._forecast = Forecast(jobs)

    def progress(self, cell_id: str, step: str, done: float) -> None:
        with self._lock:
            self._forecast.update(cell_id, step, done)
            doing = "loading" if step == WEIGHTS else f"{step} {done:.0%}"
            self._status(f"{self._position()} {cell_id}: {doing}")

    def finished(self, cell: Cell, *, cached: bool, detail: str) -> None:
        with self._lock:
            self._done += 1
            self._forecast.end_cell(cell.id, completed=cell.status != "error")
            if detail:
                self.details[cell.id] = detail
            name = set_cell_size(text.visible(cell.id), self._width)
            status = (f" {cell.status.upper():<6} ", STATUS_STYLES[cell.status])
            position = (f"  {self._position()}{' cached' if cached else ''}", "dim")
            gap = f"  LARGE GAP: KL {text.significant(kl)} from exact decode" if (kl := large_gap(cell)) else ""
            self._line(Text.assemble(name, status, text.visible(_headline(cell)), (gap, "yellow"), position))

    def clear(self) -> None:
        self._status("")

    def _position(self) -> str:
        left = self._forecast.seconds_left()
        return f"[{self._done}/{self._total}" + (f", about {text.duration(max(left, 1))} left]" if left else "]")

    def _line(self, line: Text) -> None:
        with self._lock:
            self.clear()
            self._console.print(line)

    def _status(self, words: str) -> None:
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            shown = set_cell_size(text.visible(words), self._console.width - 1).rstrip()
            self._console.file.write(f"\r\x1b[K{shown}")
            self._console.file.flush()


class LoggedProgress(Progress):
    """As `Progress`, for work whose steps are long. In a log, which has no status line, it prints one now and then."""

    _logged = 0.0

    def _line(self, line: Text) -> None:
        super()._line(line)
        self._logged = time.monotonic()

    def _status(self, words: str) -> None:
        now = time.monotonic()
        words = words and f"  {words} ({text.duration(now - self.started)})"
        if self._console.is_terminal and not self._console.is_dumb_terminal:
            super()._status(words)
        elif words and now - max(self._logged, self.started) >= _LOG_SECONDS:
            self._line(Text(text.visible(words)))


def _headline(cell: Cell) -> str:
    parts = []
    if (bits := cell.value("bits_per_weight")) is not None:
        parts.append(f"{bits:5.2f} bits")
    if (kl := cell.value("kl")) is not None:
        parts.append(f"KL {text.significant(kl):<7}")
    if (bound := cell.value("kl_topk")) is not None:
        parts.append(f"KL at least {text.significant(bound)}")
    for stage in ("decode", "forward"):
        if (speedup := cell.value(f"{stage}_speedup")) is not None:
            against = f" of {cell.timed_against}" if cell.has_own_backend else ""
            parts.append(f"{stage} {text.times(speedup)}{against}")
    return "  ".join(parts)
