"""Text to token ids, with at most one BOS, and once for all of a model's cells."""

import re
from datetime import datetime
from functools import cached_property
from importlib.metadata import version
from typing import Any

from jinja2 import TemplateError

from qbench.store.cache import Cache, digest
from qbench_kernels.errors import QbenchError

# Some chat templates print today's date, and a cell may be scored days after its baseline.
_TEMPLATE_DATE = datetime(2024, 7, 26)
_ASKS_THE_DATE = re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")


class Encoder:
    def __init__(self, tokenizer: Any, cache: Cache | None) -> None:
        self._tokenizer, self._cache = tokenizer, cache
        self._bos = tokenizer.bos_token_id
        self.adds_bos = self._bos is not None and tokenizer.encode("a")[:1] == [self._bos] != self.plain("a")[:1]

    def plain(self, text: str) -> list[int]:
        """With no special token added."""
        return list(self._tokenizer.encode(text, add_special_tokens=False))

    def plain_all(self, texts: list[str]) -> dict[str, list[int]]:
        distinct = list(dict.fromkeys(texts))

        def encode() -> list[list[int]]:
            return [self.plain(text) for text in distinct]

        if self._cache is None or self._content is None:
            return dict(zip(distinct, encode(), strict=True))
        return dict(zip(distinct, self._cache.remember(digest("tokens", self._content, distinct), encode), strict=True))

    def with_bos(self, ids: list[int]) -> list[int]:
        """The ids as the model's input: after one BOS, if the tokenizer adds it."""
        return [self._bos, *ids] if self.adds_bos and ids[:1] != [self._bos] else ids

    @cached_property
    def _content(self) -> str | None:
        """Names all that decides the ids. None for a tokenizer with code or files of its own kind."""
        kind, backend = type(self._tokenizer), getattr(self._tokenizer, "backend_tokenizer", None)
        if backend is None or not kind.__module__.startswith("transformers."):
            return None
        versions = [version("transformers"), version("tokenizers")]
        return digest(kind.__name__, backend.to_str(), self._tokenizer.split_special_tokens, versions)


def render_chat(tokenizer: Any, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
    """As in lm-eval, a template that refuses the conversation is tried again without its system message."""
    if not tokenizer.chat_template:
        raise QbenchError(
            "tasks.chat_template is true, but its tokenizer has no chat template. "
            "Remove `chat_template`, or name an instruction-tuned model."
        )

    def render(turns: list[dict[str, str]]) -> str:
        text: str = tokenizer.apply_chat_template(
            turns,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            chat_template=_ASKS_THE_DATE.sub(_fixed_date, tokenizer.get_chat_template()),
        )
        return text

    try:
        try:
            return render(messages)
        except TemplateError:
            return render([turn for turn in messages if turn["role"] != "system"])
    except (TemplateError, ValueError) as error:
        raise QbenchError(f"its chat template fails: {error}. Mend it, or remove tasks.chat_template.") from None


def _fixed_date(call: re.Match[str]) -> str:
    return f"{call[1]}{_TEMPLATE_DATE.strftime(call[2])}{call[1]}"
