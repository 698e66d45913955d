"""`-k` expressions, as in pytest: words joined by and, or, not and parentheses. A word matches part of an id."""

import re
from collections.abc import Callable

from qbench_kernels.errors import QbenchError

Predicate = Callable[[str], bool]


def compile_keyword(expression: str) -> Predicate:
    tokens = re.findall(r"[()]|[^\s()]+", expression)[::-1]

    def refuse(expected: str) -> QbenchError:
        found = f'"{tokens[-1]}"' if tokens else "the end"
        return QbenchError(f'-k "{expression}": expected {expected}, found {found}. Example: -k "gpt2 and not fp8".')

    def accept(token: str) -> bool:
        return bool(tokens) and tokens[-1] == token and bool(tokens.pop())

    def joined(operator: str, operand: Callable[[], Predicate]) -> Predicate:
        parts = [operand()]
        while accept(operator):
            parts.append(operand())
        combine = any if operator == "or" else all
        return lambda cell_id: combine(part(cell_id) for part in parts)

    def alternatives() -> Predicate:
        return joined("or", lambda: joined("and", term))

    def term() -> Predicate:
        if accept("not"):
            negated = term()
            return lambda cell_id: not negated(cell_id)
        if accept("("):
            inner = alternatives()
            if not accept(")"):
                raise refuse('")"')
            return inner
        if not tokens or tokens[-1] in ("and", "or", ")"):
            raise refuse("a word")
        word = tokens.pop().casefold()
        return lambda cell_id: word in cell_id.casefold()

    if not tokens:
        return lambda cell_id: True
    try:
        predicate = alternatives()
    except RecursionError:
        raise QbenchError("-k: the expression is nested too deeply.") from None
    if tokens:
        raise refuse('"and" or "or"')
    return predicate
