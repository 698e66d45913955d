"""Reads results files into the rows of a leaderboard: each distinct cell, once.

Plans are nine tenths of a file and mostly repeat, so one copy of each is kept, with the rows of alike layers merged.
"""

import hashlib
import json
import re
import sys
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import from_json, to_json

from qbench.leaderboard.servers import without_addresses
from qbench.report import text
from qbench.report.content.runtimes import large_gap, ran_decoded, ran_on_reference
from qbench.report.local_paths import without_local_paths
from qbench.stats.parts import POSITION_RANGES, part_of
from qbench.store.results import FORMAT_VERSION, Cell, Results, check_file, load_results, results_file
from qbench.store.samples import PlanRow
from qbench.store.suite_schema import NAMED_TEXTS
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.files import user_path

_PLAN = TypeAdapter(list[PlanRow])
_ERRORS = re.compile(rb'"squared_(?:error|weight)":\s*[-+.\deE]+')  # which a leaderboard does not show
_LAYER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,8})(?=\.)")
KIND = "qbench-leaderboard"

_PLAN_START = re.compile(rb'"plan":\s*(?=\[\s*\{)')
_PLAN_END = re.compile(rb"\}\s*\]")
SECTIONS = ("fidelity", "tasks", "speed")
UNTRAINED = "the weights are random"
WITHHELD = "(not published)"  # in place of a template argument that is the user's own text
_LEVELS = ("none", "minimal", "low", "medium", "high")

_HARDWARE = ("cpu", "cores", "threads", "device", "device_name", "kernels")
_WITHOUT_FIGURES = ("error", "skipped")


class PlanLine(NamedTuple):
    """The parameters that differ only in their layer's number, and were treated alike."""

    name: str
    tensors: int
    shape: tuple[int, ...]
    stored_as: str
    fell_back_from: str | None
    nbytes: int
    reason: str


class DistinctPlans:
    """Numbers the distinct plans. One that comes again, even with other errors, is not parsed or folded again."""

    def __init__(self) -> None:
        self.plans: dict[tuple[PlanLine, ...], int] = {}
        self._by_digest: dict[bytes, int | None] = {}

    def add_json(self, encoded: bytes) -> int | None:
        digest = hashlib.sha256(encoded).digest()
        if digest not in self._by_digest:
            shown, errors = _ERRORS.subn(b'"unread": 0', encoded)
            self._by_digest[digest] = self.add_json(shown) if errors else self.add(from_json(encoded))
        return self._by_digest[digest]

    def add(self, stored: Any) -> int | None:
        return None if stored == [] else self.plans.setdefault(_fold(_PLAN.validate_python(stored)), len(self.plans))


@lru_cache(maxsize=1 << 14)
def _around_layer(name: str) -> tuple[str, int | None, str]:
    found = _LAYER.search(name)
    return (name[: found.start()], int(found[0]), name[found.end() :]) if found else (name, None, "")


def _fold(plan: list[PlanRow]) -> tuple[PlanLine, ...]:
    alike: dict[tuple[Any, ...], list[int | None]] = defaultdict(list)
    for row in plan:
        before, layer, after = _around_layer(row.name)
        if row.aliases:
            after += f" (also {', '.join(row.aliases)})"
        reason = row.reason + (f"; activations {row.activations}" if row.activations else "")
        alike[before, after, tuple(row.shape), row.format, row.requested, row.dtype, row.nbytes, reason].append(layer)
    return tuple(
        PlanLine(
            text.visible(before + _ranges(layers) + after),
            len(layers),
            shape,
            text.visible(packed or dtype),
            text.visible(requested) if requested not in (None, packed) else None,
            nbytes * len(layers),
            text.visible(reason),
        )
        for (before, after, shape, packed, requested, dtype, nbytes, reason), layers in alike.items()
    )


def _ranges(layers: list[int | None]) -> str:
    """For example "{0-2,5}"."""
    numbers = sorted({layer for layer in layers if layer is not None})
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    spans = zip((n for n in numbers if n - 1 not in numbers), (n for n in numbers if n + 1 not in numbers), strict=True)
    return "{" + ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans) + "}"


@dataclass(frozen=True)
class Source:
    """One results file. Its cells hold no plans: `plans` has each cell's index into the list of distinct ones."""

    path: Path
    results: Results
    plans: list[int | None]

    @property
    def name(self) -> str:
        """Enough to tell files apart, without publishing the name of a home, a project or a folder above."""
        folder = self.path.parent.resolve()
        private = folder == user_path("~").resolve() or Path.cwd().is_relative_to(folder)
        return text.visible(self.path.name if private else f"{folder.name}/{self.path.name}")


def read_sources(paths: Sequence[Path]) -> tuple[list[Source], list[tuple[PlanLine, ...]]]:
    """The files, oldest run first, and the plans that they refer to. The order of `paths` does not matter."""
    distinct, files = DistinctPlans(), {file.absolute(): file for file in map(results_file, paths)}
    sources = [Source(path, *_read(files[path], distinct)) for path in sorted(files)]
    return sorted(sources, key=lambda source: source.results.created or ""), list(distinct.plans)


