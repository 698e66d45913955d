"""Estimates the time that a run has left, from the steps that it has timed so far."""

import time
from collections.abc import Callable
from statistics import fmean

from qbench.protocols.jobs import SPEED, WEIGHTS, Job


class Forecast:
    def __init__(self, jobs: list[Job], clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # The work in a step is taken to grow with the model, and doubles where the baseline is timed too.
        self._work = {
            (job.cell_id, step): max(job.parameters, 1) * (2 if step == SPEED and job.scheme else 1)
            for job in jobs
            for step in (WEIGHTS, *job.steps)
        }
        self._rates: dict[str, list[float]] = {}  # step -> seconds for each unit of work
        self._running: dict[str, tuple[str, float, float]] = {}  # cell -> step, start, share done

    def update(self, cell_id: str, step: str, done: float) -> None:
        running = self._running.get(cell_id)
        if running is not None and running[0] != step:
            self._end_step(cell_id)
        self._running[cell_id] = step, running[1] if running and running[0] == step else self._clock(), done

    def end_cell(self, cell_id: str, *, completed: bool) -> None:
        if completed and cell_id in self._running:
            self._end_step(cell_id)
        self._running.pop(cell_id, None)
        self._work = {key: work for key, work in self._work.items() if key[0] != cell_id}

    def seconds_left(self) -> float | None:
        if not self._rates:
            return None
        rates = {step: fmean(seen[-4:]) for step, seen in self._rates.items()}
        done = {(cell_id, step): share for cell_id, (step, _, share) in self._running.items()}
        typical = fmean(rates.values())
        total = sum(work * (1 - done.get(key, 0)) * rates.get(key[1], typical) for key, work in self._work.items())
        return total / max(len(self._running), 1)

    def _end_step(self, cell_id: str) -> None:
        step, start, _ = self._running.pop(cell_id)
        if work := self._work.pop((cell_id, step), None):
            self._rates.setdefault(step, []).append((self._clock() - start) / work)
