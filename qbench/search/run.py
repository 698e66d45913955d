"""Runs `qbench search`: estimates each tensor's cost in each format, chooses among them, and writes the recipe."""

import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from qbench.execute.engine import Options
from qbench.execute.listener import Listener
from qbench.report.text import sentence
from qbench.search import recipe
from qbench.search.choosing import Chooser
from qbench.search.report import SearchReport
from qbench.search.space import Budget, Choice, Settings, Space
from qbench.search.subject import Subject, Trials
from qbench.store.files import as_argument


@dataclass(frozen=True)
class Search:
    """`run` is the whole command. A caller that exports and measures the result itself takes the other steps."""

    subject: Subject
    settings: Settings
    options: Options
    listener: Listener

    def space(self) -> Space:
        """Returns the tensors and their sizes, for which no weights are loaded."""
        return self.subject.space(self.settings)

    def chooser(self, budget: Budget) -> Chooser:
        """Prices each tensor in each format, unless the prices are cached. They serve any budget."""
        space = self.space()
        budget.check_reachable(space.smallest, space.parameters)
        costs = self.subject.costs(space, self.settings, budget)
        return Chooser(space, self.settings, costs, Trials(self.subject, self.options, self.listener))

    def notices(self, chooser: Chooser) -> list[str]:
        return [sentence(one) for one in (*chooser.space.notices, *chooser.costs.notices, *chooser.notices)]

    def write(
        self, to: recipe.Destination, chooser: Chooser, choice: Choice, budget: Budget, remarks: Sequence[str] = ()
    ) -> None:
        """Writes a choice as a recipe, with the texts that it needs but no report."""
        own = self.subject.recipe(to, chooser.space, chooser.costs, choice)
        to.write(self._text(own.lines, budget, remarks), own.files)

    def run(self, to: recipe.Destination, budget: Budget, *, compare: bool, runs: int | None = None) -> SearchReport:
        """Searches, measures the result on the held-out data, and writes the recipe and its report."""
        subject = self.subject
        to.check([recipe.PAGE, recipe.DATA, *subject.suffixes(to, self.settings, budget)])
        chooser = self.chooser(budget)
        outcome = chooser.compare(chooser.choose(budget, runs), compare)
        own, notices = subject.recipe(to, chooser.space, chooser.costs, outcome.choice), self.notices(chooser)
        how = subject.held_out_words(), subject.divergence, subject.size
        report = SearchReport(outcome, chooser.front(), *how, [self._run_command(to), *own.commands], notices)
        pages = {recipe.PAGE: report.page(subject.model.name).encode(), recipe.DATA: report.data(own.data).encode()}
        to.write(self._text(own.lines, budget, [report.summary()[0], *notices]), own.files | pages)
        return report

    def _text(self, lines: list[str], budget: Budget, remarks: Sequence[str]) -> str:
        gate = None if budget.max_kl is None else self.subject.divergence.gate(budget.max_kl)
        return recipe.recipe_text([f"The budget was {budget}.", *remarks], lines, gate)

    def _run_command(self, to: recipe.Destination) -> str:
        device, trust = self.options.device, self.options.trust_remote_code
        flags = [*["--device", device] * (device != "auto"), *["--trust-remote-code"] * trust]
        return shlex.join(["qbench", "run", as_argument(to.path), *flags])
