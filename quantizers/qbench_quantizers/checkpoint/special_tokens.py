"""The special tokens that a tokenizer adds to a text."""

from typing import Any, NamedTuple


class Added(NamedTuple):
    before: list[int]  # none, a BOS, or several as in GLM
    after: list[int]


def added_tokens(tokenizer: Any) -> Added:
    """Read from an encoding, since a tokenizer's `add_bos_token` and `bos_token` often say otherwise."""
    whole, plain = list(tokenizer.encode("a")), list(tokenizer.encode("a", add_special_tokens=False))
    for start in range(len(whole)):
        if whole[start : start + len(plain)] == plain:
            return Added(whole[:start], whole[start + len(plain) :])
    return Added([], [])
