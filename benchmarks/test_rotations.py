"""What `rotate` and `spinquant` gain, calibrated on WikiText-2's validation split and scored on its test split."""

import functools
import time
import warnings

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qbench
from qbench_quantizers.planning.scheme import parse_scheme
from real_tasks import data_folder

pytestmark = pytest.mark.hub

MODELS = {"smollm2": "HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2": "openai-community/gpt2"}
CONTEXT, CALIBRATION_TOKENS, SCORED_TOKENS = 512, 4096, 2048


@functools.cache
def windows(name, split, tokens):
    """Windows from evenly spaced places of the split."""
    rows = pd.read_parquet(data_folder() / "Salesforce/wikitext/wikitext-2-raw-v1" / f"{split}.parquet")
    text, tokenizer, count = "\n\n".join(rows["text"]), AutoTokenizer.from_pretrained(MODELS[name]), tokens // CONTEXT
    stride = (len(text) - 9 * CONTEXT) // count
    pieces = [text[index * stride :][: 8 * CONTEXT] for index in range(count)]
    return [
        torch.tensor([ids[:CONTEXT]]) for ids in tokenizer(pieces, add_special_tokens=False, verbose=False).input_ids
    ]


def load(name):
    return AutoModelForCausalLM.from_pretrained(MODELS[name], dtype=torch.float32).eval()


def log_probabilities(name, model):
    return (model(ids, use_cache=False).logits[0].log_softmax(-1) for ids in windows(name, "test", SCORED_TOKENS))


@functools.cache
def measured(name, method, activations):
    model = load(name)
    scheme = {"weights": "int4", "method": method} | ({"activations": activations} if activations else {})
    data = windows(name, "validation", CALIBRATION_TOKENS) if parse_scheme(scheme).takes_calibration else None
    start = time.process_time()
    with warnings.catch_warnings(action="ignore"):  # that a tied model's stream is not rotated
        qbench.quantize(model, scheme, calibration=data)
    seconds = time.process_time() - start
    with torch.no_grad():
        pairs = zip(log_probabilities(name, load(name)), log_probabilities(name, model), strict=True)
        return float(torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).double().mean()), seconds


@pytest.fixture
def kl(capsys):
    def printed(name, method, activations=None):
        value, seconds = measured(name, method, activations)
        with capsys.disabled():
            print(f"\n{name:<10}{activations or '':<16}{method:<20}KL {value:.4f}{seconds:>6.0f} core-seconds")
        return value

    return printed


@pytest.mark.parametrize(("name", "rounder"), [("smollm2", "gptq"), ("smollm2", "yaqa"), ("gpt2", "gptq")])
def test_spinquant_pays_with_the_tie_kept(kl, name, rounder):
    assert kl(name, f"spinquant+{rounder}") < kl(name, rounder)


def test_learning_beats_the_fixed_rotation_with_four_bit_activations(kl):
    assert kl("smollm2", "spinquant:untie", "int4:scale=32") < kl("smollm2", "rotate:untie", "int4:scale=32")
