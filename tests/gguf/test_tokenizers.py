import json
import random
import sys
import unicodedata

import gguf
import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from tokenizers.pre_tokenizers import ByteLevel, Digits, Metaspace, Split
from transformers import AutoTokenizer, GemmaTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX as QWEN
from transformers.tokenization_utils_base import generate_merges

from llama_cpp_runner import llama_token_ids
from qbench.backends.torch.gguf_metadata import compare_with_checkpoint
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.writer import write_file
from qbench_quantizers.gguf.conversion.convert import convert
from qbench_quantizers.gguf.tokenizer.rules import sentencepiece_ids
from runtime_suites import require_llama_cpp_python
from tiny_models import tiny_llama

LLAMA3 = TikTokenConverter().pattern
TEKKEN = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*|"
    r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
GPT4O = (
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]*[\p{Ll}\p{Lm}\p{Lo}\p{M}]+(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]+[\p{Ll}\p{Lm}\p{Lo}\p{M}]*(?i:'s|'t|'re|'ve|'m|'ll|'d)?|"
    r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
PIECES = [
    *("the", "Hello", "WORLD", "camelCase", "it's", "WE'LL", "1", "2024", "3.14159", "x²", "naïve", "привет", "日本語"),
    *(
        "🙂",
        "👩‍💻",
        " ",
        " ",
        "  ",
        "    ",
        "\t",
        "\n",
        "\n\n",
        "\r\n",
        "\xa0",
        "...",
        "!?",
        "(",
        "a/b",
        "://",
        "_",
        "\\",
    ),
]
SPECIAL = ["<unk>", "<s>", "</s>"]


def awkward_texts(seed, count, extra=()):
    draw = random.Random(seed)
    return ["".join(draw.choices([*PIECES, *extra], k=draw.randint(1, 12))) for _ in range(count)]


TEXTS = ["", "\x01\x7f", "ᚠ never seen", *awkward_texts(1, 300, ["<s>", "</s>", "<think>", "two words"])]


def byte_level(*cuts, **options):
    """Trained with no cuts, so that its merges span any that llama.cpp misses."""
    tokenizer = Tokenizer(models.BPE(**options))
    tokenizer.pre_tokenizer = ByteLevel(add_prefix_space=False, use_regex=False)
    settings = {"special_tokens": SPECIAL, "initial_alphabet": ByteLevel.alphabet(), "show_progress": False}
    tokenizer.train_from_iterator(awkward_texts(0, 500), trainers.BpeTrainer(vocab_size=700, **settings))
    last = ByteLevel(add_prefix_space=False, use_regex=not any(isinstance(cut, Split) for cut in cuts))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, last])
    return tokenizer


def sentencepiece(normalizer=None, pre_tokenizer=None, *, every_merge=True, extra=()):
    """With `every_merge`, the merges are those that transformers derives from a SentencePiece model."""
    trained = Tokenizer(models.BPE())
    trained.normalizer = normalizers.Replace(" ", "▁")
    trained.train_from_iterator(awkward_texts(0, 500), trainers.BpeTrainer(vocab_size=400, show_progress=False))
    model = json.loads(trained.to_str())["model"]
    tokens = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), *model["vocab"], *extra]
    vocabulary = {text: id for id, text in enumerate(tokens)}
    merges = list(map(tuple, model["merges"]))
    if every_merge:
        merges = generate_merges(vocabulary, {text: -id for text, id in vocabulary.items()})
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizer, pre_tokenizer
    return tokenizer


def gemma():
    """As Gemma 2's: transformers' own steps, no byte for the tab, and runs of spaces and newlines as added tokens."""
    model = json.loads(sentencepiece().to_str())["model"]
    vocabulary = {"<unused>" if text == "<0x09>" else text: id for text, id in model["vocab"].items()}
    merges, steps = list(map(tuple, model["merges"])), GemmaTokenizer().backend_tokenizer
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    tokenizer.normalizer, tokenizer.pre_tokenizer = steps.normalizer, steps.pre_tokenizer
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("▁▁", "\n", "\n\n")])
    return tokenizer


def words(pattern):
    return Split(Regex(pattern), "isolated")


def with_normalizer(tokenizer, normalizer):
    tokenizer.normalizer = normalizer
    return tokenizer


def legacy():
    return normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])


def written(folder, tokenizer, template="$A", rows=800, **options):
    """The file, its notices, and transformers' tokenizer."""
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "two words")])
    tokenizer.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    named = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, **named, **options).save_pretrained(folder)
    tiny_llama(vocab_size=rows, num_hidden_layers=1).save_pretrained(folder)
    return folder / "a.gguf", convert(folder, folder / "a.gguf").notices, AutoTokenizer.from_pretrained(folder)


def field(file, key):
    return gguf.GGUFReader(file).fields[f"tokenizer.{key}"].contents()


