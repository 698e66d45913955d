"""What rows must have in common to be ranked against each other, and their ranks within such a group.

Ties are not transitive, so ranks are tiers. Going down from the best estimate, a cell joins the current tier unless it
is clearly worse than the tier's first cell, or than the one whose interval ends soonest. The second keeps a vague
leader from tying everything below it. In a group small enough to afford it, the cell is held against the whole tier.
Cells with equal figures join a tier, or start the next, together.
"""

from collections.abc import Hashable, Sequence
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from pydantic_core import to_json

from qbench.leaderboard.rows import Row
from qbench.report.content.fronts import Measure
from qbench.stats import intervals
from qbench.stats.pairs import difference
from qbench.stats.scores import NOT_A_MEAN
from qbench.stats.table import is_speedup
from qbench.store.results import BASELINE, RANDOM, Cell, Metric

_SMALL_GROUP = 32
_OF_THE_STOP = ("tokens", "windows", "records", "precision")
_share_difference = lru_cache(maxsize=1 << 16)(intervals.share_difference)


def is_exact(cell: Cell, measure: Measure) -> bool:
    """Whether the figure has no sampling error. That includes the float model's comparisons with itself."""
    if measure.kind in ("size", "weights"):
        return True
    level = 0 if measure.is_divergence else 1 if is_speedup(measure.key) else None
    return cell.scheme == BASELINE and level is not None and cell.value(measure.key) == level


def too_uncertain(cell: Cell, measure: Measure) -> str | None:
    """Why a figure takes no rank: it would have an interval, but has too few samples for one."""
    metric = cell.metrics[measure.key]
    lacking = metric.low is None and metric.reason != NOT_A_MEAN and not is_exact(cell, measure)
    return metric.reason if lacking else None


class _Score:
    """A cell's figure and stored interval, signed so that lower is better."""

    def __init__(self, cell: Cell, measure: Measure) -> None:
        # Two means of the same scores can differ in their last bits, by the order of the sum.
        self.cell, self.measure, self.cost = cell, measure, float(f"{measure.cost(cell):.13g}")
        low, high = cell.metrics[measure.key].low, cell.metrics[measure.key].high
        if is_exact(cell, measure) or low is None or high is None or low > high:
            self.best, self.worst = self.cost, self.cost
        else:
            self.best, self.worst = (-high, -low) if measure.higher_is_better else (low, high)

    @cached_property
    def answers(self) -> tuple[int, int] | None:
        """A right-or-wrong score as one bit for each item, and the number of items."""
        task = self.cell.samples.tasks.get(self.measure.task or "")
        score = task.scores.get(self.measure.key.removeprefix(f"{self.measure.task}.")) if task else None
        if score is None or not score.items or not score.is_binary:
            return None
        return int.from_bytes(np.packbits(np.array(score.items) > 0).tobytes()), len(score.items)


def rank(cells: Sequence[Cell], measure: Measure) -> list[tuple[int, int]]:
    """(index into `cells`, rank), best first. Ranks count the rows above, as in 1, 1, 3."""
    scores = [_Score(cell, measure) for cell in cells]
    order = sorted(range(len(cells)), key=lambda index: scores[index].cost)
    if any(cell.samples.fidelity and cell.samples.fidelity.stopped_early for cell in cells):
        order.sort(key=lambda index: measure.order(cells[index]))
    ranks: list[tuple[int, int]] = []
    tier: list[_Score] = []
    current, surest = 1, scores[order[0]]
    for _, run in groupby(order, key=lambda index: scores[index].cost):
        equal = list(run)
        above = dict.fromkeys(tier if len(cells) <= _SMALL_GROUP or not tier else (tier[0], surest))
        if any(_clearly_worse(scores[index], one) for index in equal for one in above):
            surest, tier, current = scores[equal[0]], [], len(ranks) + 1
        tier += (scores[index] for index in equal)
        surest = min(surest, *(scores[index] for index in equal), key=lambda score: score.worst)
        ranks += ((index, current) for index in equal)
    return ranks


def _clearly_worse(score: _Score, other: _Score) -> bool:
    change = _on_samples(score, other)
    if change is None or change.low is None or change.high is None:
        return score.best > other.worst
    return change.high < 0 if score.measure.higher_is_better else change.low > 0


