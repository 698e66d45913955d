"""A GGUF file's own tokenizer and chat template, with the part of transformers' interface that qbench uses."""

import ctypes
import re
import weakref
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from transformers.utils.chat_template_utils import render_jinja_template

from qbench.runtimes.llama import LlamaModel
from qbench_kernels.errors import QbenchError
from qbench_quantizers.gguf.container.header import open_model

_TEMPLATE = "tokenizer.chat_template"
_UNKNOWN, _CONTROL, _USER_DEFINED = 1, 8, 16  # among the bits of a token's attributes
_SPACES = re.compile(rb"\s*")
_LOOK_AHEAD = 16  # bytes of a text that its tokenizer may have dropped or respelt before a token


class AddedToken(NamedTuple):
    """A token that is matched whole, before the text around it is cut."""

    content: str
    special: bool


class FileTokenizer:
    """llama.cpp cuts the text. The template is rendered as transformers renders a checkpoint's. It reads no weights."""

    is_fast = True  # as transformers calls a tokenizer that gives offsets

    def __init__(self, file: Path) -> None:
        self._model = model = LlamaModel(file, 1, vocabulary_only=True)
        weakref.finalize(self, model.close).atexit = False
        self._api, self._vocabulary = model.api, model.api.llama_model_get_vocab(model.handle)
        if self._api.llama_vocab_type(self._vocabulary) == self._api.LLAMA_VOCAB_TYPE_NONE:
            raise QbenchError(f"{file.name} holds no tokenizer, so it takes no text. Convert it again with one.")
        stored = open_model(file, any_type=True).metadata.raw
        templates = (key for key in stored if key.startswith(_TEMPLATE) and stored[key].type == "string")
        self._templates: dict[str, str] = {key: stored[key].decode() for key in templates}
        self.chat_template = self._templates.get(_TEMPLATE)
        bos, eos = self._api.llama_vocab_bos(self._vocabulary), self._api.llama_vocab_eos(self._vocabulary)
        self.bos_token_id, self.eos_token_id = (id if 0 <= id < len(self) else None for id in (bos, eos))
        self.bos_token, self.eos_token = (_text(self._piece(id)) or None for id in (bos, eos))

    def __len__(self) -> int:
        return int(self._model.vocabulary)

    def __call__(self, text: str, *, return_offsets_mapping: bool = False, **options: Any) -> dict[str, Any]:
        ids = self.encode(text, **options)
        return {"input_ids": ids} | ({"offset_mapping": self._offsets(text, ids)} if return_offsets_mapping else {})

    def encode(
        self, text: str, add_special_tokens: bool = True, *, split_special_tokens: bool = False, verbose: bool = False
    ) -> list[int]:
        content = _utf8(text)
        ids = (self._api.llama_token * (3 * len(content) + 8))()  # a space can become three byte tokens
        flags = add_special_tokens, not split_special_tokens
        return list(ids[: self._api.llama_tokenize(self._vocabulary, content, len(content), ids, len(ids), *flags)])

    def decode(
        self, ids: Iterable[int], skip_special_tokens: bool = False, clean_up_tokenization_spaces: bool = False
    ) -> str:
        """The tokens' texts as they are. llama.cpp's own detokenizer would drop a space before a comma."""
        text = _text(b"".join(self._piece(int(id), not skip_special_tokens) for id in ids))
        return text.removeprefix(" ") if self._adds_space else text

    def convert_ids_to_tokens(self, ids: Iterable[int]) -> list[str]:
        return [_text(self._api.llama_vocab_get_text(self._vocabulary, id)) for id in ids]

    @cached_property
    def added_tokens_decoder(self) -> dict[int, AddedToken]:
        kinds = (self._api.llama_vocab_get_attr(self._vocabulary, id) for id in range(len(self)))
        return {
            id: AddedToken(_text(self._piece(id)), not kind & _USER_DEFINED)
            for id, kind in enumerate(kinds)
            if kind & (_UNKNOWN | _CONTROL | _USER_DEFINED)
        }

    @cached_property
    def stop_ids(self) -> list[int]:
        """The tokens at which llama.cpp ends a reply."""
        return [id for id in range(len(self)) if self._api.llama_vocab_is_eog(self._vocabulary, id)]

    def get_chat_template(self, chat_template: str | None = None, tools: Any = None) -> str:
        for_tools = None if tools is None else self._templates.get(f"{_TEMPLATE}.tool_use")
        if not (found := chat_template or for_tools or self.chat_template):
            raise ValueError("the file has no chat template")
        return found

    def apply_chat_template(
        self, messages: list[Any], *, tokenize: bool, chat_template: str | None = None, **options: Any
    ) -> str | list[int]:
        template = self.get_chat_template(chat_template, options.get("tools"))
        names = {"bos_token": self.bos_token or "", "eos_token": self.eos_token or ""}
        turns = [{key: value for key, value in turn.items() if value is not None} for turn in messages]
        text = str(render_jinja_template([turns], chat_template=template, **names | options)[0][0])
        return self.encode(text, add_special_tokens=False) if tokenize else text

    @cached_property
    def _adds_space(self) -> bool:
        """Whether a text's first word is given a space, as in SentencePiece."""
        return b"".join(map(self._piece, self.encode("a", add_special_tokens=False))).startswith(b" ")

    def _piece(self, id: int, special: bool = True) -> bytes:
        if not 0 <= id < len(self):  # llama.cpp would abort
            return b""
        buffer = ctypes.create_string_buffer(64)
        while (length := self._api.llama_token_to_piece(self._vocabulary, id, buffer, len(buffer), 0, special)) < 0:
            buffer = ctypes.create_string_buffer(-length)
        return buffer.raw[:length]

    def _offsets(self, text: str, ids: list[int]) -> list[tuple[int, int]]:
        """Each token's characters. A token that holds a part of one has it all."""
        content = _utf8(text)
        starts_character = (np.frombuffer(content, np.uint8) & 0xC0) != 0x80
        begun = np.concatenate([[0], np.cumsum(starts_character)]).tolist()  # characters, in the first so many bytes
        spans = self._byte_spans(content, ids)
        return [(begun[start + 1] - 1 if start < end else begun[end], begun[end]) for start, end in spans]

    def _byte_spans(self, content: bytes, ids: list[int]) -> Iterator[tuple[int, int]]:
        """Finds each token's text, since llama.cpp gives no offsets. A tokenizer may add, drop or respell some text.

        A token that is not found gets an empty span. An added token is always found, which ends any such stretch.
        """
        pieces, at, lost = {id: self._piece(id) for id in set(ids)}, 0, 0
        for id in ids:
            piece, start = pieces[id], at
            if not content.startswith(piece, at):
                piece = piece.removeprefix(b" ")  # which the tokenizer may have added
            if not content.startswith(piece, at):
                spaces = _SPACES.match(content, at)
                reach = (spaces.end() if spaces else at) + 4 * lost + _LOOK_AHEAD + len(piece)
                start = content.find(piece, at, len(content) if id in self.added_tokens_decoder else reach)
            if start < 0:
                lost += len(piece)
                yield at, at
            else:
                at, lost = start + len(piece), 0
                yield start, at


def tokenize(file: Path, texts: list[str]) -> list[list[int]]:
    """The ids that the file's own tokenizer gives, with no special token added or recognized."""
    tokenizer = FileTokenizer(file)
    return [tokenizer.encode(text, add_special_tokens=False, split_special_tokens=True) for text in texts]


def _utf8(text: str) -> bytes:
    return text.encode(errors="replace")


def _text(content: bytes) -> str:
    return content.decode(errors="replace")
