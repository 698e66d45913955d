"""What `qbench ship` wrote and measured, as an object and in words."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from qbench.report import text
from qbench.report.text import Listing
from qbench.search.subject import Divergence
from qbench.shipping.target import Description
from qbench.stats.parts import part_metric
from qbench.store.results import Cell, Metric, Results


class Scored(NamedTuple):
    """The output or a stock scheme, with its figures on the held-out data."""

    name: str
    nbytes: int  # of its whole file or folder
    cell: Cell


@dataclass(frozen=True)
class Shipment:
    """The result of `qbench.ship`."""

    path: Path
    recipe: Path
    card: Path
    report: Path
    method: str | None
    shipped: Scored = field(repr=False)
    stock: list[Scored] = field(repr=False)  # the nearest in size comes first
    notices: list[str] = field(repr=False)
    size_limit: int | None = field(repr=False)
    divergence: Divergence = field(repr=False)
    description: Description = field(repr=False)
    results: Results | None = field(default=None, repr=False)
    seconds: float = 0.0

    @property
    def nbytes(self) -> int:
        return self.shipped.nbytes

    @property
    def kl(self) -> float | None:
        return self.shipped.cell.value("kl")

    def summary(self) -> list[str]:
        """Returns the lines that the command ends with."""
        took = f"It took {text.duration(self.seconds)}."
        return [
            f"Ship {self.path}: {self.headline()}",
            *self.comparisons(),
            f"Measured on {self.held_out()}. {took} Recipe: {self.recipe}. Card: {self.card}. Details: {self.report}",
        ]

    def headline(self) -> str:
        cell, limit = self.shipped.cell, self.size_limit
        parts = [f"{text.size(self.nbytes)} ({self.nbytes:,} bytes" + (f" of {limit:,})" if limit else ")")]
        parts.append(f"{self.divergence.label} {_figure(self.divergence.of(cell))}")
        if (agreement := cell.value("top1_agreement")) is not None:
            parts.append(
                f"top {'token' if cell.generates else 'class'} unchanged {text.percent(agreement)} of the time"
            )
        return f"{', '.join(parts)}."

    def comparisons(self) -> list[str]:
        """Returns a sentence for each stock scheme that was measured."""
        own, label, lines = self.divergence.value(self.shipped.cell) or 0, self.divergence.label, []
        for one in self.stock:
            if level := self.divergence.value(one.cell):
                gap = self.divergence.difference(self.shipped.cell, one.cell)
                is_clear = gap.low is not None and gap.high is not None and (gap.low > 0 or gap.high < 0)
                noise = "" if gap.low is None else f" The gap is {'beyond' if is_clear else 'within'} noise."
                theirs = f"the stock {one.name} ({text.size(one.nbytes)}, {label} {text.significant(level)})"
                lines.append(f"That is {text.significant(own / level, 2)} times the {label} of {theirs}.{noise}")
        return lines

    def held_out(self) -> str:
        """Says how much was scored, and of what."""
        tokens = self.shipped.cell.protocol.get("fidelity", {}).get("tokens")
        amount = f"{tokens:,} held-out tokens of " if tokens and self.shipped.cell.generates else ""
        return amount + self.description.held_out

    def listing(self, name: str | None = None) -> Listing:
        """Returns a column of figures for the output, under `name`, and one for each stock scheme."""
        columns = [one for one in (self.shipped, *self.stock) if self.divergence.value(one.cell) is not None]
        cells, label, samples = [one.cell for one in columns], self.divergence.label, self.shipped.cell.samples.fidelity
        rows = [
            ["size", *(text.size(one.nbytes) for one in columns)],
            ["bits per weight", *(text.decimals(one.value("bits_per_weight") or 0, 2) for one in cells)],
            [label, *(_figure(self.divergence.of(one)) for one in cells)],
            ["95% interval", *(_interval(self.divergence.of(one)) for one in cells)],
        ]
        for category in samples.by_category if samples else ():
            rows.append([f"{label} on {category}", *(_figure(one.metrics.get(part_metric(category))) for one in cells)])
        shares = [one.value("top1_agreement") for one in cells]
        if any(shares):
            what = f"top {'token' if cells[0].generates else 'class'} unchanged"
            rows.append([what, *("" if share is None else text.percent(share) for share in shares)])
        head = ["", name or self.path.name, *(f"stock {one.name}" for one in columns[1:])]
        return Listing("On the held-out data", head, rows, range(1, len(head)))


def _figure(metric: Metric | None) -> str:
    return "unknown" if metric is None or metric.value is None else text.significant(metric.value)


def _interval(metric: Metric | None) -> str:
    if metric is None or metric.low is None or metric.high is None:
        return "unknown"
    return f"{text.significant(metric.low)} to {text.significant(metric.high)}"
