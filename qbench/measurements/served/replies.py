"""Compares a server's greedy replies with the reference's, and the tokens of its chat template."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

from qbench.data.conversations import GENERATED, TextRecord
from qbench.data.prompts import built_in_prompts
from qbench.measurements import greedy
from qbench.measurements.greedy import Prompt
from qbench.protocols.inputs import Conversation, ServedReply, Windows
from qbench.store.cache import digest
from qbench.store.measurement_result import GreedyReply, MeasurementResult
from qbench.store.samples import ReplySamples, Samples
from qbench.system.errors import UnavailableError
from qbench.workers.calls import Progress
from qbench.workloads.text.chat import Chat
from qbench.workloads.text.tokens import TEMPLATE_DATE, common_length

_MORE_ROOM = 2  # times the limit, for a reply that the reference ends within it
_MOST_PROMPTS, _SHOWN_TOKENS = 256, 8
_END = "<end of reply>"
_HELLO = TextRecord([{"role": "user", "content": "Hello"}])


def reference_replies(model: Any, windows: Windows, limit: int, count: int, progress: Progress) -> MeasurementResult:
    prompts = _prompts(model.tokenizer(), windows, count)[0]
    return greedy.answer(model, dict(enumerate(prompts)), limit, _arguments(windows), progress)


def compare_replies(
    model: Any, windows: Windows, limit: int, count: int, expected: list[GreedyReply], progress: Progress
) -> MeasurementResult:
    """`model` has `Replying`, and `expected` is what `reference_replies` gave."""
    tokenizer = model.tokenizer()
    prompts, source = _prompts(tokenizer, windows, count)
    asked: list[tuple[Prompt, GreedyReply, ServedReply]] = []
    for done, (prompt, old) in enumerate(zip(prompts, expected, strict=True), 1):
        if prompt.record is not None or model.can_be_asked(prompt.ids):
            room = _MORE_ROOM * limit if old.has_ended else len(old.ids)
            asked.append((prompt, old, model.reply(prompt.ids, _conversation(tokenizer, prompt.record, windows), room)))
        progress(done / len(prompts))
    if not asked:
        raise UnavailableError("the reference has no chat template, and the server takes no plain text")
    if len(refusals := [new.refusal for _, _, new in asked if new.refusal]) == len(asked):
        raise UnavailableError(f"every conversation was refused: {refusals[0]}")
    markers = _markers(tokenizer)
    agrees = [_agree(old, new, markers) for _, old, new in asked]
    templates = [_same_tokens(prompt, new) for prompt, _, new in asked if prompt.record is not None]
    samples = ReplySamples(
        fingerprint=digest([[prompt.ids, old.ids] for prompt, old, _ in asked], limit),
        agrees=agrees,
        unfinished=[not new.has_ended for _, old, new in asked if old.has_ended and not new.refusal],
        same_template=[bool(one) for one in templates] if any(one is not None for one in templates) else [],
    )
    notices = list(_template_notices(model, windows, asked, samples))
    if refusals:
        notices.append(f"{len(refusals)} of {len(asked)} conversations count as changed, because {refusals[0]}")
    changed = [
        (old, _as_tokens(tokenizer, old, new)) for (_, old, new), same in zip(asked, agrees, strict=True) if not same
    ]
    changed.sort(key=lambda pair: common_length(pair[0].ids, pair[1].ids))
    return MeasurementResult(
        samples=Samples(replies=samples),
        protocol={"prompts": len(asked), "source": source, "max_tokens": limit},
        notices=notices,
        baseline_replies=[old for old, _ in changed],
        replies=[new for _, new in changed],
    )


def _arguments(windows: Windows) -> dict[str, Any]:
    return dict(windows.settings.get("chat_template_kwargs") or {})


def _prompts(tokenizer: Any, windows: Windows, count: int) -> tuple[list[Prompt], str]:
    """The text's conversations. If it has none: built-in ones, or with no chat template the start of each window."""
    numbers = range(min(len(windows.ids), _MOST_PROMPTS))
    own = [greedy.prompt_of(tokenizer, windows, number, _arguments(windows)) for number in numbers]
    if not tokenizer.chat_template or any(one.record for one in own):
        return own, "the text"
    chat, records = Chat(tokenizer, _arguments(windows)), built_in_prompts()[:count]
    return [
        Prompt(chat.prompt(one), f"built-in prompt {number}", one.messages[-1]["content"], True, one)
        for number, one in enumerate(records, 1)
    ], "built-in"


