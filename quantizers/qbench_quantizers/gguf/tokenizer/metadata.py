"""A Hugging Face tokenizer as GGUF metadata. What llama.cpp would split differently is refused, or else noticed."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from gguf import TokenType

from qbench_quantizers.checkpoint.special_tokens import added_tokens
from qbench_quantizers.checkpoint.tokenizer import read_tokenizer
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.tokenizer import rules
from qbench_quantizers.gguf.tokenizer.rules import DIGIT, GPT2, PRE_TOKENIZERS, SPACE

NO_TOKENIZER = {"tokenizer.ggml.model": "none"}

_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
# llama.cpp takes a model with Phi-3 or Modern-BERT in its name to have that one's special tokens, or fails to load it.
_NAMES_WITH_MEANING = re.compile(r"(?<=phi)-?(?=3)|(?<=modern)-(?=bert)", re.IGNORECASE)
_PHI3 = re.compile(r"phi-?3", re.IGNORECASE)
_PHI3_UNSTRIPPED = frozenset({"<unk>", "<s>", "<|endoftext|>"})  # all other added tokens swallow the spaces after them


def load_tokenizer(folder: Path) -> tuple[Any, list[str]]:
    """Return the tokenizer and its notices. A model's own code never runs for a GGUF file."""
    return read_tokenizer(folder, False, "Save a tokenizer.json beside the model")


def plain_name(name: str) -> str:
    """A model's name, spelt so that it does not change how llama.cpp tokenizes."""
    return _NAMES_WITH_MEANING.sub(" ", name)


def describe_tokenizer(
    folder: Path, config: Any, name: str, generation: Any = None
) -> tuple[dict[str, Any], list[str]]:
    """The metadata, and notices of the text on which llama.cpp's ids will differ.

    `generation` is the model's GenerationConfig, which takes the place of the folder's. Only by the model's `name`
    does llama.cpp know Phi-3's tokenizer, so for that one the metadata holds a name.
    """
    try:
        tokenizer, notices = load_tokenizer(folder)
        stops = generation.eos_token_id if generation else rules.generation_stops(folder)
        keys = tokenizer_keys(tokenizer, config, stops, notices)
        if _strips_as_phi3(json.loads(tokenizer.backend_tokenizer.to_str())["added_tokens"]):
            keys["general.name"] = name if _PHI3.search(name) else f"{name} (Phi-3)"
        return keys, notices
    except QbenchError as error:
        raise QbenchError(f"{error} With --no-tokenizer, the file takes only token ids.") from None


