"""Reads a language model's data, and divides it into what calibrates and what is held out."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from qbench.comparison.suite import named_dataset
from qbench.data.conversations import Corpus
from qbench.data.held_out import without_scored
from qbench.data.prompts import reply_limit
from qbench.data.text import TextRequest, as_corpus
from qbench.shipping.order import Order
from qbench.standalone.request import read_option, text_file
from qbench.store.cache import digest
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import user_path

MOST_TOKENS, MOST_SCORED = 1 << 18, 1 << 13  # that a plan calibrates on, and scores
_CHARACTERS_IN_A_TOKEN = 12  # more than any tokenizer's mean
_PROMPT_CHARACTERS = 1500  # the most that a prompt's reply counts for
_PIECE = 3000  # characters: a little more than a window


class Texts(NamedTuple):
    calibration: Corpus  # it repeats no passage that is held out
    held_out: list[Corpus]  # a part for each file that may be scored
    # The names of those that are public, for the card.
    calibration_name: str | None
    held_out_name: str | None


def read_texts(order: Order, usual: str, parts: int, read_dataset: Callable[[TextRequest], Any]) -> Texts:
    """Returns the order's data, or else the `usual` text. Without --held-out, at most a third of it is held out."""
    data, wanted = order.data or usual, parts * (order.held_out_tokens or MOST_SCORED)
    tokens = order.tokens or MOST_TOKENS

    def read(option: str, name: str, count: int, calibration: bool) -> Corpus:
        if (dataset := named_dataset(name)) is None:
            return read_option(option, name, count, calibration=calibration)
        split = "train" if calibration else "test"
        with at(option):
            return as_corpus(read_dataset(TextRequest(**dataset, split=split, tokens=count, calibration=calibration)))

    whole = read("--data", data, tokens + wanted, True)
    if order.held_out is None and text_file(data) is not None:
        calibration, held_out = _divided(whole, wanted if order.held_out_tokens else wanted // 2)
    else:  # a built-in text has its own two parts
        calibration, held_out = whole, read("--held-out", order.held_out or data, wanted, False)
        if held_out == whole or (not isinstance(whole, str) and held_out == whole[::-1]):
            raise QbenchError("--held-out: it is the same as --data. Name another, or leave it out to divide --data.")
        held_out = held_out[: _reach(held_out, wanted)]
    calibration = without_scored(calibration, held_out)
    if isinstance(calibration, str):
        calibration = _shuffled(calibration)
    names = (_public_name(one) for one in (data, order.held_out or data))
    return Texts(calibration[: _reach(calibration, tokens)], _cut(held_out, parts), *names)


def _divided(whole: Corpus, tokens: int) -> tuple[Corpus, Corpus]:
    """Returns the start of a text and its end, which is enough for `tokens` if that is no more than a third."""
    if isinstance(whole, str):
        cut = _next_break(whole, len(whole) - min(len(whole) // 3, _reach(whole, tokens)))
        return whole[:cut], whole[cut:]
    last = whole[::-1]  # in the order in which they are scored
    count = min(len(whole) // 3, _reach(last, tokens))
    return whole[: len(whole) - count], last[:count]


def _reach(text: Corpus, tokens: int) -> int:
    """Returns how many characters or records are sure to give so many tokens."""
    if isinstance(text, str):
        return _CHARACTERS_IN_A_TOKEN * tokens
    # The fewer tokens are wanted, the shorter the replies are cut.
    total, reply = 0, min(_PROMPT_CHARACTERS, _CHARACTERS_IN_A_TOKEN * reply_limit(tokens) // 2)
    for count, one in enumerate(text):
        if total >= _CHARACTERS_IN_A_TOKEN * tokens:
            return count
        # Only the start of a long record is read.
        total += min(len(one.scored_text), _PIECE) if one.is_answered else reply
    return len(text)


def _next_break(text: str, start: int) -> int:
    """Returns the start of the next line, or else of the next word, if one is near."""
    near = text[start : start + min(len(text) // 20, _PIECE)]
    found = re.search(r"\n+", near) or re.search(r"\s+", near)
    return start + (found.end() if found else 0)


def _cut(text: Corpus, parts: int) -> list[Corpus]:
    if not isinstance(text, str):
        return [text[part::parts] for part in range(parts)]
    cuts = [0, *(_next_break(text, len(text) * part // parts) for part in range(1, parts)), len(text)]
    return [text[cuts[part] : cuts[part + 1]] for part in range(parts)]


def _shuffled(text: str) -> str:
    """Returns the text's pieces in a seeded order, so that its start, which is all that is read, is a fair sample."""
    pieces, start = [], 0
    while start < len(text):
        pieces.append(text[start : (start := _next_break(text, start + _PIECE))])
    return "".join(sorted(pieces, key=digest))


def _public_name(name: str) -> str | None:
    is_public = text_file(name) is None or (named_dataset(name) and not user_path(name).exists())
    return name if is_public else None
