"""Finds out what a server really does. Servers ignore what they do not know, so only an answer's content counts."""

import math
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from statistics import median
from typing import Any

from qbench.backends.server.connection import Connection, DeniedError, GarbledError, RefusedError, ServerError, reading
from qbench.backends.server.ollama import OllamaApi
from qbench.backends.server.openai import Answer, Entry, OpenAiApi, Prompt, Step
from qbench.backends.server.prompt_scores import SCORERS
from qbench.backends.server.vocabulary import INCOMPLETE, Vocabulary
from qbench.protocols.inputs import Conversation
from qbench_quantizers.common.errors import did_you_mean

_HELLO = Conversation([{"role": "user", "content": "Hello"}])
_SEEDS = (None, *range(1, 8))  # greedy, and then other tokens, until the server can send one

_TEXT = "In 1969, the crew wrote: it was one of the"
_TOP_COUNTS = (20, 5)  # the most that vLLM and Ollama give by default, and the most that OpenAI's completions do
_SAME_LOGPROB = 0.1  # a busy server's batches move them by less, and a temperature by more
_MOST_NAMED = 8
_OTHER_TOKENS = "the server's tokens are not the reference's, so it runs another model. Check `url` and `served_model`."


@dataclass
class Abilities:
    takes_ids: bool = False
    takes_text: bool = False  # and cuts it into the reference's tokens, with no template around them
    scorer: str | None = None  # its key in SCORERS, if it gives the log-probabilities of a prompt
    top_k: int = 0  # how many of the likeliest tokens it gives
    no_top_tokens: str = ""  # why that is 0


def connect(connection: Connection, wanted: str | None, vocabulary: Vocabulary) -> tuple[OpenAiApi, dict[str, Any]]:
    """The API of the model that is to be measured, and what the server says about itself."""
    model, card = _find_model(connection, wanted)
    root, owner = connection.root, str(card.get("owned_by"))
    facts: dict[str, Any] = {"model": model, "weight_bytes": _field(card, "meta", "size")}
    name = {"llamacpp": "llama-server", "vllm": "vLLM", "sglang": "SGLang"}.get(owner)
    kind, version = OpenAiApi, None
    if name == "llama-server":
        version = _field(connection.offer(f"{root}/props"), "build_info")
    elif name == "vLLM":
        version = _field(connection.offer(f"{root}/version"), "version")
    elif name is None and (version := _field(connection.offer(f"{root}/api/version"), "version")):
        with suppress(RefusedError), reading():  # others answer that method too
            tags = {one["name"]: one for one in connection.ask(f"{root}/api/tags")["models"]}
            name, kind, facts["digest"] = "Ollama", OllamaApi, tags[model]["digest"][:12]
    facts = {"version": version, **facts}
    shown = {key: one if type(one) is int else connection.hide(str(one))[:200] for key, one in facts.items() if one}
    return kind(connection, model, vocabulary), ({"software": name} if name else {}) | shown


def _field(answer: Any, *keys: str) -> Any:
    for key in keys:
        answer = answer.get(key) if isinstance(answer, dict) else None
    return answer


def _find_model(connection: Connection, wanted: str | None) -> tuple[str, dict[str, Any]]:
    """llama-server answers to any name, so the name is held against the list."""
    try:
        with reading():
            cards = {str(one["id"]): dict(one) for one in connection.ask(f"{connection.base}/models")["data"] or ()}
            aliases = {alias: name for name, card in cards.items() for alias in card.get("aliases") or ()}
    except RefusedError as error:
        if isinstance(error, DeniedError):
            raise
        if wanted is None:
            raise ServerError(f"its models cannot be listed, so `served_model` must name one: {error}") from None
        return wanted, {}
    spellings = [wanted, f"{wanted}:latest", aliases.get(wanted)] if wanted else [*cards] * (len(cards) == 1)
    if name := next((name for name in spellings if name in cards), None):
        return name, cards[name]
    names = [connection.hide(name) for name in cards]
    listed = ", ".join(names[:_MOST_NAMED]) + ", ..." * (len(names) > _MOST_NAMED)
    if not names:
        raise ServerError("the server lists no model. Load one.")
    if wanted is None:
        raise ServerError(f"the server has several models. Name one in `served_model`: {listed}.")
    raise ServerError(f'served_model: the server has no "{wanted}".{did_you_mean(wanted, names)} It has {listed}.')


