"""Prompts that a model answers itself: the built-in ones, and the rules that hold for every backend's replies."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from qbench.data.conversations import GENERATED, Corpus, TextRecord, file_rows, parse_record
from qbench.store.cache import digest

_FILE = Path(__file__).with_name("chat_prompts.jsonl")
_CALIBRATING = 3  # one prompt in so many calibrates
_WANTED_REPLIES, _SHORTEST_LIMIT, _LONGEST_LIMIT = 32, 64, 512


def built_in_prompts(*, calibration: bool = False) -> list[TextRecord]:
    """The prompts that are scored, or the others, which calibrate. The categories take turns."""
    by_category = defaultdict(list)
    for record in filter(None, map(parse_record, file_rows(_FILE))):
        by_category[record.category].append(record)
    parts = (
        [one for number, one in enumerate(records, 1) if (number % _CALIBRATING == 0) == calibration]
        for records in by_category.values()
    )
    return list(filter(None, chain.from_iterable(zip_longest(*parts))))


def has_prompts(corpus: Corpus | None) -> bool:
    """Whether any record waits for a reply."""
    return isinstance(corpus, list) and not all(one.is_answered for one in corpus)


def reply_limit(tokens: int) -> int:
    """The most tokens of one reply. The record is the sampling unit, so a few long replies give wide intervals."""
    return min(max(tokens // _WANTED_REPLIES, _SHORTEST_LIMIT), _LONGEST_LIMIT)


def reply_seed(record: TextRecord) -> int:
    """It follows from the prompt alone, so a reply does not depend on which other prompts are answered."""
    return int(record.key[:15], 16)


def with_reply(record: TextRecord, text: str, ids: Sequence[int]) -> TextRecord:
    return record._replace(messages=[*record.messages, {"role": "assistant", "content": text, GENERATED: list(ids)}])


def replies_protocol(records: Iterable[TextRecord]) -> dict[str, Any]:
    """What results store of the generated replies among these records, to tell when two runs had different ones."""
    replies = [one.generated_ids for one in records if one.generated_ids]
    return {"replies_fingerprint": digest(replies)} if replies else {}
