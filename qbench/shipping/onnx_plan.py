"""How `qbench ship` spends its time on a classifier or an embedder: the method, and how many of the items."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from qbench.search.items.formats import Dealt, Speed
from qbench.shipping.plan import ROUNDING, SCORING, SEARCHING, Plan
from qbench_quantizers.common.options import family_of
from qbench_quantizers.planning.methods import NEAREST, Qronos, steps_of

_FILLED = 0.88  # of the time
_FEWEST_ITEMS = 32
_KEPT_BYTES = 5 << 30  # about the most of the float model's values that `methods.sequential` holds
_EXPORT_SECONDS, _PARAMETER_SECONDS = 3, 1e-7  # to load, trace and write a model


class _Cost(NamedTuple):
    """A method's time, in multiples of `Speed`'s figures."""

    passes: float
    squares: float
    rounding: float


# The best comes first.
_METHODS = {"yaqa": _Cost(4, 3, 3), "qronos": _Cost(2.5, 2, 2), "gptq": _Cost(1.5, 1, 1), NEAREST: _Cost(0, 0, 0)}


@dataclass(frozen=True)
class ItemsPlanner:
    dealt: Dealt
    speed: Speed
    files: int = 1  # that are made and scored

    def best(self, seconds: float, room: int, method: str | None = None) -> Plan:
        """Returns the first plan that fits, or else the quickest. The best methods are worth half of the items.

        `room` is the memory that is left for the float model's values, which some methods keep.
        """
        methods = [method] if method else list(_METHODS)
        plans = [
            self._timed(one, share)
            for one in methods
            for share in ((1, 2, 4, 8, 32) if one in methods[-2:] else (1, 2))
        ]
        held = [one for one in plans if self._kept_bytes(one) <= max(room, 0)] or plans[-1:]
        best = next((one for one in held if one.total <= _FILLED * seconds), min(held, key=lambda one: one.total))
        short = f"With more memory the plan could round by {plans[0].method} on {plans[0].tokens:,} items"
        return replace(best, notices=(short,) * (held[0] is not plans[0]))

    def _kept_bytes(self, plan: Plan) -> int:
        is_matching = isinstance(steps_of(plan.method).rounder, Qronos)
        return min(plan.tokens * self.speed.input_bytes, _KEPT_BYTES) * is_matching

    def _timed(self, method: str, share: int) -> Plan:
        """Returns the plan that takes one in `share` of the items."""
        speed, counts = self.speed, (self.dealt.table[key] for key in ("calibration_items", "limit"))
        calibrating, scored = (max(count // share, min(count, _FEWEST_ITEMS)) for count in counts)
        export = _EXPORT_SECONDS + _PARAMETER_SECONDS * self.dealt.parameters

        def rounding(name: str) -> float:
            cost = _METHODS.get(family_of(name), next(iter(_METHODS.values())))
            each = cost.passes * speed.forward + cost.squares * speed.squares
            return calibrating * each + cost.rounding * speed.rounding

        seconds = {
            SEARCHING: 2 * export + rounding(pricing_method(method)) + 5 * scored * speed.forward,
            ROUNDING: self.files * (2 * export + rounding(method)),
            SCORING: self.files * 4 * (export + 2 * scored * speed.forward),
        }
        return Plan(method, calibrating, scored, 0, scored, seconds)


def pricing_method(method: str) -> str:
    """Returns the method that the search prices formats under."""
    return "gptq" if steps_of(method).rounds_with_data else method
