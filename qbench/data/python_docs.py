"""The embedded text: the language reference that every Python installation carries for `help()`."""

import functools
import re
import zlib

_MIN_WORDS, _MAX_WORDS = 12, 40
_SENTENCE_END = re.compile(r"(?<=[a-z)\"][.])\s+(?=[A-Z])")
_LAST_WORD = re.compile(r"(.*\S) ([a-z]{4,})\.")


@functools.cache
def paragraphs(*, calibration: bool = False) -> tuple[str, ...]:
    """The evaluation part, or the calibration part. No paragraph is repeated, within a part or across the two."""
    from pydoc_data.topics import topics

    seen: set[str] = set()
    kept = []
    for name, topic in sorted(topics.items()):
        # By a hash of the name, so that a topic added by a Python release moves no other topic across.
        wanted = (zlib.crc32(name.encode()) % 3 == 0) == calibration
        for paragraph in re.split(r"\n\s*\n", topic.strip("\n")):
            words = " ".join(paragraph.split())
            if words and words not in seen:
                seen.add(words)
                if wanted:
                    kept.append(paragraph)
    return tuple(kept)


def evaluation_text() -> str:
    return "\n\n".join(paragraphs())


def calibration_text() -> str:
    return "\n\n".join(paragraphs(calibration=True))


def cloze_items() -> list[dict[str, str]]:
    """Short passages of prose that end a sentence, each without its last word, which is the answer.

    The order is shuffled by a hash, so that a `limit` draws from every topic.
    """
    items: dict[str, str] = {}
    for paragraph in paragraphs():
        if re.search(r"::=|>>>|[-=*+]{4}|\|", paragraph):  # grammar, code, headings and tables
            continue
        passage: list[str] = []
        for sentence in _SENTENCE_END.split(" ".join(paragraph.split())):
            passage += sentence.split()
            if len(passage) > _MAX_WORDS:
                passage = sentence.split()
            if _MIN_WORDS <= len(passage) <= _MAX_WORDS and (match := _LAST_WORD.fullmatch(" ".join(passage))):
                items.setdefault(match[1], match[2])
                passage = []  # passages do not overlap, so items stay close to independent
    return [{"passage": text, "word": items[text]} for text in sorted(items, key=lambda key: zlib.crc32(key.encode()))]
