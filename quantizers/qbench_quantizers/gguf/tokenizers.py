"""A Hugging Face tokenizer as GGUF metadata. What llama.cpp would split differently is refused, or else noticed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NoReturn

from gguf import TokenType

from qbench_quantizers.errors import QbenchError

NO_TOKENIZER = {"tokenizer.ggml.model": "none"}

_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
_BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
_PROBE = "It's  12345,\n\n    6 x\N{SUPERSCRIPT TWO}!\nHelloWorld"

# The patterns by which published tokenizers cut text into words.
_DIGIT = r"\p{N}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|"
_REST = r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_TEKKEN = (
    rf"[^\r\n\p{{L}}\p{{N}}]?{_UPPER}*{_LOWER}+|[^\r\n\p{{L}}\p{{N}}]?{_UPPER}+{_LOWER}*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# (the patterns in turn, whether a word that is in the vocabulary skips the merges): llama.cpp's name
_PRE_TOKENIZERS = {
    ((_GPT2,), False): "gpt-2",
    ((_DIGIT, _GPT2), False): "smollm",
    ((_WORDS + _DIGIT + _REST,), False): "qwen2",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), True): "llama-bpe",
    ((_WORDS + r"\p{N}{1,3}" + _REST,), False): "smaug-bpe",
    ((_TEKKEN,), True): "tekken",
}


def load_tokenizer(folder: Path) -> tuple[Any, list[str]]:
    """The tokenizer as its tokenizer.json defines it, and a notice if that is not what transformers loads.

    transformers rebuilds a tokenizer from its class, and so drops steps that the model was trained with, such as
    SmolLM's splitting of digits.
    """
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        own = Tokenizer.from_file(str(folder / "tokenizer.json")) if (folder / "tokenizer.json").exists() else None
    except Exception as error:  # the tokenizers library raises a bare Exception
        cause = (str(error).strip() or type(error).__name__).splitlines()[0].rstrip(". ")
        raise QbenchError(f"its tokenizer cannot be loaded: {cause}. Save a tokenizer.json beside the model.") from None
    # With no files to read, transformers makes up a tokenizer that holds only special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise QbenchError("it has no tokenizer. Save a tokenizer.json beside the model.")
    if own is None or not hasattr(tokenizer, "backend_tokenizer"):
        return tokenizer, []
    backend, probes = tokenizer.backend_tokenizer, [_PROBE, " " + _PROBE]
    before = tokenizer(probes)["input_ids"]
    backend.normalizer, backend.pre_tokenizer, backend.model = own.normalizer, own.pre_tokenizer, own.model
    notice = f"tokenizer.json is followed, and transformers' {type(tokenizer).__name__} splits some text differently"
    return tokenizer, [] if tokenizer(probes)["input_ids"] == before else [notice]


def describe_tokenizer(folder: Path, config: Any) -> tuple[dict[str, Any], list[str]]:
    """The metadata, and notices of the text on which llama.cpp's ids will differ."""
    try:
        tokenizer, notices = load_tokenizer(folder)
        if not hasattr(tokenizer, "backend_tokenizer"):
            _refuse(f"{type(tokenizer).__name__} has no definition to read")
        definition = json.loads(tokenizer.backend_tokenizer.to_str())
        model = definition["model"]
        if model["type"] != "BPE":
            _refuse(f"it is a {model['type']} model, not BPE")
        if option := next(filter(model.get, ("dropout", "continuing_subword_prefix", "end_of_word_suffix")), None):
            _refuse(f"it sets {option}")
        tokens, types = _vocabulary(definition, config.vocab_size, notices)
        if any(step["type"] == "ByteLevel" for step in _steps(definition["pre_tokenizer"])):
            keys = _byte_level(definition, notices)
        else:
            keys = _sentencepiece(definition, tokenizer.backend_tokenizer.model, tokens, types, notices)
        keys |= {"tokens": tokens, "token_type": [int(type) for type in types], **_special_ids(tokenizer, config)}
    except QbenchError as error:
        raise QbenchError(f"{error} With --no-tokenizer, the file takes only token ids.") from None
    return {f"tokenizer.ggml.{key}": value for key, value in keys.items()} | _chat_templates(tokenizer), notices


def _refuse(cause: str) -> NoReturn:
    raise QbenchError(f"llama.cpp has no tokenizer that is known to split text as this model's does: {cause}.")


