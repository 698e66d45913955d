"""The memory that scoring takes at 32k tokens of context and a vocabulary of 150k, with a quantized KV cache.

The model has one narrow layer, so what is measured is the harness. All of the window's logits would take 20 GB.
"""

import copy
import time
from dataclasses import replace

import pytest
import torch

import qbench
from loaded_models import against_stored_baseline
from qbench.system import memory
from qbench.workloads.text.windows import cut_windows
from tiny_models import tiny_model

CONTEXT, VOCABULARY, SCORED = 32_768, 151_936, 1024
SIZES = {"num_hidden_layers": 1, "hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
ATTENTION = {"causal": ("llama", {}), "sliding": ("mistral", {}), "eager": ("llama", {"attn_implementation": "eager"})}


@pytest.mark.parametrize("attention", ATTENTION)
def test_a_reply_at_the_end_of_a_long_context(attention, capsys):
    architecture, overrides = ATTENTION[attention]
    baseline = tiny_model(architecture, vocab_size=VOCABULARY, max_position_embeddings=CONTEXT, **SIZES, **overrides)
    qbench.quantize(model := copy.deepcopy(baseline), {"kv_cache": "int4"})
    ids = torch.randint(3, VOCABULARY, (CONTEXT,), generator=torch.Generator().manual_seed(0)).tolist()
    windows, found = replace(cut_windows(ids, CONTEXT, CONTEXT, baseline), first=CONTEXT - 1 - SCORED), []
    before, start = memory.resident_bytes(), time.process_time()
    peak = memory.peak_bytes(lambda: found.extend(against_stored_baseline(baseline, model, windows))) - before
    with capsys.disabled():
        print(f"\n{attention}: {peak / 1e6:,.0f} MB above the models, {time.process_time() - start:.0f} CPU seconds")
    assert (found[0].positions, found[0].kl[0] > 0) == ([SCORED], True)
    assert peak < 1e9
