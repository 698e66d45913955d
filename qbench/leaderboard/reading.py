"""Reads results files, keeping one folded copy of each distinct plan."""

import json
import re
import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import from_json

from qbench.report import text
from qbench.store.files import read_text
from qbench.store.results import FORMAT_VERSION, Results, load_results, results_file
from qbench.store.samples import PlanRow
from qbench_kernels.errors import QbenchError

KIND = "qbench-leaderboard"

_PLAN = TypeAdapter(list[PlanRow])
_SHOWN = itemgetter("name", "format", "requested", "dtype", "nbytes", "reason", "shape", "aliases")
_LAYER = re.compile(r"(?<=\.)(?:0|[1-9][0-9]{0,8})(?=\.)")


class PlanLine(NamedTuple):
    """The parameters that differ only in their layer's number, and were treated alike."""

    name: str
    tensors: int
    shape: tuple[int, ...]
    stored_as: str
    fell_back_from: str | None
    nbytes: int
    reason: str


@dataclass(frozen=True)
class Source:
    """One results file. Its cells hold no plans: `plans` has each cell's index into the `PlanShelf`."""

    path: Path
    results: Results
    plans: list[int | None]

    @property
    def name(self) -> str:
        """Enough to tell files apart, without publishing the folders above."""
        return text.visible("/".join(self.path.parts[1:][-2:]))


class PlanShelf:
    """Plans are nine tenths of a results file and mostly repeat, so each is validated and folded only once."""

    def __init__(self) -> None:
        self.plans: dict[tuple[PlanLine, ...], int] = {}
        self._seen: dict[tuple[Any, ...], tuple[Any, int]] = {}

    def add(self, stored: Any) -> int | None:
        if stored == []:
            return None
        try:
            columns = tuple(zip(*map(_SHOWN, stored), strict=True))
        except KeyError:  # optional keys were left out
            return self._shelve(stored)
        # Shapes and aliases are lists, which cannot be part of a key.
        key, lists = columns[:-2], columns[-2:]
        seen = self._seen.get(key)
        if seen is None or seen[0] != lists:
            if len(self._seen) > 1000:
                self._seen.clear()
            seen = self._seen[key] = lists, self._shelve(stored)
        return seen[1]

    def _shelve(self, stored: Any) -> int:
        return self.plans.setdefault(_fold(_PLAN.validate_python(stored)), len(self.plans))


def read_sources(paths: Sequence[Path]) -> tuple[list[Source], list[tuple[PlanLine, ...]]]:
    """The files, oldest run first, and the plans that they refer to. The order of `paths` does not matter."""
    shelf, files = PlanShelf(), {file.absolute(): file for file in map(results_file, paths)}
    sources = [Source(path, *_read(files[path], shelf)) for path in sorted(files)]
    return sorted(sources, key=lambda source: source.results.created or ""), list(shelf.plans)


def _read(path: Path, shelf: PlanShelf) -> tuple[Results, list[int | None]]:
    document = None
    try:
        document = from_json(read_text(path), allow_inf_nan=False)
        results, plans = _split(document, shelf)
    except (QbenchError, ValueError, TypeError, KeyError, AttributeError):
        if isinstance(document, dict) and document.get("kind") == KIND:
            raise QbenchError(f"{path}: this is a leaderboard. Name the results that it was built from.") from None
        # The ordinary reader accepts more, and says what is wrong with the rest.
        stored = json.dumps(load_results(path).model_dump(), ensure_ascii=False).encode(errors="replace")
        results, plans = _split(json.loads(stored) | {"format_version": FORMAT_VERSION}, shelf)
    for position, cell in enumerate(results.cells):
        for name, metric in cell.metrics.items():
            if type(metric.value) is int and abs(metric.value) > sys.float_info.max:
                raise QbenchError(f"{path}: cells.{position}.metrics.{name}: too large a number. Run the suite again.")
    return results, plans


def _split(document: Any, shelf: PlanShelf) -> tuple[Results, list[int | None]]:
    if type(document["format_version"]) is not int or document["format_version"] != FORMAT_VERSION:
        raise ValueError("another version")
    plans = [shelf.add(cell.pop("plan", [])) for cell in document["cells"]]
    return Results.model_validate(document), plans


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
        alike[before, after, tuple(row.shape), row.format, row.requested, row.dtype, row.nbytes, row.reason].append(
            layer
        )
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
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return "{" + ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans) + "}"
