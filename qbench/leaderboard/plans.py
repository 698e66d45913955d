"""Plans, with the rows of alike layers merged. They are nine tenths of a results file and mostly repeat."""

import hashlib
import re
from collections import defaultdict
from functools import lru_cache
from typing import Any, NamedTuple

from pydantic import TypeAdapter
from pydantic_core import from_json

from qbench.report import text
from qbench.store.samples import PlanRow

_PLAN = TypeAdapter(list[PlanRow])
_ERRORS = re.compile(rb'"squared_(?:error|weight)":\s*[-+.\deE]+')  # which a leaderboard does not show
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
