"""Tiny classifiers, encoders and data sets, and suites over them."""

import io
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import transformers as hf
from PIL import Image

from qbench.data.python_docs import evaluation_text
from suite_files import VOCABULARY, tiny_tokenizer

CLASSES, ITEMS, SIDE = 12, 40, 32
BERT = {"vocab_size": VOCABULARY, "hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
BERT |= {"intermediate_size": 128, "max_position_embeddings": 64, "initializer_range": 0.15}
TIMED = "[speed]\nprompt = 8\ngenerate = 3\nrounds = 4\n"


def seeded(kind, config, seed=0):
    torch.manual_seed(seed)
    return kind(config).eval()


def save_resnet(folder="resnet"):
    config = hf.ResNetConfig(embedding_size=32, hidden_sizes=[32, 64], depths=[1, 1], layer_type="basic")
    config.num_labels = CLASSES
    model = seeded(hf.ResNetForImageClassification, config)
    for norm in (one for one in model.modules() if isinstance(one, torch.nn.BatchNorm2d)):
        norm.running_mean.normal_(0, 0.1), norm.running_var.uniform_(0.5, 2), norm.weight.data.uniform_(0.5, 2)
    model.save_pretrained(folder)
    hf.ViTImageProcessorPil(size={"height": SIDE, "width": SIDE}).save_pretrained(folder)
    return model


def save_bert(folder, kind=hf.BertForSequenceClassification, **changes):
    model = seeded(kind, hf.BertConfig(**BERT | changes))
    model.save_pretrained(folder)
    tiny_tokenizer("added").save_pretrained(folder)
    return model


def save_t5(folder="t5"):
    sizes = {"d_model": 64, "d_ff": 128, "d_kv": 32, "num_heads": 2, "num_layers": 2}
    config = hf.T5Config(vocab_size=VOCABULARY, decoder_start_token_id=0, eos_token_id=2, **sizes)
    model = seeded(hf.T5ForConditionalGeneration, config)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return model


def pictures(count=ITEMS, seed=0):
    """Each is a few patches of colour, so that a random model tells them apart."""
    rng = np.random.default_rng(seed)
    return [Image.fromarray(rng.integers(0, 256, (2, 2, 3), np.uint8)).resize((48, 40)) for _ in range(count)]


def texts(count=ITEMS):
    words = evaluation_text().split()
    return [" ".join(words[9 * index :][: 3 + index % 6]) for index in range(count)]


def save_rows(name, split="test", **columns):
    Path(name).mkdir(parents=True, exist_ok=True)
    pd.DataFrame(columns).to_parquet(Path(name, f"{split}.parquet"))


def save_pictures(labels, name="pictures", split="test", seed=0):
    files = []
    for picture in pictures(len(labels), seed):
        picture.save(file := io.BytesIO(), "png")
        files.append({"bytes": file.getvalue(), "path": None})
    save_rows(name, split, image=files, label=labels)


def pixels(folder="resnet"):
    return hf.ViTImageProcessorPil.from_pretrained(folder)(pictures(), return_tensors="pt")["pixel_values"]


def entry(path, workload, data=None, **more):
    """A model of a suite. `data` and the other values are TOML."""
    keys = {"path": f"'{path}'", "workload": f"'{workload}'", "data": data, **more}
    return "{ " + ", ".join(f"{key} = {value}" for key, value in keys.items() if value) + " }"


RESNET = entry("./resnet", "image-classification", "'pictures'")
