"""Text is split as tokenizer.json says, whichever class tokenizer_config.json names."""

import json
import random

import pytest
from tokenizers import Tokenizer, normalizers, pre_tokenizers, processors

from qbench import QbenchError
from qbench.backends.torch.loading.checkpoints import load_tokenizer
from suite_files import tiny_tokenizer


@pytest.mark.parametrize("named", ["GPT2Tokenizer", "LlamaTokenizerFast", "Qwen2Tokenizer", "CohereTokenizer"])
@pytest.mark.parametrize("template", ["$A", "<s> $A", "$A </s>"])
def test_ids_and_text_are_those_of_the_file(project, named, template):
    own = Tokenizer.from_str(tiny_tokenizer().backend_tokenizer.to_str())
    own.normalizer = normalizers.Lowercase()
    own.pre_tokenizer = pre_tokenizers.Sequence([pre_tokenizers.Digits(True), own.pre_tokenizer])
    own.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    own.save("tiny/tokenizer.json")
    settings = {"tokenizer_class": named, "bos_token": "<s>", "eos_token": "</s>"}
    (project / "tiny/tokenizer_config.json").write_text(json.dumps(settings))
    tokenizer, generator = load_tokenizer(project / "tiny", False), random.Random(0)
    for _ in range(50):
        text = "".join(generator.choices(["The", " the", "  ", "12", " 345", "\n", "é", "'s", "</s>"], k=8))
        assert tokenizer(text).input_ids == (ids := own.encode(text).ids)
        assert tokenizer.decode(ids) == own.decode(ids, skip_special_tokens=False)


def test_a_pointer_in_place_of_the_file_is_named(project):
    (project / "tiny/tokenizer.json").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(QbenchError, match=r"tokenizer\.json is a Git LFS pointer"):
        load_tokenizer(project / "tiny", False)
