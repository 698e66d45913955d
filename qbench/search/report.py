"""A search's outcome in words, on a page and as JSON."""

import json
import math
from dataclasses import dataclass
from typing import Any

from qbench.report import text
from qbench.report.content import plans
from qbench.report.content.fronts import KL, SIZE, find_front
from qbench.report.plots.data import HeatMap, Plot, Square, front_plot
from qbench.report.text import Listing
from qbench.report.views.page import render
from qbench.search.choosing import Outcome
from qbench.search.recipe import SEARCHED
from qbench.search.space import Lengths
from qbench.stats.pairs import difference
from qbench.store.results import Cell

_MARGIN = 1.05


@dataclass(frozen=True)
class SearchReport:
    outcome: Outcome
    front: list[tuple[int, float]]
    lengths: Lengths
    commands: list[str]
    notices: list[str]

    def summary(self) -> list[str]:
        cell, lengths = self.outcome.cells[SEARCHED], self.lengths
        lines = [
            f"{SIZE.of(cell)} ({int(SIZE.cost(cell)):,} bytes, {_bits(cell)} bits per weight), and a KL of "
            f"{KL.of(cell)}{_interval(cell, ' ({})')} on {lengths.held_out:,} held-out tokens."
        ]
        if (reference := self.outcome.matches.get(SEARCHED)) is not None:
            other = self.outcome.cells[reference]
            lines.append(
                f"The fixed scheme nearest in size is {reference}, with {SIZE.of(other)} and a KL of {KL.of(other)}. "
                f"The change from that is {self._gain(SEARCHED)}."
            )
        shares = [f"{name} {len(rows)}" for name, rows in plans.by_format([r for r in cell.plan if r.format]).items()]
        return [*lines, f"Tensors in each format: {', '.join(shares)}."]

    def listing(self) -> Listing:
        rows = [
            [
                *(name, SIZE.of(cell), _bits(cell), KL.of(cell), _interval(cell, "{}")),
                text.significant(self.outcome.estimates[name]) if name in self.outcome.estimates else "",
                f"{self._gain(name)} on {self.outcome.matches[name]}" if name in self.outcome.matches else "",
            ]
            for name, cell in sorted(self.outcome.cells.items(), key=lambda pair: SIZE.cost(pair[1]))
        ]
        head = ["scheme", "size", "bits", "KL", "95% interval", "estimated", "change in KL"]
        return Listing("Measured on the held-out text", head, rows, (1, 2, 3, 4, 5))

    def page(self, model: str) -> str:
        squares = [
            Square(row.layer, row.role, 8 * row.nbytes / row.numel, plans.stored_as(row).partition(":")[0], row.name)
            for row in self.outcome.cells[SEARCHED].plan
            if row.name in self.outcome.formats
        ]
        return render(
            "search.html",
            model,
            summary=self.summary(),
            notices=self.notices,
            plot=self._plot(),
            table=self.listing(),
            heat=HeatMap("Formats by layer and role", "Darker is more bits.", squares, "bits per weight"),
            commands=self.commands,
        )

    def data(self, more: dict[str, Any]) -> str:
        outcome = self.outcome
        measured = {
            name: {"weight_bytes": cell.value("weight_bytes"), "kl": cell.metrics["kl"].model_dump(exclude_none=True)}
            | ({"estimated_kl": outcome.estimates[name]} if name in outcome.estimates else {})
            for name, cell in outcome.cells.items()
        }
        document = {"format_version": 1, "measured": measured, "formats": outcome.formats, "front": self.front, **more}
        return json.dumps(document | {"notices": self.notices}, indent=1, allow_nan=False) + "\n"

    def _plot(self) -> Plot:
        cells = list(self.outcome.cells.values())
        # Far beyond the largest scheme the front runs on to float16, whose KL would flatten all the rest.
        largest = max(map(SIZE.cost, cells)) * _MARGIN if len(cells) > 1 else math.inf
        curve = [(size, kl) for size, kl in self.front if kl > 0 and size <= largest]
        return front_plot(find_front(cells, KL, SIZE), curve, width=6.5)

    def _gain(self, name: str) -> str:
        cell, other = self.outcome.cells[name], self.outcome.cells[self.outcome.matches[name]]
        change, level = difference(cell, other, "kl"), KL.cost(other)
        if change.value is None or not level:
            return "unknown"
        if change.low is None or change.high is None:
            return f"{change.value / level:+.0%}"
        return f"{change.value / level:+.0%} ({change.low / level:+.0%} to {change.high / level:+.0%})"


def _bits(cell: Cell) -> str:
    return f"{cell.value('bits_per_weight'):.2f}"


def _interval(cell: Cell, wording: str) -> str:
    kl = cell.metrics["kl"]
    if kl.low is None or kl.high is None:
        return ""
    return wording.format(f"{text.significant(kl.low)} to {text.significant(kl.high)}")
