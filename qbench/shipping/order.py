"""What `qbench ship` is asked for, checked."""

import math
import os
import re
from dataclasses import dataclass, replace

from qbench.artifacts.models import ModelRef
from qbench.execute.engine import Options, checked_data_dir, checked_memory
from qbench.search.space import Budget, parse_budget
from qbench.shipping.outputs import Outputs, find_outputs
from qbench.standalone.models import find_model
from qbench.standalone.request import text_file
from qbench_quantizers.common.devices import parse_device
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.planning.methods import NEAREST, parse_method

USUAL_SECONDS = 1800
_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*")


@dataclass(frozen=True)
class Order:
    model: ModelRef
    budget: Budget
    outputs: Outputs
    options: Options  # of every run
    seconds: float | None = None  # None: the usual time, or more where even the quickest plan needs it
    data: str | None = None
    held_out: str | None = None
    workload: str | None = None
    # Each of these takes the place of the plan's own choice.
    method: str | None = None
    tokens: int | None = None
    held_out_tokens: int | None = None
    context: int | None = None

    @property
    def memory(self) -> int | None:
        return checked_memory(self.options.memory)


def make_order(
    model: str,
    revision: str | None,
    budget: tuple[float | None, str | None, float | None],
    output: tuple[str | os.PathLike[str], str | None, bool, bool],
    options: Options,
    time: str | float | None,
    data: str | None,
    held_out: str | None,
    workload: str | None,
    method: str | None,
    tokens: int | None,
    held_out_tokens: int | None,
    context: int | None,
) -> Order:
    """Checks the command's options. `budget` and `output` are as `parse_budget` and `find_outputs` take them."""
    limit, seconds = parse_budget(*budget), None if time is None else parse_time(time)
    options = replace(options, device=parse_device(options.device), show=0)
    checked_memory(options.memory)
    checked_data_dir(options.data_dir)
    with at("--method"):
        method = None if method is None else parse_method(method) or NEAREST
    for flag, count in (("--tokens", tokens), ("--held-out-tokens", held_out_tokens), ("--context", context)):
        if count is not None and (type(count) is not int or count < 2):
            raise QbenchError(f"{flag} is {count!r}. Give a whole number, 2 or more.")
    for flag, text in (("MODEL", model), ("--data", data), ("--held-out", held_out)):
        if text is not None and not text.strip():
            raise QbenchError(f"{flag} is empty. Name one.")
    ref = find_model(model, revision=revision)
    inputs = [ref.folder, *(text_file(one) for one in (data, held_out) if one)]
    outputs = find_outputs(*output, [one for one in inputs if one])
    return Order(
        ref, limit, outputs, options, seconds, data, held_out, workload, method, tokens, held_out_tokens, context
    )


def parse_time(given: str | float) -> float:
    """Returns the seconds in a time such as 90s, 30m or 1h30m. A number from Python counts seconds."""
    if isinstance(given, int | float) and not isinstance(given, bool):
        seconds = float(given)
    elif isinstance(given, str) and given.strip() and not _PART.sub("", text := given.strip().lower()):
        seconds = sum(float(number) * _UNITS[unit[0]] for number, unit in _PART.findall(text))
    else:
        raise QbenchError(f'--time: "{given}" is not a time. Give it a unit, as in 90s, 30m or 2h.')
    if not 0 < seconds < math.inf:
        raise QbenchError(f"--time is {given}. Give a time above 0, such as 30m.")
    return seconds
