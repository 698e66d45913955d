"""A transformers config as GGUF's keys. One under which llama.cpp would compute something else is refused."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NoReturn

import torch
from torch import Tensor

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.conversion.families import Family, family_of

WINDOW, WINDOW_PERIOD = "attention.sliding_window", "attention.sliding_window_pattern"
SCALING = "rope.scaling."
MAGNITUDE, ORIGINAL_CONTEXT = f"{SCALING}attn_factor", f"{SCALING}original_context_length"

_SLIDING, _FULL = "sliding_attention", "full_attention"


@dataclass
class Hyperparameters:
    values: dict[str, Any]  # by GGUF's key, less the architecture's name in front
    rope_factors: dict[str, Tensor] = field(default_factory=dict)  # tensors that each rotary frequency is divided by
    notices: list[str] = field(default_factory=list)


def hyperparameters(whole: Any) -> Hyperparameters:
    """Translate a config, which may hold a language model's beside a tower's."""
    family, config = family_of(whole.model_type), whole.get_text_config()
    for key, allowed in {"is_causal": (True, None), **family.fixed}.items():
        if (value := getattr(config, key, allowed[0])) not in allowed:
            _refuse(key, value, f"llama.cpp computes only {allowed[0]!r}")
    found = Hyperparameters(
        {
            "block_count": config.num_hidden_layers,
            "context_length": config.max_position_embeddings,
            "embedding_length": config.hidden_size,
            "vocab_size": config.vocab_size,
            "attention.head_count": config.num_attention_heads,
        }
    )
    if family.architecture == "gpt2":
        found.values["feed_forward_length"] = config.n_inner or 4 * config.hidden_size
        found.values["attention.layer_norm_epsilon"] = float(config.layer_norm_epsilon)
        return found

    size = head_size(config)
    if family.heads_fill_width and size * config.num_attention_heads != config.hidden_size:
        _refuse("head_dim", size, f"llama.cpp's {family.architecture} has heads that fill the hidden size exactly")
    found.values |= {
        "feed_forward_length": config.intermediate_size,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": float(config.rms_norm_eps),
    }
    _add_rope(found, config, family)
    for kind, keys in ((int, family.counts), (float, family.factors)):
        for key, own in keys.items():
            if (value := getattr(config, own)) is not None or family.defaults.get(key) != 0:
                found.values[key] = kind(_positive(own, value))
    if family.has_experts and found.values["expert_used_count"] > found.values["expert_count"]:
        _refuse("num_experts_per_tok", config.num_experts_per_tok, "there are fewer experts")
    if family.deepest:
        _add_score_scale(found, config, family)
    if family.window_period:
        _add_windows(found, config, family)
    elif (window := sliding_window(whole)) and window < found.values["context_length"]:
        found.values["context_length"] = window
        found.notices.append(
            f"the file's context is {window:,} tokens, the model's sliding window: llama.cpp's {family.architecture} "
            "has no such window, and beyond it would differ from transformers"
        )
    return found


def sliding_window(config: Any) -> int | None:
    """The fewest tokens that any layer attends to, if that is not all of them and llama.cpp would ignore it."""
    family = family_of(config.model_type)
    slides = family.always_slides or _SLIDING in (getattr(config, "layer_types", None) or ())
    return getattr(config, "sliding_window", None) if slides and not family.window_period else None


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _add_windows(found: Hyperparameters, config: Any, family: Family) -> None:
    """A file gives the sliding layers by a period: the last layer of each so many sees the whole text."""
    slides = [kind == _SLIDING for kind in config.layer_types]
    periods = [family.window_period or 1] * any(slides) + list(range(1, len(slides) + 2))
    period = next((one for one in periods if slides == [(at + 1) % one > 0 for at in range(len(slides))]), None)
    if period is None:
        _refuse("layer_types", config.layer_types, "llama.cpp's full layers come at even steps, after sliding ones")
    if WINDOW in family.defaults and not any(slides):
        _refuse("layer_types", config.layer_types, f"llama.cpp's {family.architecture} needs a sliding layer")
    if any(slides):
        found.values[WINDOW] = int(_positive("sliding_window", config.sliding_window))
    if all(slides):
        found.notices.append("every layer has a sliding window, which older builds of llama.cpp cannot run")
    if period != family.window_period:
        found.values[WINDOW_PERIOD] = period


def _add_score_scale(found: Hyperparameters, config: Any, family: Family) -> None:
    """No key holds Gemma's divisor of the attention scores. Rope's magnitude scales Q and K, so it can stand in."""
    is_deepest = config.num_hidden_layers == family.deepest
    assumed = config.hidden_size // config.num_attention_heads if is_deepest else head_size(config)
    if (own := _positive("query_pre_attn_scalar", config.query_pre_attn_scalar)) != assumed:
        found.values[MAGNITUDE] = (assumed / own) ** 0.25
        found.notices.append(
            f"query_pre_attn_scalar is {own}, and llama.cpp assumes {assumed}: the file makes up for it with "
            f"{MAGNITUDE}, which another runtime may ignore"
        )


def _add_rope(found: Hyperparameters, config: Any, family: Family) -> None:
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    rope = config.rope_parameters
    if _FULL in rope:  # each kind of layer has its own
        rope, sliding = rope[_FULL], rope[_SLIDING]
        _rope_type(sliding, (), "llama.cpp does not scale rope in sliding layers")
        found.values["rope.freq_base_swa"] = float(sliding["rope_theta"])
    kind = _rope_type(rope, family.rope_types, f"llama.cpp's {family.architecture} has no such scaling")
    size = int(head_size(config) * (share := rope.get("partial_rotary_factor", 1)))
    if share != 1 and not (family.partial_rope and 0 < share < 1 and size % 2 == 0):
        _refuse("partial_rotary_factor", share, f"llama.cpp's {family.architecture} cannot rotate that part of a head")
    found.values |= {"rope.dimension_count": size, "rope.freq_base": float(rope["rope_theta"])}
    if kind == "default":
        return
    if rope.get("factor") is not None and rope["factor"] <= 0:
        _refuse("factor", rope["factor"], "rope is scaled by a positive number")
    if kind == "linear":
        found.values |= {f"{SCALING}type": kind, f"{SCALING}factor": float(rope["factor"])}
        return
    if kind == "longrope":
        for length in ("long", "short"):
            if len(factors := rope[f"{length}_factor"]) != size // 2 or min(factors) <= 0:
                _refuse(f"{length}_factor", factors, f"it takes {size // 2} positive numbers")
            found.rope_factors[f"rope_factors_{length}.weight"] = torch.tensor(
                factors, dtype=torch.float32, device="cpu"
            )

    frequencies, magnitude = ROPE_INIT_FUNCTIONS[kind](config, "cpu")
    original = int(rope["original_max_position_embeddings"])
    if kind == "llama3":
        unscaled = rope["rope_theta"] ** -(torch.arange(0, size, 2, dtype=torch.float64, device="cpu") / size)
        found.rope_factors["rope_freqs.weight"] = (unscaled / frequencies).float()
    elif kind == "longrope":
        found.values |= {ORIGINAL_CONTEXT: original, MAGNITUDE: float(magnitude)}
        found.notices.append(
            f"llama.cpp takes the rope factors for long texts whenever it is given a context over {original:,} tokens, "
            "and transformers only once a text is that long"
        )
    else:
        found.values |= _yarn(rope, float(rope["factor"] or config.max_position_embeddings / original), magnitude)


def _rope_type(rope: Mapping[str, Any], scalings: tuple[str, ...], cause: str) -> str:
    if (kind := rope.get("rope_type", "default")) not in ("default", *scalings):
        _refuse("rope_type", kind, cause)
    return str(kind)


def _yarn(rope: Mapping[str, Any], factor: float, magnitude: float) -> dict[str, Any]:
    for key, fixed in {"beta_fast": 32, "beta_slow": 1, "truncate": True}.items():
        if rope.get(key) not in (None, fixed):
            _refuse(key, rope[key], f"a file cannot change llama.cpp's {fixed!r}")
    if factor < 1:
        _refuse("factor", factor, "llama.cpp's YaRN only lengthens a context")
    keys = {f"{SCALING}type": "yarn", f"{SCALING}factor": factor}
    keys[ORIGINAL_CONTEXT] = int(rope["original_max_position_embeddings"])
    # llama.cpp applies the magnitude of the YaRN paper by itself, and a file holds what remains.
    if not math.isclose(remainder := magnitude / (1 + 0.1 * math.log(factor)), 1):
        keys[MAGNITUDE] = remainder
    return keys


def _positive(key: str, value: object) -> float:
    """llama.cpp takes a 0 for a key that is not set."""
    if not isinstance(value, int | float) or not 0 < value < math.inf:
        _refuse(key, value, "llama.cpp needs a positive number there")
    return value


def _refuse(key: str, value: object, cause: str) -> NoReturn:
    raise QbenchError(f"config.json: {key} is {value!r}, and {cause}. No GGUF file can stand for this model.")
