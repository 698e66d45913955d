"""Finds the allocation for a budget, checks it by measuring, and measures it beside the reference schemes."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qbench.search import allocation, correcting
from qbench.search.allocation import Option, Options
from qbench.search.recipe import SEARCHED
from qbench.search.space import Budget, Choice, Costs, Settings, Space, rounded_up
from qbench.search.subject import Trials
from qbench.store.results import BASELINE, Cell
from qbench_kernels.errors import QbenchError
from qbench_quantizers.planning.scheme import KEEP

Formats = Mapping[str, str]  # by tensor

_RESCORED = "The first choice missed the limit on the held-out text, so a tighter one was scored on a later part of it"
_MATCHED_MIXES = ("q3_k_m", "q4_k_m", "q5_k_m", "q6_k")
_FILLED = 0.99  # of a size
_TUNING_ROUNDS = 3
_AIM, _NEAR_ENOUGH = 0.92, 0.8  # shares of a KL limit
_RIVAL = 1.5  # a stock scheme that is estimated within this factor of the search's choice could yet be better
_CHECKING_RUNS = 2  # the first choice, and a stock scheme


@dataclass(frozen=True)
class Outcome:
    choice: Choice
    cells: dict[str, Cell]  # by scheme, on the held-out text
    estimates: dict[str, float]  # of the searched ones' KL
    matches: dict[str, str]  # a searched scheme -> the fixed one that it is compared with


class Chooser:
    """Turns costs into schemes. `allocate`, `allocate_within_kl` and `stock` are quick, and measure nothing."""

    def __init__(self, space: Space, settings: Settings, costs: Costs, trials: Trials) -> None:
        self.space, self._settings, self.costs, self._trials = space, settings, costs, trials
        self.options: Options = costs.options  # as far as they have been corrected
        self.notices: list[str] = []
        self._divergence = trials.subject.divergence
        self._runs: list[tuple[Formats, float]] = []

    def allocate(self, most_bytes: int, least_bytes: int | None = None, *, floor: Formats | None = None) -> Choice:
        """Returns the choice with the least estimated KL within a size, or the smallest one if none fits.

        Where the formats allow, it has at least `least_bytes`, by default 99% of the size. No tensor gets a smaller
        format than it has in `floor`.
        """
        least = int(_FILLED * most_bytes) if least_bytes is None else least_bytes
        options = self._joined(floor or self._rare_floor(most_bytes))
        room = (nbytes - self.space.other_bytes for nbytes in (most_bytes, least))
        return self._choice(self._by_tensor(allocation.least_kl(options, *room)))

    def allocate_within_kl(self, estimate: float) -> Choice:
        """Returns the smallest choice within an estimated KL, or the best one if there is none."""
        chosen = self._choice(self._by_tensor(allocation.least_size(self._joined({}), estimate)))
        if floor := self._rare_floor(chosen.nbytes):
            return self._choice(self._by_tensor(allocation.least_size(self._joined(floor), estimate)))
        return chosen

    def stock(self, most_bytes: int) -> dict[str, Choice]:
        """Returns the references within a size that are made of the searched formats, the best estimated one first."""
        offered = {(name, one.format) for name, own in self.options.items() for one in own}
        found = {
            name: self._choice(one.formats)
            for name, one in self.space.references.items()
            if one.formats and offered.issuperset(one.formats.items()) and self._keeps_groups(one.formats)
        }
        fitting = (name for name in found if found[name].nbytes <= most_bytes)
        return {name: found[name] for name in sorted(fitting, key=lambda name: found[name].estimate)}

    def choose(self, budget: Budget, runs: int | None = None) -> Choice:
        """Returns the choice for a budget, after about `runs` runs on the searched data.

        Two of them check it against a stock scheme, and any more correct the estimates. A limit on KL takes the runs
        that it needs, and one on the held-out data.
        """
        runs = self._settings.usual_runs if runs is None else runs
        if (nbytes := budget.nbytes(self.space.parameters)) is None:
            return self._within_kl(budget, runs)
        first = self.allocate(nbytes)
        # Some formats may have turned out unable to hold a weight's values.
        budget.check_reachable(first.nbytes, self.space.parameters)
        if not runs:
            return _packing(first)
        rivals, parts = self._rivals(_packing(first), nbytes), self._parts(first, runs - _CHECKING_RUNS - 1)
        if not (rivals or parts):
            return first
        figures = self._measure({SEARCHED: first} | rivals, parts)
        best, lowest = first, figures[SEARCHED]
        if parts:
            self._correct()
            second = self.allocate(nbytes)
            if second.formats != first.formats and (figure := self._measure({SEARCHED: second})[SEARCHED]) < lowest:
                best, lowest = second, figure
        if winner := min((name for name in rivals if figures[name] < lowest), key=figures.__getitem__, default=None):
            self.notices.append(
                f"{winner} measured better than the search's own choice, so the recipe is {winner}, with any bytes "
                "that it leaves spent on larger formats"
            )
            return self.allocate(nbytes, floor=rivals[winner].formats)
        return self._choice(best.formats)

    def compare(self, choice: Choice, with_references: bool) -> Outcome:
        """Measures a choice on the held-out data."""
        references = {name: one for name, one in self.space.references.items() if one.is_shown and with_references}
        nearest = min(references, key=lambda name: abs(references[name].nbytes - choice.nbytes), default=None)
        searched, matches = {SEARCHED: choice}, {SEARCHED: nearest} if nearest else {}
        if nearest and self._settings.is_slow:  # each scheme would be calibrated anew
            references = {nearest: references[nearest]}
        for mix in () if self._settings.is_slow else filter(references.__contains__, _MATCHED_MIXES):
            match = self.allocate(references[mix].nbytes)
            is_new = all(match.formats != one.formats for one in searched.values())
            if match.nbytes <= references[mix].nbytes and match.packs and is_new:
                searched[f"searched@{mix}"], matches[f"searched@{mix}"] = match, mix
        cells = self._trials.measure({name: one.scheme for name, one in (searched | references).items()})
        self._divergence.bound(cells[SEARCHED])
        if (stored := self._trials.subject.size.cost(cells[SEARCHED])) > choice.nbytes:
            raise RuntimeError(f"the recipe stores {stored} bytes, more than planned")
        failed = {name: cell for name, cell in cells.items() if self._divergence.value(cell) is None}
        failed.pop(BASELINE, None)
        self.notices.extend(f"{name} could not be measured: {cell.reason}" for name, cell in failed.items())
        measured = {name: cell for name, cell in cells.items() if name not in (BASELINE, *failed)}
        estimates = {name: one.estimate for name, one in searched.items()}
        return Outcome(choice, measured, estimates, {name: mix for name, mix in matches.items() if mix in measured})

    def front(self) -> list[tuple[int, float]]:
        """Returns sizes from the smallest, each with the least estimated KL that it allows."""
        return [(self.space.other_bytes + nbytes, kl) for nbytes, kl in allocation.front(self._joined({}))]

    def _joined(self, floor: Formats) -> Options:
        """Returns the options of each set of tensors that share a format. Each is its `floor`, or larger."""
        members: dict[str, list[dict[str, Option]]] = defaultdict(list)
        for tensor in self.space.tensors:
            lowest = floor.get(tensor.name)
            least = tensor.sizes[lowest] if lowest else -1
            own = (one for one in self.options[tensor.name] if one.nbytes > least or one.format == lowest)
            members[tensor.group or tensor.name].append({one.format: one for one in own})
        found = {
            group: [
                Option(sum(one[name].nbytes for one in own), sum(one[name].kl for one in own), name)
                for name in own[0]
                if all(name in one for one in own)
            ]
            for group, own in members.items()
        }
        if empty := next((group for group in found if not found[group]), None):
            raise QbenchError(f"{empty}: no format holds both it and the weights that must share one. Add --formats.")
        return found

    def _keeps_groups(self, formats: Formats) -> bool:
        pairs = {(one.group, formats[one.name]) for one in self.space.tensors if one.group}
        return len(pairs) == len(dict(pairs))

    def _by_tensor(self, chosen: allocation.Allocation) -> Formats:
        return {one.name: chosen[one.group or one.name].format for one in self.space.tensors}

    def _choice(self, formats: Formats) -> Choice:
        own = {name: one for name in formats for one in self.options[name] if one.format == formats[name]}
        nbytes, estimate = allocation.totals(own)
        scheme = self.space.scheme(formats, self._settings)
        return Choice(dict(formats), scheme, self.space.other_bytes + nbytes, estimate)

    def _rare_floor(self, most_bytes: int) -> Formats:
        """Returns the stock formats of the experts that too few tokens reached to price them."""
        if not self.costs.rarely_reached:
            return {}
        fitting = self.stock(most_bytes)
        usual = [name for name in fitting if self.space.references[name].is_shown] or list(fitting)
        largest = max((fitting[name] for name in usual), key=lambda one: one.nbytes, default=None)
        return {name: largest.formats[name] for name in self.costs.rarely_reached} if largest else {}

    def _rivals(self, choice: Choice, most_bytes: int) -> dict[str, Choice]:
        """Returns the stock schemes to measure a choice against: the likeliest best, and the largest if it is close."""
        fitting = {name: one for name, one in self.stock(most_bytes).items() if one.packs}
        close = (name for name in fitting if fitting[name].estimate < _RIVAL * choice.estimate)
        names = [*list(fitting)[:1], *sorted(close, key=lambda name: fitting[name].nbytes)[-1:]]
        # Each runs as its own table, so that a comparison on the held-out data finds it calibrated.
        rivals = (name for name in names if fitting[name].formats != choice.formats)
        return {name: fitting[name]._replace(scheme=self.space.references[name].scheme) for name in rivals}

    def _parts(self, choice: Choice, count: int) -> dict[str, Formats]:
        """Returns up to `count` parts of a choice, each of which shows how far its own estimates are off."""
        packed = {name: format for name, format in choice.formats.items() if format != KEEP}
        sets = correcting.parts(self.space.tensors).items()
        found = {f"only {words}": {name: packed[name] for name in packed if name in own} for words, own in sets}
        return dict([(name, own) for name, own in found.items() if own and own != packed][: max(count, 0)])

    def _measure(self, choices: Mapping[str, Choice], parts: Mapping[str, Formats] = {}) -> dict[str, float]:
        """Returns each choice's figure on the searched data. A stock scheme that fails counts as the worst."""
        cells = self._run(choices, parts)
        self._divergence.bound(cells[SEARCHED])
        figures = {name: self._divergence.value(cells[name]) for name in choices}
        return {name: float("inf") if figure is None else figure for name, figure in figures.items()}

    def _run(self, choices: Mapping[str, Choice], parts: Mapping[str, Formats] = {}) -> dict[str, Cell]:
        """Runs them on the searched data, and notes the figures for `_correct`."""
        floats = dict.fromkeys(self.options, KEEP)
        schemes: dict[str, dict[str, Any]] = {name: one.scheme for name, one in choices.items()}
        schemes |= {name: self.space.scheme(floats | dict(own), self._settings) for name, own in parts.items()}
        cells = self._trials.measure(schemes, held_out=False)
        for name, formats in {**{name: one.formats for name, one in choices.items()}, **parts}.items():
            if (figure := self._divergence.value(cells[name])) is not None:
                self._runs.append((formats, figure))
        return cells

    def _correct(self) -> None:
        self.options = correcting.corrected(self.costs.options, self.space.tensors, self._runs)

    def _tuned(self, limit: float, runs: int) -> Choice:
        """Returns a choice that is just within a KL limit on the searched data, or the last that was tried."""
        target, passing, parts = _NEAR_ENOUGH * limit, list[Choice](), runs - _CHECKING_RUNS - 1
        for _ in range(_TUNING_ROUNDS):
            chosen = _packing(self.allocate_within_kl(target))
            bound = self._divergence.bound(self._run({SEARCHED: chosen}, self._parts(chosen, parts))[SEARCHED])
            passing += [chosen] * (bound <= limit)
            if _NEAR_ENOUGH * limit <= bound <= limit or not bound:
                break
            if parts > 0:
                self._correct()
            target, parts = self._choice(chosen.formats).estimate * _AIM * limit / bound, 0
        chosen = min(passing, key=lambda one: one.nbytes) if passing else self.allocate_within_kl(target)
        rivals = self._rivals(chosen, chosen.nbytes) if runs else {}
        cells = self._run(rivals) if rivals else {}
        measured = (name for name in rivals if self._divergence.value(cells[name]) is not None)
        within = [rivals[name] for name in measured if self._divergence.bound(cells[name]) <= _AIM * limit]
        return self._choice(min([chosen, *within], key=lambda one: one.nbytes).formats)

    def _within_kl(self, budget: Budget, runs: int) -> Choice:
        """Returns the smallest choice that is measured to meet the KL limit.

        It is first tuned on the searched text. Each miss on held-out text then costs a fresh part of it.
        """
        limit = budget.max_kl
        assert limit is not None
        chosen, best, subject = self._tuned(limit, runs), self.allocate_within_kl(0), self._trials.subject
        misses = 0
        while (bound := self._held_out_bound(chosen)) > limit and chosen.estimate > best.estimate:
            misses += 1
            chosen = self.allocate_within_kl(chosen.estimate * _AIM**misses * limit / bound)
            if not subject.use_held_out(misses):
                raise QbenchError(
                    f"{budget}: the recipe missed the limit on the held-out text, where its KL's interval reached "
                    f"{rounded_up(bound)}, and no unseen part of that text is left to score a tighter one on. Give a "
                    "longer --text, or for a language model a longer --held-out or fewer --held-out-tokens."
                )
        if bound <= limit:
            self.notices.extend([_RESCORED] * bool(misses))
            return chosen
        # The budget that a refusal offers must hold on every part that the next search may be scored on.
        for part in range(misses):
            subject.use_held_out(part)
            bound = max(bound, self._held_out_bound(best))
        raise QbenchError(
            f"{budget} cannot be met by these formats. The nearest budget that can is --max-kl {rounded_up(bound)}, "
            "or add wider --formats."
        )

    def _held_out_bound(self, choice: Choice) -> float:
        return self._divergence.bound(self._trials.measure({SEARCHED: _packing(choice).scheme})[SEARCHED])


def _packing(choice: Choice) -> Choice:
    if not choice.packs:
        raise QbenchError(f'the best choice for this budget is the float model. Change it, or leave out "{KEEP}".')
    return choice