def _conversation(tokenizer: Any, record: TextRecord | None, windows: Windows) -> Conversation | None:
    """The turns as the reference's template was given them."""
    if record is None:
        return None
    arguments = _arguments(windows)
    record = Chat(tokenizer, arguments).as_rendered(record)
    if "date_string" in str(tokenizer.chat_template):  # Llama 3's prints today's unless it is told another
        arguments.setdefault("date_string", TEMPLATE_DATE.strftime("%d %b %Y"))
    turns = [{key: value for key, value in turn.items() if key != GENERATED} for turn in record.messages]
    return Conversation(turns, record.tools, arguments)


def _markers(tokenizer: Any) -> re.Pattern[str]:
    """What servers differ in leaving out of a reply: added tokens such as <think>, and parts of characters."""
    added = (token.content for token in tokenizer.added_tokens_decoder.values() if token.content.strip())
    return re.compile("|".join(map(re.escape, sorted({"\ufffd", *added}, key=len, reverse=True))))


def _agree(old: GreedyReply, new: ServedReply, markers: re.Pattern[str]) -> bool:
    """Where the reference's reply was cut off, the server's must start with it."""
    expected = "".join(old.pieces[:-1] if old.has_ended else old.pieces)
    one, other = (markers.sub("", text).strip() for text in (expected, new.text))
    if new.is_parsed:  # the spaces between its parts are lost
        one, other = ("".join(text.split()) for text in (one, other))
    if new.refusal or (old.has_ended and not new.has_ended):
        return False
    return one == other if old.has_ended or not one else other.startswith(one)


def _same_tokens(prompt: Prompt, new: ServedReply) -> bool | None:
    """None where the server shows neither its tokens nor their number."""
    if new.prompt_ids is None and new.prompt_tokens is None:
        return None
    return new.prompt_ids in (None, prompt.ids) and new.prompt_tokens in (None, len(prompt.ids))


def _template_notices(
    model: Any, windows: Windows, asked: Sequence[tuple[Prompt, GreedyReply, ServedReply]], samples: ReplySamples
) -> Iterator[str]:
    """They quote only what the templates make of "Hello": a cell holds none of the user's text."""
    if samples.same_template and not any(new.prompt_ids for _, _, new in asked):
        yield "The server does not show its template's tokens, so template_agreement compares only their number."
    if not (wrong := samples.same_template.count(False)):
        return
    tokenizer = model.tokenizer()
    ids = Chat(tokenizer, _arguments(windows)).prompt(_HELLO)
    own, example = model.reply(ids, _conversation(tokenizer, _HELLO, windows), 1), ""
    if own.prompt_ids not in (None, ids):
        at = common_length(own.prompt_ids, ids)
        known = [token for token in own.prompt_ids if 0 <= token < len(tokenizer)]
        theirs, ours = (tokenizer.decode(one[at : at + _SHOWN_TOKENS]) for one in (known, ids))
        example = f' For "Hello", token {at + 1} starts {theirs!r} there, and {ours!r} in the reference.'
    elif own.prompt_tokens not in (None, len(ids)):
        example = f' "Hello" becomes {own.prompt_tokens} tokens there, and {len(ids)} in the reference.'
    yield (
        f"The server's chat template does not give the reference's tokens for {wrong} of "
        f"{len(samples.same_template)} conversations.{example} Give the server the model's own template."
    )


def _as_tokens(tokenizer: Any, old: GreedyReply, new: ServedReply) -> GreedyReply:
    """The server's text, cut as the reference's is for as long as they agree. Its own tokens get the id -1."""
    rest, shared = new.text, 0
    for piece in old.pieces[:-1] if old.has_ended else old.pieces:
        piece = piece if rest.startswith(piece) or rest != new.text else piece.lstrip()  # servers trim a reply's start
        if not rest.startswith(piece):
            break
        rest, shared = rest[len(piece) :], shared + 1
    own = greedy.token_texts(tokenizer, old.ids[:shared], tokenizer.encode(rest, add_special_tokens=False)[:1])
    first = own[0] if own and own[0] and rest.startswith(own[0]) else rest[:1]
    pieces = [*filter(None, (first, rest[len(first) :])), *[_END] * new.has_ended]
    update = {"ids": [*old.ids[:shared], *[-1] * len(pieces)], "pieces": [*old.pieces[:shared], *pieces]}
    return old.model_copy(update=update | {"has_ended": new.has_ended})
