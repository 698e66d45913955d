"""The fidelity protocols, which say what tokens are scored; and the tokens that calibrate."""

import hashlib
import json
import random
from array import array
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain
from typing import Any

from qbench.data.overlap import overlap_notices
from qbench.measure.inputs import CalibrationWindows, Windows
from qbench.measure.loading import max_positions
from qbench.measure.tokens import Encoder
from qbench.suite.schema import CONSECUTIVE, Calibration
from qbench_kernels.errors import QbenchError

_CONTEXT = 512
_NONE_ADDED = "none added"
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
        return [
            (start + span[0], token) for span, token in zip(piece["offset_mapping"], piece["input_ids"], strict=True)
        ]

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
    if protocol == CONSECUTIVE:
        return cut_windows(first_tokens(tokenizer, text, tokens), tokens, context, model)
    ids, notices = _whole_windows(tokenizer, text, tokens, context, model, "fidelity")
    policy = "BOS first in each window" if Encoder(tokenizer, None).adds_bos else _NONE_ADDED
    return Windows(ids, _fingerprint(protocol, ids), notices, protocol, context // 2, policy)


def calibration_windows(tokenizer: Any, text: str, section: Calibration, model: Any) -> CalibrationWindows:
    context = usual_context(section.context, model)
    ids, notices = _whole_windows(tokenizer, text, section.tokens, context, model, "calibration")
    return CalibrationWindows(ids, _fingerprint("calibration", ids), notices, _as_text(tokenizer, ids))


def random_calibration_windows(section: Calibration, model: Any) -> CalibrationWindows:
    """For random weights, which have no tokenizer. Some formats cannot be encoded without an importance."""
    context, seeded = min(usual_context(section.context, model), section.tokens), random.Random(0)
    vocabulary = range(model.get_input_embeddings().num_embeddings)
    ids = [array("i", seeded.choices(vocabulary, k=context)) for _ in range(section.tokens // context)]
    return CalibrationWindows(ids, _fingerprint("calibration", ids), [], "")


def usual_context(context: int | None, model: Any) -> int:
    return context or min(_CONTEXT, max_positions(model.config) or _CONTEXT)


@contextmanager
def worded_as_flags(section: str, model: Any, context: int | None, from_flags: bool = True) -> Iterator[None]:
    """For cutting a section's windows outside a run. Where the command line gave its keys, errors name the options."""
    limit = max_positions(model.config)
    try:
        if limit and (context or 0) > limit:
            raise QbenchError(f"{section}.context: the model holds only {limit} tokens. Lower it.")
        yield
    except QbenchError as error:
        in_flags = str(error).replace(f"{section}.", "--").replace("`context`", "--context")
        raise QbenchError(in_flags if from_flags else str(error)) from None


def with_overlap_notice(tokenizer: Any, windows: Windows, calibration: CalibrationWindows) -> Windows:
    notices = overlap_notices(calibration.text, [_as_text(tokenizer, windows.ids)], "the fidelity text")
    return replace(windows, notices=[*windows.notices, *notices])


def _as_text(tokenizer: Any, windows: Sequence[Sequence[int]]) -> str:
    return "".join(tokenizer.decode(list(ids), skip_special_tokens=True) for ids in windows)


def cut_windows(ids: Sequence[int], tokens: int, context: int, model: Any) -> Windows:
    """The first `tokens` ids in consecutive windows of `context`. A last, shorter window is kept if it scores any."""
    notices = _check_ids(ids := ids[:tokens], tokens, context, model, "fidelity")
    windows = [array("i", ids[start : start + context]) for start in range(0, len(ids) - 1, context)]
    return Windows(windows, _fingerprint(CONSECUTIVE, windows), notices, CONSECUTIVE, 0, _NONE_ADDED)


def _whole_windows(
    tokenizer: Any, text: str, tokens: int, context: int, model: Any, section: str
) -> tuple[list[Sequence[int]], list[str]]:
    """The windows that llama.cpp's tools cut, and any notices.

    Where the tokenizer adds BOS, it goes before the text, and also takes the place of each later window's first token.
    """
    bos = [tokenizer.bos_token_id] if Encoder(tokenizer, None).adds_bos else []
    ids = array("i", chain(bos, first_tokens(tokenizer, text, tokens - len(bos), split_special_tokens=True)))
    notices = _check_ids(ids, tokens, context, model, section)
    context = min(context, tokens)
    starts = range(0, len(ids) - context + 1, context)
    return [array("i", chain(bos, ids[start + len(bos) : start + context])) for start in starts], notices


def _check_ids(ids: Sequence[int], tokens: int, context: int, model: Any, section: str) -> list[str]:
    if len(ids) < min(tokens, context):
        raise QbenchError(
            f"{section}.text: it gives {len(ids)} tokens, less than one window of {min(tokens, context)}. "
            "Use a longer text, or lower `context`."
        )
    vocabulary = model.get_input_embeddings().num_embeddings
    if max(ids) >= vocabulary:
        raise QbenchError(
            f"its tokenizer gives id {max(ids)}, but the model has {vocabulary} tokens: they do not match."
        )
    if len(ids) < tokens:
        return [f"The {section} text gives only {len(ids)} of the {tokens} tokens asked for."]
    return []


def _fingerprint(protocol: str, windows: Sequence[Sequence[int]]) -> str:
    return hashlib.sha256(json.dumps([protocol, windows], default=list).encode()).hexdigest()[:32]