@pytest.mark.parametrize(
    ("make", "template", "name"),
    [
        (byte_level, "$A", "gpt-2"),
        (lambda: byte_level(Digits(individual_digits=True)), "$A </s>", "smollm"),
        (lambda: byte_level(words(QWEN)), "$A", "qwen2"),
        (lambda: byte_level(words(LLAMA3), ignore_merges=True), "<s> $A", "llama-bpe"),
        (lambda: byte_level(words(LLAMA3), ignore_merges=True), "$A", "llama-bpe"),
        (lambda: byte_level(Split(Regex(LLAMA3), "removed", invert=True)), "</s> $A", "smaug-bpe"),
        (lambda: byte_level(words(TEKKEN), ignore_merges=True), "<s> $A", "tekken"),
        (lambda: byte_level(Split(Regex(GPT4O), "removed", invert=True)), "$A", "gpt-4o"),
        (gemma, "<s> $A", "default"),
        (lambda: sentencepiece(legacy()), "<s> $A", "default"),
        (lambda: sentencepiece(legacy(), every_merge=False), "<s> $A </s>", "default"),
        (lambda: sentencepiece(normalizers.Replace(" ", "▁")), "$A", "default"),
        (lambda: sentencepiece(None, Metaspace(prepend_scheme="never", split=False)), "<s> $A", "default"),
    ],
)
def test_llama_cpp_gives_the_tokenizers_ids(tmp_path, make, template, name):
    file, notices, tokenizer = written(tmp_path, make(), template)
    assert (field(file, "ggml.pre"), len(notices)) == (name, name in ("tekken", "gpt-4o"))
    assert llama_token_ids(file, TEXTS) == tokenizer(TEXTS)["input_ids"]
    assert llama_token_ids(file, TEXTS, special=False) == tokenizer(TEXTS, split_special_tokens=True)["input_ids"]
    assert compare_with_checkpoint(file, tmp_path, False).failure is None


def test_the_ids_differ_only_where_a_notice_says(tmp_path):
    tokenizer = sentencepiece(None, Metaspace(prepend_scheme="first", split=False))
    file, (notice,), tokenizer = written(tmp_path / "first", tokenizer, "<s> $A")
    assert "before text that begins with one, and after each special token" in notice
    texts = [text.lstrip(" ") for text in awkward_texts(2, 100)]
    assert llama_token_ids(file, texts) == tokenizer(texts)["input_ids"]

    file, (notice,), tokenizer = written(tmp_path / "nfc", with_normalizer(byte_level(), normalizers.NFC()))
    assert "NFC" in notice
    assert llama_token_ids(file, ["naïve"]) == [tokenizer.encode(unicodedata.normalize("NFD", "naïve"))]


@pytest.mark.parametrize("flags", [{"lstrip": True, "normalized": False}, {"normalized": True}])
def test_an_added_token_that_takes_a_space_is_noticed(tmp_path, flags):
    tokenizer = sentencepiece(legacy())
    tokenizer.add_tokens([AddedToken("<mask>", **flags)])
    file, (notice,), tokenizer = written(tmp_path, tokenizer)
    assert '"<mask>"' in notice
    assert llama_token_ids(file, ["the <mask>"]) != [tokenizer.encode("the <mask>")]


def test_gemmas_runs_of_spaces_are_printed_as_spaces(tmp_path):
    require_llama_cpp_python()
    from llama_cpp import Llama

    file, _, tokenizer = written(tmp_path, gemma())
    assert Llama(str(file), vocab_only=True, verbose=False).detokenize([tokenizer.vocab["▁▁"]]) == b"  "


@pytest.mark.parametrize("name", ["Phi-3-mini", "tuned"])
def test_phi_3s_markers_swallow_the_spaces_after_them(tmp_path, name):
    tokenizer = sentencepiece(legacy())
    strips = {"<unk>": False, "<s>": False, "</s>": True, "<|endoftext|>": False, "<|user|>": True, "<|end|>": True}
    tokenizer.add_special_tokens([AddedToken(text, rstrip=own, normalized=False) for text, own in strips.items()])
    PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder := tmp_path / name)
    tiny_llama(vocab_size=800, num_hidden_layers=1).save_pretrained(folder)
    assert convert(folder, tmp_path / "a.gguf").notices == ()
    texts = ["<|user|>\nthe<|end|>\n <|endoftext|>\nthe", *awkward_texts(3, 100, list(strips))]
    texts = [text.replace("\xa0", " ") for text in texts]  # llama.cpp swallows only ASCII's spaces
    assert llama_token_ids(tmp_path / "a.gguf", texts) == [tokenizer.encode(text).ids for text in texts]


def test_tokenizer_json_wins_over_the_class_that_transformers_rebuilds(tmp_path):
    own = byte_level(Digits(individual_digits=True))
    file, _, _ = written(tmp_path, own)
    (tmp_path / "tokenizer_config.json").write_text('{"tokenizer_class": "GPT2Tokenizer"}')
    (notice,) = convert(tmp_path, file).notices
    assert "GPT2Tokenizer splits some text differently" in notice
    assert llama_token_ids(file, TEXTS) == [own.encode(text).ids for text in TEXTS]


