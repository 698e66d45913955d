"""Whether llama.cpp, going by a GGUF file's metadata, would tokenize, chat and stop as the file's model does."""

import json
import unicodedata
from collections.abc import Callable, Iterator
from functools import cached_property
from itertools import pairwise, zip_longest
from typing import Any, NamedTuple

from gguf import TokenType
from tokenizers import Regex, pre_tokenizers

from qbench_quantizers.checkpoint.special_tokens import added_tokens
from qbench_quantizers.common.errors import QbenchError, first_line
from qbench_quantizers.gguf.container.values import Metadata
from qbench_quantizers.gguf.tokenizer import rules
from qbench_quantizers.gguf.tokenizer.metadata import chat_template_keys, is_byte_level, tokenizer_keys
from qbench_quantizers.gguf.tokenizer.rules import PRE_TOKENIZERS, SPACE, STOP_KEYS, STOP_TEXTS, USUAL_NAMES

_PREFIX, _TEMPLATE = "tokenizer.ggml.", "tokenizer.chat_template"
# The type that llama.cpp requires of each key that is read here: of its items, and whether it is a list.
_TYPES = {
    **{_PREFIX + key: ("string", False) for key in ("model", "pre")},
    **{_PREFIX + key: ("string", True) for key in ("tokens", "merges")},
    **{_PREFIX + key: ("uint32", False) for key in ("bos_token_id", *STOP_KEYS)},
    **{_PREFIX + key: ("bool", False) for key in ("add_bos_token", "add_eos_token", "add_space_prefix")},
    _PREFIX + "token_type": ("int32", True),
    _PREFIX + "scores": ("float32", True),
    _TEMPLATE: ("string", False),
}
# Between them these tell apart every pair of the patterns that have a name.
PROBES = (
    "In 2024 it cost 1234567.",
    "It's (HelloWorld), I'LL see.",
    "a:\n\n    b  6\t/\r\n/c!\n/",
    "naïve 世界 x\N{SUPERSCRIPT TWO}",
)
METADATA_REMEDY = (
    "Convert the model again, or set the keys with `qbench gguf quantize --override-kv KEY=TYPE:VALUE IN OUT COPY`."
)
_QUESTION, _ANSWER, _NEXT = "What is two and two?", "It is four.", "And twice that?"
_SHOWN = 40  # characters of a value
_SAMPLED = 4000  # tokens of the vocabulary, whose texts are tokenized both ways

Tokenize = Callable[[list[str]], list[list[int]]]  # texts to ids, with no special token added or recognized


class Findings(NamedTuple):
    faults: list[str]  # each makes the file another model in use
    notices: list[str]


def check_metadata(
    metadata: Metadata,
    tokenizer: Any,
    config: Any,
    generation: object,
    llama: Tokenize,
    any_pre_tokenizer: bool = False,
) -> Findings:
    """Compares a file's metadata with its model's.

    `generation` is the generation config's `eos_token_id`. `llama` is llama.cpp with this file's tokenizer, which is
    asked only about a tokenizer whose rules are not known here. With `any_pre_tokenizer`, a file that names another
    pre-tokenizer gets a notice in place of a fault.
    """
    if _PREFIX + "tokens" not in metadata and metadata.get(_PREFIX + "model", "none") in ("none", "no_vocab"):
        return _without_tokenizer(tokenizer, config, generation)
    if malformed := list(_malformed(metadata, config.vocab_size)):
        return Findings(malformed, [])
    check = _Check(metadata, tokenizer, config)
    check.stop_tokens(generation)
    check.vocabulary()
    check.splitting(llama, any_pre_tokenizer)
    check.added_tokens()
    check.template()
    return check.found


def _without_tokenizer(tokenizer: Any, config: Any, generation: object) -> Findings:
    try:
        kind = tokenizer_keys(tokenizer, config, generation, [])[_PREFIX + "model"]
    except QbenchError:
        return Findings([], ["the file has no tokenizer, since it cannot hold this model's: it takes token ids only"])
    return Findings([f'it has no tokenizer ({_PREFIX}model is "none"), and the model\'s is {quoted(kind)}'], [])


def _malformed(metadata: Metadata, size: int) -> Iterator[str]:
    for key, (type, is_list) in _TYPES.items():
        if (value := metadata.raw.get(key)) and (value.item_type, value.type == "array") != (type, is_list):
            found = f"a list of {value.item_type}" if value.type == "array" else value.type
            yield f"its {key} is {found}, and llama.cpp reads {'a list of ' * is_list}{type}"
    yield from (f"it has no {_PREFIX}{key}" for key in ("model", "tokens") if _PREFIX + key not in metadata)
    for key in ("tokens", "token_type", "scores"):
        if (value := metadata.raw.get(_PREFIX + key)) and value.count != size:
            yield f"its vocabulary ({_PREFIX}{key}) has {value.count:,} entries, and the model's has {size:,}"


