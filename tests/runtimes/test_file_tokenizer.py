"""A GGUF file's tokenizer and template, against those of the checkpoint that it was made from."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import AutoTokenizer

from chat_models import chat_tokenizer, turns
from converter_models import VOCABULARY, save_sentencepiece
from gguf_references import chat_file
from qbench.data.conversations import TextRecord
from qbench.data.python_docs import evaluation_text
from qbench.runtimes.llama_tokenizer import FileTokenizer
from qbench.workloads.text.chat import Chat
from qbench.workloads.text.tokens import first_tokens
from qbench_quantizers.gguf.conversion.convert import convert
from runtime_suites import require_llama_cpp_python
from suite_files import language_model

LLAMA_2 = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
WORDS = st.lists(st.sampled_from(["the", "name", " ", "\n", ",", "é", "世界", "\U0001f600", "x=1", "'s"]), max_size=8)
TEXTS = WORDS.map(lambda words: f"a{''.join(words)}z")


@pytest.fixture(scope="module", params=["byte-level", "sentencepiece"])
def pair(request, tmp_path_factory):
    require_llama_cpp_python()
    folder = tmp_path_factory.mktemp("tokenizers")
    if request.param == "byte-level":
        return FileTokenizer(chat_file(folder)), chat_tokenizer(bos="added")
    language_model(vocab_size=VOCABULARY).save_pretrained(checkpoint := folder / "model")
    save_sentencepiece(checkpoint, chat_template=LLAMA_2)
    convert(checkpoint, folder / "model.gguf", "f16")
    return FileTokenizer(folder / "model.gguf"), AutoTokenizer.from_pretrained(checkpoint)


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.lists(TEXTS, min_size=4, max_size=4))
def test_ids_texts_and_assistant_masks_are_transformers(pair, contents):
    ours, theirs = pair
    assert (ids := ours.encode(contents[0])) == theirs.encode(contents[0])
    assert ours.decode(ids, skip_special_tokens=True) == contents[0]
    record = TextRecord(turns(*contents))
    assert Chat(ours).encode(record) == Chat(theirs).encode(record)


def test_a_long_text_is_cut_in_pieces_as_it_would_be_whole(pair):
    text = evaluation_text()[:70_000]
    assert list(first_tokens(pair[0], text, 10**6)) == pair[0].encode(text, add_special_tokens=False)


def test_a_marker_is_one_token_unless_it_is_to_be_read_as_letters(pair):
    ours = pair[0]
    assert ours.encode("</s>", add_special_tokens=False) == [ours.eos_token_id] == [2]
    assert 2 not in ours.encode("</s>", split_special_tokens=True)
    assert ours.decode([2, len(ours), -1]) == "</s>"  # ids of another tokenizer must not end the process
