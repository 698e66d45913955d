"""Finds the allocation for a budget, and measures it beside the reference schemes."""

import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qbench.artifacts.models import ModelRef
from qbench.data.conversations import Corpus, as_file
from qbench.execute import engine
from qbench.execute.listener import Listener
from qbench.search import allocation
from qbench.search.allocation import Allocation, Options
from qbench.search.recipe import SEARCHED, suite_lines
from qbench.search.space import Budget, Lengths, Settings, Space, Texts, rounded_up
from qbench.store.results import BASELINE, Cell
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.atomic import write_text
from qbench_quantizers.planning.scheme import KEEP

_RESCORED = "The first choice missed the limit on the held-out text, so a tighter one was scored on a later part of it"
_MATCHED_MIXES = ("q3_k_m", "q4_k_m", "q5_k_m", "q6_k")
_TUNING_ROUNDS = 3
_AIM, _NEAR_ENOUGH = 0.92, 0.8  # shares of a KL limit


@dataclass
class Trials:
    """Measures schemes by running them as a suite, so that each figure is `qbench run`'s own, and is cached for it."""

    model: ModelRef
    texts: Texts
    lengths: Lengths
    options: engine.Options
    listener: Listener
    tuning: Corpus  # the searched text, without what the held-out one repeats
    spares: list[Corpus]  # further parts of the held-out text, which nothing has been measured on

    def next_held_out(self) -> bool:
        """Switches to an unseen held-out text, since the recipe now depends on this one. False if none is left."""
        if not self.spares:
            return False
        self.texts = replace(self.texts, held_out=self.spares.pop(0), held_out_file=None, is_split=True)
        return True

    def measure(self, schemes: Mapping[str, dict[str, Any]], *, held_out: bool = True) -> dict[str, Cell]:
        """Returns the cells, by scheme. One that could not be measured has no KL."""
        with tempfile.TemporaryDirectory(prefix="qbench-search-") as scratch:
            suite, texts = Path(scratch, "search.toml"), {}
            for name, text in (("fidelity", self.texts.held_out), ("calibration", self.texts.whole)):
                suffix, content = as_file(text if held_out else self.tuning)
                texts[name] = f"{'scored' if name == 'fidelity' else name}{suffix}"
                write_text(suite.with_name(texts[name]), content)
            lengths = self.lengths
            if not held_out and any("method" in table for table in schemes.values()):
                # Calibration leaves out what is scored, so some of the searched text must remain for it.
                lengths = lengths._replace(held_out=min(lengths.held_out, lengths.searched // 2))
            lines = suite_lines(self.model, None, schemes, texts, lengths)
            write_text(suite, "\n".join(lines))
            options = replace(self.options, out=Path(scratch, "results"), show=0)
            self.listener.expect([f"{self.model.name}::{name}" for name in ("baseline", *schemes)])
            try:
                with engine.Run(suite, options, self.listener) as run:
                    return {cell.scheme: cell for cell in run.execute().cells}
            except QbenchError as error:
                raise QbenchError(str(error).removeprefix(f"{suite}: ")) from None


def kl_bound(cell: Cell) -> float:
    """Returns the upper end of the cell's KL's interval, which is what a gate judges. Raises if it was not measured."""
    kl = cell.metrics.get("kl")
    if kl is None or kl.value is None:
        raise QbenchError(f"{cell.id} could not be measured: {cell.reason or (kl and kl.reason)}")
    return kl.value if kl.high is None else kl.high


@dataclass(frozen=True)
class Outcome:
    formats: dict[str, str]  # by tensor
    scheme: dict[str, Any]
    cells: dict[str, Cell]  # by scheme, on the held-out text
    estimates: dict[str, float]  # of the searched ones' KL
    matches: dict[str, str]  # a searched scheme -> the fixed one that it is compared with
    notices: list[str]


@dataclass(frozen=True)
class Chooser:
    space: Space
    settings: Settings
    options: Options
    trials: Trials
    notices: list[str] = field(default_factory=list)

    def run(self, budget: Budget, compare: bool) -> Outcome:
        space, nbytes = self.space, budget.nbytes(self.space.parameters)
        if nbytes is None:
            chosen = self._within_kl(budget)
        else:
            chosen = allocation.least_kl(self.options, nbytes - space.other_bytes)
            # Some formats may have turned out unable to hold a weight's values.
            budget.check_reachable(self._size(chosen), space.parameters)
        references = space.references if compare else {}
        searched, matches = {SEARCHED: chosen}, {}
        for mix in filter(references.__contains__, _MATCHED_MIXES):
            match = allocation.least_kl(self.options, references[mix][1] - space.other_bytes)
            if self._size(match) <= references[mix][1] and _packs(match) and match not in searched.values():
                searched[f"searched@{mix}"], matches[f"searched@{mix}"] = match, mix
        if references:
            matches[SEARCHED] = min(references, key=lambda name: abs(references[name][1] - self._size(chosen)))
        schemes = {name: self._scheme(one) for name, one in searched.items()}
        cells = self.trials.measure(schemes | {name: table for name, (table, _) in references.items()})
        kl_bound(cells[SEARCHED])
        if (cells[SEARCHED].value("weight_bytes") or 0) > self._size(chosen):
            raise RuntimeError(f"the recipe stores {cells[SEARCHED].value('weight_bytes')} bytes, more than planned")
        failed = {name: cell for name, cell in cells.items() if cell.value("kl") is None}
        self.notices.extend(f"{name} could not be measured: {cell.reason}" for name, cell in failed.items())
        measured = {name: cell for name, cell in cells.items() if name not in (BASELINE, *failed)}
        estimates = {name: allocation.totals(one)[1] for name, one in searched.items()}
        matches = {name: mix for name, mix in matches.items() if mix in measured}
        return Outcome(_formats(chosen), schemes[SEARCHED], measured, estimates, matches, self.notices)

    def _size(self, chosen: Allocation) -> int:
        return self.space.other_bytes + allocation.totals(chosen)[0]

    def _scheme(self, chosen: Allocation) -> dict[str, Any]:
        if not _packs(chosen):
            raise QbenchError(f'the best choice for this budget is the float model. Change it, or leave out "{KEEP}".')
        return self.space.scheme(_formats(chosen), self.settings)

    def _try(self, estimate: float, *, held_out: bool) -> tuple[Allocation, float]:
        """Returns the smallest allocation within an estimated KL, and the bound on its measured KL."""
        chosen = allocation.least_size(self.options, estimate)
        return chosen, kl_bound(self.trials.measure({SEARCHED: self._scheme(chosen)}, held_out=held_out)[SEARCHED])

    def _within_kl(self, budget: Budget) -> Allocation:
        """Returns the smallest allocation that is measured to meet the KL limit.

        The estimate is first corrected on the searched text. Each miss on held-out text then costs a fresh part of it.
        """
        limit = budget.max_kl
        assert limit is not None
        target, passing = _NEAR_ENOUGH * limit, list[float]()
        for _ in range(_TUNING_ROUNDS):
            chosen, bound = self._try(target, held_out=False)
            passing += [target] * (bound <= limit)
            if _NEAR_ENOUGH * limit <= bound <= limit or not bound:
                break
            target = allocation.totals(chosen)[1] * _AIM * limit / bound
        target, best = max(passing, default=target), allocation.least_size(self.options, 0)
        missed: list[Texts] = []
        while True:
            chosen, bound = self._try(target, held_out=True)
            if bound <= limit:
                self.notices.extend([_RESCORED] * bool(missed))
                return chosen
            missed.append(self.trials.texts)
            if allocation.totals(chosen)[1] <= allocation.totals(best)[1]:
                break
            target = allocation.totals(chosen)[1] * _AIM ** len(missed) * limit / bound
            if not self.trials.next_held_out():
                raise QbenchError(
                    f"{budget}: the recipe missed the limit on the held-out text, where its KL's interval reached "
                    f"{rounded_up(bound)}, and no unseen part of that text is left to score a tighter one on. Give a "
                    "longer --held-out or --text, or lower --held-out-tokens."
                )
        # The budget that a refusal offers must hold on every part that the next search may be scored on.
        for texts in missed[:-1]:
            self.trials.texts = texts
            bound = max(bound, self._try(0, held_out=True)[1])
        raise QbenchError(
            f"{budget} cannot be met by these formats. The nearest budget that can is --max-kl {rounded_up(bound)}, "
            "or add wider --formats."
        )


def _formats(chosen: Allocation) -> dict[str, str]:
    return {name: option.format for name, option in chosen.items()}


def _packs(chosen: Allocation) -> bool:
    return any(option.format != KEEP for option in chosen.values())