def probe(api: OpenAiApi) -> Abilities:
    ids, found = [*api.vocabulary.prefix, *api.vocabulary.encode(_TEXT)], Abilities()
    _check_it_answers(api)
    found.takes_ids, found.takes_text = _reads(api, ids, len(ids)), _reads(api, _TEXT, len(ids))
    for name in SCORERS if found.takes_ids else ():
        for top in _TOP_COUNTS:
            with suppress(RefusedError):
                if _are_of(steps := SCORERS[name](api, ids, top), ids[1:], api.vocabulary):
                    found.scorer, found.top_k = name, min(top, *(len(step.top) for step in steps))
                    return found
                break
    if found.takes_ids or found.takes_text:
        found.top_k, found.no_top_tokens = _top_of_generated(api, ids if found.takes_ids else _TEXT)
    else:
        found.no_top_tokens = "the server cannot be given the reference's own tokens, as ids or as plain text"
    return found


def _check_it_answers(api: OpenAiApi) -> None:
    """Settles whether it takes fields beyond OpenAI's. If nothing is answered, the first refusal says why."""
    refusals = []
    for takes_additions in (True, False):
        api.takes_additions = takes_additions
        for ask in (partial(api.complete, _TEXT, 1), partial(api.chat, _HELLO, 1)):
            try:
                ask()
            except GarbledError:
                return
            except RefusedError as error:
                refusals.append(error)
            else:
                return
    raise next((one for one in refusals if "HTTP 404" not in str(one)), refusals[0])


def next_tokens(api: OpenAiApi, prompt: Prompt, top: int, seeds: Iterable[int | None] = _SEEDS) -> Answer | None:
    """An answer with at least one step, or with `top` at 0 any answer. None if the server can send none."""
    for seed in seeds:
        with suppress(GarbledError):
            answer = api.complete(prompt, api.look_ahead if seed is None and top else 1, top=top, seed=seed)
            if answer.steps or not top:
                return answer
    return None


def _reads(api: OpenAiApi, prompt: Prompt, tokens: int) -> bool:
    """Whether the model is given just this prompt. Text must be counted; ids can hardly be misread."""
    with suppress(RefusedError):
        if answer := next_tokens(api, prompt, 0):
            return answer.prompt_tokens == tokens or (answer.prompt_tokens is None and isinstance(prompt, list))
    return False


def _are_of(steps: Sequence[Step], ids: Sequence[int], vocabulary: Vocabulary) -> bool:
    """Whether they are log-probabilities of these very tokens."""
    if len(steps) != len(ids) or not all(step.top and is_distribution(step.top) for step in steps):
        return False
    if any(step.chosen.id not in (None, token) for step, token in zip(steps, ids, strict=True)):
        return False
    _check_vocabulary([step.chosen._replace(id=token) for step, token in zip(steps, ids, strict=True)], vocabulary)
    return True


def is_distribution(entries: Iterable[Entry]) -> bool:
    """False for logits, which vLLM can be set to give in their place, and for NaN."""
    return sum(math.exp(min(one.logprob, 1.0)) for one in entries) <= 1.01


def _check_vocabulary(entries: Iterable[Entry], vocabulary: Vocabulary) -> None:
    """Ids mean nothing to a model with another vocabulary, and it would be scored at chance."""
    named = [(one.id, one.text.strip(" \u0120\u2581")) for one in entries if one.id is not None and one.text]
    alike = [vocabulary.text_of(id).strip(" ") == text for id, text in named if text.strip() and INCOMPLETE not in text]
    if 2 * sum(alike) < len(alike):
        raise ServerError(_OTHER_TOKENS)


def _top_of_generated(api: OpenAiApi, prompt: Prompt) -> tuple[int, str]:
    """How many of the likeliest tokens come with a generated one, or else why none can be used."""
    for top in _TOP_COUNTS:
        with suppress(RefusedError):
            # The first request fills the server's cache, so that the other two are computed alike.
            _, cold, hot = (next_tokens(api, prompt, top, seeds) for seeds in (_SEEDS, _SEEDS, _SEEDS[:0:-1]))
            if cold is None or hot is None or not (entries := cold.steps[0].top):
                break
            _check_vocabulary(entries, api.vocabulary)
            if not is_distribution(entries) or not _are_alike(entries, hot.steps[0].top):
                return 0, "the server's log-probabilities are not the model's own: they change with the sampling"
            return min(len(entries), top), ""
    return 0, "the server gives no log-probabilities"


def _are_alike(cold: list[Entry], hot: list[Entry]) -> bool:
    one, other = (sorted((entry.logprob for entry in entries), reverse=True) for entries in (cold, hot))
    gaps = [abs(old - new) for old, new in zip(one, other, strict=False)]
    return abs(len(one) - len(other)) <= 1 and len(gaps) > 1 and median(gaps) < _SAME_LOGPROB