def _on_samples(score: _Score, other: _Score) -> Metric | None:
    """score - other; None where the two have no samples to compare."""
    measure = score.measure
    if measure.kind in ("size", "weights"):
        return None
    if measure.task is not None and score.answers and other.answers and score.answers[1] == other.answers[1]:
        # What `difference` would give. The interval depends only on three counts, which repeat.
        (own, count), (others, _) = score.answers, other.answers
        return _share_difference((own & ~others).bit_count(), (others & ~own).bit_count(), count)
    try:
        change = difference(score.cell, other.cell, measure.key)
    except (ArithmeticError, LookupError, TypeError, ValueError):
        return None  # the samples do not line up, whatever their fingerprint says
    return None if change.value is None else change


class Conditions(NamedTuple):
    key: Hashable
    words: str


def model_conditions(row: Row) -> Conditions:
    """The weights, dtypes, rules and processor. A name counts only where the results say nothing of the content."""
    cell, model = row.cell, row.cell.protocol.get("model", {})
    content, revision = model.get("fingerprint"), model.get("revision")
    key = to_json([content or [model.get("path") or cell.model], revision, cell.dtypes, cell.rules])
    dtype = _joined(row.rules, f"against its {cell.reference_type} file" if cell.reference_type else cell.dtypes)
    dtype = _joined(dtype, cell.release and f"against its {cell.release}")
    version = f"revision {str(revision)[:8]}" if revision else f"weights {str(content)[:8]}" if content else None
    if cell.random_weights:
        return Conditions((key, RANDOM), _joined(dtype, "random weights", content and f"config {content!s:.8}"))
    if processor := model.get("processor_fingerprint"):
        return Conditions((key, to_json(processor)), _joined(dtype, version, f"processor {processor!s:.8}"))
    return Conditions(key, _joined(dtype, version))


def measure_conditions(row: Row, measure: Measure) -> Conditions:
    if measure.kind == "kl":
        return _fidelity(row)
    if measure.kind == "server":
        return _served(row, measure)
    if measure.kind == "speed":
        return _in_runtime(row, measure, _speed(row))
    return Conditions(None, "") if measure.task is None else _task(row, measure.task)


def _fidelity(row: Row) -> Conditions:
    protocol, samples = dict(row.cell.protocol.get("fidelity", {})), row.cell.samples.fidelity
    fingerprint = samples.fingerprint if samples else protocol.get("fingerprint")
    if not protocol and not fingerprint:
        return _unrecorded(row, "fidelity")
    if fingerprint and "max_tokens" in protocol:  # each cell has stopped somewhere in the same windows
        protocol = {key: one for key, one in protocol.items() if key not in _OF_THE_STOP}
    words = _joined(
        protocol.get("text"),
        _stated("{} tokens", protocol.get("tokens")),
        _stated("up to {} tokens", protocol.get("max_tokens")),
        _stated("{} items", protocol.get("items")),
        _stated("context {}", protocol.get("context")),
        protocol.get("name"),
        fingerprint and f"data {str(fingerprint)[:8]}",
    )
    if fingerprint:
        protocol.pop("text", None)  # the same tokens may come from a file of another name
    return Conditions(to_json([fingerprint, sorted(protocol.items())]), words)


def _served(row: Row, measure: Measure) -> Conditions:
    samples = row.cell.samples
    if measure.key == "kl_topk" and (top := samples.top_tokens):
        return Conditions((top.fingerprint, top.top_k), _joined(f"top {top.top_k} tokens", _fidelity(row).words))
    if measure.key != "kl_topk" and (replies := samples.replies):
        return Conditions(replies.fingerprint, f"{len(replies.agrees)} prompts, data {replies.fingerprint[:8]}")
    return _unrecorded(row, "fidelity")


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
    return Conditions((timed.key, row.cell.runtime, to_json(version)), _joined(against, version, timed.words))


def _speed(row: Row) -> Conditions:
    protocol, timed = row.cell.protocol.get("speed", {}), row.cell.samples.speed
    batch = protocol.get("batch")
    stated = [batch[0] if isinstance(batch, list) and batch else batch, *map(protocol.get, ("prompt", "generate"))]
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
