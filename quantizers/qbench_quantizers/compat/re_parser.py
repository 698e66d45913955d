"""Measures a regular expression with the private parser of Python's `re`."""

from re import _parser  # type: ignore[attr-defined]
from typing import Any

_REPEATS = (_parser.MAX_REPEAT, _parser.MIN_REPEAT, _parser.POSSESSIVE_REPEAT)


def expanded_size(pattern: str) -> int:
    """The number of parts in a pattern once its repeats are written out, as `regex` does with no time-out."""
    return _size(_parser.parse(pattern))


def _size(node: Any) -> int:
    if not isinstance(node, _parser.SubPattern | list | tuple):
        return 0
    if len(node) == 2 and any(node[0] is code for code in _REPEATS):
        least, _, body = node[1]
        return int(least + 1) * (1 + _size(body))
    return isinstance(node, tuple) + sum(map(_size, node))
