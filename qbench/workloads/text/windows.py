"""The fidelity protocols, which say what tokens are scored; and the tokens that calibrate."""

import hashlib
import json
import random
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from typing import Any

from qbench.data.held_out import CalibrationText, without_passages
from qbench.data.text import check_read_whole
from qbench.protocols.inputs import CalibrationWindows, Windows
from qbench.store.suite_schema import CONSECUTIVE, LLAMA_PERPLEXITY, USUAL_CONTEXT, Calibration
from qbench.workloads.text.tokens import max_positions, name_tokens, without_prefix
from qbench_kernels.errors import QbenchError
from qbench_quantizers.checkpoint.special_tokens import added_tokens

_PIECE, _MARGIN = 1 << 16, 1 << 10  # characters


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


def calibration_windows(
    tokenizer: Any, text: str | CalibrationText, section: Calibration, model: Any
) -> CalibrationWindows:
    """The windows that calibrate. A `CalibrationText` first loses the passages that are scored."""
    context = usual_context(section.context, model)
    content, scored = (text, {}) if isinstance(text, str) else (text.content, _scored_passages(tokenizer, text))
    ids, notices = _whole_windows(tokenizer, content, section.tokens, context, model, "calibration")
    left_out = []
    for what, passages in scored.items():
        content, before = without_passages(content, passages), ids
        try:
            ids, notices = _whole_windows(tokenizer, content, section.tokens, context, model, "calibration")
        except QbenchError:
            raise QbenchError(
                f"calibration.text: it overlaps {what}, and without the passages that are scored it does not fill "
                f"one window of {min(section.tokens, context)} tokens. Give [calibration] another text, or another "
                "split."
            ) from None
        if ids != before:
            left_out.append(f"The calibration text overlaps {what}. Calibration left out the passages that are scored.")
    if notices:
        check_read_whole(text if isinstance(text, str) else text.content, section.tokens, "calibration")
    return CalibrationWindows(ids, _fingerprint("calibration", ids), left_out + notices)


def _scored_passages(tokenizer: Any, text: CalibrationText) -> dict[str, list[str]]:
    scored = {} if text.fidelity is None else {"the fidelity text": [text_start(tokenizer, *text.fidelity)]}
    return scored | {f"the task {name}": passages for name, passages in text.task_passages.items()}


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
    tokenizer: Any, text: str, tokens: int, context: int, model: Any, section: str
) -> tuple[list[Sequence[int]], list[str]]:
    """The windows that llama.cpp's tools cut, and any notices.

    The tokenizer's prefix goes before the text, and also takes the place of each later window's first tokens.
    """
    prefix, context = added_tokens(tokenizer).before, min(context, tokens)
    _check_room(prefix, context, section)
    ids = array("i", chain(prefix, first_tokens(tokenizer, text, tokens - len(prefix), split_special_tokens=True)))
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
