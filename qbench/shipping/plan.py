"""How `qbench ship` spends its time: what each step costs here, what it gains, and the best plan that fits."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from qbench.report import text
from qbench.shipping.texts import MOST_SCORED
from qbench_quantizers.planning.methods import IMATRIX, steps_of

ANSWERING, SEARCHING, ROUNDING, SCORING = "answering", "searching", "rounding", "scoring"

_FILLED = 0.88  # of the time. The rest is for what the estimates miss
_LEAST_TOKENS = 2048
_USUAL_SEARCHED = 8192


class Speed(NamedTuple):
    """The seconds that kinds of work on one model take on this machine."""

    forward: float  # one token through the blocks
    head: float  # and through the head
    squares: float  # adding one token's inputs to every Hessian
    factoring: float  # a product of each Hessian with itself
    rounding: float  # GPTQ's pass over every weight
    encoding: float  # rounding every weight to nearest
    loading: float  # reading the weights
    width: int  # not a time: the most inputs of a layer, on which the tokens that calibration needs depend


class Amount(NamedTuple):
    """How much a text gives."""

    tokens: int
    records: int | None  # None for plain text


@dataclass(frozen=True)
class Plan:
    method: str
    tokens: int  # that calibrate. For a model that takes items, those
    searched: int
    runs: int  # with which the search checks its estimates
    scored: int
    seconds: dict[str, float] = field(default_factory=dict)  # expected, by step
    notices: tuple[str, ...] = ()

    @property
    def total(self) -> float:
        return sum(self.seconds.values())

    def words(self, unit: str) -> str:
        """Returns the plan as a sentence. `unit` is what is counted, such as "tokens"."""
        checked = f" and {text.counted(self.runs, 'trial run')}" * bool(self.runs)
        return (
            f"search on {self.searched:,} {unit}{checked}, round by {self.method} on {self.tokens:,}, "
            f"and score {self.scored:,} held-out {unit}."
        )


class _Rounder(NamedTuple):
    """What a way of rounding leaves of the KL, and what it costs in multiples of `Speed`'s figures."""

    kl: float
    hunger: float  # the KL rises by this times the widest input over the tokens
    passes: float  # of each token through the blocks
    heads: float
    squares: float
    factoring: float
    rounding: float


# benchmarks/test_ship.py measures the gains.
_ROUNDERS = {
    "yaqa": _Rounder(0.17, 1.5, 9.0, 3, 4.0, 3.0, 3.0),
    "qronos": _Rounder(0.2, 1.0, 5.0, 0, 2.0, 2.0, 2.0),
    "gptq": _Rounder(0.25, 1.0, 3.0, 0, 1.0, 1.0, 1.0),
    IMATRIX: _Rounder(1.0, 0.02, 1.2, 0, 0, 0, 0),
}


