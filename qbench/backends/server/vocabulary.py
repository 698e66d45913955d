"""The reference's tokens as text, for servers that take or give no ids."""

import re
from collections.abc import Sequence
from functools import cached_property
from typing import Any

from qbench_quantizers.checkpoint.special_tokens import added_tokens

INCOMPLETE = "\ufffd"  # what a part of a character decodes to
_BYTE_TOKEN = re.compile(r"<0x[0-9A-Fa-f]{2}>")
_SEARCHED = 4096  # tokens, for words


class Vocabulary:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        self.prefix: list[int] = list(added_tokens(tokenizer).before)  # which a server adds to any text, as BOS
        self._anchor = self.encode("a")

    def encode(self, text: str) -> list[int]:
        return list(self.tokenizer.encode(text, add_special_tokens=False))

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), clean_up_tokenization_spaces=False))

    def text_of(self, token: int) -> str:
        """Decoded alone, a token may lose its leading space."""
        is_known = 0 <= token < len(self.tokenizer)
        return self.decode([*self._anchor, token]).partition("a")[2] if is_known else ""

    def id_of(self, text: str) -> int | None:
        """None unless exactly one token has this text."""
        return self._by_text.get(text)

    def as_text(self, ids: Sequence[int]) -> str | None:
        """The text from which a server gets these very ids. None if there is none, as in the middle of a character."""
        text = self.decode(ids[len(self.prefix) :])
        return text if text and [*self.prefix, *self.encode(text)] == list(ids) else None

    @cached_property
    def words(self) -> list[int]:
        """Tokens that stay apart when their texts are joined: a space and letters, or failing that a letter."""
        texts = {token: self.text_of(token) for token in range(min(len(self.tokenizer), _SEARCHED))}
        words = [token for token, text in texts.items() if re.fullmatch(r" [A-Za-z]+", text)]
        words = [token for token in words if self.encode(f"a{texts[token]}") == [*self._anchor, token]]
        return words if words[1:] else [token for token, text in texts.items() if re.fullmatch(r"[A-Za-z]+", text)]

    @cached_property
    def _by_text(self) -> dict[str, int | None]:
        found: dict[str, int | None] = {}
        spelt_out: dict[str, int | None] = {}  # SentencePiece has a byte beside each letter, which no text gives
        for token, name in enumerate(self.tokenizer.convert_ids_to_tokens(list(range(len(self.tokenizer))))):
            if (text := self.text_of(token)) and INCOMPLETE not in text:
                table = spelt_out if _BYTE_TOKEN.fullmatch(name or "") else found
                table[text] = None if text in table else token
        return spelt_out | found
