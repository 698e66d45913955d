"""How llama.cpp treats text: its named pre-tokenizers, its rule for SentencePiece, and the tokens that it stops at."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

from qbench_quantizers.checkpoint.files import GENERATION_CONFIG, read_table
from qbench_quantizers.common.errors import QbenchError

SPACE = "\N{LOWER ONE EIGHTH BLOCK}"  # how SentencePiece writes one
# Starts the notice on a pre-tokenizer that is not the model's, where that is allowed.
OTHER_PRE_TOKENIZER = "The file may cut text into other tokens than the reference does, which no figure shows"
DIGIT = r"\p{N}"
GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_CASED_WORDS = (rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+", rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*")
_CASED_REST = r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_TEKKEN = "|".join([*_CASED_WORDS, DIGIT, _CASED_REST])
_GPT4O = "|".join([*(words + _CONTRACTION for words in _CASED_WORDS), r"\p{N}{1,3}", _CASED_REST])

# llama.cpp's name: the patterns in turn, and whether a word that is in the vocabulary skips the merges
PRE_TOKENIZERS = {
    "gpt-2": ((GPT2,), False),
    "smollm": ((DIGIT, GPT2), False),
    "qwen2": ((_WORDS + DIGIT + _REST,), False),
    "llama-bpe": ((_WORDS + r"\p{N}{1,3}" + _REST,), True),
    "smaug-bpe": ((_WORDS + r"\p{N}{1,3}" + _REST,), False),
    "tekken": ((_TEKKEN,), True),
    "gpt-4o": ((_GPT4O,), False),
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
    "gpt-4o": "llama4 kanana2 minimax-m2",
}
USUAL_NAMES = {other: name for name, others in _OTHER_NAMES.items() for other in (name, *others.split())}

STOP_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")  # a file has room for these three

# llama.cpp b9222 also stops at a token with one of these texts, whatever the keys say.
STOP_TEXTS = frozenset(
    {
        *("</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<|endoftext|>", "<|end_of_text|>"),
        *("<|end|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<end_of_turn>", "<end_of_utterance>", "<turn|>"),
        *("<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|tool_response>"),
        "<\N{FULLWIDTH VERTICAL LINE}end\N{LOWER ONE EIGHTH BLOCK}of\N{LOWER ONE EIGHTH BLOCK}sentence"
        "\N{FULLWIDTH VERTICAL LINE}>",
    }
)


def sentencepiece_ids(text: str, ids: Mapping[str, int], scores: Sequence[float]) -> list[int]:
    """Tokenize a short text by scores: join neighbours that spell a token, best score first and then from the left."""
    pieces = list(text.replace(" ", SPACE))
    while joins := [(-scores[ids[a + b]], at) for at, (a, b) in enumerate(pairwise(pieces)) if a + b in ids]:
        at = min(joins)[1]
        pieces[at : at + 2] = [pieces[at] + pieces[at + 1]]
    spelt = ([piece] if piece in ids else [f"<0x{byte:02X}>" for byte in piece.encode()] for piece in pieces)
    return [ids.get(token, 0) for tokens in spelt for token in tokens]


def token_ids(size: int, *candidates: object) -> list[int]:
    """The distinct ids that have a row in a vocabulary of `size`. A candidate is an id, a list of them, or None."""
    flat = (id for one in candidates for id in (one if isinstance(one, list | tuple) else [one]))
    return list(dict.fromkeys(id for id in flat if isinstance(id, int) and 0 <= id < size))


def generation_stops(folder: Path) -> object:
    """The `eos_token_id` of a checkpoint's generation_config.json, if it has one."""
    path = folder / GENERATION_CONFIG
    return read_table(path).get("eos_token_id") if path.is_file() else None


def stop_ids(tokenizer: Any, config: Any, generation: object) -> list[int]:
    """Return a model's stop tokens, the tokenizer's EOS first. `generation` is its generation `eos_token_id`."""
    own = config.eos_token_id if generation is None else generation
    return token_ids(config.vocab_size, tokenizer.eos_token_id, own)


def stop_keys(stops: Sequence[int], tokens: Sequence[str]) -> dict[str, int]:
    """The keys under which llama.cpp stops at all of these. The first is the EOS."""
    others = sorted(stops[1:], key=lambda id: tokens[id] in STOP_TEXTS)
    keys = dict(zip(STOP_KEYS, [*stops[:1], *others], strict=False))
    if lost := [id for id in stops if not stops_at(id, keys, tokens)]:
        raise QbenchError(
            f"it has {len(stops)} stop tokens, and a GGUF file holds {len(STOP_KEYS)}, so llama.cpp would run past "
            f'"{tokens[lost[0]]}". Keep those that you need in eos_token_id in generation_config.json.'
        )
    return keys


def stops_at(id: int, keys: Mapping[str, int], tokens: Sequence[str]) -> bool:
    """Whether llama.cpp ends a generation at this token."""
    return id in keys.values() or tokens[id] in STOP_TEXTS


def names_pre_tokenizer(name: object) -> bool:
    """Whether a file's `tokenizer.ggml.pre` was chosen for its model, and is not llama.cpp's stand-in for none."""
    return name not in (None, "", "default")
