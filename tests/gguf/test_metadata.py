"""A file's stop tokens, vocabulary, pre-tokenizer and chat template, as they are written and as they are checked."""

import itertools
import re
import subprocess

import gguf
import pytest
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Regex, pre_tokenizers
from transformers import GPT2Tokenizer

import qbench
from llama_cpp_reference import llama_program
from qbench.backends.torch.gguf_metadata import compare_with_checkpoint, compare_with_model
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.container.values import Metadata, Value
from qbench_quantizers.gguf.container.writer import write_file
from qbench_quantizers.gguf.conversion.convert import convert
from qbench_quantizers.gguf.tokenizer.metadata_check import check_metadata
from qbench_quantizers.gguf.tokenizer.rules import PRE_TOKENIZERS, STOP_TEXTS
from runtime_suites import install_runtime, scheme_table
from suite_files import VOCABULARY, language_model, save_checkpoint, tiny_tokenizer, write_suite

KEY, TEMPLATE_KEY = "tokenizer.ggml.", "tokenizer.chat_template"
TEMPLATE = "{% for turn in messages %}<|turn|>{{ turn.role }}: {{ turn.content }}<|done|>{% endfor %}"
MARKERS = ["<|turn|>", "<|done|>", "<|halt|>", "<|cease|>", *sorted(STOP_TEXTS - {"</s>"})]
TURN, DONE, HALT, CEASE, *BY_TEXT = range(VOCABULARY, VOCABULARY + len(MARKERS))


def chat_tokenizer():
    tokenizer = tiny_tokenizer("added")
    tokenizer.add_tokens(MARKERS, special_tokens=True)
    tokenizer.chat_template = TEMPLATE
    return tokenizer


def chat_file(folder, stops=(2, DONE)):
    model = language_model(vocab_size=VOCABULARY + 32)
    model.generation_config.eos_token_id = list(stops)
    model.save_pretrained(folder / "chat")
    chat_tokenizer().save_pretrained(folder / "chat")
    convert(folder / "chat", folder / "good.gguf", "f32")
    return folder / "good.gguf"


def edited(file, changes):
    """None removes a key."""
    values = dict(open_model(file).metadata.raw) | changes
    return {key: Value.of(value) for key, value in values.items() if value is not None}


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return chat_file(tmp_path_factory.mktemp("metadata"))


@pytest.fixture(scope="module")
def check(good):
    config, usual = language_model(vocab_size=VOCABULARY + 32).config, chat_tokenizer()
    return lambda changes, tokenizer=usual: check_metadata(
        Metadata(edited(good, changes)), tokenizer, config, [2, DONE], None
    )


def test_llama_cpp_stops_at_every_stop_token(tmp_path):
    stops = [2, *BY_TEXT, DONE, HALT]
    file = chat_file(tmp_path, stops)
    log = subprocess.run([llama_program("llama-tokenize"), "-m", file, "-p", "a"], capture_output=True, check=True)
    listed = log.stderr.decode(errors="replace").partition("printing all EOG tokens")[2]
    assert {int(id) for id in re.findall(r"- (\d+) \('", listed)} == set(stops)
    assert compare_with_checkpoint(file, tmp_path / "chat", False) == (None, [])


def test_more_stop_tokens_than_a_file_holds_are_refused(tmp_path):
    with pytest.raises(QbenchError, match=r'4 stop tokens, .* run past "<\|cease\|>"'):
        chat_file(tmp_path, [2, DONE, HALT, CEASE])
    assert not (tmp_path / "good.gguf").exists()


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({KEY + "eos_token_id": 0}, ['0 "<pad>"', '2 "</s>"']),
        ({KEY + "eos_token_id": None}, ["is 11 ", '2 "</s>"']),
        ({KEY + "eos_token_id": 10**6}, ["1000000", '2 "</s>"']),
        ({KEY + "eos_token_id": "2"}, ["is string", "uint32"]),
        ({KEY + "eot_token_id": None}, ['"<|done|>" is not among', '2 "</s>"']),
        ({KEY + "eom_token_id": TURN}, ['"<|turn|>"', '"<|done|>"']),
        ({KEY + "pre": "qwen2"}, ['"qwen2"', '"gpt-2"']),
        ({KEY + "pre": "falcon"}, ['"falcon"', '"gpt-2"']),
        ({KEY + "pre": None}, ["not set", '"gpt-2"']),
        ({KEY + "model": "llama"}, ['"llama"', '"gpt2"']),
        ({KEY + "model": "none", KEY + "tokens": None}, ['"none"', '"gpt2"']),
        ({KEY + "tokens": ["a"]}, ["has 1 entries", "416"]),
        ({KEY + "token_type": [1] * 416}, ['"<|turn|>" as ordinary text']),
        ({KEY + "merges": ["a b"]}, ["1 merges", '"a b"']),
        ({KEY + "add_bos_token": False}, ["puts nothing", '1 "<s>"']),
        ({KEY + "bos_token_id": 0}, ['0 "<pad>"', '1 "<s>"']),
        ({KEY + "add_eos_token": True}, ["add_eos_token is true"]),
        ({TEMPLATE_KEY: "{% for"}, ["cannot render"]),
        ({TEMPLATE_KEY: "{{ raise_exception('no chats here') }}"}, ["cannot render", "no chats here"]),
        ({TEMPLATE_KEY: "Hello"}, ["cannot render", '"Hello"']),
        ({TEMPLATE_KEY: ""}, ["cannot render"]),
        ({TEMPLATE_KEY: None}, ["no chat template"]),
    ],
)
def test_a_disagreement_is_one_fault_that_names_both_values(check, changes, words):
    (fault,) = check(changes).faults
    assert [word for word in words if word not in fault] == []


