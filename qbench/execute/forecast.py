"""Estimates the time that a run has left, from the steps that it has timed so far."""

import time
from collections import Counter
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
        self._left = Counter[str]()  # the sum of that work, by step
        for (_, step), work in self._work.items():
            self._left[step] += work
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
        for step in self._left:
            self._left[step] -= self._work.pop((cell_id, step), 0)

    def seconds_left(self) -> float | None:
        if not self._rates:
            return None
        rates = {step: fmean(seen[-4:]) for step, seen in self._rates.items()}
        done = [(step, self._work.get((cell, step), 0) * share) for cell, (step, _, share) in self._running.items()]
        typical = fmean(rates.values())
        left, past = (sum(work * rates.get(step, typical) for step, work in one) for one in (self._left.items(), done))
        return (left - past) / max(len(self._running), 1)

    def _end_step(self, cell_id: str) -> None:
        step, start, _ = self._running.pop(cell_id)
        if work := self._work.pop((cell_id, step), None):
            self._left[step] -= work
            self._rates.setdefault(step, []).append((self._clock() - start) / work)
