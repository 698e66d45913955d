"""The benchmark's latency, memory and agreement, each with its 95% interval."""

import math
import pickle
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from qbench.backends.onnxruntime.errors import Agreement
from qbench.measurements.speed import Rounds, Timer
from qbench.protocols.inputs import Round, TimingSetup
from qbench.stats import intervals
from qbench.stats.metrics import speed_metrics
from qbench.store.results import Metric
from qbench.store.suite_schema import Speed
from qbench_quantizers.onnx.running.sessions import Feed, Session

MIN_ROUNDS, _PROCESSES, _ROUND_SECONDS = intervals.MIN_UNITS, 4, 0.1


def latency(sessions: list[Session], feed: Feed, rounds: int) -> tuple[list[dict[str, Any]], dict[str, Any]]:
    """Returns the original's and the quantized model's milliseconds and the speed-up, timed as a suite's cells are."""
    original, quantized = (_timer(session, feed) for session in sessions)
    settings = Speed.model_construct(rounds=rounds, generate=1, max_seconds=math.inf)
    (speed,) = Rounds(settings, "", None).alternate(quantized, original).samples.speed
    sides = speed_metrics([speed.model_copy(update={"cell": speed.baseline})], True), speed_metrics([speed], False)
    return [_plain(side["latency_ms"]) for side in sides], _plain(sides[1]["forward_speedup"])


def _timer(session: Session, feed: Feed) -> Timer:
    """Returns a timer. Each of its rounds repeats the run for about `_ROUND_SECONDS`, and gives the mean."""
    runs = 2

    def time_round(*_: object) -> Round:
        nonlocal runs
        session.run(feed)  # the other model has filled the caches
        started = time.perf_counter()
        for _run in range(runs):
            session.run(feed)
        seconds = (time.perf_counter() - started) / runs
        runs = math.ceil(_ROUND_SECONDS / seconds)
        return Round(seconds, seconds, seconds, TimingSetup("forward", unit="runs"))

    return time_round


def peak_memory(path: Path, threads: int, feed: Feed) -> dict[str, Any]:
    command, peaks = [sys.executable, "-P", "-m", "qbench.onnx._memory"], []
    for _ in range(_PROCESSES):
        done = subprocess.run(command, input=pickle.dumps((path, threads, feed)), capture_output=True, check=False)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return _plain(intervals.exact(None, f"the process that measures it failed: {cause or done.returncode}"))
        peaks.append(int(done.stdout.split()[-1]))
    return _plain(intervals.mean(peaks))


def agreement(found: Agreement) -> dict[str, Any]:
    figures = found.figures()
    if "cosine" in figures:
        distance = intervals.positive_mean(1 - np.array(found.cosines))
        figures["cosine"] = _plain(intervals.transform(distance, lambda value: max(1 - value, -1)))
    for key in figures.keys() & {"top1_agreement", "equal"}:
        hits, sizes = np.array(found.matches).T
        is_single = (sizes == 1).all()
        share = intervals.share(hits.sum(), len(hits)) if is_single else intervals.clustered_share(hits / sizes, sizes)
        figures[key] = _plain(share)
    return figures


def _plain(metric: Metric) -> dict[str, Any]:
    return {"value": metric.value, **metric.model_dump(exclude_none=True)}
