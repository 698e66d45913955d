"""Tiny checkpoints with tokenizers, and suite files over them."""

import functools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from qbench.data.python_docs import evaluation_text
from tiny_models import tiny_model
from worker_requests import before_request

VOCABULARY = 384

FIDELITY = "[fidelity]\ntokens = 512\ncontext = 64\n"
CLOZE = '[tasks]\nnames = ["builtin_cloze"]\nlimit = 8\n'
SPEED = "[speed]\nprompt = 8\ngenerate = 3\nrounds = 4\n"


@functools.cache
def _trained():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCABULARY,
        special_tokens=["<pad>", "<s>", "</s>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator([evaluation_text()[:20_000]], trainer)
    return tokenizer.to_str()


def tiny_tokenizer(bos="unused"):
    """`bos` is "added" to every text, "unused", or "none": the tokenizer has no such token."""
    tokenizer = Tokenizer.from_str(_trained())
    if bos == "added":
        tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    bos_token = {} if bos == "none" else {"bos_token": "<s>"}
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>", pad_token="<pad>", **bos_token)


def language_model(architecture="llama", seed=0, **overrides):
    """Its weights are large enough that tokens differ clearly in probability."""
    return tiny_model(architecture, seed, **{"vocab_size": VOCABULARY, "initializer_range": 0.1, **overrides})


def save_checkpoint(folder, model=None, bos="unused") -> Path:
    (model or language_model()).save_pretrained(folder)
    tiny_tokenizer(bos).save_pretrained(folder)
    return Path(folder)


def retrain_before(name, checkpoint, monkeypatch):
    """Other weights are saved in the checkpoint before each request of that name. See `Request.name`."""

    def retrain(request):
        if request.name == name:
            language_model(seed=1).save_pretrained(checkpoint)

    before_request(monkeypatch, retrain)


def write_suite(folder, *sections, models=("./tiny",), schemes=("int8",), name="suite") -> Path:
    """`sections` are TOML text. A model is a path, or an inline table as text."""
    entries = ", ".join(model if model.startswith("{") else f"'{model}'" for model in map(str, models))
    path = Path(folder, f"{name}.toml")
    path.write_text("\n".join([f"models = [{entries}]", f"schemes = {list(schemes)}", *sections]), encoding="utf-8")
    return path


def write_fake_suite(folder, *sections, models=("./tiny.fake",), **options) -> Path:
    """As `write_suite`, over a model with scripted figures that runs in this process. Its cells have the same ids."""
    if not (model := Path(folder, "tiny.fake")).exists():
        model.write_text("{}")
    return write_suite(folder, *sections, models=models, **options)


def start_cli(*arguments, **environment):
    """The real command, in a process of its own."""
    return subprocess.Popen(
        [sys.executable, "-m", "qbench", *map(str, arguments)],
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def stored_cells(folder="results/suite"):
    """The cells as any other program would read them, by id."""
    return {cell["id"]: cell for cell in json.loads(Path(folder, "results.json").read_text())["cells"]}


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def running(processes):
    alive = []
    for process in processes:
        try:
            alive += [process] * (process.status() != psutil.STATUS_ZOMBIE)
        except psutil.NoSuchProcess:
            continue
    return alive