@dataclass(frozen=True)
class Planner:
    """Finds the plan with the least expected KL within a time."""

    speed: Speed
    most_tokens: int  # that the data gives
    most_scored: int
    answered: tuple[float, float] = (0, 0)  # the shares of those two that the model must first write itself
    files: int = 1  # that are made and scored
    drafts: int = 0  # that are written only to be weighed
    # The user's own choices.
    method: str | None = None
    tokens: int | None = None
    scored: int | None = None

    def methods(self) -> list[str]:
        """Returns the methods that a plan may have, without their options."""
        return [self.method] if self.method else list(_ROUNDERS)

    def best(self, seconds: float, most_tokens: Mapping[str, int]) -> Plan:
        """Returns the best plan that fits, or else the quickest. `most_tokens` is what memory allows each method."""
        scored = self.scored or self._scored(seconds)
        plans = (
            Plan(method, tokens, min(searched, self.most_tokens), 0, scored)
            for method, tokens in self._roundings(most_tokens)
            for searched in (_LEAST_TOKENS // 2, _LEAST_TOKENS, 4096, _USUAL_SEARCHED)
        )
        return self._best(map(self._timed, plans), seconds)

    def again(self, plan: Plan, seconds: float, most_tokens: Mapping[str, int]) -> Plan:
        """Returns the plan with its rounding fitted to the time that is left once the search has ended."""
        plans = (
            self._timed(replace(plan, method=method, tokens=tokens), (ROUNDING, SCORING))
            for method, tokens in self._roundings(most_tokens)
            if search_method(method) == search_method(plan.method)
        )
        return self._best(plans, seconds)

    def _best(self, plans: Iterable[Plan], seconds: float) -> Plan:
        listed = list(plans)
        fitting = [one for one in listed if one.total <= _FILLED * seconds]
        return (
            min(fitting, key=lambda one: (self._kl(one), one.total))
            if fitting
            else min(listed, key=lambda one: one.total)
        )

    def _roundings(self, most_tokens: Mapping[str, int]) -> Iterator[tuple[str, int]]:
        for method, most in most_tokens.items():
            for tokens in [self.tokens] if self.tokens else self._token_counts(method):
                if (tokens := min(tokens, self.most_tokens)) <= most:
                    yield method, tokens

    def _token_counts(self, method: str) -> Iterator[int]:
        """Yields counts that rise in coarse steps, so that a slightly slower run gets the same plan."""
        enough = 128 * self.speed.width * _rounder(method).hunger
        for doubling in range(int(math.log2(max(enough / _LEAST_TOKENS, 1))) + 1):
            yield from (_LEAST_TOKENS * quarters // 4 << doubling for quarters in (4, 5, 6, 7))

    def _scored(self, seconds: float) -> int:
        """Scoring makes no file better, and so gets about a tenth of the time."""
        counts = [MOST_SCORED >> halving for halving in range(4)]
        fitting = (count for count in counts if count * self._scoring() <= seconds / 10)
        return min(next(fitting, counts[-1]), self.most_scored)

    def _scoring(self) -> float:
        """Returns the seconds for one held-out token: in the float model, the file and two stock mixes."""
        speed = self.speed
        return self.files * 4 * (1.5 * speed.forward + 4 * speed.head) + self._answering(self.answered[1])

    def _answering(self, tokens: float) -> float:
        return 8 * tokens * (self.speed.forward + self.speed.head)

    def _kl(self, plan: Plan) -> float:
        rounder = _rounder(plan.method)
        return rounder.kl * (1 + rounder.hunger * self.speed.width / plan.tokens) * (1 + 100 / plan.searched)

    def _timed(self, plan: Plan, steps: Iterable[str] = (ANSWERING, SEARCHING, ROUNDING, SCORING)) -> Plan:
        speed, start = self.speed, 1 + 2 * self.speed.loading
        whole = speed.forward + speed.head
        searching = 2 * start + 4 * plan.searched * whole + 20 * speed.encoding
        stock = 2 * (start + 3 * speed.encoding) + 1.2 * stock_tokens(plan) * speed.forward
        seconds = {
            ANSWERING: self._answering(self.answered[0] * plan.tokens),
            SEARCHING: searching + self.drafts * (2 * start + speed.encoding),
            ROUNDING: self.files * (2 * start + self._rounding(plan.method, plan.tokens)),
            SCORING: self.files * (4 * start + stock) + plan.scored * self._scoring(),
        }
        return replace(plan, seconds={step: seconds[step] for step in steps})

    def _rounding(self, method: str, tokens: int) -> float:
        speed, rounder = self.speed, _rounder(method)
        each = rounder.passes * speed.forward + rounder.heads * speed.head + rounder.squares * speed.squares
        return tokens * each + rounder.factoring * speed.factoring + rounder.rounding * speed.rounding + speed.encoding


def _rounder(method: str) -> _Rounder:
    """Any other method is taken to cost what GPTQ does."""
    names = [part.partition(":")[0] for part in method.split("+")]
    usual = "gptq" if steps_of(method).works_by_layer else IMATRIX
    return _ROUNDERS[next((name for name in names if name in _ROUNDERS), usual)]


def search_method(method: str) -> str | None:
    """Returns the method that the search prices formats under, and runs its trials in."""
    steps = steps_of(method)
    return "gptq" if steps.rounds_with_data else IMATRIX if steps.imatrix else None


def stock_tokens(plan: Plan) -> int:
    """Returns the tokens of the stock mixes' importance matrix. It gains next to nothing from more."""
    return min(plan.tokens, _USUAL_SEARCHED)
