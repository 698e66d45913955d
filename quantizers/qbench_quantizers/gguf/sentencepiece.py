"""How llama.cpp tokenizes with a SentencePiece vocabulary: by its scores, where a checkpoint has a list of merges."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

from qbench_quantizers.gguf.tokenizer.metadata import SPACE


def sentencepiece_ids(text: str, ids: Mapping[str, int], scores: Sequence[float]) -> list[int]:
    """Joins neighbours that spell a token, best score first and then from the left. It is for short texts."""
    pieces = list(text.replace(" ", SPACE))
    while joins := [(-scores[ids[a + b]], at) for at, (a, b) in enumerate(pairwise(pieces)) if a + b in ids]:
        at = min(joins)[1]
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    spelt = ([piece] if piece in ids else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
    return [ids.get(token, 0) for tokens in spelt for token in tokens]