def tokenizer_keys(tokenizer: Any, config: Any, generation: object, notices: list[str]) -> dict[str, Any]:
    """The metadata of a loaded tokenizer. `generation` is the generation config's `eos_token_id`."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        _refuse(f"{type(tokenizer).__name__} has no definition to read")
    definition = json.loads(tokenizer.backend_tokenizer.to_str())
    model = definition["model"]
    if model["type"] != "BPE":
        _refuse(f"it is a {model['type']} model, not BPE")
    if option := next(filter(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")), None):
        _refuse(f"it sets {option}")
    tokens, types = _vocabulary(definition, config.vocab_size, notices)
    if is_byte_level(definition):
        keys = _byte_level(definition, notices)
    else:
        keys = _sentencepiece(definition, tokenizer.backend_tokenizer.model, tokens, types, notices)
    keys |= {"tokens": tokens, "token_type": [int(type) for type in types]}
    keys |= _special_ids(tokenizer, config, rules.stop_ids(tokenizer, config, generation), tokens)
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | chat_template_keys(tokenizer)


def is_byte_level(definition: dict[str, Any]) -> bool:
    return any(step["type"] == "ByteLevel" for step in _steps(definition["pre_tokenizer"]))


def _refuse(cause: str) -> NoReturn:
    raise QbenchError(f"llama.cpp has no tokenizer that is known to split text as this model's does: {cause}.")


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        for step in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _steps(step)
    elif stage:
        yield stage


def _strips_as_phi3(added: list[dict[str, Any]]) -> bool:
    strips = {token["content"]: token["rstrip"] for token in added}
    has_its_tokens = strips.keys() >= {"</s>", *_PHI3_UNSTRIPPED}
    return has_its_tokens and all(own != (text in _PHI3_UNSTRIPPED) for text, own in strips.items())


def _vocabulary(definition: dict[str, Any], size: int, notices: list[str]) -> tuple[list[str], list[TokenType]]:
    """A text and a type for each row of the embedding, which often has more rows than there are tokens."""
    model, added = definition["model"], definition["added_tokens"]
    if (last := max(model["vocab"].values(), default=0)) >= size:
        raise QbenchError(f"its tokenizer has the id {last}, but the model has {size} tokens: they do not match.")
    found = {id: (text, TokenType.NORMAL) for text, id in model["vocab"].items()}
    for token in added:
        found[token["id"]] = token["content"], TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
    if beyond := [token["content"] for token in added if token["id"] >= size]:
        notices.append(f'{len(beyond)} added tokens have no row in the model and are left out, such as "{beyond[0]}"')
    # A normalizer that puts a space before the text puts one before such a token's pattern too.
    prepends = any(step["type"] == "Prepend" for step in _steps(definition["normalizer"]))
    flags = ("lstrip", "single_word", *["rstrip"] * (not _strips_as_phi3(added)), *["normalized"] * prepends)
    if odd := [token["content"] for token in added if any(map(token.get, flags))]:
        notices.append(f'llama.cpp matches "{odd[0]}" wherever it stands, and keeps the spaces around it')
    rows = [found.get(id, (f"[PAD{id}]", TokenType.UNUSED)) for id in range(size)]
    if len({text for text, _ in rows}) < size:
        _refuse("two of its tokens have the same text")
    return [text for text, _ in rows], [type for _, type in rows]


def _byte_level(definition: dict[str, Any], notices: list[str]) -> dict[str, Any]:
    for step in _steps(definition["normalizer"]):
        if step["type"] != "NFC":
            _refuse(f"it normalizes text with {step['type']}")
        notices.append("llama.cpp does not compose accents as the tokenizer does, so give it text in Unicode's NFC")
    *cuts, last = _steps(definition["pre_tokenizer"])
    if last["type"] != "ByteLevel":
        _refuse(f"its last pre-tokenizer is {last['type']}")
    if last["add_prefix_space"]:
        _refuse("it puts a space before byte-level text")
    patterns = (*map(_pattern, cuts), *([GPT2] if last["use_regex"] else []))
    whole_words = bool(definition["model"].get("ignore_merges"))
    if (name := next((name for name, own in PRE_TOKENIZERS.items() if own == (patterns, whole_words)), None)) is None:
        _refuse(f"it cuts words by {' and then '.join(patterns) or 'nothing'}, with ignore_merges = {whole_words}")
    if name in ("tekken", "gpt-4o"):
        notices.append(f"llama.cpp's {name} may cut words elsewhere at combining marks and at capitals beyond ASCII")
    return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in definition["model"]["merges"]]}


def _pattern(step: dict[str, Any]) -> str:
    if step["type"] == "Digits":
        return DIGIT if step["individual_digits"] else DIGIT + "+"
    if step["type"] == "Split" and (pattern := step["pattern"].get("Regex")):
        # Keeping only the matches drops nothing where a pattern matches every character, as those of whole words do.
        how = step["behavior"], step["invert"]
        if how == ("Isolated", False) or (how == ("Removed", True) and pattern != DIGIT):
            return str(pattern)
    _refuse(f"it has a {step['type']} pre-tokenizer of an unknown kind")


def _sentencepiece(
    definition: dict[str, Any], bpe: Any, tokens: list[str], types: list[TokenType], notices: list[str]
) -> dict[str, Any]:
    """Return the keys of a SentencePiece vocabulary, with scores that follow its merges. Mark its byte tokens."""
    model = definition["model"]
    # Gemma 2 has the tab itself in place of its byte.
    lacking = (chr(int(token[3:5], 16)) for token in _BYTE_TOKENS - model["vocab"].keys())
    if not (model["byte_fallback"] and all(text.isascii() and text in model["vocab"] for text in lacking)):
        _refuse("it is not byte-level, and does not fall back to bytes")
    if model.get("ignore_merges"):
        _refuse("it sets ignore_merges")
    for id, text in enumerate(tokens):
        if text in _BYTE_TOKENS or text == model["unk_token"]:
            types[id] = TokenType.BYTE if text in _BYTE_TOKENS else TokenType.UNKNOWN
    ordinary = [text for text, type in zip(tokens, types, strict=True) if type == TokenType.NORMAL]
    prefix = _adds_space(definition, ordinary, notices)
    for text in ordinary:
        if len(pieces := bpe.tokenize(text)) == 2 and pieces[0].value + pieces[1].value == text:
            _refuse(f'no merge makes its token "{text}"')
    scores: dict[str, float] = {}
    for rank, pair in enumerate(model["merges"]):
        scores.setdefault("".join(pair), -1.0 - rank)
    for id, text in enumerate(tokens):
        # Gemma's runs of spaces are added tokens, which llama.cpp would print as they are spelt. Merges make them too.
        if types[id] == TokenType.USER_DEFINED and SPACE in text and text in scores:
            types[id] = TokenType.NORMAL
    never = -1.0 - len(model["merges"])
    in_order = [scores.get(text, never) for text in tokens]
    return {"model": "llama", "pre": "default", "scores": in_order, "add_space_prefix": prefix}


def _adds_space(definition: dict[str, Any], tokens: list[str], notices: list[str]) -> bool:
    steps = [*_steps(definition["normalizer"]), *_steps(definition["pre_tokenizer"])]
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE}
    if steps[:-1] == [replace] and (steps[-1]["type"], steps[-1].get("pattern")) == ("Split", replace["pattern"]):
        steps = [replace] if not steps[-1]["invert"] else steps  # Gemma's cuts at spaces, of which none is left
    if steps in ([replace], [{"type": "Prepend", "prepend": SPACE}, replace]):
        return len(steps) == 2
    if [(step["type"], step.get("replacement")) for step in steps] != [("Metaspace", SPACE)]:
        _refuse(f"it prepares text with {', '.join(step['type'] for step in steps) or 'nothing'}")
    if steps[0]["split"] and (across := next((text for text in tokens if SPACE in text[1:]), None)):
        _refuse(f'it cuts text at each space, yet has the token "{across}"')
    if (scheme := steps[0]["prepend_scheme"]) != "never":
        also = ", and after each special token" if scheme == "first" else ""
        notices.append(f"unlike the tokenizer, llama.cpp puts a space before text that begins with one{also}")
    return bool(scheme != "never")


def _special_ids(tokenizer: Any, config: Any, stops: list[int], tokens: list[str]) -> dict[str, Any]:
    before, after = added_tokens(tokenizer)
    if len(before) > 1 or len(after) > 1:
        _refuse("it puts more than one token before or after each text")
    if any(id >= config.vocab_size for id in (*before, *after)):
        raise QbenchError("its tokenizer adds a token that the model has no row for: they do not match.")

    def usable(*candidates: object) -> int | None:
        return next(iter(rules.token_ids(config.vocab_size, *candidates)), None)

    stops = rules.token_ids(config.vocab_size, after, stops)
    found = {
        # Left unnamed, BOS would be token 11 to llama.cpp.
        "bos_token_id": usable(before, tokenizer.bos_token_id, config.bos_token_id, stops),
        **rules.stop_keys(stops, tokens),
        "unknown_token_id": usable(tokenizer.unk_token_id),
        "padding_token_id": usable(tokenizer.pad_token_id),
        "add_bos_token": bool(before),
        "add_eos_token": bool(after),
    }
    return {key: value for key, value in found.items() if value is not None}


def chat_template_keys(tokenizer: Any) -> dict[str, Any]:
    templates = tokenizer.chat_template or {}
    named = {"default": templates} if isinstance(templates, str) else templates
    keys = {f"tokenizer.chat_template.{name}".removesuffix(".default"): text for name, text in named.items()}
    others = [name for name in named if name != "default"]
    return keys | ({"tokenizer.chat_templates": others} if others else {})
