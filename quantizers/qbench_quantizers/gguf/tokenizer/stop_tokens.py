"""The tokens at which a model stops generating, in transformers and in llama.cpp."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from qbench_quantizers.checkpoint.files import GENERATION_CONFIG, read_table
from qbench_quantizers.common.errors import QbenchError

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
