"""The special tokens that a tokenizer adds to a text."""

from typing import Any, NamedTuple


class Added(NamedTuple):
    before: list[int]  # none, a BOS, or several as in GLM
    after: list[int]


def added_tokens(tokenizer: Any) -> Added:
    """Return the ids that the tokenizer puts around a text, found by encoding one. Its flags may disagree."""
    whole, plain = list(tokenizer.encode("a")), list(tokenizer.encode("a", add_special_tokens=False))
    for start in range(len(whole)):
        if whole[start : start + len(plain)] == plain:
            return Added(whole[:start], whole[start + len(plain) :])
    return Added([], [])
