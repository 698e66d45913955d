"""Requests in the form of OpenAI's API, with the additions that vLLM, SGLang and llama-server have made to it."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from qbench.backends.server.connection import Connection, RefusedError, reading
from qbench.backends.server.vocabulary import Vocabulary
from qbench.protocols.inputs import Conversation

Prompt = str | list[int]
_GREEDY = {"temperature": 0, "presence_penalty": 0, "frequency_penalty": 0}
# A server's defaults may hold a penalty, under either name.
_GREEDY_ADDITIONS = {"top_k": 1, "repeat_penalty": 1.0, "repetition_penalty": 1.0}
_ID_PREFIX = "token_id:"  # of a token's text, under vLLM's `return_tokens_as_token_ids`


class Entry(NamedTuple):
    """One token with its log-probability. A server gives its id, its text, or both."""

    id: int | None
    text: str | None
    logprob: float


class Step(NamedTuple):
    """One position: the token that stands there, and the likeliest."""

    chosen: Entry
    top: list[Entry]


class Answer(NamedTuple):
    text: str
    has_ended: bool  # by itself, and not at the limit
    prompt_tokens: int | None
    steps: Sequence[Step] = ()  # of the generated tokens, as far as they were asked for and given
    is_parsed: bool = False  # whether the server took reasoning or tool calls out of the text


class Stream(NamedTuple):
    """When a streamed answer's tokens came, by `perf_counter`."""

    arrivals: list[float]  # of each event that holds some text, and then of the last one
    tokens: int | None
    cached_tokens: int = 0  # of the prompt


class OpenAiApi:
    look_ahead = 1  # how many tokens are generated to learn the next one's probabilities

    def __init__(self, connection: Connection, model: str, vocabulary: Vocabulary) -> None:
        self.connection, self.model, self.vocabulary = connection, model, vocabulary
        self.takes_additions = True  # OpenAI's own server refuses a field that it does not know
        self._has_template = {"/apply-template": True, "/tokenize": True}

    def complete(self, prompt: Prompt, limit: int, *, top: int = 0, seed: int | None = None, **more: Any) -> Answer:
        """The greedy continuation. With a `seed`, one that is pushed off the likeliest token, and is easy to send."""
        more |= {"logprobs": top} | self._additions(return_tokens_as_token_ids=True) if top else {}
        more |= {} if seed is None else {"temperature": 2, "seed": seed, **self._additions(top_k=1000), **self._bias()}
        answer = self.completion(prompt, limit, **more)
        with reading():
            choice = answer["choices"][0]
            return _answer(answer, choice.get("text") or "", steps=read_steps(choice.get("logprobs")))

    def completion(self, prompt: Prompt, limit: int, **more: Any) -> Any:
        """The whole answer of /completions."""
        return self.connection.ask(f"{self.connection.base}/completions", self._body(limit, prompt=prompt, **more))

    def chat(self, conversation: Conversation, limit: int) -> Answer:
        body = self._body(limit, **self._turns(conversation))
        answer = self.connection.ask(f"{self.connection.base}/chat/completions", body)
        with reading():
            message = answer["choices"][0]["message"]
            reasoning = message.get("reasoning_content") or message.get("reasoning") or ""
            is_parsed = bool(reasoning or message.get("tool_calls"))
            return _answer(answer, reasoning + (message.get("content") or ""), is_parsed=is_parsed)

    def template_ids(self, conversation: Conversation) -> list[int] | None:
        """The tokens that the server makes of a conversation. None where it does not show them."""
        root, body = self.connection.root, {"model": self.model, **self._turns(conversation)}
        for method in [method for method, is_there in self._has_template.items() if is_there]:
            with suppress(RefusedError), reading():
                answer = self.connection.ask(root + method, body)
                if method == "/apply-template":
                    answer = self.connection.ask(
                        f"{root}/tokenize", {"model": self.model, "content": answer["prompt"], "add_special": True}
                    )
                if ids := list(map(int, answer["tokens"])):  # llama-server's /tokenize ignores `messages`
                    self._has_template = {method: True}
                    return ids
            self._has_template[method] = len(self._has_template) == 1  # once it has worked, the fault is the record's
        return None

    def stream(self, prompt: Prompt | Conversation, limit: int, *, is_forced: bool = False) -> Stream:
        """Asks for exactly `limit` tokens. With `is_forced`, for one plain word over and over."""
        is_chat = isinstance(prompt, Conversation)
        body = self._body(limit, **(self._turns(prompt) if isinstance(prompt, Conversation) else {"prompt": prompt}))
        body |= {"stream": True, "stream_options": {"include_usage": True}} | (self._bias() if is_forced else {})
        body |= self._additions(ignore_eos=True, cache_prompt=False)
        events = self.connection.events(f"{self.connection.base}{'/chat' * is_chat}/completions", body)
        with reading():
            choices = [(at, event["choices"][0]) for at, event in events if event.get("choices")]
            usage: dict[str, Any] = next((event["usage"] for _, event in reversed(events) if event.get("usage")), {})
            arrivals = [at for at, choice in choices if _holds_text(choice)] + [at for at, _ in choices[-1:]]
            cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
            return Stream(arrivals, count(usage.get("completion_tokens")), count(cached) or 0)

    def _body(self, limit: int, **fields: Any) -> dict[str, Any]:
        return {"model": self.model, "max_tokens": limit, **_GREEDY, **self._additions(**_GREEDY_ADDITIONS), **fields}

    def _additions(self, **fields: Any) -> dict[str, Any]:
        return fields if self.takes_additions else {}

    def _bias(self) -> dict[str, Any]:
        return {"logit_bias": {str(self.vocabulary.words[0]): 100}}

    def _turns(self, conversation: Conversation) -> dict[str, Any]:
        fields = {"messages": _with_calls_as_text(conversation.messages), "tools": conversation.tools}
        fields |= self._additions(chat_template_kwargs=conversation.arguments)
        return {name: value for name, value in fields.items() if value}


