"""What a search asks of the model and the data that it works on, and how it measures schemes on them."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple, Protocol, cast

from qbench.artifacts.models import ModelRef
from qbench.execute import engine
from qbench.execute.listener import Listener
from qbench.protocols.jobs import Job
from qbench.report.content.fronts import KL, Measure
from qbench.search.recipe import Destination
from qbench.search.space import Budget, Choice, Costs, Settings, Space
from qbench.stats.pairs import difference
from qbench.store.results import Cell, Metric
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_text

Schemes = Mapping[str, dict[str, Any]]  # tables, by name


class Divergence:
    """The distance from the float model that a search keeps low. This one is KL, and a subclass may be another."""

    label = "KL"
    plotted: Measure = KL

    def of(self, cell: Cell) -> Metric | None:
        return cell.metrics.get("kl")

    def difference(self, cell: Cell, other: Cell) -> Metric:
        return difference(cell, other, "kl")

    def gate(self, limit: float) -> dict[str, Any]:
        """Returns the table of a gate that holds a recipe to this limit."""
        return {"metric": "kl", "max": limit}

    def as_plotted(self, value: float) -> float:
        """Returns a figure in the terms of `plotted`."""
        return value

    def value(self, cell: Cell) -> float | None:
        return None if (metric := self.of(cell)) is None else metric.value

    def bound(self, cell: Cell) -> float:
        """Returns the upper end of the interval, which is what a gate judges. Raises if it was not measured."""
        metric = self.of(cell)
        if metric is None or metric.value is None:
            raise QbenchError(f"{cell.id} could not be measured: {cell.reason or (metric and metric.reason)}")
        return metric.value if metric.high is None else metric.high


class Recipe(NamedTuple):
    """A subject's part of what a search writes."""

    lines: list[str]  # of the suite, without its gate
    files: dict[str, bytes]  # beside it, by suffix
    commands: list[str]  # that use it, besides `qbench run`
    data: dict[str, Any]  # further keys of the JSON file


class Subject(Protocol):
    """A model with its data, of which one part is searched and another is held out."""

    @property
    def model(self) -> ModelRef: ...

    @property
    def divergence(self) -> Divergence: ...

    @property
    def size(self) -> Measure:
        """The metric in which a `Space` counts bytes."""

    def suffixes(self, to: Destination, settings: Settings, budget: Budget) -> list[str]:
        """Returns those of the files that `recipe` may give."""

    def space(self, settings: Settings) -> Space:
        """Returns the tensors and their sizes. It is quick, so that a budget out of reach is refused early."""

    def costs(self, space: Space, settings: Settings, budget: Budget) -> Costs:
        """Estimates each tensor's divergence in each format. It is called before any of the methods below."""

    def trial_lines(self, folder: Path, schemes: Schemes, held_out: bool) -> list[str]:
        """Returns a suite that scores the held-out data, or else searched data. Its files are written to `folder`."""

    def before_jobs(self, jobs: list[Job]) -> None:
        """Is told what a trial is about to run, and may put into the cache what those jobs would measure again."""

    def use_held_out(self, part: int) -> bool:
        """Switches to another part of the held-out data, counted from 0. False if there are not so many."""

    def held_out_words(self) -> str:
        """Returns how much is held out, as in "4,096 held-out tokens"."""

    def recipe(self, to: Destination, space: Space, costs: Costs, choice: Choice) -> Recipe: ...


@dataclass(frozen=True)
class _Relay:
    """Stands for a listener, and tells the subject of a run's jobs too."""

    listener: Listener
    subject: Subject

    def planned(self, jobs: list[Job]) -> None:
        self.subject.before_jobs(jobs)
        self.listener.planned(jobs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.listener, name)


@dataclass(frozen=True)
class Trials:
    """Measures schemes by running them as a suite, so that each figure is `qbench run`'s own, and is cached for it."""

    subject: Subject
    options: engine.Options
    listener: Listener

    def measure(self, schemes: Schemes, *, held_out: bool = True) -> dict[str, Cell]:
        """Returns the cells, by scheme. One that could not be measured has no divergence."""
        with tempfile.TemporaryDirectory(prefix="qbench-search-") as scratch:
            suite = Path(scratch, "search.toml")
            write_text(suite, "\n".join(self.subject.trial_lines(suite.parent, schemes, held_out)))
            options = replace(self.options, out=Path(scratch, "results"), show=0)
            self.listener.expect([f"{self.subject.model.name}::{name}" for name in ("baseline", *schemes)])
            try:
                with engine.Run(suite, options, cast(Listener, _Relay(self.listener, self.subject))) as run:
                    return {cell.scheme: cell for cell in run.execute().cells}
            except QbenchError as error:
                raise QbenchError(str(error).removeprefix(f"{suite}: ")) from None
