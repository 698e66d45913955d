"""How llama.cpp splits text: its named pre-tokenizers for byte-level BPE, and its rule for SentencePiece."""

from collections.abc import Mapping, Sequence
from itertools import pairwise

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes one
DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# llama.cpp's name: the patterns in turn, and whether a word that is in the vocabulary skips the merges
PRE_TOKENIZERS = {
    "gpt-2": ((GPT2,), False),
    "smollm": ((DIGIT, GPT2), False),
    "qwen2": ((_WORDS + DIGIT + _REST,), False),
    "llama-bpe": ((_WORDS + r"\p{N}{1,3}" + _REST,), True),
    "smaug-bpe": ((_WORDS + r"\p{N}{1,3}" + _REST,), False),
    "tekken": ((_TEKKEN,), True),
}

# Its converter names a pre-tokenizer after a model, so each of those above goes by these names too.
_OTHER_NAMES = {
    "gpt-2": "phi-2 mpt olmo jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
    "smollm": "starcoder refact command-r codeshell exaone minerva-7b mellum2",
    "qwen2": "deepseek-r1-qwen stablelm2 hunyuan solar-open megrez kormo f2llmv2 grok-2",
    "llama-bpe": "llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
    "smaug-bpe": "dbrx chatglm-bpe glm4",
    "tekken": "pixtral",
}
USUAL_NAMES = {other: name for name, others in _OTHER_NAMES.items() for other in (name, *others.split())}


def sentencepiece_ids(text: str, ids: Mapping[str, int], scores: Sequence[float]) -> list[int]:
    """Tokenize a short text by scores: join neighbours that spell a token, best score first and then from the left."""
    pieces = list(text.replace(" ", SPACE))
    while joins := [(-scores[ids[a + b]], at) for at, (a, b) in enumerate(pairwise(pieces)) if a + b in ids]:
        at = min(joins)[1]
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    spelt = ([piece] if piece in ids else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
    return [ids.get(token, 0) for tokens in spelt for token in tokens]
