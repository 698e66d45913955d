"""Seeded, tiny, random models in eval mode. Keyword arguments override the config's."""

import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

VOCABULARY = 96

_SPECIAL_TOKENS = {"vocab_size": VOCABULARY, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
_SIZES = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
_LLAMA_LIKE = {**_SIZES, "intermediate_size": 96, "num_key_value_heads": 2, "max_position_embeddings": 128}
_GPT2_LIKE = {"n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 128}
_QWEN3_MOE = {**_LLAMA_LIKE, "head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}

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
    # Both have square experts, which would hide a wrong axis from a check of shapes.
    "qwen3_moe": _QWEN3_MOE,
    "gpt_oss": {
        **_LLAMA_LIKE,
        "intermediate_size": 64,
        "head_dim": 16,
        "num_local_experts": 4,
        "num_experts_per_tok": 2,
        "rope_parameters": {"rope_type": "default", "rope_theta": 10000.0},
    },
}


def tiny_config(architecture: str, **overrides):
    return AutoConfig.for_model(architecture, **{**_SPECIAL_TOKENS, **ARCHITECTURES[architecture], **overrides})


def tiny_model(architecture: str, seed: int = 0, **overrides):
    return _seeded(seed, lambda: AutoModelForCausalLM.from_config(tiny_config(architecture, **overrides)))


def _seeded(seed, build):
    """Biases are random too: transformers starts them at zero, which would hide a dropped one."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        model = build()
        for name, parameter in model.named_parameters():
            if name.endswith((".bias", "_proj_bias")):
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


def tiny_qwen3_vl_moe(seed: int = 0):
    """It takes token ids alone, or `picture_and_text()`."""
    rope = {"rope_type": "default", "rope_theta": 10000.0, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 64, "num_heads": 2, "out_hidden_size": 64}
    vision |= {"patch_size": 4, "num_position_embeddings": 16, "deepstack_visual_indexes": [0]}
    config = AutoConfig.for_model(
        "qwen3_vl_moe",
        text_config={**_SPECIAL_TOKENS, **_QWEN3_MOE, "vocab_size": VOCABULARY + 4, "rope_parameters": rope},
        vision_config=vision,
        image_token_id=VOCABULARY,
        video_token_id=VOCABULARY + 1,
        vision_start_token_id=VOCABULARY + 2,
        vision_end_token_id=VOCABULARY + 3,
    )
    return _seeded(seed, lambda: AutoModelForImageTextToText.from_config(config))


def picture_and_text(seed: int = 0):
    """Keyword arguments for `tiny_qwen3_vl_moe`: 4 x 4 patches, which merge into four tokens."""
    ids = torch.tensor([[5, VOCABULARY + 2, *[VOCABULARY] * 4, VOCABULARY + 3, 17, 42]])
    return {
        "input_ids": ids,
        "mm_token_type_ids": (ids == VOCABULARY).long(),
        "pixel_values": torch.randn(16, 3 * 2 * 4 * 4, generator=torch.Generator().manual_seed(seed)),
        "image_grid_thw": torch.tensor([[1, 4, 4]]),
    }


def tiny_cnn(seed: int = 0):
    """A plain, a depthwise and a pointwise convolution, then a linear layer. It takes `images()`."""
    return _seeded(
        seed,
        lambda: nn.Sequential(
            *(nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 32, 3, stride=2, groups=32), nn.Conv2d(32, 64, 1), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 10)),
        ),
    )


def images(batch: int = 2, seed: int = 0) -> torch.Tensor:
    return torch.randn(batch, 3, 9, 9, generator=torch.Generator().manual_seed(seed))


def decoded_twin(float_copy, quantized, plan):
    """Gives a float copy of a model the values that the quantized model's packed parameters read as."""
    with torch.no_grad():
        for entry in plan.entries:
            if entry.format:
                float_copy.get_parameter(entry.name).copy_(quantized.get_parameter(entry.name))
    return float_copy


def token_ids(batch: int = 2, length: int = 7, seed: int = 0) -> torch.Tensor:
    return torch.randint(3, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(seed))
