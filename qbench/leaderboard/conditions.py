"""What two rows must have in common to be ranked against each other."""

from collections.abc import Hashable
from typing import Any, NamedTuple

from pydantic_core import to_json

from qbench.leaderboard.rows import Row
from qbench.report.content.fronts import Measure
from qbench.stats.table import is_speedup
from qbench.store.results import RANDOM


class Conditions(NamedTuple):
    key: Hashable
    words: str


def of_model(row: Row) -> Conditions:
    """The weights, dtypes, rules and processor. A name counts only where the results say nothing of the content."""
    cell, model = row.cell, row.cell.protocol.get("model", {})
    content, revision = model.get("fingerprint"), model.get("revision")
    key = to_json([content or [model.get("path") or cell.model], revision, cell.dtypes, cell.rules])
    dtype = _joined(row.rules, cell.dtypes)
    version = f"revision {str(revision)[:8]}" if revision else f"weights {str(content)[:8]}" if content else None
    if cell.random_weights:
        return Conditions((key, RANDOM), _joined(dtype, "random weights", content and f"config {content!s:.8}"))
    if processor := model.get("processor_fingerprint"):
        return Conditions((key, to_json(processor)), _joined(dtype, version, f"processor {processor!s:.8}"))
    return Conditions(key, _joined(dtype, version))


def of_measure(row: Row, measure: Measure) -> Conditions:
    if measure.kind == "kl":
        return _fidelity(row)
    if measure.kind == "speed":
        return _in_runtime(row, measure, _speed(row))
    return Conditions(None, "") if measure.task is None else _task(row, measure.task)


def _fidelity(row: Row) -> Conditions:
    protocol, samples = dict(row.cell.protocol.get("fidelity", {})), row.cell.samples.fidelity
    fingerprint = samples.fingerprint if samples else protocol.get("fingerprint")
    if not protocol and not fingerprint:
        return _unrecorded(row, "fidelity")
    words = _joined(
        protocol.get("text"),
        _stated("{} tokens", protocol.get("tokens")),
        _stated("{} items", protocol.get("items")),
        _stated("context {}", protocol.get("context")),
        protocol.get("name"),
        fingerprint and f"data {str(fingerprint)[:8]}",
    )
    if fingerprint:
        protocol.pop("text", None)  # the same tokens may come from a file of another name
    return Conditions(to_json([fingerprint, sorted(protocol.items())]), words)


def _task(row: Row, task: str) -> Conditions:
    protocol, samples = row.cell.protocol.get("tasks", {}), row.cell.samples.tasks.get(task)
    protocol = {} if samples and samples.is_plug_in else protocol  # the settings of [tasks] are not a plug-in's
    counts = protocol.get("items")
    items, shots = counts.get(task) if isinstance(counts, dict) else None, protocol.get("fewshot")
    words = _joined(_stated("{} items", items), _stated("{}-shot", shots))
    if samples is None:
        suite = _unrecorded(row, "tasks")
        key = to_json([items, shots, protocol.get("limit"), protocol.get("bos")])
        return Conditions((suite.key, key), _joined(words, suite.words))
    key = to_json([samples.fingerprint, items, shots or 0, protocol.get("bos")])
    return Conditions(key, _joined(words, f"data {samples.fingerprint[:8]}"))


def _in_runtime(row: Row, measure: Measure, timed: Conditions) -> Conditions:
    if not row.cell.other_runtime:
        return timed
    against = f"against {row.cell.timed_against}" if is_speedup(measure.key) else None
    version = row.cell.protocol.get("runtime", {}).get("version")
    return Conditions((timed.key, row.runtime, to_json(version)), _joined(against, version, timed.words))


def _speed(row: Row) -> Conditions:
    protocol, timed = row.cell.protocol.get("speed", {}), row.cell.samples.speed
    batch = protocol.get("batch")
    stated = [
        batch[0] if isinstance(batch, list) and batch else batch,
        protocol.get("prompt"),
        protocol.get("generate"),
    ]
    shape = [timed[0].batch, timed[0].prompt, timed[0].generate] if timed else stated
    # Hardware that is not recorded is known to be the same only within one run.
    machine = row.machine or row.run
    hardware = row.hardware if row.machine else f"the unrecorded hardware of run {row.run + 1}"
    if None in shape:
        suite = _unrecorded(row, "speed")
        return Conditions((machine, suite.key, to_json(shape)), _joined(hardware, suite.words))
    loop = timed[0].loop if timed else protocol.get("loop")
    key = to_json([shape, stated if protocol else shape, loop])
    if timed and timed[0].unit:  # the loop names the inputs' shape
        return Conditions((machine, timed[0].batch, timed[0].loop), f"{hardware}, batch {shape[0]}, {loop}")
    words = "{}, batch {}, prompt {}, generate {}".format(hardware, *shape)
    return Conditions((machine, key), words + (f", {loop} loop" if loop else ""))


def _unrecorded(row: Row, section: str) -> Conditions:
    """The suite is then the only evidence of what was measured."""
    results = row.source.results
    key = ("suite", results.suite, to_json(results.resolved_suite.get(section)))
    return Conditions(key, f"as in suite {results.suite} (the protocol is not recorded)")


def _stated(pattern: str, value: Any) -> str | None:
    return None if value is None else pattern.format(value)


def _joined(*parts: Any) -> str:
    return ", ".join(str(part) for part in parts if part)
