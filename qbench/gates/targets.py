"""Which cells a gate applies to and what it limits, and which models a scheme is for."""

import re
from typing import Any, Literal

from qbench.stats.table import measurement_of, spec_of
from qbench.store.results import BASELINE
from qbench.store.suite_schema import Gate
from qbench_quantizers.planning.matching import glob_regex

_OF_QUALITY = ("fidelity", "percentiles", "top tokens", "replies")  # measurements


def matches(glob: str, name: str, *, is_scheme: bool) -> bool:
    if glob.casefold() == name.casefold():
        return True
    # The float baseline is gated only by its own name: "*" means every quantized scheme.
    return not (is_scheme and name == BASELINE) and glob_regex(glob.casefold()).fullmatch(name.casefold()) is not None


def literal(name: str) -> str:
    """The glob that matches only this name."""
    return re.sub(r"[*?\[{}]", r"[\g<0>]", name)


def is_for(table: dict[str, Any], model: str) -> bool:
    """Whether a `[scheme.*]` table has a cell for the model."""
    globs = table.get("models", "*")
    return any(matches(str(glob), model, is_scheme=False) for glob in (globs if isinstance(globs, list) else [globs]))


def applies(gate: Gate, model: str, scheme: str) -> bool:
    has_model = any(matches(glob, model, is_scheme=False) for glob in gate.models or ["*"])
    return has_model and any(matches(glob, scheme, is_scheme=True) for glob in gate.schemes or ["*"])


def subject_of(metric: str) -> Literal["quality", "size", "speed", "other"]:
    """What a gate on the metric limits. A task's scores, and a plug-in's, count as quality."""
    spec, measurement = spec_of(metric), measurement_of(metric)
    if spec is None or measurement in _OF_QUALITY or metric in ("weight_mse", "weight_sqnr_db"):
        return "quality"
    if spec.unit in ("bytes", "bits"):
        return "size"
    return "speed" if measurement in ("speed", "forward", "warm-up") or spec.unit == "s" else "other"
