"""Compares what a test measured with figures.json.

The file holds what version 0.2.0 gave. A difference means that users' figures have moved. If that is intended, raise
the version of the measuring rules, run `REWRITE_PINNED=1 pytest tests/pinned` in one process, and read the file's diff.
"""

import json
import os
import re
from pathlib import Path

import pytest

FIGURES = Path(__file__).with_name("figures.json")
TOLERANCE = 2e-4


def flattened(value, path):
    """The leaves of nested dicts and lists, by path. A list that holds no dict or list is one leaf."""
    if isinstance(value, dict) and value:
        parts = value.items()
    elif isinstance(value, list) and any(isinstance(part, dict | list) for part in value):
        parts = enumerate(value)
    else:
        return {path: value}
    return {name: leaf for key, part in parts for name, leaf in flattened(part, f"{path}/{key}").items()}


def agree(found, stored, tolerance):
    """Integers and texts must be equal. In a figure with its interval, the tolerance is a share of the largest."""
    found, stored = (one if isinstance(one, list) else [one] for one in (found, stored))
    margin = tolerance * max((abs(part) for part in stored if isinstance(part, float)), default=0)
    return found == [pytest.approx(part, abs=margin) if isinstance(part, float) else part for part in stored]


def rewrite(name, found):
    """One line for each entry of each cell, so that a diff shows what moved."""

    def written(value, depth=0):
        if not isinstance(value, dict) or not value or depth == 3:
            return json.dumps(value, ensure_ascii=False)
        lines = (f"{' ' * (depth + 1)}{json.dumps(key)}: {written(part, depth + 1)}" for key, part in value.items())
        return "{\n" + ",\n".join(lines) + f"\n{' ' * depth}}}"

    stored = json.loads(FIGURES.read_text(encoding="utf-8")) if FIGURES.exists() else {}
    rounded = json.loads(json.dumps(found), parse_float=lambda text: float(f"{float(text):.8g}"))
    FIGURES.write_text(written(stored | {name: rounded}) + "\n", encoding="utf-8")


@pytest.fixture
def assert_pinned(request):
    """Takes a dict by cell, and wider relative tolerances by a pattern of the path. Lists every difference."""

    def check(found, wider=None):
        name = request.node.name.removeprefix("test_")
        if os.environ.get("REWRITE_PINNED"):
            rewrite(name, found)
        stored = json.loads(FIGURES.read_text(encoding="utf-8"))[name]
        assert list(found) == list(stored)
        differences = []
        for cell in stored:
            ours, theirs = flattened(found[cell], cell), flattened(stored[cell], cell)
            for path in sorted(ours.keys() | theirs.keys()):
                now, before = ours.get(path, "(absent)"), theirs.get(path, "(absent)")
                tolerances = [one for pattern, one in (wider or {}).items() if re.search(pattern, path)]
                if not agree(now, before, max([TOLERANCE, *tolerances])):
                    differences.append(f"{path}: {now!r}, but pinned as {before!r}")
        assert not differences, "\n".join(differences)

    return check
