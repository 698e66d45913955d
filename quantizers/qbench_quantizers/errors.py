"""Wording shared by error messages."""

import difflib
from collections.abc import Iterable

from qbench_kernels.errors import QbenchError

__all__ = ["QbenchError", "did_you_mean"]


def did_you_mean(word: str, choices: Iterable[str], count: int = 1) -> str:
    """A sentence with a leading space that offers the nearest choices, or nothing when none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=count, cutoff=0.6)
    if not nearest:
        return ""
    return " Did you mean " + " or ".join(f'"{by_folded[name]}"' for name in nearest) + "?"
