"""Long sequences, scaled down: no tensor grows with the square of the length, or with length times vocabulary."""

import copy

import numpy as np
import pytest
import torch
from torch.overrides import TorchFunctionMode

import qbench
from loaded_models import against_stored_baseline
from qbench.backends.torch.scoring import logits, reference
from qbench.workloads.text.windows import cut_windows
from tiny_models import ARCHITECTURES, tiny_model

LENGTH, VOCABULARY = 1024, 1024
IDS = torch.randint(3, 90, (LENGTH,), generator=torch.Generator().manual_seed(0)).tolist()
NARROW = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 2, "num_key_value_heads": 1}


class LargestTensor(TorchFunctionMode):
    elements = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
        return result


@pytest.mark.parametrize(
    ("architecture", "overrides", "scheme"),
    [
        ("llama", {}, {"kv_cache": "int4"}),
        ("llama", {}, {"kv_cache": "int8", "weights": "int8", "head": "int8", "activations": "int8"}),
        ("llama", {}, {"matmuls": "int8"}),
        ("mistral", {"sliding_window": 100}, {"kv_cache": "int4"}),
        ("gemma2", {"sliding_window": 100}, {"kv_cache": "fp8"}),
    ],
)
def test_a_long_window_takes_little_room_and_gives_the_plain_kl(architecture, overrides, scheme, monkeypatch):
    for name, value in {"_SLICE_ELEMENTS": 64 * VOCABULARY, "_LONGEST_PASS": 256, "_PASS_TOKENS": 64}.items():
        monkeypatch.setattr(logits, name, value)
    sizes = {"vocab_size": VOCABULARY, "max_position_embeddings": LENGTH, "initializer_range": 0.2}
    baseline = tiny_model(architecture, **NARROW, **sizes, **overrides)
    qbench.quantize(model := copy.deepcopy(baseline), scheme)
    with LargestTensor() as largest:
        samples, _ = against_stored_baseline(baseline, model, cut_windows(IDS, LENGTH, LENGTH, baseline))
    assert 64 * VOCABULARY <= largest.elements <= LENGTH * LENGTH / 8
    with torch.no_grad():  # in one pass, and through a cache, as the model would be served
        p, q = (one(torch.tensor([IDS]), use_cache=True).logits[0, :-1].double() for one in (baseline, model))
    kl = (p.softmax(1) * (p.log_softmax(1) - q.log_softmax(1))).sum(1).mean()
    assert samples.kl == [pytest.approx(float(kl), rel=0.01)]
    assert samples.kl[0] > 1e-6


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_passes_over_a_cache_give_the_logits_of_one_pass(architecture, monkeypatch):
    monkeypatch.setattr(logits, "_LONGEST_PASS", 16)
    monkeypatch.setattr(logits, "_PASS_TOKENS", 16)
    model, lengths = tiny_model(architecture, attn_implementation="eager"), []
    with torch.no_grad():
        expected = model(torch.tensor([IDS[:40]])).logits[0, 20:]
        model.get_input_embeddings().register_forward_pre_hook(lambda _, args: lengths.append(args[0].shape[1]))
        actual = torch.cat(list(reference.sequence_logits(model, IDS[:40], 20)))
    np.testing.assert_allclose(actual, expected, atol=1e-5)
    assert max(lengths) == (40 if architecture == "mamba" else 16)
