"""Seeded, tiny, random language models in eval mode. Keyword arguments override the config's."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 96

_SPECIAL_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA_LIKE = {**_SIZES, "intermediate_size": 96, "num_key_value_heads": 2, "max_position_embeddings": 128}
_GPT2_LIKE = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128}

ARCHITECTURES = {
    "gpt2": _GPT2_LIKE,
    "gptj": {**_GPT2_LIKE, "rotary_dim": 8},
    "llama": _LLAMA_LIKE,
    "mistral": _LLAMA_LIKE,
    "qwen2": _LLAMA_LIKE,
    "qwen3": {**_LLAMA_LIKE, "head_dim": 16},
    "gemma2": {**_LLAMA_LIKE, "head_dim": 16},
    "olmo": _LLAMA_LIKE,
    "phi": _LLAMA_LIKE,
    "phi3": _LLAMA_LIKE,
    "gpt_neox": {**_SIZES, "intermediate_size": 96},
    "opt": {**_SIZES, "ffn_dim": 96, "word_embed_proj_dim": 64, "max_position_embeddings": 128},
    "falcon": _SIZES,
    "bloom": _SIZES,
    "mamba": {"hidden_size": 64, "num_hidden_layers": 2, "state_size": 4},
    "mixtral": {**_LLAMA_LIKE, "num_local_experts": 8},
}


def tiny_config(architecture: str, **overrides):
    return AutoConfig.for_model(architecture, **{**_SPECIAL_TOKENS, **ARCHITECTURES[architecture], **overrides})


def tiny_model(architecture: str, seed: int = 0, **overrides):
    """Biases are random too: transformers starts them at zero, which would hide a dropped one."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = AutoModelForCausalLM.from_config(tiny_config(architecture, **overrides))
        for name, parameter in model.named_parameters():
            if name.endswith(".bias"):
                parameter.data += 0.02 * torch.randn_like(parameter)
    return model.eval()


def meta_model(architecture: str, **overrides):
    """A model with shapes but no values, so it can be of any size."""
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(tiny_config(architecture, **overrides))


def tiny_gpt2(seed: int = 0, **overrides):
    """Conv1D layers, and a head tied to the embedding."""
    return tiny_model("gpt2", seed, **overrides)


def tiny_llama(seed: int = 0, *, tied: bool = False, **overrides):
    """Grouped-query attention, unless `num_key_value_heads=4` is passed."""
    return tiny_model("llama", seed, tie_word_embeddings=tied, **overrides)


def token_ids(batch: int = 2, length: int = 7, seed: int = 0) -> torch.Tensor:
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))
