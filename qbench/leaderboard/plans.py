"""Plans, folded over their layers. They are nine tenths of a results file and mostly repeat."""

import hashlib
import re
from collections import defaultdict
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import from_json

from qbench.report import text
from qbench.store.samples import PlanRow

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


class PlanShelf:
    """Numbers the distinct plans. One that comes again, even with other errors, is not validated or folded again."""

    def __init__(self) -> None:
        self.plans: dict[tuple[PlanLine, ...], int] = {}
        self._seen: dict[tuple[Any, ...], tuple[Any, int]] = {}
        self._texts: dict[bytes, int | None] = {}

    def add_json(self, encoded: bytes) -> int | None:
        digest = hashlib.sha256(encoded).digest()
        if digest not in self._texts:
            self._texts[digest] = self.add(from_json(encoded))
        return self._texts[digest]

    def add(self, stored: Any) -> int | None:
        if stored == []:
            return None
        try:
            columns = tuple(zip(*map(_SHOWN, stored), strict=True))
        except KeyError:  # optional keys were left out
            return self._shelve(stored)
        # Shapes and aliases are lists, which cannot be part of a key.
        key, lists = (*columns[:-2], tuple([row.get("activations") for row in stored])), columns[-2:]
        seen = self._seen.get(key)
        if seen is None or seen[0] != lists:
            if len(self._seen) > 1000:
                self._seen.clear()
            seen = self._seen[key] = lists, self._shelve(stored)
        return seen[1]

    def _shelve(self, stored: Any) -> int:
        return self.plans.setdefault(_fold(_PLAN.validate_python(stored)), len(self.plans))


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
    spans: list[list[int]] = []
    for number in numbers:
        if spans and spans[-1][1] == number - 1:
            spans[-1][1] = number
        else:
            spans.append([number, number])
    return "{" + ",".join(str(first) if first == last else f"{first}-{last}" for first, last in spans) + "}"