def _read(path: Path, distinct: DistinctPlans) -> tuple[Results, list[int | None]]:
    check_file(path)
    try:
        results, plans = _read_quickly(path, distinct)
    except (OSError, ValueError, TypeError, KeyError, AttributeError):
        # The ordinary reader accepts more, and says what is wrong with the rest.
        document = load_results(path).model_dump()
        document = json.loads(json.dumps(document, ensure_ascii=False).encode(errors="replace"))  # lone surrogates
        plans = [distinct.add(cell.pop("plan")) for cell in document["cells"]]
        results = Results.model_validate(document)
    for position, cell in enumerate(results.cells):
        for name, metric in cell.metrics.items():
            if type(metric.value) is int and abs(metric.value) > sys.float_info.max:
                raise QbenchError(f"{path}: cells.{position}.metrics.{name}: too large a number. Run the suite again.")
        _hide_categories(cell)
        _hide_template_text(cell.protocol)
    _hide_template_text(results.resolved_suite)
    return without_local_paths(without_addresses(results)), plans


def _hide_categories(cell: Cell) -> None:
    """Drops KL by category where the categories are the user's own words, and takes them out of gates' messages."""
    if is_built_in(cell.protocol.get("fidelity", {}).get("text")):
        return
    named = (*cell.metrics, *(gate.metric for gate in cell.gates))
    for name in sorted(
        {name for name in named if part_of(name) not in (None, *POSITION_RANGES)}, key=len, reverse=True
    ):
        cell.metrics.pop(name, None)
        cell.reason = cell.reason and cell.reason.replace(name, "the KL of one category")


def _hide_template_text(sections: dict[str, Any]) -> None:
    """A template's variable can hold a system prompt, or whole documents. Fingerprints still tell such runs apart."""
    for section in sections.values():
        if isinstance(section, dict) and isinstance(arguments := section.get("chat_template_kwargs"), dict):
            section["chat_template_kwargs"] = {
                name: value if isinstance(value, bool | int | float) or value in _LEVELS else WITHHELD
                for name, value in arguments.items()
            }


def is_built_in(source: object) -> bool:
    """Whether a suite's `text` names data that come with qbench."""
    return isinstance(source, str) and source.lower().startswith(NAMED_TEXTS)


def _read_quickly(path: Path, distinct: DistinctPlans) -> tuple[Results, list[int | None]]:
    """Cuts the plans out of the text, so that one that repeats is not parsed again. Raises on anything unexpected."""
    raw, pieces, position = path.read_bytes(), [], 0
    if f'"kind": "{KIND}"'.encode() in raw[:100]:
        raise QbenchError(f"{path}: this is a leaderboard. Name the results that it was built from.")
    cut: list[int | None] = []
    while (start := _PLAN_START.search(raw, position)) and (end := _PLAN_END.search(raw, start.end())):
        # A cut in the wrong place is not valid JSON.
        cut.append(distinct.add_json(raw[start.end() : end.end()]))
        pieces += [raw[position : start.end()], b"null"]
        position = end.end()
    rest = b"".join([*pieces, raw[position:]]).decode()
    document = from_json(unicodedata.normalize("NFC", rest))
    if type(document["format_version"]) is not int or document["format_version"] != FORMAT_VERSION:
        raise ValueError("another version")
    stubs = [cell.pop("plan", []) for cell in document["cells"]]
    if stubs.count(None) != len(cut):
        raise ValueError("something other than a cell has a plan")
    in_order = iter(cut)
    return Results.model_validate(document), [next(in_order) if stub is None else distinct.add(stub) for stub in stubs]


@dataclass(frozen=True)
class Standing:
    """A rank within a group, or the reason for having none."""

    rank: int | None = None
    group: int | None = None
    tied: bool = False
    reason: str | None = None


@dataclass(eq=False)
class Row:
    cell: Cell
    source: Source
    run: int  # the source's index
    plan: int | None
    digest: str  # of what was measured, and where
    hardware: str
    machine: bytes | None  # equal where speeds compare; None when the results do not say
    rules: str | None = None  # named where they are not this release's
    tag: str = ""  # tells apart the rows that share a cell id, and flags what limits its figures
    standings: dict[str, Standing] = field(default_factory=dict)  # for each measure that the cell stores

    @property
    def kernels(self) -> str:
        return str(self.source.results.environment.get("kernels") or "")

    @property
    def problem(self) -> str | None:
        """Why none of its figures is ranked. A failed gate is no reason: it leaves the figures sound."""
        cell = self.cell
        if cell.status in _WITHOUT_FIGURES:
            return cell.reason or f"its status is {cell.status}"
        return cell.failure

    def why_unranked(self, key: str) -> str:
        standing = self.standings.get(key)
        absent = UNTRAINED if self.cell.random_weights and not key.startswith("decode_") else "not measured"
        return (standing and standing.reason) or self.problem or absent


