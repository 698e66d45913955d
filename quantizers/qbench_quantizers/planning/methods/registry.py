"""Reads a method such as "smoothquant:alpha=0.8+gptq" into its steps, built-in or installed. It imports no torch."""

import functools
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.plug_ins import broken, installed, load
from qbench_quantizers.formats.base import canonical_name, require_choice
from qbench_quantizers.formats.registry import parse_options
from qbench_quantizers.planning.methods.base import Rounder, Scaler
from qbench_quantizers.planning.methods.options import FOLDS, Awq, Finetune, Gptq, Hadamard, Imatrix, SmoothQuant

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "qbench.methods"
NEAREST = "rtn"

# Each makes a method. Its parameters, which all have defaults, are the method's options.
BUILT_IN: dict[str, Callable[..., Any]] = {
    "imatrix": Imatrix,
    "gptq": Gptq,
    "awq": Awq,
    "smoothquant": SmoothQuant,
    "hadamard": Hadamard,
    "finetune": Finetune,
}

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
    """What a scheme's method does. With none of them, weights are rounded to nearest."""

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


def method_names() -> list[str]:
    """No plug-in is imported."""
    own = [NEAREST, *BUILT_IN]
    return [*own, *sorted(plug_ins().keys() - own)]


@functools.cache
def plug_ins() -> dict[str, "EntryPoint"]:
    return installed(ENTRY_POINT_GROUP)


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
    family, colon, options = (part.strip() for part in text.partition(":"))
    make = (lambda: None) if family == NEAREST else BUILT_IN.get(family) or _load_plug_in(family)
    defaults = {key: one.default for key, one in inspect.signature(make).parameters.items()} if callable(make) else {}
    if bare := next((key for key, default in defaults.items() if default is inspect.Parameter.empty), None):
        raise broken("method", family, f'has no default for its option "{bare}"')
    values = parse_options(family, options, defaults) if colon else {}
    try:
        step = make(**values) if callable(make) else make
    except ValueError as error:
        raise QbenchError(f"{family}: {error}") from None
    if family != NEAREST and family not in BUILT_IN and isinstance(step, Scaler) == isinstance(step, Rounder):
        raise broken("method", family, "must have either `scales` or `encode`")
    require_choice(family, "fold", getattr(step, "fold", FOLDS[0]), FOLDS)
    chosen = {key: (values[key], default) for key, default in defaults.items() if key in values}
    return canonical_name(family, **chosen).lower(), step


def _load_plug_in(family: str) -> Any:
    point = plug_ins().get(family)
    if point is None:
        names = method_names()
        raise QbenchError(
            f'unknown method "{family}".{did_you_mean(family, names)} The methods are {", ".join(names)}.'
        )
    return load("method", point)
