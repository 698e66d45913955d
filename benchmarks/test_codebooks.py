"""GPTQ beside the imatrix encoder in the IQ types, on GPT-2, whose widths are multiples of 256.

Both calibrate on WikiText-2's validation split. They are scored on its test split, and on Python code.
"""

import argparse
import functools
import inspect
import time

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qbench
from real_tasks import data_folder

pytestmark = pytest.mark.hub

MODEL = "openai-community/gpt2"
CONTEXT, CALIBRATION_WINDOWS, SCORED_WINDOWS = 256, 32, 8


@functools.cache
def windows(source, count):
    """Spread evenly over the text."""
    if source == "code":
        text = inspect.getsource(argparse)
    else:
        text = "".join(
            pd.read_parquet(data_folder() / f"Salesforce/wikitext/wikitext-2-raw-v1/{source}.parquet")["text"]
        )
    ids = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text, verbose=False).input_ids).unfold(0, CONTEXT, CONTEXT)
    return ids[torch.linspace(0, len(ids) - 1, count).long()]


@functools.cache
def baseline(source):
    return list(log_probabilities(AutoModelForCausalLM.from_pretrained(MODEL).eval(), source))


def log_probabilities(model, source):
    for ids in windows(source, SCORED_WINDOWS).split(1):
        with torch.no_grad():
            yield model(ids, use_cache=False).logits[0].log_softmax(-1)


def measured(kind, method):
    """The KL on prose and on code, and the CPU seconds of calibrating and rounding."""
    model, data = AutoModelForCausalLM.from_pretrained(MODEL).eval(), windows("validation", CALIBRATION_WINDOWS)
    started = time.process_time()
    qbench.quantize(model, {"weights": kind, "method": method}, calibration=data.split(4))
    seconds = time.process_time() - started

    def kl(source):
        pairs = zip(baseline(source), log_probabilities(model, source), strict=True)
        return float(torch.cat([(p.exp() * (p - q)).sum(-1) for p, q in pairs]).double().mean())

    return kl("test"), kl("code"), seconds


@pytest.mark.parametrize("kind", ["iq3_xxs", "iq2_xs", "iq1_m"])
def test_gptq_beats_the_imatrix_encoder(kind, capsys):
    found = {method: measured(kind, method) for method in ("imatrix", "gptq")}
    with capsys.disabled():
        for method, (prose, code, seconds) in found.items():
            print(f"\n{kind:<9}{method:<9}KL {prose:.3f}, on code {code:.3f}, in {seconds:.0f} s", flush=True)
    assert found["gptq"][0] < 0.7 * found["imatrix"][0]
