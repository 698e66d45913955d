"""Saves and exports keep the files that only one tokenizer class reads, and take no other file for the tokenizer's."""

import json

import pytest
from transformers import AutoModelForCausalLM, GPTNeoXJapaneseTokenizer
from transformers.models.auto.tokenization_auto import TOKENIZER_MAPPING_NAMES, tokenizer_class_from_name

import qbench
from qbench import QbenchError
from qbench_quantizers.checkpoint.companions import copy_companions, tokenizer_folder
from suite_files import save_checkpoint

TEXT = "ab\N{TIGER FACE}"


@pytest.fixture
def model(tmp_path):
    """A quantized model whose checkpoint's tokenizer reads emoji.json. A file of the user's lies beside that."""
    source = save_checkpoint(tmp_path / "source")
    for file in source.glob("*token*"):
        file.unlink()
    (source / "vocab.txt").write_text("a\nb\n<|emoji1|>\n<|endoftext|>\n<|startoftext|>\n")
    emoji = {"emoji": {"\N{TIGER FACE}": "<|emoji1|>"}, "emoji_inv": {"<|emoji1|>": "\N{TIGER FACE}"}}
    (source / "emoji.json").write_text(json.dumps(emoji))
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "GPTNeoXJapaneseTokenizer"}')
    (source / "dict.txt").write_text("private")
    qbench.quantize(model := AutoModelForCausalLM.from_pretrained(source), "int8")
    return model


@pytest.mark.parametrize("to", [None, "compressed-tensors"])
def test_the_tokenizer_loads_from_the_output(model, tmp_path, to):
    for _ in range(2):  # the second replaces the first
        qbench.save(model, tmp_path / "out", to=to, overwrite=True)
        assert GPTNeoXJapaneseTokenizer.from_pretrained(tmp_path / "out").encode(TEXT) == [0, 1, 2]
    assert not (tmp_path / "out" / "dict.txt").exists()


def test_a_users_file_with_another_tokenizers_name_is_not_overwritten(model, tmp_path):
    qbench.save(model, tmp_path / "out", to="compressed-tensors")
    (tmp_path / "out" / "dict.txt").write_text("mine")
    with pytest.raises(QbenchError, match=r"such as dict\.txt"):
        qbench.save(model, tmp_path / "out", to="compressed-tensors", overwrite=True)
    assert (tmp_path / "out" / "dict.txt").read_text() == "mine"


def copied(source, out):
    out.mkdir()
    with tokenizer_folder(None, str(source), [source]) as found:
        copy_companions(found, source, out)
    return {file.name for file in out.iterdir()}


@pytest.mark.slow
def test_every_file_that_one_of_transformers_tokenizers_names_is_copied(tmp_path):
    lost, checked = {}, 0
    for number, (model_type, name) in enumerate(TOKENIZER_MAPPING_NAMES.items()):
        kind = name and tokenizer_class_from_name(name)
        if not kind or getattr(kind, "is_dummy", False):  # it needs a library that is not installed
            continue
        names = set(getattr(kind, "vocab_files_names", {}).values()) - {"tokenizer.json", "tokenizer_config.json"}
        for file, key, value in (
            ("tokenizer_config.json", "tokenizer_class", name),
            ("config.json", "model_type", model_type),
        ):
            (source := tmp_path / f"{number}-{key}").mkdir()
            (source / file).write_text(json.dumps({key: value}))
            for one in names:
                (source / one).touch()
            if missing := names - copied(source, source / "out"):
                lost[value] = missing
            checked += bool(names)
    assert (lost, checked > 100) == ({}, True)


def test_a_tokenizers_own_code_names_its_files_without_being_run(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "tokenizer_config.json").write_text('{"auto_map": {"AutoTokenizer": ["own.Own", null]}}')
    (source / "own.py").write_text(
        '1 / 0\nclass Own:\n    vocab_files_names = {"a": "ice_text.model", "b": "../beside.txt", "c": "*"}\n'
    )
    for file in (source / "ice_text.model", source / "other.model", tmp_path / "beside.txt"):
        file.touch()
    assert copied(source, tmp_path / "out") == {"tokenizer_config.json", "own.py", "ice_text.model"}
