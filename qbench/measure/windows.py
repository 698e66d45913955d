"""The fidelity protocol: which tokens are scored."""

import hashlib
import json
from array import array
from bisect import bisect_left
from collections.abc import Sequence
from typing import Any

from qbench.measure.inputs import Windows
from qbench_kernels.errors import QbenchError

PROTOCOL = "consecutive-windows"

_PIECE, _MARGIN = 1 << 16, 1 << 10  # characters


def first_tokens(tokenizer: Any, text: str, count: int) -> Sequence[int]:
    """The first `count` ids of the whole text's tokenization, without special tokens.

    A tokenizer takes some hundred times its input in memory, so the text goes through it in overlapping pieces.
    Two pieces are joined only where, well away from either's cut, they give the same tokens at the same offsets.
    """
    if not getattr(tokenizer, "is_fast", False):  # it gives no offsets
        return array("i", tokenizer.encode(text, add_special_tokens=False)[:count])

    def encode(start: int, stop: int) -> list[tuple[int, int]]:
        piece = tokenizer(text[start:stop], add_special_tokens=False, return_offsets_mapping=True, verbose=False)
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


def cut_windows(ids: Sequence[int], tokens: int, context: int, model: Any) -> Windows:
    """The first `tokens` ids in consecutive windows of `context`. A last, shorter window is kept if it scores any."""
    if len(ids) < min(tokens, context):
        raise QbenchError(
            f"fidelity.text: it gives {len(ids)} tokens, less than one window of {min(tokens, context)}. "
            "Use a longer text, or lower `context`."
        )
    notices = []
    if len(ids) < tokens:
        notices.append(f"The fidelity text gives only {len(ids)} of the {tokens} tokens asked for; all were used.")
    ids = ids[:tokens]
    vocabulary = model.get_input_embeddings().num_embeddings
    if max(ids) >= vocabulary:
        raise QbenchError(
            f"its tokenizer gives id {max(ids)}, but the model has {vocabulary} tokens: they do not match."
        )
    windows = [array("i", ids[start : start + context]) for start in range(0, len(ids) - 1, context)]
    fingerprint = hashlib.sha256(json.dumps([PROTOCOL, windows], default=list).encode()).hexdigest()[:32]
    return Windows(windows, fingerprint, notices)
