"""Reads results files. Their plans are nine tenths of them and mostly repeat, so one copy of each is kept."""

import hashlib
import json
import re
import sys
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import from_json

from qbench.report import text
from qbench.report.local_paths import without_local_paths
from qbench.store.results import FORMAT_VERSION, Results, check_file, load_results, results_file
from qbench.store.samples import PlanRow
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.files import user_path

_PLAN = TypeAdapter(list[PlanRow])
_ERRORS = re.compile(rb'"squared_(?:error|weight)":\s*[-+.\deE]+')  # which a leaderboard does not show
_LAYER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,8})(?=\.)")
KIND = "qbench-leaderboard"

_PLAN_START = re.compile(rb'"plan":\s*(?=\[\s*\{)')
_PLAN_END = re.compile(rb"\}\s*\]")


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
    return without_local_paths(results), plans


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
