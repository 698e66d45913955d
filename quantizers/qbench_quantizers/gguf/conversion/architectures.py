"""How a transformers model maps to a GGUF file: its hyperparameters, and the tensor of each parameter."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NoReturn

import gguf
import torch
from torch import Tensor

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.conversion.families import FAMILIES
from qbench_quantizers.kinds import is_transposed

EMBEDDING, HEAD, ROPE_FACTORS = "token_embd.weight", "output.weight", "rope_freqs.weight"

_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu_python_tanh")


@dataclass(frozen=True)
class TensorMapping:
    """A model's parameter and its tensor in a GGUF file. A tied head has one too, which a file may leave out."""

    parameter: str
    tensor: str
    shape: tuple[int, ...]  # in the file, so [out, in]
    transposed: bool  # the model holds it [in, out]
    # llama.cpp's Llama rotates neighbouring rows of a head together, and transformers' rows half a head apart.
    head_size: int | None

    def to_file(self, rows: Tensor) -> Tensor:
        """Reorder the rows of whole heads from the model's order to the file's."""
        return rows if self.head_size is None else _regroup(rows, 2, self.head_size // 2)

    def to_model(self, rows: Tensor) -> Tensor:
        """Reverse `to_file`. Each row is packed alone, so the rows may be bytes."""
        return rows if self.head_size is None else _regroup(rows, self.head_size // 2, 2)


class Hyperparameters(NamedTuple):
    values: dict[str, Any]  # by GGUF's key, less the architecture's name in front
    rope_factors: Tensor | None = None  # what each rotary frequency is divided by
    notices: Sequence[str] = ()


def architecture_of(model_type: object) -> str:
    if model_type is None:
        raise QbenchError("config.json has no model_type. Name a folder written by `save_pretrained`.")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise QbenchError(
            f'the architecture "{model_type}" is not supported with GGUF files, only {", ".join(FAMILIES)}.'
        )
    return FAMILIES[model_type]


def tensor_mappings(model: Any) -> list[TensorMapping]:
    """Return a mapping for each name of each parameter, in the model's order. It may be on the meta device."""
    config = getattr(model, "config", None)
    if config is None or not hasattr(model, "lm_head"):
        raise QbenchError(
            f"a GGUF file holds a causal language model, and this is a {type(model).__name__}. "
            "Pass what AutoModelForCausalLM loads."
        )
    architecture = architecture_of(config.model_type)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers)
    found = []
    for name, parameter in model.named_parameters(remove_duplicate=False):
        tensor = names.get_name(name, try_suffixes=(".weight", ".bias"))
        if tensor is None:
            raise QbenchError(f"{name}: llama.cpp's {architecture} has no such tensor. Use the unmodified model.")
        transposed = parameter.ndim == 2 and is_transposed(model.get_submodule(name.rpartition(".")[0]))
        rotated = architecture == "llama" and tensor.split(".")[-2] in ("attn_q", "attn_k")
        shape = tuple(parameter.shape)[:: -1 if transposed else 1]
        found.append(TensorMapping(name, tensor, shape, transposed, _head_size(config) if rotated else None))
    return found


def hyperparameters(config: Any) -> Hyperparameters:
    """Translate a config to GGUF's keys. Refuse one under which llama.cpp would compute something else."""
    architecture = architecture_of(config.model_type)
    _require(config, "is_causal", True, None)
    values = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "vocab_size": config.vocab_size,
        "attention.head_count": config.num_attention_heads,
    }
    if architecture == "gpt2":
        _require(config, "activation_function", *_TANH_GELUS)
        _require(config, "scale_attn_weights", True)
        _require(config, "scale_attn_by_inverse_layer_idx", False)
        _require(config, "add_cross_attention", False)
        values["feed_forward_length"] = config.n_inner or 4 * config.hidden_size
        return Hyperparameters(values | {"attention.layer_norm_epsilon": float(config.layer_norm_epsilon)})

    _require(config, "hidden_act", "silu", "swish")
    head_size = _head_size(config)
    if architecture == "qwen2" and head_size * config.num_attention_heads != config.hidden_size:
        _refuse("head_dim", head_size, "llama.cpp's qwen2 has heads that fill the hidden size exactly")
    if architecture == "qwen3":
        _require(config, "attention_bias", False)
    scaling, factors = _rope_scaling(config, architecture)
    values |= {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_size,
        "attention.value_length": head_size,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
        "rope.dimension_count": head_size,
        "rope.freq_base": float(config.rope_parameters["rope_theta"]),
        **scaling,
    }
    notices = []
    if (window := sliding_window(config)) and window < values["context_length"]:
        values["context_length"] = window
        notices.append(
            f"the file's context is {window:,} tokens, the model's sliding window: llama.cpp's {architecture} has "
            "no such window, and beyond it would differ from transformers"
        )
    return Hyperparameters(values, factors, notices)


def sliding_window(config: Any) -> int | None:
    """The fewest tokens that any layer attends to, if that is not all of them."""
    slides = config.model_type == "mistral" or "sliding_attention" in (getattr(config, "layer_types", None) or ())
    return config.sliding_window if slides else None


def _rope_scaling(config: Any, architecture: str) -> tuple[dict[str, Any], Tensor | None]:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    kind = rope.get("rope_type", "default")
    if rope.get("partial_rotary_factor", 1) != 1:
        _refuse("partial_rotary_factor", rope["partial_rotary_factor"], "llama.cpp rotates the whole of each head")
    if kind == "default":
        return {}, None
    if kind not in ("linear", "yarn", "llama3") or (kind == "llama3" and architecture != "llama"):
        _refuse("rope_type", kind, f"llama.cpp's {architecture} has no such scaling")
    if rope["factor"] is not None and rope["factor"] <= 0:
        _refuse("factor", rope["factor"], "rope is scaled by a positive number")
    if kind == "linear":
        return {"rope.scaling.type": kind, "rope.scaling.factor": float(rope["factor"])}, None

    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
    if kind == "llama3":
        size = _head_size(config)
        unscaled = rope["rope_theta"] ** -(torch.arange(0, size, 2, dtype=torch.float64, device="cpu") / size)
        return {}, (unscaled / frequencies).float()

    for key, fixed in {"beta_fast": 32, "beta_slow": 1, "truncate": True}.items():
        if rope.get(key) not in (None, fixed):
            _refuse(key, rope[key], f"a file cannot change llama.cpp's {fixed!r}")
    original = rope["original_max_position_embeddings"]
    factor = float(rope["factor"] or config.max_position_embeddings / original)
    if factor < 1:
        _refuse("factor", factor, "llama.cpp's YaRN only lengthens a context")
    scaling = {"rope.scaling.type": kind, "rope.scaling.factor": factor}
    scaling["rope.scaling.original_context_length"] = int(original)
    # llama.cpp applies the magnitude of the YaRN paper by itself, and a file holds what remains.
    if not math.isclose(remainder := magnitude / (1 + 0.1 * math.log(factor)), 1):
        scaling["rope.scaling.attn_factor"] = remainder
    return scaling, None


def _head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _regroup(rows: Tensor, outer: int, inner: int) -> Tensor:
    return torch.unflatten(rows, 0, (-1, outer, inner)).transpose(1, 2).flatten(0, 2)


def _require(config: Any, key: str, *allowed: object) -> None:
    if (value := getattr(config, key, allowed[0])) not in allowed:
        _refuse(key, value, f"llama.cpp computes only {allowed[0]!r}")


def _refuse(key: str, value: object, cause: str) -> NoReturn:
    raise QbenchError(f"config.json: {key} is {value!r}, and {cause}. No GGUF file can stand for this model.")
