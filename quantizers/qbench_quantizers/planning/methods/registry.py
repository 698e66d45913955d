"""Reads a method such as "smoothquant:alpha=0.8+gptq" into its steps, built-in or installed. It imports no torch."""

import functools
import re
from dataclasses import dataclass
from typing import Any

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.options import family_of, require_choice
from qbench_quantizers.common.plug_ins import Registry
from qbench_quantizers.planning.methods.base import Rounder, Scaler
from qbench_quantizers.planning.methods.options import FOLDS, Awq, Finetune, Gptq, Hadamard, Imatrix, SmoothQuant

NEAREST = "rtn"
METHODS = Registry[Any](
    "method",
    {
        NEAREST: None,
        "imatrix": Imatrix,
        "gptq": Gptq,
        "awq": Awq,
        "smoothquant": SmoothQuant,
        "hadamard": Hadamard,
        "finetune": Finetune,
    },
)

# In the order in which they act.
_KINDS: dict[str, type] = {
    "scaler": Scaler,
    "rotation": Hadamard,
    "rounder": Rounder,
    "finetune": Finetune,
    "imatrix": Imatrix,
}
_PLUS = re.compile(r"\+(?![0-9])")  # not the one in 1e+2


@dataclass(frozen=True)
class Steps:
    """The steps of a scheme's method. With none, weights are rounded to nearest."""

    name: str | None = None
    scaler: Scaler | None = None
    rotation: Hadamard | None = None
    rounder: Rounder | None = None
    finetune: Finetune | None = None
    imatrix: Imatrix | None = None

    @property
    def rounds_with_data(self) -> bool:
        return self.rounder is not None and bool(getattr(self.rounder, "needs_data", True))

    @property
    def works_by_layer(self) -> bool:
        return self.scaler is not None or self.rounds_with_data


@functools.cache
def steps_of(method: str | None) -> Steps:
    parts = [_parse_step(part) for part in _PLUS.split(method.lower())] if method is not None else []
    order, found, names = list(_KINDS), dict[str, Any](), dict[str, str]()
    for name, step in parts:
        if step is None:
            continue
        kind = next(kind for kind, protocol in _KINDS.items() if isinstance(step, protocol))
        if len(parts) > 1 and kind == "imatrix":
            raise QbenchError('"imatrix" goes with no other method. Name it alone.')
        if kind in found:
            raise QbenchError(f'"{names[kind]}" and "{name}" do the same job. Keep one.')
        if later := next((other for other in found if order.index(other) > order.index(kind)), None):
            raise QbenchError(f'"{name}" acts before "{names[later]}". Write "{name}+{names[later]}".')
        found[kind], names[kind] = step, name
    if "rounder" in found and any(step is None for _, step in parts):
        raise QbenchError(f'"{NEAREST}" and "{names["rounder"]}" do the same job. Keep one.')
    return Steps("+".join(names.values()) or None, **found)


def _parse_step(text: str) -> tuple[str, Any]:
    """The canonical name and the method, which is None for rounding to nearest."""
    family, (name, step) = family_of(text), METHODS.parse(text)
    if family not in METHODS.built_in and isinstance(step, Scaler) == isinstance(step, Rounder):
        raise METHODS.broken(family, "must have either `scales` or `encode`")
    require_choice(family, "fold", getattr(step, "fold", FOLDS[0]), FOLDS)
    return name, step
