"""How `qbench ship` spends its time: what each step costs here, what it gains, and the best plan that fits."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple

from qbench.report import text
from qbench.search.space import GRADIENT_TOKENS
from qbench.shipping.texts import MOST_SCORED
from qbench_quantizers.common.options import family_of
from qbench_quantizers.planning.methods import IMATRIX, Qronos, steps_of
from qbench_quantizers.planning.rotations import SpinQuant, unties

_STEPS = ANSWERING, SEARCHING, ROUNDING, DISTILLING, SCORING = (
    "answering", "searching", "rounding", "distilling", "scoring"
)  # fmt: skip

# Shares of the time. The rest is for what the estimates miss.
_FILLED, _STILL_FITS, _SCORING_SHARE = 0.88, 0.93, 0.05
_LEAST_TOKENS, _STOCK_TOKENS = 2048, 8192
_ENOUGH_TOKENS = 128  # for each column of the widest weight
_SEARCHED = (1024, 2048, 4096, 8192)
_RUNS = (4, 2)  # two check the search against a stock mix under the same method, and four also correct it


class Speed(NamedTuple):
    """The seconds that kinds of work on one model take on this machine."""

    forward: float  # one token through the blocks
    head: float  # and through the head
    squares: float  # adding one token's inputs to every Hessian
    factoring: float  # a product of each Hessian with itself
    rounding: float  # GPTQ's pass over every weight
    encoding: float  # rounding every weight to nearest
    loading: float  # reading the weights
    # These are no times.
    learning: float  # how much slower distillation is than where the device multiplies bfloat16
    width: int  # the most inputs of a layer, on which the tokens that calibration needs depend
    parameters: int
    blocks: int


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
    rotated: float  # the share that is left with a learned rotation before it
    distilling: float  # what the usual distillation then takes off the KL's logarithm
    forward: float
    head: float
    squares: float
    factoring: float
    rounding: float


# The gains are rough, since they only have to rank plans. The costs were fitted on SmolLM2-135M and GPT-2.
_ROUNDERS = {
    "yaqa": _Rounder(0.115, 1.5, 0.94, 0.02, 5.8, 2.5, 2.5, 4.0, 2.8),
    "qronos": _Rounder(0.14, 1.5, 0.9, 0.04, 4.3, 0, 2.0, 4.0, 2.1),
    "gptq": _Rounder(0.25, 1.0, 0.75, 0.17, 3.8, 0, 1.0, 1.0, 1.2),
    IMATRIX: _Rounder(1.0, 0.02, 1, 0, 1.1, 0, 0, 0, 0),
}
_SPINQUANT, _FINETUNE = "spinquant", "finetune"
_LEAST_STEPS, _MOST_EPOCHS = 32, 2
_USUAL_DISTILLING, _ENOUGH_DISTILLING = 6e-4, 1e-2  # tokens for each parameter


@dataclass(frozen=True)
class Planner:
    """Finds the plan with the least expected KL within a time."""

    speed: Speed
    calibration: Amount  # that the data gives
    most_scored: int
    context: int  # of a window of plain text
    answered: tuple[float, float] = (0, 0)  # the shares of those two texts that the model must first write itself
    files: int = 1  # that are made and scored
    drafts: int = 0  # that are written only to be weighed
    # The user's own choices.
    method: str | None = None
    tokens: int | None = None
    scored: int | None = None

    def methods(self) -> list[str]:
        """Returns the methods that a plan may have, without the options that it chooses."""
        steps = (("", f"{_SPINQUANT}+"), [name for name in _ROUNDERS if name != IMATRIX], ("", f"+{_FINETUNE}"))
        return [self.method] if self.method else [IMATRIX, *map("".join, itertools.product(*steps))]

    def best(self, seconds: float, most_tokens: Mapping[str, int]) -> Plan:
        """Returns the best plan that fits, or else the quickest. `most_tokens` is what memory allows each method."""
        scored = self.scored or self._scored(seconds)
        plans = [
            self._timed(Plan(method, tokens, min(searched, self.calibration.tokens), 0, scored))
            for method, tokens in self._roundings(most_tokens)
            for searched in _SEARCHED
        ]
        best = self._best(plans, _FILLED * seconds)
        # Trial runs gain the least, so they get only the time that is left. Under a limit on KL, the files are trials.
        checked = (self._timed(replace(best, runs=runs)) for runs in _RUNS if self.files == 1)
        return next((one for one in checked if one.total <= _FILLED * seconds), best)

    def shortened(self, plan: Plan, seconds: float, done: str, slowness: float) -> Plan:
        """Returns the plan if its steps after `done` still fit the time that is left, and otherwise a quicker one.

        `slowness` is how many times as long as planned they are expected to take.
        """
        steps, room = _STEPS[_STEPS.index(done) + 1 :], _STILL_FITS * seconds / slowness
        if sum(plan.seconds[step] for step in steps) <= room:
            return plan
        if done == ROUNDING:
            rounded, most = undistilled(plan.method), getattr(steps_of(plan.method).finetune, "steps", 0)
            fewer = (f"{rounded}+{_FINETUNE}:steps={count}" for count in _ladder(_LEAST_STEPS, most))
            others = [(method, plan.tokens) for method in (rounded, *fewer)]
        else:
            methods = (one for one in self.methods() if _is_within(one, plan.method))
            others = list(self._roundings(dict.fromkeys(methods, plan.tokens)))
        timed = (self._timed(replace(plan, method=method, tokens=tokens)) for method, tokens in others)
        return self._best([plan, *timed], room, steps)

    def _best(self, plans: Sequence[Plan], seconds: float, steps: Sequence[str] = _STEPS) -> Plan:
        def total(plan: Plan) -> float:
            return sum(plan.seconds[step] for step in steps)

        fitting = [one for one in plans if total(one) <= seconds]
        return min(fitting, key=lambda one: (self._kl(one), total(one))) if fitting else min(plans, key=total)

    def _roundings(self, most_tokens: Mapping[str, int]) -> Iterator[tuple[str, int]]:
        """Yields each method with its options, and each number of tokens for it."""
        for method, allowed in most_tokens.items():
            enough = max(_ENOUGH_TOKENS * self.speed.width * _rounder(method).hunger, _LEAST_TOKENS)
            most = min(self.calibration.tokens, allowed, self.tokens or allowed)
            for tokens in sorted(
                {min(one, most) for one in ([most] if self.tokens else _ladder(_LEAST_TOKENS, enough))}
            ):
                if self.method or steps_of(method).finetune is None:
                    yield method, tokens
                    continue
                # Distillation gains from fresh tokens, and pays less for one than a rounder does.
                most_steps = min(_MOST_EPOCHS * most, _ENOUGH_DISTILLING * self.speed.parameters) / self._input_tokens
                for steps in _ladder(_LEAST_STEPS, most_steps):
                    read = min(max(tokens, round(steps * self._input_tokens)), most)
                    has_option = isinstance(steps_of(method).rounder, Qronos) and tokens < read
                    yield f"{undistilled(method)}{f':tokens={tokens}' * has_option}+{_FINETUNE}:steps={steps}", read

    @property
    def _input_tokens(self) -> float:
        """The tokens of one window or record, which is what a step of distillation reads."""
        tokens, records = self.calibration
        return tokens / records if records else self.context

    def _scored(self, seconds: float) -> int:
        """Scoring makes no file better, and so gets little of the time."""
        counts = [MOST_SCORED >> halving for halving in range(4)]
        fitting = (count for count in counts if count * self._scoring() <= _SCORING_SHARE * seconds)
        return min(next(fitting, counts[-1]), self.most_scored)

    def _scoring(self) -> float:
        """Returns the seconds for one held-out token: in the float model, the file and the stock mix."""
        return self.files * (4.4 * (self.speed.forward + self.speed.head) + self._answering(self.answered[1]))

    def _answering(self, tokens: float) -> float:
        return 4 * tokens * (self.speed.forward + self.speed.head)

    def _kl(self, plan: Plan) -> float:
        """Returns the expected KL, as a share of a stock mix's."""
        rounder, steps = _rounder(plan.method), steps_of(plan.method)
        kl = rounder.kl * (1 + rounder.hunger * self.speed.width / _rounded_on(plan)) * (1 + 100 / plan.searched)
        read = self._input_tokens * steps.finetune.steps if steps.finetune else 0
        learned = min(read, (read + 2 * plan.tokens) / 3)  # a token that is read again teaches a third as much
        distilled = rounder.distilling * (learned / self.speed.parameters / _USUAL_DISTILLING) ** 0.35
        return kl * (rounder.rotated if steps.basis else 1) * math.exp(-distilled)

    def _timed(self, plan: Plan) -> Plan:
        speed, finetune = self.speed, steps_of(plan.method).finetune
        start = 1 + 4 * speed.loading  # a worker that loads the model
        step = self._input_tokens * speed.learning * 2.7 * (speed.forward + speed.head) + speed.encoding / 3
        stock = 1.1 * stock_tokens(plan) * speed.forward
        trial = Plan(search_method(plan.method) or IMATRIX, plan.searched, 0, 0, max(plan.scored, plan.searched))
        run = 4 * start + speed.encoding + self._rounding(trial) + 2.2 * trial.scored * (speed.forward + speed.head)
        seconds = {
            ANSWERING: self._answering(self.answered[0] * max(plan.tokens, plan.searched)),
            SEARCHING: 2 * start + self._searching(plan) + plan.runs * run + self.drafts * (2 * start + speed.encoding),
            ROUNDING: self.files * (2 * start + speed.encoding + self._rounding(plan)),
            DISTILLING: self.files * (2 * start + (finetune.steps + 10) * step) if finetune else 0,
            SCORING: self.files * (4 * start + 4 * speed.encoding) + stock + plan.scored * self._scoring(),
        }
        return replace(plan, seconds=seconds)

    def _searching(self, plan: Plan) -> float:
        speed, rounder = self.speed, _rounder(plan.method)
        passes = 3.3 * speed.forward + 6 * speed.head + rounder.head * (speed.forward + speed.head)
        inputs = plan.searched * (speed.forward + speed.squares / 2)
        # Every weight is rounded in one format, and those of two blocks in all twenty.
        factoring = 1.5 * speed.factoring * (1 + 40 / speed.blocks) * bool(rounder.factoring)
        return min(plan.searched, GRADIENT_TOKENS) * passes + inputs + 0.7 * speed.rounding + factoring

    def _rounding(self, plan: Plan) -> float:
        speed, rounder, basis = self.speed, _rounder(plan.method), steps_of(plan.method).basis
        each = rounder.forward * speed.forward + rounder.head * speed.head + rounder.squares * speed.squares
        seconds = _rounded_on(plan) * each + rounder.factoring * speed.factoring + rounder.rounding * speed.rounding
        if basis is None:
            return seconds
        each = 2.7 * (speed.forward + speed.head) + speed.squares
        learning = min(plan.tokens, SpinQuant.tokens) * each + 1.2 * speed.rounding
        return seconds + 2 * speed.encoding + learning * basis.needs_data


