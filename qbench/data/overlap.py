"""Whether calibration has seen the text that a model is judged on."""

import re
from collections.abc import Iterable

_RUN = 13  # words; two texts seldom share so long a run unless one was copied
_NOTABLE = 0.01  # of the shorter text; below it lie stock phrases and quotations


def overlaps(calibration: str, evaluation: Iterable[str]) -> float:
    """The share of the evaluated passages that calibration has seen, or 0 where that is not notable."""
    seen, judged = _runs([calibration]), _runs(evaluation)
    shared = len(seen & judged)
    return 0 if shared <= _NOTABLE * min(len(seen), len(judged)) else shared / len(judged)


def overlap_notices(calibration: str, evaluation: Iterable[str], what: str) -> list[str]:
    if not (share := overlaps(calibration, evaluation)):
        return []
    return [
        f"The calibration text overlaps {what}: it holds {max(share, 0.01):.0%} of the passages "
        "evaluated, so the figures flatter the scheme. Give [calibration] another text, or another split."
    ]


def _runs(texts: Iterable[str]) -> set[int]:
    runs = set()
    for text in texts:
        words = re.findall(r"\w+", text.casefold())
        runs |= {hash(tuple(words[start : start + _RUN])) for start in range(len(words) - _RUN + 1)}
    return runs
