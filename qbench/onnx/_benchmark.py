"""`qbench.onnx.benchmark`."""

import math
import pickle
import subprocess
import sys
import time
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from qbench.backends.onnxruntime.errors import Agreement, agreements, weight_errors
from qbench.onnx._arguments import Moments, PathLike, Samples, as_path, feeds_of, whole_number
from qbench.onnx._info import describe
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.errors import at
from qbench_quantizers.onnx.graph.files import read_model
from qbench_quantizers.onnx.graph.rewriting import normalize
from qbench_quantizers.onnx.quantizing.weights import find_weights
from qbench_quantizers.onnx.running.sessions import Feed, RuntimeRefusal, Session
from qbench_quantizers.onnx.running.signature import random_feeds

if TYPE_CHECKING:
    from qbench.store.results import Metric

_SIDES = ("original", "quantized")
_RANDOM_FEEDS, _PROCESSES = 8, 4
_ROUND_SECONDS = 0.1


def benchmark(
    original: PathLike,
    quantized: PathLike,
    *,
    inputs: Samples | None = None,
    rounds: int = 12,
    threads: int | None = None,
    image_mean: Moments = None,
    image_std: Moments = None,
) -> dict[str, Any]:
    """Compares two files' structure, size, weights, outputs, latency and memory. The first feed is the one timed."""
    from qbench.stats import intervals  # scipy is slow to import, and the other commands do without

    paths = [as_path(original, "original"), as_path(quantized, "quantized")]
    rounds = whole_number(rounds, "--rounds", intervals.MIN_UNITS)
    threads = 0 if threads is None else whole_number(threads, "--threads", 1)
    models = [read_model(path) for path in paths]
    sides = dict(zip(_SIDES, map(describe, models), strict=True))
    _check_ports(*sides.values())
    (given,) = feeds_of(models[0], image_mean, image_std, inputs)
    for path, model in zip(paths, models, strict=True):
        with at(path):
            normalize(model.proto)
    errors, total = weight_errors(*models)
    shapes = {weight.label: list(weight.shape) for weight in find_weights(models[0].proto.graph)}
    try:
        feeds = given or random_feeds(models[0].proto.graph, _RANDOM_FEEDS)
    except QbenchError as error:
        raise QbenchError(f"{paths[0]}: {error} Give real inputs with --inputs.") from None
    del models, model

    first, origin = next(iter(feeds)), given.origin if given else "random inputs"
    sessions = [_started(path, threads, first, origin) for path in paths]
    found = agreements((feed, *(session.run(feed, sessions[0].outputs) for session in sessions)) for feed in feeds)  # type: ignore[misc]
    seconds = _time(sessions, first, rounds)
    del sessions
    for side, path, times in zip(sides.values(), paths, seconds, strict=True):
        side["latency_ms"] = _plain(intervals.transform(intervals.mean(np.log(times)), lambda log: 1e3 * np.exp(log)))
        side["peak_memory_bytes"] = _memory(path, threads, first)
    notices = list(given.notices if given else ())
    if lost := [name for name, row in errors.items() if row["stored_as"] is None]:
        notices.append(
            f"{len(lost)} tensors, such as {lost[0]}, were not found in the quantized file, and have no error"
        )
    return {
        **sides,
        "compression": sides["original"]["bytes"] / sides["quantized"]["bytes"],
        "speedup": _plain(intervals.transform(intervals.mean(np.log(np.divide(seconds[0], seconds[1]))), np.exp)),
        "weight_mse": total["mse"],
        "weight_sqnr_db": total["sqnr_db"],
        "tensors": [{"name": name, "shape": shapes[name], **row} for name, row in errors.items()],
        "inputs": origin,
        "runs": len(feeds),
        "timed_shapes": {name: list(value.shape) for name, value in first.items()},
        "outputs": {name: _with_intervals(one) for name, one in found.items()},
        "notices": notices,
    }


def _check_ports(first: dict[str, Any], second: dict[str, Any]) -> None:
    for kind in ("inputs", "outputs"):
        ours, theirs = (sorted(port["name"] for port in side[kind]) for side in (first, second))
        if ours != theirs:
            raise QbenchError(
                f"the {kind} of {first['path']} are {ours}, and those of {second['path']} are {theirs}. "
                "Name a model and its quantized form."
            )


def _started(path: Path, threads: int, feed: Feed, origin: str) -> Session:
    try:
        session = Session(path, threads=threads)
    except RuntimeRefusal as error:
        raise QbenchError(f"{path}: ONNX Runtime cannot load it: {error}.") from None
    try:
        session.run(feed)
    except RuntimeRefusal as error:
        raise QbenchError(f"{path}: it does not run on {origin}: {error}. Give others with --inputs.") from None
    return session


def _time(sessions: list[Session], feed: Feed, rounds: int) -> list[list[float]]:
    """Seconds for a run, in each round. The models take turns, and the first of a round alternates."""

    def timed(session: Session, runs: int) -> float:
        session.run(feed)  # the other model has filled the caches
        started = time.perf_counter()
        for _ in range(runs):
            session.run(feed)
        return (time.perf_counter() - started) / runs

    runs = [math.ceil(_ROUND_SECONDS / timed(session, 2)) for session in sessions]
    seconds: list[list[float]] = [[], []]
    for round in range(rounds):
        for side in (1, 0) if round % 2 else (0, 1):
            seconds[side].append(timed(sessions[side], runs[side]))
    return seconds


def _memory(path: Path, threads: int, feed: Feed) -> dict[str, Any]:
    from qbench.stats import intervals

    command, peaks = [sys.executable, "-P", "-m", "qbench.onnx._memory"], []
    for _ in range(_PROCESSES):
        done = subprocess.run(command, input=pickle.dumps((path, threads, feed)), capture_output=True, check=False)
        if done.returncode:
            cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
            return _plain(intervals.exact(None, f"the process that measures it failed: {cause or done.returncode}"))
        peaks.append(int(done.stdout.split()[-1]))
    return _plain(intervals.mean(peaks))


def _with_intervals(agreement: Agreement) -> dict[str, Any]:
    from qbench.stats import intervals

    figures = agreement.figures()
    if "cosine" in figures:
        distance = intervals.positive_mean(1 - np.array(agreement.cosines))
        figures["cosine"] = _plain(intervals.transform(distance, lambda value: max(1 - value, -1)))
    for key in figures.keys() & {"top1_agreement", "equal"}:
        hits, sizes = np.array(agreement.matches).T
        is_single = (sizes == 1).all()
        share = intervals.share(hits.sum(), len(hits)) if is_single else intervals.clustered_share(hits / sizes, sizes)
        figures[key] = _plain(share)
    return figures


def _plain(metric: "Metric") -> dict[str, Any]:
    return {"value": metric.value, **metric.model_dump(exclude_none=True)}
