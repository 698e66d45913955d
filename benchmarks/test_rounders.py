"""The rounders on two models, calibrated on WikiText-2's validation split, and scored on its test split and on code."""

import os
import time
from pathlib import Path

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qbench
from real_tasks import data_folder

pytestmark = pytest.mark.hub

CONTEXT, CALIBRATION_WINDOWS, TEST_WINDOWS, CODE_WINDOWS = 512, 16, 6, 2
SCHEMES = {"HuggingFaceTB/SmolLM2-135M-Instruct": {"weights": "q4_0"}, "openai-community/gpt2": {"mix": "q4_k_m"}}


def wikitext(split):
    return "".join(
        pd.read_parquet(data_folder() / "Salesforce/wikitext/wikitext-2-raw-v1" / f"{split}.parquet")["text"]
    )


def code():
    """The openings of some modules of Python's own library."""
    paths = sorted(Path(os.__file__).parent.glob("*.py"))[:60]
    return "".join(path.read_text(encoding="utf-8")[:6000] for path in paths)


def windows(name, text, count):
    """Spread evenly over the text."""
    ids = torch.tensor(AutoTokenizer.from_pretrained(name)(text, verbose=False).input_ids)
    return [ids[index * (len(ids) // count) :][None, :CONTEXT] for index in range(count)]


def load(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()


@torch.no_grad()
def kl(reference, model, scored):
    pairs = ([one(ids, use_cache=False).logits[0].log_softmax(-1) for one in (reference, model)] for ids in scored)
    return sum(float((p.exp() * (p - q)).sum(-1).mean()) for p, q in pairs) / len(scored)


@pytest.mark.parametrize("name", SCHEMES)
def test_each_rounder_beats_the_one_before(name, capsys):
    reference, calibration = load(name), windows(name, wikitext("validation"), CALIBRATION_WINDOWS)
    scored, found = [windows(name, wikitext("test"), TEST_WINDOWS), windows(name, code(), CODE_WINDOWS)], []
    for method in ("gptq", "qronos", "yaqa"):
        model, start = load(name), time.process_time()
        qbench.quantize(model, SCHEMES[name] | {"method": method}, calibration=calibration)
        seconds = time.process_time() - start
        on_text, on_code = (kl(reference, model, one) for one in scored)
        found.append(on_text)
        with capsys.disabled():
            print(
                f"\n{name:<40}{method:<8}KL {on_text:.4f}, on code {on_code:.4f}{seconds:6.0f} CPU seconds", flush=True
            )
    assert found == sorted(found, reverse=True)