def _ladder(least: int, most: float) -> list[int]:
    """Returns numbers that rise in coarse steps, so that a slightly slower machine gets the same plan."""
    doublings = range(int(math.log2(max(most / least, 1))) + 1)
    return [
        one for doubling in doublings for quarters in range(4, 8) if (one := least * quarters // 4 << doubling) <= most
    ]


@cache
def _rounder(method: str) -> _Rounder:
    """Any other method is taken to cost what GPTQ does."""
    usual = "gptq" if steps_of(method).works_by_layer else IMATRIX
    return _ROUNDERS[next((name for name in step_names(method) if name in _ROUNDERS), usual)]


def _rounded_on(plan: Plan) -> int:
    return min(getattr(steps_of(plan.method).rounder, "tokens", 0) or plan.tokens, plan.tokens)


def step_names(method: str) -> list[str]:
    return list(map(family_of, method.split("+")))


def undistilled(method: str) -> str:
    return method.partition(f"+{_FINETUNE}")[0]


def search_method(method: str) -> str | None:
    """Returns the method that the search prices formats under."""
    steps, names = steps_of(method), step_names(method)
    # A learned rotation moves all prices much alike, and so is not worth learning twice.
    has_rotation = unties(steps.basis) or (steps.basis is not None and not steps.basis.needs_data)
    rounder = next((name for name in names if name in _ROUNDERS), "gptq" * steps.rounds_with_data)
    return "+".join(filter(None, [("rotate" + ":untie" * unties(steps.basis)) * has_rotation, rounder])) or None


def _is_within(method: str, other: str) -> bool:
    """Whether a method has no step that the other lacks, for which memory may not suffice, and suits its formats."""
    own, others = steps_of(method), steps_of(other)
    has_more = (own.basis and not others.basis) or (own.finetune and not others.finetune)
    return not has_more and _rounder(method).kl >= _rounder(other).kl and own.imatrix == others.imatrix


def stock_tokens(plan: Plan) -> int:
    """Returns the tokens of the stock mixes' importance matrix. It gains next to nothing from more."""
    return min(plan.tokens, _STOCK_TOKENS)
