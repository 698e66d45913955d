"""Reads results files, keeping one copy of each distinct plan."""

import json
import re
import sys
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from pydantic_core import from_json

from qbench.leaderboard.plans import DistinctPlans, PlanLine
from qbench.report import text
from qbench.report.local_paths import without_local_paths
from qbench.store.results import FORMAT_VERSION, Results, check_file, load_results, results_file
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.files import user_path

KIND = "qbench-leaderboard"

_PLAN_START = re.compile(rb'"plan":\s*(?=\[\s*\{)')
_PLAN_END = re.compile(rb"\}\s*\]")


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
