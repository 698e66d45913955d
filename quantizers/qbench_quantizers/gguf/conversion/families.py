"""The models that qbench converts itself, and how llama.cpp computes each. This module imports no torch."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from qbench_quantizers.common.errors import QbenchError

_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_python_tanh")
_SILU = {"hidden_act": ("silu", "swish")}
_NO_BIAS = {"attention_bias": (False,)}
_EXPERTS = {"expert_count": "num_local_experts", "expert_used_count": "num_experts_per_tok"}


@dataclass(frozen=True)
class Family:
    """What sets a model apart from a plain Llama. GGUF's keys are written without the architecture's name in front."""

    architecture: str  # GGUF's general.architecture
    fixed: Mapping[str, tuple[object, ...]]  # the config's keys for which llama.cpp computes only these values
    counts: Mapping[str, str] = field(default_factory=dict)  # further integers: GGUF's key, and the config's
    factors: Mapping[str, str] = field(default_factory=dict)  # the same for floats
    defaults: Mapping[str, float] = field(default_factory=dict)  # llama.cpp's, where a file lacks a key. 0 is "none"
    rope_types: tuple[str, ...] = ("linear", "yarn")  # its scalings
    partial_rope: bool = False  # whether it can rotate only a part of each head
    pairs_rows: bool = False  # llama.cpp rotates neighbouring rows of a head together, not rows half a head apart
    heads_fill_width: bool = False  # llama.cpp takes the heads together to be as wide as the model
    norm_offset: float = 0.0  # what the model adds to a norm's weight as it runs, and a file holds added
    always_slides: bool = False  # the config's sliding_window holds for every layer
    window_period: int | None = None  # llama.cpp slides in all but the last of each so many layers; None for never
    # llama.cpp divides scores by the root of the head size, but at this depth by that of the width over the heads.
    deepest: int | None = None
    own_head: bool = True  # whether a file can hold a head apart from the embedding
    scales_matrices: bool = False  # whether llama.cpp multiplies every layer's products by NVFP4's `scale` tensors
    may_lose_tokens: bool = False  # whether published files often lack the embedding's last rows, which no token has
    language_model: str | None = None  # the module that a file holds, with the head, where there is a tower beside it

    @property
    def has_experts(self) -> bool:
        return "expert_count" in self.counts


_LLAMA = Family("llama", _SILU, rope_types=("linear", "yarn", "llama3"), pairs_rows=True, scales_matrices=True)
_GEMMA = {"hidden_activation": _TANH_GELUS, "use_bidirectional_attention": (False, None), **_NO_BIAS}
_GEMMA3 = Family(
    "gemma3",
    _GEMMA | {"attn_logit_softcapping": (None,)},
    factors={"final_logit_softcapping": "final_logit_softcapping"},
    defaults={"final_logit_softcapping": 0.0, "rope.freq_base_swa": 10000.0},
    rope_types=("linear",),
    norm_offset=1.0,
    window_period=6,
    deepest=62,
)
_GRANITE = Family(
    "granite",
    _SILU,
    factors={
        "attention.scale": "attention_multiplier",
        "embedding_scale": "embedding_multiplier",
        "residual_scale": "residual_multiplier",
        "logit_scale": "logits_scaling",
    },
    defaults={"embedding_scale": 1.0, "residual_scale": 1.0, "rope.scaling.finetuned": True},  # False turns rope off
    pairs_rows=True,
)

# By transformers' model_type.
FAMILIES = {
    "gemma2": Family(
        "gemma2",
        _GEMMA | {"tie_word_embeddings": (True,)},
        factors={key: key for key in ("attn_logit_softcapping", "final_logit_softcapping")},
        defaults={"attn_logit_softcapping": 50.0, "final_logit_softcapping": 30.0, "attention.sliding_window": 4096},
        rope_types=(),
        norm_offset=1.0,
        window_period=2,
        deepest=46,
        own_head=False,
    ),
    # With the tower, transformers does not cap the logits.
    "gemma3": replace(
        _GEMMA3,
        fixed={**_GEMMA3.fixed, "final_logit_softcapping": (None,)},
        may_lose_tokens=True,
        language_model="model.language_model",
    ),
    "gemma3_text": _GEMMA3,
    "gpt2": Family(
        "gpt2",
        {
            "activation_function": _TANH_GELUS,
            "scale_attn_weights": (True,),
            "scale_attn_by_inverse_layer_idx": (False,),
            "add_cross_attention": (False,),
        },
    ),
    "granite": _GRANITE,
    "granitemoe": replace(_GRANITE, architecture="granitemoe", counts=_EXPERTS),
    "llama": _LLAMA,
    "mistral": replace(_LLAMA, always_slides=True),
    "mixtral": replace(_LLAMA, counts=_EXPERTS, always_slides=True, scales_matrices=False),
    "phi3": Family(
        "phi3", _SILU, rope_types=("longrope",), partial_rope=True, heads_fill_width=True, always_slides=True
    ),
    "qwen2": Family("qwen2", _SILU, heads_fill_width=True),
    "qwen3": Family("qwen3", _SILU | _NO_BIAS, scales_matrices=True),
    "qwen3_moe": Family(
        "qwen3moe",
        {**_SILU, **_NO_BIAS, "norm_topk_prob": (True,), "decoder_sparse_step": (1,), "mlp_only_layers": ([], None)},
        counts=_EXPERTS | {"expert_count": "num_experts", "expert_feed_forward_length": "moe_intermediate_size"},
        always_slides=True,
    ),
}


def family_of(model_type: object) -> Family:
    if model_type is None:
        raise QbenchError("config.json has no model_type. Name a folder written by `save_pretrained`.")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise QbenchError(
            f'the architecture "{model_type}" is not supported here: qbench matches a GGUF file\'s tensors only with '
            f"those of {', '.join(FAMILIES)}. `qbench gguf convert` and `qbench gguf quantize` take others, and "
            'runtime = "llama.cpp" scores them.'
        )
    return FAMILIES[model_type]