def count(value: Any) -> int | None:
    return value if type(value) is int else None


def read_steps(logprobs: Mapping[str, Any] | None) -> list[Step]:
    """From either of OpenAI's forms: a chat's, which llama-server uses for completions too, or that of completions."""
    if not logprobs:
        return []
    if "content" in logprobs:
        return [Step(entry(one), list(map(entry, one.get("top_logprobs") or ()))) for one in logprobs["content"] or ()]
    columns = zip(logprobs["tokens"], logprobs["token_logprobs"], logprobs["top_logprobs"], strict=True)
    return [
        Step(_named(text, own), [_named(*pair) for pair in (top or {}).items()])
        for text, own, top in columns
        if own is not None  # a prompt's first token
    ]


def entry(fields: Mapping[str, Any]) -> Entry:
    named = _named(fields["token"], fields["logprob"])
    return named._replace(id=int(fields["id"])) if "id" in fields else named


def _named(text: str, logprob: float | None) -> Entry:
    value = float("-inf" if logprob is None else logprob)  # JSON has no infinity
    is_id = text.startswith(_ID_PREFIX) and text[len(_ID_PREFIX) :].isdecimal()
    return Entry(int(text[len(_ID_PREFIX) :]), None, value) if is_id else Entry(None, text, value)


def _answer(answer: Any, text: str, **more: Any) -> Answer:
    has_ended = answer["choices"][0].get("finish_reason") in ("stop", "tool_calls", "eos", "eos_token")
    return Answer("" + text, has_ended, count((answer.get("usage") or {}).get("prompt_tokens")), **more)


def _holds_text(choice: Mapping[str, Any]) -> bool:
    """A chat's first event names only the role, and may be sent before the prompt is read."""
    return bool(choice.get("text")) or any(value for key, value in (choice.get("delta") or {}).items() if key != "role")


def _with_calls_as_text(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """Templates take a call's arguments as a table, and the API as JSON text, with an id that its result repeats."""
    turns, unanswered = [dict(turn) for turn in messages], list[str]()
    for number, turn in enumerate(turns):
        calls = []
        for index, call in enumerate(turn.pop("tool_calls", None) or ()):
            given = call["function"].get("arguments", {})
            function = call["function"] | {"arguments": given if isinstance(given, str) else json.dumps(given)}
            calls.append({"id": f"c{number:04}{index:04}", "type": "function", **call, "function": function})
        if calls:
            turn["tool_calls"], unanswered = calls, [call["id"] for call in calls]
        elif turn["role"] == "tool" and unanswered:
            turn.setdefault("tool_call_id", unanswered.pop(0))
    return turns
