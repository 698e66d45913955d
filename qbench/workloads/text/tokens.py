"""Tokenizes text with the special tokens that a model expects, once for all of the model's cells."""

import json
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from importlib.metadata import version
from itertools import dropwhile
from typing import Any

from jinja2 import TemplateError

from qbench.store.cache import Cache, digest
from qbench_kernels.errors import QbenchError
from qbench_quantizers.checkpoint.special_tokens import added_tokens

_PIECE, _MARGIN = 1 << 16, 1 << 10  # characters
# Some chat templates print today's date, and a cell may be scored days after its baseline.
TEMPLATE_DATE = datetime(2024, 7, 26)
_DATE_FIELDS = {
    flag + letter: TEMPLATE_DATE.strftime(f"%{flag}{letter}")
    for flag in ("", *"-_0^")
    for letter in "aAbBcCdDeFgGhHIjklmMnpPrRStTuUVwWxXyYzZf"
}
# A template can be given data but no function, so this macro hides the one of that name. Jinja drops its line break.
_FIXED_DATE = (
    "{% macro strftime_now(format) %}{% set fields = " + json.dumps(_DATE_FIELDS) + " %}"
    "{% for run in format.split('%%') %}{% set parts = run.split('%') %}{{ '' if loop.first else '%' }}{{ parts[0] }}"
    "{% for part in parts[1:] %}{% set width = 1 if part[:1] in fields else 2 %}"
    "{{ fields.get(part[:width], '%' + part[:width]) }}{{ part[width:] }}{% endfor %}{% endfor %}{% endmacro %}\n"
)


def first_tokens(tokenizer: Any, text: str, count: int, **options: bool) -> Sequence[int]:
    """The first `count` ids of the whole text's tokenization, without special tokens.

    A tokenizer takes some hundred times its input in memory, so the text goes through it in overlapping pieces.
    Two pieces are joined only where, well away from either's cut, they give the same tokens at the same offsets.
    """
    if not getattr(tokenizer, "is_fast", False):  # it gives no offsets
        return array("i", tokenizer.encode(text, add_special_tokens=False, **options)[:count])

    def encode(start: int, stop: int) -> list[tuple[int, int]]:
        piece = tokenizer(
            text[start:stop], add_special_tokens=False, return_offsets_mapping=True, verbose=False, **options
        )
        pairs = zip(piece["offset_mapping"], piece["input_ids"], strict=True)
        return [(start + span[0], token) for span, token in pairs]

    ids, start, stop, taken = array("i"), 0, _PIECE, 0
    tokens = encode(start, stop)
    while stop < len(text) and len(ids) < count:
        next_start = stop - 3 * _MARGIN
        following = encode(next_start, next_start + _PIECE)
        ours, theirs = (
            slice(bisect_left(piece, (stop - 2 * _MARGIN,)), bisect_left(piece, (stop - _MARGIN,)))
            for piece in (tokens, following)
        )
        if tokens[ours] and tokens[ours] == following[theirs]:
            ids.extend(token for _, token in tokens[taken : ours.start])
            tokens, start, stop, taken = following, next_start, next_start + _PIECE, theirs.start
        else:
            stop += stop - start
            tokens = encode(start, stop)
    ids.extend(token for _, token in tokens[taken:])
    return ids[:count]


def common_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of the start that two sequences share."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((depth for depth, (old, new) in pairs if old != new), min(len(one), len(other)))


def without_prefix(ids: Iterable[int], prefix: Sequence[int]) -> Iterator[int]:
    """Drops the prefix's tokens from the start, where a text or a chat template has written them out."""
    return dropwhile(prefix.__contains__, ids)


def name_tokens(tokenizer: Any, ids: list[int]) -> str:
    return " ".join(tokenizer.convert_ids_to_tokens(ids))


class Encoder:
    def __init__(self, tokenizer: Any, cache: Cache | None) -> None:
        self._tokenizer, self._cache = tokenizer, cache
        self.prefix = added_tokens(tokenizer).before

    def plain(self, text: str) -> list[int]:
        """The text's ids, with no special token added."""
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def plain_all(self, texts: list[str]) -> dict[str, list[int]]:
        distinct = list(dict.fromkeys(texts))

        def encode() -> list[list[int]]:
            return [self.plain(text) for text in distinct]

        if self._cache is None or self._content is None:
            return dict(zip(distinct, encode(), strict=True))
        return dict(zip(distinct, self._cache.remember(digest("tokens", self._content, distinct), encode), strict=True))

    def with_prefix(self, ids: list[int]) -> list[int]:
        """The ids as the model's input: after the tokenizer's prefix, which they then hold once."""
        return [*self.prefix, *without_prefix(ids, self.prefix)]

    def last(self, ids: list[int], room: int) -> list[int]:
        """A model's input cut to `room` tokens. The text loses its start, and the prefix stays."""
        kept = min(len(self.prefix), room)
        return ids if len(ids) <= room else ids[:kept] + ids[len(ids) - room + kept :]

    @cached_property
    def _content(self) -> str | None:
        """A digest of all that decides the ids. None for a tokenizer with code or files of its own kind."""
        kind, backend = type(self._tokenizer), getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None or not kind.__module__.startswith("transformers."):
            return None
        versions = [version("transformers"), version("tokenizers")]
        return digest(kind.__name__, backend.to_str(), self._tokenizer.split_special_tokens, versions)


def apply_template(tokenizer: Any, messages: list[dict[str, Any]], **options: Any) -> str:
    """The conversation as the chat template writes it, on a fixed date."""
    template = tokenizer.get_chat_template(tools=options.get("tools"))
    template = _FIXED_DATE + template if "strftime_now" in template else template
    return str(tokenizer.apply_chat_template(messages, tokenize=False, chat_template=template, **options))


def render_chat(
    tokenizer: Any,
    messages: list[dict[str, str]],
    add_generation_prompt: bool = True,
    arguments: Mapping[str, Any] | None = None,
) -> str:
    """A task's prompt as text. As in lm-eval, one that the template refuses is tried without its system message."""
    if not tokenizer.chat_template:
        raise QbenchError(
            "tasks.chat_template is true, but its tokenizer has no chat template. "
            "Remove `chat_template`, or name an instruction-tuned model."
        )
    options = {"add_generation_prompt": add_generation_prompt, "continue_final_message": not add_generation_prompt}
    options |= arguments or {}
    try:
        try:
            return apply_template(tokenizer, messages, **options)
        except TemplateError:
            return apply_template(tokenizer, [turn for turn in messages if turn["role"] != "system"], **options)
    except (TemplateError, ValueError) as error:
        raise QbenchError(f"its chat template fails: {error}. Mend it, or remove tasks.chat_template.") from None


def max_positions(config: Any) -> int | None:
    """The most tokens that a model holds, if its config says."""
    text = config.get_text_config()
    names = ("n_positions", "max_position_embeddings", "n_ctx", "max_seq_len")
    return next((limit for name in names if isinstance(limit := getattr(text, name, None), int) and limit > 0), None)
