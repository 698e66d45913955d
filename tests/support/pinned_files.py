"""Models, text and data that are the same on every machine.

Other tests' files are not: the built-in text changes with Python's release, and `torch.randn` with the processor.
"""

import json
from pathlib import Path

import numpy as np
import torch
import transformers as hf
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

SYLLABLES = [consonant + vowel for consonant in "bdklmnprst" for vowel in "aeiou"]
VOCABULARY = 320


def sentences(count, seed, words=None):
    """Of made-up words. RandomState's stream is frozen, unlike that of numpy's newer generators."""
    rng = np.random.RandomState(seed)
    return [
        " ".join("".join(rng.choice(SYLLABLES, rng.randint(1, 4))) for _ in range(words or rng.randint(3, 7)))
        for _ in range(count)
    ]


def tokenizer():
    """Byte-level, with a token for each syllable. It adds a BOS."""
    merges = [*map(tuple, SYLLABLES), *(("Ġ", syllable) for syllable in SYLLABLES[:11])]
    tokens = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    made = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges))
    made.pre_tokenizer, made.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    made.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return hf.PreTrainedTokenizerFast(tokenizer_object=made, bos_token="<s>", eos_token="</s>", pad_token="<pad>")


def filled(model, gain=1.0):
    """Gives the model seeded weights. `gain` is about how much each matrix scales its input."""
    rng = np.random.RandomState(0)
    for name, parameter in sorted(model.named_parameters()):
        values = rng.standard_normal(parameter.shape)
        if parameter.ndim > 1:
            values *= gain / parameter[0].numel() ** 0.5
        else:
            values = 0.1 * values + name.endswith("weight")
        parameter.data = torch.from_numpy(values).float()
    return model.eval()


def llama():
    sizes = {"hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 2, "max_position_embeddings": 128}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return filled(hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=VOCABULARY, pad_token_id=0, **sizes, **heads)))


def t5():
    sizes = {"d_model": 64, "d_ff": 128, "d_kv": 32, "num_heads": 2, "num_layers": 1}
    config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, eos_token_id=2, **sizes)
    return filled(hf.T5ForConditionalGeneration(config), 0.7)


def bert(kind, **more):
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 2}
    return filled(kind(hf.BertConfig(vocab_size=VOCABULARY, max_position_embeddings=64, **sizes, **more)), 1.5)


def save(model, folder):
    model.save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def write_rows(file, rows):
    Path(file).parent.mkdir(parents=True, exist_ok=True)
    Path(file).write_text("\n".join(map(json.dumps, rows)))


def write_texts():
    """scored.txt and calibration.txt, and the data set "quiz" for the tasks of `task_kinds`."""
    for seed, name in enumerate(("scored.txt", "calibration.txt")):
        Path(name).write_text(".\n".join(sentences(200, seed)))
    for seed, split in enumerate(("train", "test"), 2):
        rows = [
            {"question": question, "choices": sentences(3, [seed, index], words=1), "label": index % 3}
            for index, question in enumerate(sentences(12, seed))
        ]
        write_rows(f"quiz/{split}.jsonl", rows)


def write_reviews():
    for seed, split in enumerate(("train", "test"), 4):
        rows = [{"text": text, "label": index % 3} for index, text in enumerate(sentences(32, seed))]
        write_rows(f"reviews/{split}.jsonl", rows)


def write_pictures(classes):
    rng = np.random.RandomState(6)
    for index in range(2 * classes):
        (folder := Path(f"pictures/test/{index % classes}")).mkdir(parents=True, exist_ok=True)
        Image.fromarray(rng.randint(0, 256, (8, 8, 3), np.uint8)).save(folder / f"{index}.png")
