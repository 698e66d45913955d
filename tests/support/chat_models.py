"""A tiny chat model, templates that behave as public ones do, and conversations."""

import json
import random
from pathlib import Path

from qbench.data.python_docs import evaluation_text
from suite_files import VOCABULARY, language_model, tiny_tokenizer

MARKERS = ["<|start|>", "<|stop|>", "<|call|>", "<think>", "</think>"]
ASK = "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function.name }}({{ c.function.arguments | tojson }}){% endfor %}"
    "<|stop|>\n{% endfor %}" + ASK
)


def chat_tokenizer(template=CHATML, bos="unused"):
    tokenizer = tiny_tokenizer(bos)
    tokenizer.add_special_tokens({"additional_special_tokens": MARKERS})
    tokenizer.chat_template = template
    return tokenizer


def chat_model(**overrides):
    return language_model(**{"vocab_size": VOCABULARY + len(MARKERS), "max_position_embeddings": 1024, **overrides})


def save_chat_model(folder="chat", template=CHATML):
    chat_model().save_pretrained(folder)
    chat_tokenizer(template).save_pretrained(folder)
    return f"./{folder}"


def turns(*contents, system=None):
    """The user and the assistant in turn."""
    said = [{"role": ("user", "assistant")[number % 2], "content": one} for number, one in enumerate(contents)]
    return [{"role": "system", "content": system}, *said] if system else said


def conversations(count=24, seed=0):
    """Of one or two exchanges, in two categories."""
    rng, words = random.Random(seed), evaluation_text().split()

    def some():
        start = rng.randrange(len(words) - 20)
        return " ".join(words[start : start + rng.randint(3, 14)])

    return [
        {"messages": turns(*(some() for _ in range(rng.choice((2, 4))))), "category": ("code", "prose")[number % 2]}
        for number in range(count)
    ]


def write_records(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="utf-8")
    return path