def merge(sources: list[Source]) -> list[Row]:
    """A cell that several files hold, as after a cached rerun, is credited to the latest."""
    distinct: dict[str, Row] = {}
    reached = {cell.id for source in sources for cell in source.results.cells}
    for run, source in enumerate(sources):
        pending = [(_pending(cell_id), None) for cell_id in source.results.pending if cell_id not in reached]
        timed = (speed.machine for cell in source.results.cells for speed in cell.samples.speed)
        environment = {"machine": next(timed, None)} | source.results.environment
        for cell, plan in [*zip(source.results.cells, source.plans, strict=True), *pending]:
            hardware, machine = _hardware(cell, environment)
            digest = _digest(cell, source.results, machine)
            distinct[digest] = Row(cell, source, run, plan, digest, hardware, machine)
    rows = list(distinct.values())
    _tell_runs_apart(rows)
    _tell_machines_apart(rows)
    mixed = len({row.cell.rules for row in rows if row.cell.metrics}) > 1
    for row in rows:
        # A file that another program wrote has no keys, and nothing is known of its rules.
        row.rules = row.cell.other_rules if row.cell.metrics and (mixed or row.cell.key) else None
        flags = {
            str(row.rules): mixed and row.rules,
            f"activations {row.cell.activations}": row.cell.activations,
            f"KV cache {row.cell.kv_cache}": row.cell.kv_cache,
            "runs as floats": ran_decoded(row.cell),
            "large runtime gap": large_gap(row.cell),
            "random weights": row.cell.random_weights,
            "reference kernel": ran_on_reference(row.cell) and "reference" not in row.kernels,
        }
        row.tag = ", ".join(filter(None, (row.tag, *(flag for flag, holds in flags.items() if holds))))
    return rows


def _pending(cell_id: str) -> Cell:
    model, _, scheme = cell_id.partition("::")
    return Cell(id=cell_id, model=model, scheme=scheme, status="skipped", reason="the run did not reach it")


def _digest(cell: Cell, results: Results, machine: bytes | None) -> str:
    """Gates are left out: judging a cell again does not make it another."""
    samples, suite = cell.samples, [results.suite, *map(results.resolved_suite.get, SECTIONS)]
    parts: list[object] = [
        [cell.id, cell.model, cell.scheme, cell.dtypes, cell.head, cell.failure, cell.rules],
        cell.status in _WITHOUT_FIGURES and [cell.status, cell.reason],
        sorted(cell.metrics.items()),
        json.dumps(cell.protocol or suite, sort_keys=True),
        samples.fidelity and samples.fidelity.fingerprint,
        sorted((name, task.fingerprint) for name, task in samples.tasks.items()),
        [(speed.batch, speed.prompt, speed.generate) for speed in samples.speed],
        machine or json.dumps(results.environment, sort_keys=True),
    ]
    return hashlib.sha256(to_json(parts)).hexdigest()[:16]


def _tell_runs_apart(rows: list[Row]) -> None:
    ids, seen = Counter(row.cell.id for row in rows), Counter[tuple[str, int]]()
    for row in rows:
        if ids[row.cell.id] > 1:
            seen[row.cell.id, row.run] += 1
            repeat = seen[row.cell.id, row.run]
            row.tag = f"run {row.run + 1}" + (f".{repeat}" if repeat > 1 else "")


def _tell_machines_apart(rows: list[Row]) -> None:
    """One processor at one thread count can still differ: in the kernels that it may use, or in its number of cores."""
    kernels: dict[str, set[str]] = defaultdict(set)
    for row in rows:
        kernels[row.hardware].add(row.kernels)
    for row in rows:
        if row.machine and row.kernels and len(kernels[row.hardware]) > 1:
            row.hardware += f", {row.kernels}"
    machines: dict[str, dict[bytes | None, int]] = defaultdict(dict)
    for row in rows:
        machines[row.hardware].setdefault(row.machine, len(machines[row.hardware]) + 1)
    for row in rows:
        if len(alike := machines[row.hardware]) > 1:
            row.hardware += f", machine {alike[row.machine]}"


def _hardware(cell: Cell, environment: dict[str, Any]) -> tuple[str, bytes | None]:
    if cell.is_served:  # the environment is that of the machine which asked
        return "a server's, not recorded", None
    stated = environment.get("machine")
    timed = cell.samples.speed[0].machine if cell.samples.speed else stated
    on_gpu = cell.protocol.get("runtime", {}).get("device") if cell.other_runtime else environment.get("device_name")
    name = on_gpu or environment.get("cpu")
    if timed and (not name or stated != timed):
        name, threads = f"machine {str(timed)[:8]}", None  # the environment describes another one, or none
    else:
        threads = environment.get("threads")
    if not name:
        return "not recorded", None
    label = f"{name}, {text.counted(threads, 'thread')}" if isinstance(threads, int) else str(name)
    reference = "reference" in str(environment.get("kernels", ""))
    label += ", torch reference kernels" if reference else ""
    return label, to_json([timed, *map(environment.get, _HARDWARE), on_gpu])