def test_each_row_of_the_embedding_has_a_token_of_the_right_type(tmp_path):
    file, _, tokenizer = written(tmp_path / "padded", sentencepiece(legacy()))
    types = dict(zip(field(file, "ggml.tokens"), map(gguf.TokenType, field(file, "ggml.token_type")), strict=True))
    assert len(types) == 800 > len(tokenizer)
    found = [types[text].name for text in ("<unk>", "<s>", "<0x41>", "the", "<think>", "[PAD799]")]
    assert found == ["UNKNOWN", "CONTROL", "BYTE", "NORMAL", "USER_DEFINED", "UNUSED"]

    file, (notice,), _ = written(tmp_path / "short", byte_level(), rows=701)
    assert 'left out, such as "two words"' in notice
    assert field(file, "ggml.tokens")[700:] == ["<think>"]


def test_chat_templates_are_kept(tmp_path):
    file, _, _ = written(tmp_path / "one", byte_level(), chat_template="{{ messages }} é")
    assert field(file, "chat_template") == "{{ messages }} é"
    file, _, _ = written(tmp_path / "two", byte_level(), chat_template={"default": "plain", "tool_use": "tools"})
    found = [field(file, key) for key in ("chat_template", "chat_template.tool_use", "chat_templates")]
    assert found == ["plain", "tools", ["tool_use"]]


@pytest.mark.parametrize(
    ("make", "template", "message"),
    [
        (lambda: byte_level(words(r"\w+|\W")), "$A", r"it cuts words by \\w"),
        (lambda: byte_level(Digits()), "$A", "it cuts words by"),
        (lambda: byte_level(words(QWEN), ignore_merges=True), "$A", "ignore_merges = True"),
        (lambda: byte_level(pre_tokenizers.Punctuation()), "$A", "a Punctuation pre-tokenizer"),
        (lambda: with_normalizer(byte_level(), normalizers.Lowercase()), "$A", "with Lowercase"),
        (byte_level, "<s> </s> $A", "more than one token"),
        (lambda: sentencepiece(normalizers.NFKC(), Metaspace()), "$A", "with NFKC, Metaspace"),
        (lambda: sentencepiece(None, Metaspace()), "$A", "it cuts text at each space"),
        (lambda: sentencepiece(legacy(), every_merge=False, extra=["²²"]), "$A", 'no merge makes its token "²²"'),
        (lambda: Tokenizer(models.WordLevel({"a": 3, "b": 4, "<unk>": 0}, "<unk>")), "$A", "a WordLevel model"),
    ],
)
def test_a_tokenizer_that_llama_cpp_lacks_is_refused(tmp_path, make, template, message):
    with pytest.raises(QbenchError, match=f"{message}.*--no-tokenizer"):
        written(tmp_path, make(), template)


def with_keys(file, **changes):
    model = open_model(file)
    values = dict(model.metadata.raw) | {f"tokenizer.ggml.{key}": value for key, value in changes.items()}
    write_file(out := file.with_name("b.gguf"), values, list(model.tensors.values()), lambda tensor: [tensor.read()])
    return out


@pytest.mark.parametrize("damage", [lambda scores: [0.0] * len(scores), lambda scores: [-one for one in scores]])
def test_sentencepiece_scores_that_change_the_ids_fail_the_file(tmp_path, damage):
    good, _, tokenizer = written(tmp_path, sentencepiece(legacy()))
    scores, ids = field(good, "ggml.scores"), {text: id for id, text in enumerate(field(good, "ggml.tokens"))}
    scaled = with_keys(good, scores=[2 * score - 5 for score in scores])
    assert compare_with_checkpoint(scaled, tmp_path, False).failure is None
    bad, texts = with_keys(good, scores=damage(scores)), awkward_texts(2, 100)
    theirs = llama_token_ids(bad, texts)
    assert theirs != tokenizer(texts)["input_ids"]
    assert [sentencepiece_ids(f" {text}", ids, damage(scores)) for text in texts] == theirs
    assert "tokenizer.ggml.scores the file cuts text as" in compare_with_checkpoint(bad, tmp_path, False).failure


def test_llama_cpp_judges_a_rare_pre_tokenizer(tmp_path, monkeypatch):
    require_llama_cpp_python()
    file, _, tokenizer = written(tmp_path, byte_level())
    bloom = words(" ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+")
    last = ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([bloom, last])
    tokenizer.save_pretrained(tmp_path)

    def failure(name):
        return compare_with_checkpoint(with_keys(file, pre=name), tmp_path, False).failure

    assert failure("bloom") is None
    assert '"falcon") the file cuts text as' in failure("falcon")
    assert "unknown pre-tokenizer type" in failure("no-such")
    monkeypatch.setitem(sys.modules, "llama_cpp", None)
    assert "pip install 'llama-cpp-python" in failure("bloom")


def test_a_file_may_lack_only_a_tokenizer_that_it_cannot_hold(tmp_path):
    _, _, tokenizer = written(tmp_path, byte_level())
    convert(tmp_path, bare := tmp_path / "bare.gguf", tokenizer=False)
    assert "it has no tokenizer" in compare_with_checkpoint(bare, tmp_path, False).failure
    tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save_pretrained(tmp_path)
    failure, (notice,) = compare_with_checkpoint(bare, tmp_path, False)
    assert (failure, "token ids only" in notice) == (None, True)
