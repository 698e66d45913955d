"""Errors in a suite, worded to name the key and the remedy."""

import json

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from qbench.store.suite_schema import SECTIONS
from qbench_quantizers.common.errors import did_you_mean

_UNION_TAGS = ("constrained-str", "str", "float", "int", "DatasetText", "CalibrationDataset")
_EXPECTED = {
    "int_type": "a whole number",
    "float_type": "a number",
    "finite_number": "a finite number",
    "string_type": "text in quotes",
    "list_type": "a list",
    "dict_type": "a table",
    "model_type": "a table",
}


def explain(error: ValidationError) -> str:
    # A misspelt key also makes the right one "missing", and a table that is wrong inside is also "not text".
    problem = min(error.errors(), key=lambda found: (found["type"] != "extra_forbidden", -len(_path(found))))
    path = _path(problem)
    place = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in path).lstrip(".")
    return f"{place}: {_cause(problem, path)}" if place else _cause(problem, path)


def _path(problem: ErrorDetails) -> list[str | int]:
    *above, last = problem["loc"] or ("",)
    parts = [part for part in above if not _is_tag(part)]
    return [*parts, last] if last != "" and (problem["type"] == "extra_forbidden" or not _is_tag(last)) else parts


def _is_tag(part: str | int) -> bool:
    return isinstance(part, str) and (part in _UNION_TAGS or part.startswith("function-"))


def _cause(problem: ErrorDetails, path: list[str | int]) -> str:
    kind, given = problem["type"], json.dumps(problem["input"], default=str, ensure_ascii=False)[:60]
    if kind == "extra_forbidden":
        section = next((part for part in reversed(path[:-1]) if isinstance(part, str)), "")
        known = list(SECTIONS[section].model_fields)
        return f"unknown key.{did_you_mean(str(path[-1]), known)} The keys here are {', '.join(known)}."
    if kind == "missing":
        return "this key is required. Add it."
    if kind in ("too_short", "string_too_short"):
        return "must not be empty."
    if kind == "value_error":
        return f"{problem['ctx']['error']}."
    if kind == "list_type" and path == ["gates"]:
        return "write each gate under [[gates]], with two brackets."
    if kind in _EXPECTED:
        return f"must be {_EXPECTED[kind]}, not {given}."
    return f"{problem['msg'].replace('Input should', 'must')}, not {given}."