def test_tokens_that_changed_places_are_named_even_if_not_utf_8(check, good):
    tokens = open_model(good).metadata[KEY + "tokens"]
    own, tokens[40], tokens[41] = tokens[40], b"\xff".decode(errors="surrogateescape"), tokens[40]
    (fault,) = check({KEY + "tokens": tokens}).faults
    assert f'in 2 of {VOCABULARY + len(MARKERS)} tokens: 40 is "?", and the model\'s is "{own}"' in fault


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({TEMPLATE_KEY: TEMPLATE.replace(": ", " says ")}, "user says What"),
        ({TEMPLATE_KEY: TEMPLATE + "{# a remark #}"}, "a plain chat is the same"),
    ],
)
def test_what_only_differs_is_shown(check, changes, words):
    faults, (notice,) = check(changes)
    assert (faults, words in notice) == ([], True)


def test_what_other_converters_write_passes(check, good):
    tokens = open_model(good).metadata[KEY + "tokens"]
    changes = {"pre": "phi-2", "eom_token_id": BY_TEXT[0], "tokens": [*tokens[:-1], "<dummy>"], "add_eos_token": None}
    assert check({KEY + key: value for key, value in changes.items()}) == ([], [])


def test_the_keys_that_the_gguf_package_takes_from_a_checkpoint_pass(tmp_path):
    """`SpecialVocab` is the part of llama.cpp's converter that finds special tokens, merges and templates."""
    ours = open_model(chat_file(tmp_path, [2])).metadata
    writer = gguf.GGUFWriter(tmp_path / "theirs.gguf", "llama")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(ours[KEY + "tokens"])
    writer.add_token_types(ours[KEY + "token_type"])
    gguf.SpecialVocab(tmp_path / "chat", load_merges=True).add_to_gguf(writer, quiet=True)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    assert compare_with_checkpoint(tmp_path / "theirs.gguf", tmp_path / "chat", False) == (None, [])


def test_pre_tokenizers_agree_only_where_their_patterns_do(check):
    tokenizer = chat_tokenizer()
    for (own, (patterns, _)), stated in itertools.product(PRE_TOKENIZERS.items(), PRE_TOKENIZERS):
        cuts = [pre_tokenizers.Split(Regex(f"(?:{pattern})"), "isolated") for pattern in patterns]
        last = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*cuts, last])
        same = own == stated or {own, stated} == {"llama-bpe", "smaug-bpe"}
        assert (check({KEY + "pre": stated}, tokenizer).faults == []) == same, (own, stated)


def test_a_model_in_memory_is_compared_by_its_tokenizer_json(tmp_path):
    """transformers builds GPT-2's tokenizer anew, without the splitting of digits that this file asks for."""
    folder, tokenizer = save_checkpoint(tmp_path / "model"), tiny_tokenizer()
    steps = [pre_tokenizers.Digits(individual_digits=True), tokenizer.backend_tokenizer.pre_tokenizer]
    tokenizer.backend_tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.save_pretrained(folder)
    convert(folder, file := tmp_path / "file.gguf")
    rebuilt = GPT2Tokenizer.from_pretrained(folder, unk_token=None)
    assert open_model(file).metadata[KEY + "pre"] == "smollm"
    assert compare_with_model(file, language_model(), rebuilt) == (None, [])
    assert '"smollm"' in compare_with_model(file, language_model(), tiny_tokenizer()).failure


def test_tensors_that_a_file_has_no_place_for_are_left_out_only_on_request(tmp_path):
    weights = save_checkpoint(tmp_path / "model") / "model.safetensors"
    save_file(load_file(weights) | {"v_head.summary.weight": torch.ones(1, 4)}, weights)
    with pytest.raises(QbenchError, match=r"v_head\.summary\.weight.* Pass --partial"):
        convert(weights.parent, tmp_path / "file.gguf")
    assert "v_head" in convert(weights.parent, tmp_path / "file.gguf", partial=True).notices[0]


@pytest.mark.slow
def test_a_wrong_file_fails_its_cells_in_every_runtime_and_again_from_the_cache(project, monkeypatch):
    install_runtime(project / "site", monkeypatch)
    good = open_model(chat_file(project))
    wrong = edited(good.path, {KEY + "eos_token_id": 0, KEY + "pre": "qwen2"})
    write_file(project / "bad.gguf", wrong, list(good.tensors.values()), lambda tensor: [tensor.read()])
    schemes = {
        "good": {"file": "good.gguf"},
        "bad": {"file": "bad.gguf"},
        "hosted": {"file": "bad.gguf", "runtime": "uniform"},
    }
    tables = [scheme_table(name, **keys) for name, keys in schemes.items()]
    for _ in ("measured", "cached"):
        cells = qbench.run(write_suite(project, *tables, models=["./chat"], schemes=schemes)).cells
        assert [cell.status for cell in cells] == ["passed", "passed", "failed", "failed"]
        assert all('0 "<pad>"' in cell.reason and '"qwen2"' in cell.reason for cell in cells[2:])


def test_copy_takes_a_file_with_only_a_vocabulary(good, tmp_path, cli):
    write_file(tmp_path / "vocabulary.gguf", open_model(good).metadata.raw, [], lambda _: [])
    arguments = ["--override-kv", f"{KEY}eos_token_id=int:0", tmp_path / "vocabulary.gguf"]
    assert cli("gguf", "quantize", *arguments, tmp_path / "ours.gguf", "COPY").code == 0
    command = [llama_program("llama-quantize"), *arguments, tmp_path / "theirs.gguf", "COPY"]
    subprocess.run(command, capture_output=True, check=True)
    assert (tmp_path / "ours.gguf").read_bytes() == (tmp_path / "theirs.gguf").read_bytes()
