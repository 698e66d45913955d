"""The fidelity protocols, which say what tokens are scored; and the tokens that calibrate."""

import hashlib
import json
import random
from array import array
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from typing import Any

from qbench.data.conversations import Corpus
from qbench.data.held_out import CalibrationText, ScoredText, without_items, without_scored
from qbench.data.prompts import replies_protocol
from qbench.data.text import check_read_whole
from qbench.protocols.inputs import CalibrationWindows, Windows
from qbench.store.suite_schema import CONSECUTIVE, LLAMA_PERPLEXITY, RECORDS, USUAL_CONTEXT, Calibration, Fidelity
from qbench.workloads.text.sequences import take_sequences
from qbench.workloads.text.tokens import first_tokens, max_positions, name_tokens, without_prefix
from qbench_kernels.errors import QbenchError
from qbench_quantizers.checkpoint.special_tokens import added_tokens

_LONGEST = 1 << 15  # tokens of a conversation, unless `context` says otherwise
_LONGEST_TO_CALIBRATE = 2048


def text_windows(tokenizer: Any, text: str, tokens: int, context: int, protocol: str, model: Any) -> Windows:
    prefix = [] if protocol == CONSECUTIVE else added_tokens(tokenizer).before
    if protocol == LLAMA_PERPLEXITY:
        ids, notices = _whole_windows(tokenizer, text, tokens, context, model, "fidelity")
        windows = Windows(ids, _fingerprint(protocol, ids), notices, protocol, max(context // 2, len(prefix) - 1))
    else:
        windows = cut_windows(first_tokens(tokenizer, text, tokens), tokens, context, model, protocol, prefix)
    if windows.notices:
        check_read_whole(text, tokens, "fidelity")
    if not prefix:
        return windows
    added = "BOS" if len(prefix) == 1 else name_tokens(tokenizer, prefix)
    return replace(windows, special_tokens=f"{added} first in each window")


def fidelity_windows(tokenizer: Any, text: Corpus, section: Fidelity, model: Any) -> Windows:
    """The windows that a [fidelity] section scores: cut from plain text, or one for each record."""
    if isinstance(text, str):
        return text_windows(tokenizer, text, section.tokens, section.context, section.protocol, model)
    if section.protocol == LLAMA_PERPLEXITY:
        raise QbenchError(f"fidelity.protocol: {section.protocol} cuts plain text, and these are records. Remove it.")
    prefix = [] if section.protocol == CONSECUTIVE else added_tokens(tokenizer).before
    arguments, sizes = section.template_arguments, (section.tokens, section.given_context, longest_record(model))
    found = take_sequences(tokenizer, text, *sizes, prefix, arguments, "fidelity")
    _check_ids(chain.from_iterable(found.ids), model)
    has_chats = any(one.messages for one in found.records)
    policy = "as the chat template writes them" if has_chats else "first in each document" if prefix else "none added"
    fingerprint = _fingerprint(RECORDS, [*found.ids, *found.scored])
    settings = {"chat_template_kwargs": arguments} if arguments and has_chats else {}
    settings |= replies_protocol(found.records)
    return Windows(found.ids, fingerprint, found.notices, RECORDS, 0, policy, found.records, found.scored, settings)


def calibration_windows(
    tokenizer: Any, text: Corpus | CalibrationText, section: Calibration, model: Any
) -> CalibrationWindows:
    """The windows that calibrate. A `CalibrationText` first loses what is scored."""
    text = text if isinstance(text, CalibrationText) else CalibrationText(text, None, {})
    context, content, left_out = usual_context(section.context, model), text.content, []

    def cut(content: Corpus) -> tuple[list[Sequence[int]], list[str]]:
        if isinstance(content, str):
            return _whole_windows(
                tokenizer, content, section.tokens, context, model, "calibration", section.parse_special
            )
        sizes = section.tokens, section.context, longest_record(model, calibration=True)
        prefix = added_tokens(tokenizer).before
        found = take_sequences(tokenizer, content, *sizes, prefix, section.template_arguments, "calibration")
        _check_ids(chain.from_iterable(found.ids), model)
        return found.ids, found.notices

    removals: dict[str, Callable[[Corpus], Corpus]] = {}
    if text.fidelity is not None:
        removals["the fidelity text"] = partial(without_scored, scored=scored_part(tokenizer, text.fidelity, model))
    removals |= {f"the task {name}": partial(without_items, passages=one) for name, one in text.task_passages.items()}
    ids, notices = cut(content)
    for what, remove in removals.items():
        content, before = remove(content), ids
        try:
            ids, notices = cut(content)
        except QbenchError:
            left = f"it does not fill one window of {min(section.tokens, context)} tokens"
            raise QbenchError(
                f"calibration.text: it overlaps {what}, and without the passages that are scored "
                f"{left if isinstance(content, str) else 'no record is left'}. Give [calibration] another text, or "
                "another split."
            ) from None
        if ids != before:
            left_out.append(f"The calibration text overlaps {what}. Calibration left out the passages that are scored.")
    if isinstance(text.content, str):
        if notices:
            check_read_whole(text.content, section.tokens, "calibration")
        notices += _split_markers(tokenizer, text.content) if section.parse_special is None else []
    return CalibrationWindows(ids, _fingerprint("calibration", ids), left_out + notices)


def _split_markers(tokenizer: Any, text: str) -> list[str]:
    """A notice if a text that is cut into letters looks like rendered conversations."""
    template = str(getattr(tokenizer, "chat_template", None) or "")
    markers = (one.content for one in getattr(tokenizer, "added_tokens_decoder", {}).values() if one.special)
    found = next((one for one in markers if one in template and one in text), None)
    remedy = "Set `parse_special = true` in [calibration], or pass --parse-special to `qbench gguf imatrix`."
    return [f"The calibration text holds the chat marker {found}, which was read as letters. {remedy}"] if found else []


def scored_part(tokenizer: Any, text: ScoredText, model: Any) -> Corpus:
    """The start of a text, or the first records, that so many scored tokens reach."""
    if isinstance(text.content, str):
        return text_start(tokenizer, text.content, text.tokens)
    # With no prefix each document scores one token fewer, so this reaches as far as any protocol.
    sizes = text.tokens, text.context, longest_record(model)
    return take_sequences(tokenizer, text.content, *sizes, (), text.arguments, "fidelity").records


def longest_record(model: Any, *, calibration: bool = False) -> int:
    """The most tokens of a conversation, unless `context` says otherwise."""
    return min(max_positions(model.config) or _LONGEST, _LONGEST_TO_CALIBRATE if calibration else _LONGEST)


def text_start(tokenizer: Any, text: str, tokens: int) -> str:
    """The text of the first `tokens`, beyond which no protocol's windows reach."""
    ids = list(first_tokens(tokenizer, text, tokens))
    return str(tokenizer.decode(ids, clean_up_tokenization_spaces=False))


def random_calibration_windows(section: Calibration, model: Any) -> CalibrationWindows:
    """Random ids, for random weights: they have no tokenizer, and some formats need an importance matrix."""
    context, seeded = min(usual_context(section.context, model), section.tokens), random.Random(0)
    vocabulary = range(model.get_input_embeddings().num_embeddings)
    ids = [array("i", seeded.choices(vocabulary, k=context)) for _ in range(section.tokens // context)]
    return CalibrationWindows(ids, _fingerprint("calibration", ids), [], is_random=True)


def usual_context(context: int | None, model: Any) -> int:
    return context or min(USUAL_CONTEXT, max_positions(model.config) or USUAL_CONTEXT)


@contextmanager
def worded_as_flags(section: str, model: Any, context: int | None, from_flags: bool = True) -> Iterator[None]:
    """Checks a section's context outside a run. With `from_flags`, errors name command-line options, not keys."""
    limit = max_positions(model.config)
    try:
        if limit and (context or 0) > limit:
            raise QbenchError(f"{section}.context: the model holds only {limit} tokens. Lower it.")
        yield
    except QbenchError as error:
        in_flags = str(error).replace(f"{section}.", "--").replace("`context`", "--context")
        raise QbenchError(in_flags if from_flags else str(error)) from None


def cut_windows(
    ids: Sequence[int], tokens: int, context: int, model: Any, protocol: str = CONSECUTIVE, prefix: Sequence[int] = ()
) -> Windows:
    """Consecutive windows of `context` that hold `tokens` in all, each starting with the prefix.

    A last, shorter window is kept if it scores any token.
    """
    _check_room(prefix, min(tokens, context), "fidelity")
    windows, rest, room = [], iter(ids), tokens
    while (length := min(context, room) - len(prefix)) > 0 and (
        text := list(islice(without_prefix(rest, prefix), length))
    ):
        windows.append(array("i", chain(prefix, text)))
        room -= len(windows[-1])
    # What remains may be too little for a window, and then the text is not to blame.
    notices = _check_length(tokens if length <= 0 else tokens - room, tokens, context, "fidelity")
    _check_ids(chain.from_iterable(windows), model)
    windows = [window for window in windows if len(window) > 1]
    return Windows(windows, _fingerprint(protocol, windows), notices, protocol, max(len(prefix) - 1, 0))


def _whole_windows(
    tokenizer: Any, text: str, tokens: int, context: int, model: Any, section: str, parse_special: bool | None = None
) -> tuple[list[Sequence[int]], list[str]]:
    """The windows that llama.cpp's tools cut, and any notices.

    The tokenizer's prefix goes before the text, and also takes the place of each later window's first tokens.
    """
    prefix, context = added_tokens(tokenizer).before, min(context, tokens)
    _check_room(prefix, context, section)
    ids = array(
        "i", chain(prefix, first_tokens(tokenizer, text, tokens - len(prefix), split_special_tokens=not parse_special))
    )
    notices = _check_length(len(ids), tokens, context, section)
    _check_ids(ids, model)
    starts = range(0, len(ids) - context + 1, context)
    return [array("i", chain(prefix, ids[start + len(prefix) : start + context])) for start in starts], notices


def _check_room(prefix: Sequence[int], context: int, section: str) -> None:
    if context <= len(prefix):
        raise QbenchError(
            f"{section}.context: the tokenizer puts {len(prefix)} tokens before a text, which fill a window of "
            f"{context}. Raise it."
        )


def _check_length(found: int, tokens: int, context: int, section: str) -> list[str]:
    if found < min(tokens, context):
        raise QbenchError(
            f"{section}.text: it gives {found} tokens, less than one window of {min(tokens, context)}. "
            "Use a longer text, or lower `context`."
        )
    return [f"The {section} text gives only {found} of the {tokens} tokens asked for."] if found < tokens else []


def _check_ids(ids: Iterable[int], model: Any) -> None:
    vocabulary = model.get_input_embeddings().num_embeddings
    if (last := max(ids)) >= vocabulary:
        raise QbenchError(f"its tokenizer gives id {last}, but the model has {vocabulary} tokens: they do not match.")


def _fingerprint(protocol: str, windows: Sequence[Sequence[int]]) -> str:
    return hashlib.sha256(json.dumps([protocol, windows], default=list).encode()).hexdigest()[:32]
