"""Renders a conversation with a model's chat template, and finds the tokens that the assistant wrote."""

import json
from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from jinja2 import TemplateError

from qbench.data.conversations import Message, TextRecord
from qbench.store.suite_schema import BUILTIN_TEXT
from qbench.workloads.text.tokens import apply_template, common_length
from qbench_kernels.errors import QbenchError
from qbench_quantizers.checkpoint.special_tokens import added_tokens

_STAND_IN = "\u2603reply\u2603"  # takes a reply's place, to show where the template puts it
_TOOLS = 'You can call these tools. To call one, reply with {"name": ..., "arguments": {...}}.'
_TEMPLATE_ERRORS = (TemplateError, TypeError, ValueError, LookupError)

Span = tuple[int, int]  # in characters


class Chat:
    """One tokenizer's template. `arguments` are its variables, such as `enable_thinking`."""

    def __init__(self, tokenizer: Any, arguments: Mapping[str, Any] | None = None) -> None:
        self._tokenizer, self._arguments = tokenizer, dict(arguments or {})
        self._markers = [token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip()]
        self.joined_system = False  # whether a system turn had to be joined to the user's
        self.dropped_calls = False  # whether the template left out a tool call

    def encode(self, record: TextRecord) -> tuple[list[int], list[int]]:
        """The conversation's ids, and the indices of those in assistant turns, each turn's closing token included."""
        # Another tokenizer's ids, or a reply that was edited since, do not decode to the turn's text.
        if (reply := record.generated_ids) and self.reply_text(reply) == record.messages[-1]["content"]:
            asked = self.prompt(record._replace(messages=record.messages[:-1]))
            return asked + reply, list(range(len(asked), len(asked) + len(reply)))
        prefix: list[int] = []
        if record.is_pair and not self._tokenizer.chat_template:
            text, prefix = "".join(turn["content"] for turn in record.messages), added_tokens(self._tokenizer).before
            spans = [(len(record.messages[0]["content"]), len(text))]
        else:
            turns, text = self._accepted(record)
            replies = (index for index, turn in enumerate(turns) if turn["role"] == "assistant")
            spans = [self._span(turns, index, text, record.tools) for index in replies]
        if not getattr(self._tokenizer, "is_fast", False):
            raise QbenchError(
                "its tokenizer gives no offsets, so replies cannot be found. Save a tokenizer.json for it."
            )
        found = self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        # A tokenizer may trim a space's offsets to nothing, so each token is taken to start where the last ended.
        ends = [end for _, end in found["offset_mapping"]]
        starts = (min(start, last) for (start, _), last in zip(found["offset_mapping"], [0, *ends], strict=False))
        tokens = enumerate(zip(starts, ends, strict=True), len(prefix))
        written = [index for index, (start, end) in tokens if any(low < end and start < high for low, high in spans)]
        return [*prefix, *found["input_ids"]], written

    def prompt(self, record: TextRecord) -> list[int]:
        """The ids from which the model would write the next assistant turn."""
        if record.is_pair and not self._tokenizer.chat_template:
            prefix, text = added_tokens(self._tokenizer).before, record.messages[0]["content"]
        else:
            record = self._with_tools_shown(record)
            prefix, text = [], self._render(self._accepted(record)[0], record.tools, ask=True)
        return [*prefix, *self._tokenizer.encode(text, add_special_tokens=False)]

    def as_rendered(self, record: TextRecord) -> TextRecord:
        """The record as `prompt` hands it to the template."""
        record = self._with_tools_shown(record)
        return record._replace(messages=self._accepted(record)[0])

    def endings(self, configured: Any) -> list[int]:
        """The tokens that end a reply. A generation config often lacks the one with which the template closes it."""
        ends = {*(configured if isinstance(configured, list | tuple) else [configured]), self._tokenizer.eos_token_id}
        turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello"}]
        with suppress(QbenchError, IndexError):
            ids, written = self.encode(TextRecord(turns))
            ends |= {ids[written[-1]]} & self._tokenizer.added_tokens_decoder.keys()
        return sorted(ends - {None})

    def reply_text(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False))

    def _with_tools_shown(self, record: TextRecord) -> TextRecord:
        """Moves the tools into the system turn, if the template ignores or refuses them."""
        if not (record.tools and self._tokenizer.chat_template):
            return record
        has_system = record.messages[0]["role"] == "system"
        system, turns = record.messages[:has_system], record.messages[has_system:]
        if self._try(turns, record.tools) not in (None, self._try(turns, None)):
            return record
        tools = (json.dumps(one.get("function", one), ensure_ascii=False) for one in record.tools)
        content = "\n".join([*(f"{one['content']}\n" for one in system), _TOOLS, *tools])
        return record._replace(messages=[{"role": "system", "content": content}, *turns], tools=None)

    def _render(self, turns: list[Message], tools: list[Any] | None, *, ask: bool = False) -> str:
        # Templates differ in what they call the reasoning.
        turns = [one | {"thinking": one["reasoning_content"]} if "reasoning_content" in one else one for one in turns]
        return apply_template(self._tokenizer, turns, tools=tools, add_generation_prompt=ask, **self._arguments)

    def _accepted(self, record: TextRecord) -> tuple[list[Message], str]:
        """The turns and their text. A system turn that the template refuses goes before the user's first words."""
        if not self._tokenizer.chat_template:
            raise QbenchError(
                "it is a conversation, and the model has no chat template. Name an instruction-tuned model, or give "
                f'documents or plain text, such as "{BUILTIN_TEXT}".'
            )
        first, *rest = record.messages
        try:
            try:
                return record.messages, self._render(record.messages, record.tools)
            except TemplateError:
                if first["role"] != "system" or not rest or rest[0]["role"] != "user":
                    raise
                turns = [rest[0] | {"content": f"{first['content']}\n\n{rest[0]['content']}"}, *rest[1:]]
                text, self.joined_system = self._render(turns, record.tools), True
                return turns, text
        except _TEMPLATE_ERRORS as error:
            raise QbenchError(f"the model's chat template refuses it: {error}. Mend it, or remove it.") from None

    def _span(self, turns: list[Message], index: int, text: str, tools: list[Any] | None) -> Span:
        """Where one assistant turn is in the conversation's text.

        Many templates rewrite earlier turns when later ones follow, so a shorter conversation is not always a prefix.
        The whole is rendered again with a stand-in for this turn, and what differs is the turn.
        """
        earlier, stand_in = turns[:index], {"role": "assistant", "content": _STAND_IN}
        alone, whole = (self._try([*earlier, stand_in, *later], tools) or "" for later in ([], turns[index + 1 :]))
        before, is_found, after = (whole if _STAND_IN in whole else alone).partition(_STAND_IN)
        # What the model is asked with is not its own, and all that follows is: an opening <think>, say.
        asked = self._try(earlier, tools, ask=True)
        start = len(asked) if asked is not None and text.startswith(asked) else common_length(text, before)
        if is_found and (end := self._end_of_calls(turns[: index + 1], text, start, tools)):
            return start, end
        if _STAND_IN not in whole:
            raise QbenchError(f"turn {index + 1} cannot be found in what the chat template makes of it. Remove it.")
        end = max(len(text) - common_length(text[::-1], after[::-1]), start)
        closing = self._closing(after, alone.partition(_STAND_IN)[2].strip())
        if (eos := self._tokenizer.eos_token) and closing and after.startswith(eos, len(closing)):
            # It belongs to the turn if it is there whatever follows, and otherwise ends the whole text.
            followed = self._try([*earlier, stand_in, {"role": "user", "content": "?"}], tools) or ""
            closing += eos * (_STAND_IN + closing + eos in followed)
        return start, end + len(closing) * text.startswith(closing, end)

    def _end_of_calls(self, turns: list[Message], text: str, start: int, tools: list[Any] | None) -> int | None:
        """Where the last of the turns ends in `text`, if it calls tools. A stand-in would change the results after it.

        That is the end of the longest ending of the conversation so far which the whole text holds too.
        """
        if not (calls := turns[-1].get("tool_calls")):
            return None
        so_far, name = (self._try(turns, tools) or "").rstrip(), calls[-1]["function"]["name"]
        missing = bisect_left(range(len(so_far)), True, key=lambda at: text.find(so_far[at:], start) >= 0)
        if name not in so_far[missing:]:
            self.dropped_calls |= name not in so_far[common_length(text[:start], so_far) :]
            return None
        return text.find(so_far[missing:], start) + len(so_far) - missing

    def _closing(self, after: str, ending: str) -> str:
        """The start of the text after a reply, up to its closing token. `ending` is what follows a last reply."""
        rest = after.lstrip()
        marker = max((one for one in self._markers if rest.startswith(one)), key=len, default=None)
        closing = marker or (ending if rest.startswith(ending) else "")
        return after[: len(after) - len(rest) + len(closing)] if closing and ending else ""

    def _try(self, turns: list[Message], tools: list[Any] | None, *, ask: bool = False) -> str | None:
        try:
            return self._render(turns, tools, ask=ask)
        except _TEMPLATE_ERRORS:
            return None
