"""A search's outcome in words, on a page and as JSON."""

import json
import math
from dataclasses import dataclass
from typing import Any

from qbench.report import text
from qbench.report.content import plans
from qbench.report.content.fronts import KL, Measure, find_front
from qbench.report.plots.data import HeatMap, Plot, Square, front_plot
from qbench.report.text import Listing
from qbench.report.views.page import render
from qbench.search.choosing import Outcome
from qbench.search.recipe import SEARCHED
from qbench.search.subject import Divergence
from qbench.store.results import Cell, Metric

_MARGIN = 1.05


@dataclass(frozen=True)
class SearchReport:
    outcome: Outcome
    front: list[tuple[int, float]]
    held_out: str  # how much, in words
    divergence: Divergence
    size: Measure
    commands: list[str]
    notices: list[str]

    def summary(self) -> list[str]:
        cell, size, label = self.outcome.cells[SEARCHED], self.size, self.divergence.label
        lines = [
            f"{size.of(cell)} ({int(size.cost(cell)):,} bytes, {_bits(cell)} bits per weight), and a {label} of "
            f"{self._figure(cell)}{self._interval(cell, ' ({})')} on {self.held_out}."
        ]
        if (reference := self.outcome.matches.get(SEARCHED)) is not None:
            other = self.outcome.cells[reference]
            lines.append(
                f"The fixed scheme nearest in size is {reference}, with {size.of(other)} and a {label} of "
                f"{self._figure(other)}. The change from that is {self._gain(SEARCHED)}."
            )
        shares = [f"{name} {len(rows)}" for name, rows in plans.by_format([r for r in cell.plan if r.format]).items()]
        return [*lines, f"Tensors in each format: {', '.join(shares)}."]

    def listing(self) -> Listing:
        rows = [
            [
                *(name, self.size.of(cell), _bits(cell), self._figure(cell), self._interval(cell, "{}")),
                text.significant(self.outcome.estimates[name]) if name in self.outcome.estimates else "",
                f"{self._gain(name)} on {self.outcome.matches[name]}" if name in self.outcome.matches else "",
            ]
            for name, cell in sorted(self.outcome.cells.items(), key=lambda pair: self.size.cost(pair[1]))
        ]
        label = self.divergence.label
        head = ["scheme", "size", "bits", label, "95% interval", "estimated", f"change in {label}"]
        return Listing("Measured on the held-out text", head, rows, (1, 2, 3, 4, 5))

    def page(self, model: str) -> str:
        squares = [
            Square(row.layer, row.role, 8 * row.nbytes / row.numel, plans.stored_as(row).partition(":")[0], row.name)
            for row in self.outcome.cells[SEARCHED].plan
            if row.name in self.outcome.choice.formats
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
            name: {"weight_bytes": cell.value("weight_bytes"), "kl": self._metric(cell).model_dump(exclude_none=True)}
            | ({"estimated_kl": outcome.estimates[name]} if name in outcome.estimates else {})
            for name, cell in outcome.cells.items()
        }
        document = {"format_version": 1, "measured": measured, "formats": outcome.choice.formats, "front": self.front}
        return json.dumps(document | more | {"notices": self.notices}, indent=1, allow_nan=False) + "\n"

    def _plot(self) -> Plot:
        cells = list(self.outcome.cells.values())
        # Far beyond the largest scheme the front runs on to float16, whose KL would flatten all the rest.
        largest = max(map(self.size.cost, cells)) * _MARGIN if len(cells) > 1 else math.inf
        curve = [(size, self.divergence.as_plotted(kl)) for size, kl in self.front if kl > 0 and size <= largest]
        return front_plot(find_front(cells, self.divergence.plotted, self.size), curve, width=6.5)

    def _gain(self, name: str) -> str:
        cell, other = self.outcome.cells[name], self.outcome.cells[self.outcome.matches[name]]
        change, level = self.divergence.difference(cell, other), self.divergence.value(other)
        if change.value is None or not level:
            return "unknown"
        if change.low is None or change.high is None:
            return f"{change.value / level:+.0%}"
        return f"{change.value / level:+.0%} ({change.low / level:+.0%} to {change.high / level:+.0%})"

    def _metric(self, cell: Cell) -> Metric:
        metric = self.divergence.of(cell)
        assert metric is not None  # an outcome holds only the cells that were measured
        return metric

    def _figure(self, cell: Cell) -> str:
        return KL.show(self._metric(cell).value or 0)

    def _interval(self, cell: Cell, wording: str) -> str:
        kl = self._metric(cell)
        if kl.low is None or kl.high is None:
            return ""
        return wording.format(f"{text.significant(kl.low)} to {text.significant(kl.high)}")


def _bits(cell: Cell) -> str:
    return f"{cell.value('bits_per_weight'):.2f}"
