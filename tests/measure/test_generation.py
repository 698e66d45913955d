"""Batched generation, against transformers' own `generate` on each prompt alone."""

import random

import pytest
import torch

import qbench
from model_variants import VARIANTS, variant
from qbench.backends.torch.scoring import generation
from qbench.backends.torch.scoring.generation import generate
from qbench.system.errors import NotFiniteError
from suite_files import language_model

ONE_AT_A_TIME = ("mamba", "jamba", "rwkv", "lfm2")
QUICK = ("llama", "gpt2", "bloom", "mamba", "short window", "long rope")


def prompts(count=5, longest=45, seed=0):
    rng = random.Random(seed)
    return [rng.choices(range(3, 90), k=length) for length in (1, longest, *rng.sample(range(2, 24), count - 2))]


def alone(model, prompt, room, seed=0, **settings):
    torch.manual_seed(seed)
    ids = torch.tensor([prompt])
    output = model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=room, **settings)
    return output[0, len(prompt) :].tolist()


def watched(model, *arguments, **options):
    """The replies, and the rows of each pass that decoded one token, after the trial's."""
    shapes = []
    with model.get_input_embeddings().register_forward_pre_hook(lambda _, args: shapes.append(args[0].shape)):
        replies = generate(model, *arguments, **options)
    return replies, [rows for rows, tokens in shapes if tokens == 1][1:]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in VARIANTS]
)
def test_every_architecture_replies_as_alone(name):
    model, asked = variant(name), prompts()
    replies, rows = watched(model, asked, 5)
    assert replies == [alone(model, prompt, 5) for prompt in asked]
    assert (max(rows) > 2) == (name not in ONE_AT_A_TIME)


@pytest.mark.parametrize(
    "settings",
    [
        {"do_sample": True, "temperature": 0.7, "top_p": 0.9},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_length": 8, "eos_token_id": list(range(99))},
        {"num_beams": 2},
    ],
)
@pytest.mark.parametrize("rows", [2, 32])
def test_settings_act_on_each_prompt_as_if_it_were_alone(settings, rows, monkeypatch):
    monkeypatch.setattr(generation, "_CPU_ROWS", rows)
    model, asked, seeds = variant("llama"), prompts(), [7, 7, 1, 0, 99]
    expected = [alone(model, prompt, 8, seed, **settings) for prompt, seed in zip(asked, seeds, strict=True)]
    assert generate(model, asked, 8, settings=settings, seeds=seeds) == expected


def test_a_finished_row_costs_nothing_and_its_place_is_taken(monkeypatch):
    monkeypatch.setattr(generation, "_CPU_ROWS", 3)
    model, asked, done = variant("llama"), prompts(9, seed=1)[1:], []
    replies, rows = watched(model, asked, 12, until=lambda reply: reply[-1] % 5 == 0, progress=done.append)
    assert replies == [alone(model, prompt, 12, eos_token_id=[2, *range(0, 999, 5)]) for prompt in asked]
    assert len(set(map(len, replies))) > 2
    assert sum(rows) == sum(len(reply) - 1 for reply in replies)
    assert rows == sorted(rows, reverse=True)
    assert (rows[0], done) == (3, [count / 8 for count in range(1, 9)])


def test_a_batch_holds_no_more_than_its_budget(monkeypatch):
    token_bytes = 2 * 2 * 2 * 16 * 4  # layers, keys and values, heads, a head's width, float32
    monkeypatch.setattr(generation, "_CPU_CACHE_BYTES", 3 * 20 * token_bytes)
    assert max(watched(variant("llama"), [[token] * 10 for token in range(3, 9)], 6)[1]) == 3


def test_a_length_in_the_settings_overrides_the_most_new_tokens():
    model, asked = variant("llama"), prompts(3, longest=9)
    expected = [alone(model, prompt, 30 - len(prompt)) for prompt in asked]
    assert generate(model, asked, 2, settings={"max_length": 30}) == expected


@pytest.mark.parametrize("scheme", ["int8-w8a8", {"weights": "int8", "kv_cache": "int4"}])
def test_rounded_activations_and_a_quantized_cache_are_batched(scheme):
    model, asked = language_model(head_dim=32), prompts()
    qbench.quantize(model, scheme)
    replies, rows = watched(model, asked, 6)
    assert replies == [alone(model, prompt, 6) for prompt in asked]
    assert max(rows) == len(asked)


@pytest.mark.parametrize("ignored", ["attention_mask", "position_ids"])
def test_a_model_that_mishandles_padding_gets_none(ignored):
    model, asked = language_model(), prompts()
    model.register_forward_pre_hook(lambda _, args, named: (args, named | {ignored: None}), with_kwargs=True)
    replies, rows = watched(model, asked, 5)
    assert (replies, max(rows)) == ([alone(model, prompt, 5) for prompt in asked], 1)


def test_a_nan_in_one_row_of_a_batch_is_an_error():
    def spoil(_module, _args, logits):
        logits[3:4] = torch.nan

    model = language_model()
    model.lm_head.register_forward_hook(spoil)
    with pytest.raises(NotFiniteError):
        generate(model, prompts(), 5)