class _Check:
    def __init__(self, metadata: Metadata, tokenizer: Any, config: Any) -> None:
        self.found = Findings([], [])
        self._metadata, self._tokenizer, self._config = metadata, tokenizer, config
        self._tokens: list[str] = self._get("tokens")
        self._backend: Any = getattr(tokenizer, "backend_tokenizer", None)
        self._definition: Any = None if self._backend is None else json.loads(self._backend.to_str())
        self._added = added_tokens(tokenizer)
        # Where a key is missing, llama.cpp has a default for each kind of tokenizer.
        self._is_sentencepiece = self._get("model") == "llama"
        self._bos = self._get("bos_token_id", 1 if self._is_sentencepiece else 11)
        self._eos = self._get("eos_token_id", 2 if self._is_sentencepiece else 11)

    def stop_tokens(self, generation: object) -> None:
        stops = rules.stop_ids(self._tokenizer, self._config, generation)
        keys = {key: self._get(key) for key in STOP_KEYS if _PREFIX + key in self._metadata}
        keys = {"eos_token_id": self._eos} | keys if stops else keys
        # A converter may take its EOS from config.json or from the end of an encoding, and may name a turn's end.
        allowed = rules.token_ids(len(self._tokens), stops, self._config.eos_token_id, self._added.after)
        others = {key: id for key, id in keys.items() if id not in allowed}
        wrong = {key: id for key, id in others.items() if key == "eos_token_id" or not self._ends_a_turn(id)}
        theirs = " and ".join(map(self._model_token, stops)) or "no token"
        for key, id in wrong.items():
            self._fault(f"its stop token ({_PREFIX}{key}) is {self._file_token(id)}, and the model stops at {theirs}")
        for id in (id for id in stops if not wrong and not rules.stops_at(id, keys, self._tokens)):
            ours = " and ".join(map(self._file_token, dict.fromkeys(keys.values())))
            words = f"the model's stop token {self._model_token(id)} is not among the file's, {ours}"
            # An ordinary token there is mostly a default that a config has kept from another tokenizer.
            is_special = id in self._tokenizer.added_tokens_decoder
            (self.found.faults if is_special else self.found.notices).append(f"{words}, so llama.cpp runs past it")

    def vocabulary(self) -> None:
        own = {id: text for text, id in self._tokenizer.get_vocab().items() if id < len(self._tokens)}
        wrong = sorted(id for id, text in own.items() if self._tokens[id] != text and not self._is_respelled(id, text))
        if wrong:
            self._fault(
                f"its vocabulary differs from the model's in {len(wrong):,} of {len(own):,} tokens: {wrong[0]} is "
                f"{quoted(self._tokens[wrong[0]])}, and the model's is {quoted(own[wrong[0]])}"
            )
        types, chat = self._get("token_type", [TokenType.NORMAL] * len(self._tokens)), self._model_chat
        for id, token in self._tokenizer.added_tokens_decoder.items():
            is_plain = id in own and types[id] == TokenType.NORMAL and token.content not in STOP_TEXTS
            if is_plain and token.special and token.content in chat:
                self._fault(
                    f"its vocabulary has {self._file_token(id)} as ordinary text, and the model's as a special token, "
                    "so llama.cpp would split a chat's markers"
                )
                break

    def splitting(self, llama: Tokenize, any_pre_tokenizer: bool) -> None:
        kind, byte_level = self._get("model"), self._definition is not None and is_byte_level(self._definition)
        if byte_level and kind == "gpt2":
            self._merges([" ".join(pair) for pair in self._definition["model"].get("merges", ())])
            faults, earlier = self.found.faults, len(self.found.faults)
            self._pre_tokenizer(llama)
            if faults[earlier:] and any_pre_tokenizer and rules.names_pre_tokenizer(self._get("pre")):
                self.found.notices.append(f"{rules.OTHER_PRE_TOKENIZER}: {faults.pop()}.")
        elif byte_level:
            self._fault(f'its {_PREFIX}model is {quoted(kind)}, and the model\'s is byte-level BPE, "gpt2"')
        elif self._is_sentencepiece:
            ours, theirs = self._get("add_space_prefix", True), self._tokenizer.tokenize("a")[0].startswith(SPACE)
            if ours != theirs:
                self._fault(f"its {_PREFIX}add_space_prefix is {ours}, and the model's is {theirs}".lower())
            self._token_ids(self._by_scores, f"its {_PREFIX}scores")
        elif self._definition and kind == "gpt2" and self._get("pre", "default") in (*USUAL_NAMES, "default"):
            self._fault(f'its {_PREFIX}model is "gpt2", which is byte-level BPE, and the model\'s is SentencePiece')
        else:
            self._token_ids(llama, f"its tokenizer ({_PREFIX}model is {quoted(kind)})")

    def added_tokens(self) -> None:
        """Compare the tokens that go before and after a text."""
        by_default = self._is_sentencepiece or USUAL_NAMES.get(self._get("pre")) in ("llama-bpe", "tekken")
        ours, theirs = [self._bos] * self._get("add_bos_token", by_default), self._added.before
        if ours != theirs:
            # A file can name only one. llama.cpp's converter may also leave a spare one, which does little harm.
            found = self.found.faults if theirs and ours != theirs[:1] else self.found.notices
            found.append(
                f"the file puts {' '.join(map(self._file_token, ours)) or 'nothing'} before a text, and the model's "
                f"tokenizer puts {' '.join(map(self._model_token, theirs)) or 'nothing'}"
            )
        if self._get("add_eos_token") and not self._added.after:
            self._fault(f"its {_PREFIX}add_eos_token is true, and the model's is false: every prompt would end in EOS")

    def template(self) -> None:
        theirs = chat_template_keys(self._tokenizer)
        if _TEMPLATE not in self._metadata:
            if _TEMPLATE in theirs:
                self._fault(f"it has no chat template, and the model's begins {quoted(theirs[_TEMPLATE])}")
            return
        ours = self._metadata[_TEMPLATE]
        special = {"bos_token": self._text(self._bos), "eos_token": self._text(self._eos)}
        chat, why = _render(self._tokenizer, ours, special)
        if why is not None:
            self._fault(f"its chat template cannot render a chat: {why}")
        elif _TEMPLATE not in theirs:
            self.found.notices.append(f"the file has a chat template, which gives {quoted(chat)}; the model has none")
        elif ours != theirs[_TEMPLATE]:
            same = chat == self._model_chat
            own, other = parting(ours, theirs[_TEMPLATE]) if same else parting(chat, self._model_chat)
            how = f"it has {own} where the model's has {other}{'; a plain chat is the same' * same}"
            self.found.notices.append(f"the file's chat template differs from the model's: {how}")
        named = (key for key in theirs if key.startswith(f"{_TEMPLATE}."))
        if differing := [key for key in named if self._metadata.get(key) != theirs[key]]:
            self.found.notices.append(f"the file's {', '.join(differing)} is missing, or differs from the model's")

    def _pre_tokenizer(self, llama: Tokenize) -> None:
        """Compare the pre-tokenizers by how they split text, since one pattern has many names and spellings."""
        stated = self._get("pre") or "default"
        words = [_words(self._backend.pre_tokenizer, probe) for probe in PROBES]
        splits = {name: [_words(_by_patterns(name), probe) for probe in PROBES] for name in PRE_TOKENIZERS}
        names = [name for name in splits if splits[name] == words]
        if (usual := USUAL_NAMES.get(stated)) in names:
            return
        ours = quoted(stated) if _PREFIX + "pre" in self._metadata else "not set"
        if not names and stated != "default":
            # llama.cpp's converter gives such a tokenizer its model's name, though the patterns may only be close.
            self._token_ids(llama, f"its pre-tokenizer ({_PREFIX}pre is {ours})")
            return
        example = ""
        if usual is not None:
            cut = next(pair for pair in zip(splits[usual], words, strict=True) if pair[0] != pair[1])
            own, other = (quoted("|".join(one)) for one in cut)
            example = f": the file cuts words as {own}, and the model as {other}"
        theirs = quoted(names[0]) if names else "another"
        self._fault(f"its pre-tokenizer ({_PREFIX}pre) is {ours}, and the model's is {theirs}{example}")

    def _token_ids(self, tokenize: Tokenize, subject: str) -> None:
        """Compares the ids of some texts. After another fault they tell nothing new, and llama.cpp might crash."""
        if self.found.faults:
            return
        texts = self._sample_texts()
        try:
            found = tokenize(texts)
        except QbenchError as error:
            self._fault(f"{subject} is a rare one that only llama.cpp can check, and {str(error).rstrip('.')}")
            return
        expected = self._tokenizer(texts, add_special_tokens=False)["input_ids"]
        for ours, theirs in zip(found, expected, strict=True):
            if ours != theirs:
                own, other = parting("|".join(map(self._text, ours)), "|".join(map(self._text, theirs)))
                self._fault(f"with {subject} the file cuts text as {own}, and the model as {other}")
                return

    def _sample_texts(self) -> list[str]:
        """The probes, and words from all over the vocabulary.

        They avoid what no file can get right: special tokens, accents that are not composed, and a leading space.
        SentencePiece gives all runs of spaces one score, so for it they avoid those too.
        """
        added, size = self._tokenizer.added_tokens_decoder, min(len(self._tokens), len(self._tokenizer))
        ids = [[id] for id in range(0, size, 1 + size // _SAMPLED) if id not in added]
        spelt = self._tokenizer.batch_decode(ids, clean_up_tokenization_spaces=False)
        words = [word for word in map(str.strip, spelt) if word.isalnum() and unicodedata.is_normalized("NFKC", word)]
        texts = [*PROBES, *(f"{one}{other} {one}" for one, other in pairwise(words))]
        if self._is_sentencepiece:
            texts = [" ".join(unicodedata.normalize("NFKC", text).split()) for text in texts]
        markers = [token.content for token in added.values()]
        return [text for text in texts if not any(marker in text for marker in markers)]

    def _by_scores(self, texts: list[str]) -> list[list[int]]:
        ids, scores = {text: id for id, text in enumerate(self._tokens)}, self._get("scores", [0.0] * len(self._tokens))
        prefix = " " * self._get("add_space_prefix", True)
        return [rules.sentencepiece_ids(prefix + text, ids, scores) for text in texts]

    def _merges(self, theirs: list[str]) -> None:
        # The tokenizers library keeps the last of a merge that is listed twice.
        ours = list(dict.fromkeys(reversed(self._get("merges", []))))[::-1]
        for number, (own, other) in enumerate(zip_longest(ours, theirs, fillvalue=""), start=1):
            if own != other:
                self._fault(
                    f"its vocabulary has {len(ours):,} merges and the model's {len(theirs):,}: number {number:,} is "
                    f"{quoted(own)}, and the model's is {quoted(other)}"
                )
                return

    def _is_respelled(self, id: int, text: str) -> bool:
        """Whether an added token differs only as llama.cpp's converter writes it: decoded, with plain spaces."""
        if id not in self._tokenizer.added_tokens_decoder:
            return False
        spellings = (text, self._tokenizer.decode([id]))
        return self._tokens[id].replace(SPACE, " ").strip() in {one.replace(SPACE, " ").strip() for one in spellings}

    def _ends_a_turn(self, id: int) -> bool:
        text = self._text(id)
        follows = self._model_chat.partition(_ANSWER)[2].lstrip()
        return text.replace(SPACE, "_") in STOP_TEXTS or (bool(text.strip()) and follows.startswith(text))

    @cached_property
    def _model_chat(self) -> str:
        template = chat_template_keys(self._tokenizer).get(_TEMPLATE)
        return _render(self._tokenizer, template, {})[0] if template else ""

    def _get(self, key: str, default: object = None) -> Any:
        return self._metadata.get(_PREFIX + key, default)

    def _text(self, id: int) -> str:
        return self._tokens[id] if id < len(self._tokens) else ""

    def _file_token(self, id: int) -> str:
        return f"{id} {quoted(self._text(id))}"

    def _model_token(self, id: int) -> str:
        return f"{id} {quoted(self._tokenizer.convert_ids_to_tokens(id) or '')}"

    def _fault(self, words: str) -> None:
        self.found.faults.append(words)


def _render(tokenizer: Any, template: str, special: dict[str, str]) -> tuple[str, str | None]:
    """A short chat in the template, or else why there is none. transformers runs it in Jinja's sandbox."""
    turns = [("user", _QUESTION), ("assistant", _ANSWER), ("user", _NEXT)]
    causes = []
    # Some templates insist on a system message, and others refuse one.
    for chat in (turns, [("system", "Be brief."), *turns]):
        messages = [{"role": role, "content": content} for role, content in chat]
        try:
            text = tokenizer.apply_chat_template(
                messages, chat_template=template, tokenize=False, add_generation_prompt=True, **special
            )
        except Exception as error:  # a template can fail in any way
            causes.append(first_line(error))
            continue
        if _NEXT in text:
            return text, None
        causes.append(f"it gives {quoted(text)}, without the user's message")
    return "", causes[0]


def _by_patterns(name: str) -> Any:
    return pre_tokenizers.Sequence([pre_tokenizers.Split(Regex(one), "isolated") for one in PRE_TOKENIZERS[name][0]])


def _words(pre_tokenizer: Any, text: str) -> list[str]:
    return [text[start:stop] for _, (start, stop) in pre_tokenizer.pre_tokenize_str(text)]


def parting(ours: str, theirs: str) -> tuple[str, str]:
    """The two texts, quoted from a little before their first difference."""
    same = next((at for at, (one, other) in enumerate(zip_longest(ours, theirs)) if one != other), 0)
    start = max(0, same - _SHOWN // 4)
    return quoted(ours[start:]), quoted(theirs[start:])


def quoted(text: str) -> str:
    """Quote the start of a text. Bytes that are not UTF-8, which no report could hold, are replaced."""
    shown = text[:_SHOWN].encode(errors="replace").decode()
    return json.dumps(shown + "..." * (len(text) > _SHOWN), ensure_ascii=False)
