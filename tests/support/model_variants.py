"""Tiny causal models with every way of attending: windows, biases, scaled rope, convolutions and recurrence."""

import functools

import pytest

import qbench
import tiny_models
from suite_files import language_model

LLAMA = tiny_models.ARCHITECTURES["llama"]
LONG_ROPE = {
    "rope_type": "longrope",
    "short_factor": [1.0] * 8,
    "long_factor": [4.0] * 8,
    "original_max_position_embeddings": 32,
}
MORE_ARCHITECTURES = {
    "gpt_neo": {"hidden_size": 64, "num_layers": 2, "num_heads": 4, "attention_types": [[["global", "local"], 1]]},
    "mpt": {"d_model": 64, "n_layers": 2, "n_heads": 4},
    "lfm2": {**LLAMA, "layer_types": ["conv", "full_attention"]},
    "jamba": {**LLAMA, "attn_layer_period": 2, "attn_layer_offset": 1, "num_experts": 1, "use_mamba_kernels": False},
    "rwkv": {"hidden_size": 64, "num_hidden_layers": 2},
    "gemma3_text": {**LLAMA, "head_dim": 16, "layer_types": ["sliding_attention", "full_attention"]},
}
VARIANTS = {
    **{name: (name, {}) for name in (*tiny_models.ARCHITECTURES, *MORE_ARCHITECTURES)},
    "eager": ("llama", {"attn_implementation": "eager"}),
    "alibi": ("falcon", {"alibi": True}),
    "short window": ("mistral", {"sliding_window": 4}),
    "long window": ("gemma3_text", {"sliding_window": 40}),
    "window over slots": ("gpt_neo", {"window_size": 40}),
    "long rope": ("phi3", {"rope_parameters": LONG_ROPE, "original_max_position_embeddings": 32}),
}


@functools.cache
def variant(name, scheme=None):
    architecture, overrides = VARIANTS[name]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny_models, "ARCHITECTURES", tiny_models.ARCHITECTURES | MORE_ARCHITECTURES)
        model = language_model(architecture, **overrides)
    if scheme:
        qbench.quantize(model, {"weights": scheme, "head": "int8"})
    return model
