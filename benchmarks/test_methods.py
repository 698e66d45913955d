"""The methods on SmolLM2-135M, calibrated on WikiText-2's validation split and scored on its test split."""

import functools

import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import qbench
from llm_compressor_peer import peer_gptq
from qbench_quantizers.planning.scheme import parse_scheme
from real_tasks import data_folder

pytestmark = pytest.mark.hub

MODEL = "HuggingFaceTB/SmolLM2-135M"
CONTEXT, CALIBRATION_TOKENS, SCORED_TOKENS = 512, 16384, 2048
PLAIN = {
    "int4": {"weights": "int4"},
    "mxfp4": {"weights": "mxfp4"},
    "mxfp4, high": {"weights": "mxfp4", "effort": "high"},
    "nvfp4": {"weights": "nvfp4"},
    "nvfp4, high": {"weights": "nvfp4", "effort": "high"},
    "q3_k_m": {"mix": "q3_k_m"},
    "int8-w8a8": {"weights": "int8", "activations": "int8"},
}


@functools.cache
def windows(split, tokens):
    rows = pd.read_parquet(data_folder() / "Salesforce/wikitext/wikitext-2-raw-v1" / f"{split}.parquet")
    text = "\n\n".join(rows["text"])[: 8 * tokens]
    ids = AutoTokenizer.from_pretrained(MODEL)(text, add_special_tokens=False, verbose=False).input_ids
    return torch.tensor(ids[:tokens]).view(-1, CONTEXT)


def load():
    return AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).eval()


@torch.no_grad()
def log_probabilities(model, ids):
    return model(ids[None], use_cache=False).logits[0, :-1].log_softmax(-1)


@functools.cache
def baseline():
    model = load()
    return [log_probabilities(model, ids) for ids in windows("test", SCORED_TOKENS)]


def kl_of(model):
    pairs = zip(baseline(), windows("test", SCORED_TOKENS), strict=True)
    terms = [(p.exp() * (p - log_probabilities(model, ids))).sum(-1) for p, ids in pairs]
    return float(torch.cat(terms).double().mean())


@functools.cache
def measured(plain, method):
    model, scheme = load(), PLAIN[plain] | {"method": method}
    data = windows("validation", CALIBRATION_TOKENS).split(1) if parse_scheme(scheme).needs_calibration else None
    plan = qbench.quantize(model, scheme, calibration=data)
    return kl_of(model), plan.nbytes


@pytest.fixture
def kl(capsys):
    def printed(plain, method="rtn"):
        value, nbytes = measured(plain, method)
        with capsys.disabled():
            print(f"\n{plain:<12}{method:<24}KL {value:.4f}{nbytes:>14,} bytes", flush=True)
        return value

    return printed


def test_gptq_cuts_the_kl_of_int4_by_30_percent(kl):
    nearest = kl("int4")
    assert nearest == pytest.approx(0.194, abs=0.002)
    assert kl("int4", "gptq") <= 0.7 * nearest


@pytest.mark.parametrize(
    ("plain", "method"),
    [
        ("int4", "hadamard"),
        ("int8-w8a8", "hadamard"),
        ("int8-w8a8", "smoothquant"),
        ("int4", "awq"),
        ("int4", "omniquant"),
        ("mxfp4", "gptq"),
        ("int4", "hadamard+gptq"),
    ],
)
def test_a_method_beats_its_plain_scheme(kl, plain, method):
    assert kl(plain, method) < kl(plain)


@pytest.mark.parametrize("plain", ["nvfp4", "mxfp4"])
def test_a_sweep_of_block_scales_pays(kl, plain):
    assert kl(f"{plain}, high", "imatrix") < kl(plain)


@pytest.mark.parametrize(("plain", "method"), [("int4", "omniquant+gptq"), ("q3_k_m", "gptq+finetune:steps=32")])
def test_learning_gains_on_gptq(kl, plain, method):
    assert kl(plain, method) < kl(plain, "gptq")


def test_gptq_is_within_10_percent_of_llm_compressor(kl, tmp_path, capsys):
    theirs, model = peer_gptq(MODEL, windows("validation", CALIBRATION_TOKENS), tmp_path), load()
    assert len(theirs) == 7 * model.config.num_hidden_layers
    assert not model.load_state_dict(theirs, strict=False).unexpected_keys
    peer = kl_of(model)
    with capsys.disabled():
        print(f"\n{'int4':<12}{'llm-compressor':<24}KL {peer:.4f}")
    assert kl("int4", "gptq") <= 1.1 * peer