def _steps(stage: dict[str, Any] | None) -> Iterator[dict[str, Any]]:
    if stage and stage["type"] == "Sequence":
        for step in stage.get("normalizers") or stage.get("pretokenizers") or ():
            yield from _steps(step)
    elif stage:
        yield stage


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
    flags = ("lstrip", "rstrip", "single_word", *["normalized"] * prepends)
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
    patterns = (*map(_pattern, cuts), *([_GPT2] if last["use_regex"] else []))
    whole_words = bool(definition["model"].get("ignore_merges"))
    if (name := _PRE_TOKENIZERS.get((patterns, whole_words))) is None:
        _refuse(f"it cuts words by {' and then '.join(patterns) or 'nothing'}, with ignore_merges = {whole_words}")
    if name == "tekken":
        notices.append("llama.cpp's tekken may cut words elsewhere at combining marks and at capitals beyond ASCII")
    return {"model": "gpt2", "pre": name, "merges": [" ".join(pair) for pair in definition["model"]["merges"]]}


def _pattern(step: dict[str, Any]) -> str:
    if step["type"] == "Digits":
        return _DIGIT if step["individual_digits"] else _DIGIT + "+"
    if step["type"] == "Split" and (pattern := step["pattern"].get("Regex")):
        # Keeping only the matches drops nothing where a pattern matches every character, as those of whole words do.
        how = step["behavior"], step["invert"]
        if how == ("Isolated", False) or (how == ("Removed", True) and pattern != _DIGIT):
            return str(pattern)
    _refuse(f"it has a {step['type']} pre-tokenizer of an unknown kind")


def _sentencepiece(
    definition: dict[str, Any], bpe: Any, tokens: list[str], types: list[TokenType], notices: list[str]
) -> dict[str, Any]:
    """llama.cpp joins any two neighbours that spell a token, best score first. Marks the byte tokens in `types`."""
    model = definition["model"]
    if not (model["byte_fallback"] and model["vocab"].keys() >= _BYTE_TOKENS):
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
    never = -1.0 - len(model["merges"])
    return {
        "model": "llama",
        "pre": "default",
        "scores": [scores.get(text, never) for text in tokens],
        "add_space_prefix": prefix,
    }


def _adds_space(definition: dict[str, Any], tokens: list[str], notices: list[str]) -> bool:
    steps = [*_steps(definition["normalizer"]), *_steps(definition["pre_tokenizer"])]
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": _SPACE}
    if steps in ([replace], [{"type": "Prepend", "prepend": _SPACE}, replace]):
        return len(steps) == 2
    if [(step["type"], step.get("replacement")) for step in steps] != [("Metaspace", _SPACE)]:
        _refuse(f"it prepares text with {', '.join(step['type'] for step in steps) or 'nothing'}")
    if steps[0]["split"] and (across := next((text for text in tokens if _SPACE in text[1:]), None)):
        _refuse(f'it cuts text at each space, yet has the token "{across}"')
    if (scheme := steps[0]["prepend_scheme"]) != "never":
        also = ", and after each special token" if scheme == "first" else ""
        notices.append(f"unlike the tokenizer, llama.cpp puts a space before text that begins with one{also}")
    return bool(scheme != "never")


def _special_ids(tokenizer: Any, config: Any) -> dict[str, Any]:
    """What is added to a text is read from an encoding, since add_bos_token often says otherwise."""
    encoded = tokenizer("a", return_special_tokens_mask=True)
    marks, ids = encoded["special_tokens_mask"], encoded["input_ids"]
    if 0 not in marks or sum(marks[1:-1]):
        _refuse("it puts more than one token before or after each text")

    def usable(*candidates: object) -> int | None:
        flat = (id for one in candidates for id in (one if isinstance(one, list) else [one]))
        return next((id for id in flat if isinstance(id, int) and 0 <= id < config.vocab_size), None)

    added = {"bos": ids[:1] * marks[0], "eos": ids[-1:] * marks[-1]}
    if any(id >= config.vocab_size for some in added.values() for id in some):
        raise QbenchError("its tokenizer adds a token that the model has no row for: they do not match.")
    eos = usable(added["eos"], tokenizer.eos_token_id, config.eos_token_id)
    found = {
        # Left unnamed, BOS would be token 11 to llama.cpp.
        "bos_token_id": usable(added["bos"], tokenizer.bos_token_id, config.bos_token_id, eos),
        "eos_token_id": eos,
        "unknown_token_id": usable(tokenizer.unk_token_id),
        "padding_token_id": usable(tokenizer.pad_token_id),
        "add_bos_token": bool(added["bos"]),
        "add_eos_token": bool(added["eos"]),
    }
    return {key: value for key, value in found.items() if value is not None}


def _chat_templates(tokenizer: Any) -> dict[str, Any]:
    templates = tokenizer.chat_template or {}
    named = {"default": templates} if isinstance(templates, str) else templates
    keys = {f"tokenizer.chat_template.{name}".removesuffix(".default"): text for name, text in named.items()}
    others = [name for name in named if name != "default"]
    return keys | ({"tokenizer.chat_templates": others} if others else {})
