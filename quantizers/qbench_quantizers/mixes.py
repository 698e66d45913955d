"""Which type each tensor gets under one of llama-quantize's mixes, as of llama.cpp b9222."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from qbench_quantizers.formats import fitting_format, get_format


@dataclass(frozen=True)
class ModelFacts:
    """All that a mix asks about a model beyond its tensors' names and shapes."""

    architecture: str  # as in GGUF's general.architecture
    layers: int
    heads: int = 1
    kv_heads: int = 1  # of the first layer; 0 when it has no attention
    experts: int = 0
    has_importance: bool = False


@dataclass(frozen=True)
class Choice:
    format: str | None  # None: the tensor keeps its float type
    requested: str | None  # what the mix wanted, before any shape fallback
    reason: str


class _Site(NamedTuple):
    """A tensor's place among those of its kind."""

    position: int
    total: int
    model: ModelFacts


class _When(NamedTuple):
    words: str
    holds: Callable[[_Site], bool]


def _is_sensitive(site: _Site) -> bool:
    middle = range(site.total // 8, 7 * site.total // 8)
    return site.position not in middle or site.position in middle[2::3]


def _is_70b(site: _Site) -> bool:
    """llama.cpp infers the size class from the architecture and the depth, not from the parameter count."""
    model = site.model
    if model.architecture in ("llama", "llama-embed") and model.heads == model.kv_heads:
        return False
    return _DEPTH_OF_70B.get(model.architecture) == model.layers


def _both(first: _When, second: _When) -> _When:
    return _When(f"{first.words} {second.words}", lambda site: first.holds(site) and second.holds(site))


_DEPTH_OF_70B = {"llama": 80, "llama-embed": 80, "deci": 80, "qwen2": 80, "olmo": 80, "jais2": 68}

_ALWAYS = _When("in every layer", lambda site: True)
_FIRST_TWO = _When("in the first 2 layers", lambda site: site.position < 2)
_FIRST_FOUR = _When("in the first 4 layers", lambda site: site.position < 4)
_FIRST_EIGHTH = _When("in the first eighth of the layers", lambda site: site.position < site.total // 8)
_FIRST_SIXTEENTH = _When("in the first sixteenth of the layers", lambda site: site.position < site.total // 16)
_SENSITIVE = _When("in the outer layers and every third", _is_sensitive)
_GROUPED = _When("with 4 or more heads to a KV head", lambda site: 0 < 4 * site.model.kv_heads <= site.model.heads)
_FALCON = _When("of a Falcon", lambda site: site.model.architecture == "falcon")
_EIGHT_EXPERTS = _When("of an 8-expert model", lambda site: site.model.experts == 8)
_70B = _When("of a 70B model", _is_70b)
_WITH_IMPORTANCE = _When("with importance weights", lambda site: site.model.has_importance)

_Steps = list[tuple[_When, str]]


@dataclass(frozen=True)
class Mix:
    """A base type, and for some kinds of tensor a list of exceptions, of which the first that holds wins."""

    base: str
    head: str = "q6_k"
    value: _Steps = field(default_factory=list)
    attention_output: _Steps = field(default_factory=list)
    down: _Steps = field(default_factory=list)
    needs_importance: bool = False


def _output_steps(base: str, otherwise: str | None = None) -> _Steps:
    return [(_FALCON, base), (_EIGHT_EXPERTS, "q5_k"), *([(_ALWAYS, otherwise)] if otherwise else [])]


MIXES: Mapping[str, Mix] = {
    "q2_k": Mix(
        "q2_k",
        value=[(_70B, "q5_k"), (_GROUPED, "q4_k"), (_ALWAYS, "q3_k")],
        attention_output=_output_steps("q2_k", "q3_k"),
        down=[(_ALWAYS, "q3_k")],
    ),
    "q2_k_s": Mix(
        "q2_k",
        value=[(_both(_70B, _GROUPED), "q5_k"), (_GROUPED, "q4_k")],
        down=[(_FIRST_EIGHTH, "q4_k")],
        needs_importance=True,
    ),
    "q3_k_s": Mix("q3_k", value=[(_70B, "q5_k")], attention_output=_output_steps("q3_k")),
    "q3_k_m": Mix(
        "q3_k",
        value=[(_70B, "q5_k"), (_FIRST_TWO, "q5_k"), (_ALWAYS, "q4_k")],
        attention_output=_output_steps("q3_k", "q4_k"),
        down=[(_FIRST_SIXTEENTH, "q5_k"), (_both(_FALCON, _SENSITIVE), "q4_k"), (_FALCON, "q3_k"), (_ALWAYS, "q4_k")],
    ),
    "q3_k_l": Mix(
        "q3_k",
        value=[(_ALWAYS, "q5_k")],
        attention_output=[(_FALCON, "q4_k"), (_EIGHT_EXPERTS, "q3_k"), (_ALWAYS, "q5_k")],
        down=[(_FALCON, "q4_k"), (_ALWAYS, "q5_k")],
    ),
    "q4_k_s": Mix(
        "q4_k",
        value=[(_70B, "q5_k"), (_FIRST_FOUR, "q5_k")],
        attention_output=_output_steps("q4_k"),
        down=[(_FALCON, "q4_k"), (_FIRST_EIGHTH, "q5_k")],
    ),
    "q4_k_m": Mix(
        "q4_k",
        value=[(_SENSITIVE, "q6_k"), (_70B, "q5_k")],
        attention_output=_output_steps("q4_k"),
        down=[(_both(_FALCON, _FIRST_SIXTEENTH), "q6_k"), (_both(_FALCON, _SENSITIVE), "q5_k"), (_SENSITIVE, "q6_k")],
    ),
    "q5_k_s": Mix("q5_k"),
    "q5_k_m": Mix("q5_k", value=[(_SENSITIVE, "q6_k")], down=[(_SENSITIVE, "q6_k")]),
    "q6_k": Mix("q6_k"),
    "q4_0": Mix("q4_0", down=[(_both(_FIRST_EIGHTH, _WITH_IMPORTANCE), "q4_1")]),
    "q4_1": Mix("q4_1"),
    "q5_0": Mix("q5_0", down=[(_both(_FIRST_EIGHTH, _WITH_IMPORTANCE), "q5_1")]),
    "q5_1": Mix("q5_1"),
    "q8_0": Mix("q8_0", head="q8_0"),
    "f16": Mix("f16", head="f16"),
}
ALIASES: Mapping[str, str] = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}

# Fused projections that contain V count as V.
_KINDS = {
    "value": re.compile(r"attn_(v|qkv|kv_b)\.weight"),
    "key": re.compile(r"attn_k\.weight"),
    "attention_output": re.compile(r"attn_output\.weight"),
    "down": re.compile(r"ffn_down"),
}
_EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")
_LAYER = re.compile(r"blk\.(\d+)\.")
_NEVER_QUANTIZED = re.compile(
    r"""_norm\.weight | ffn_gate_inp\.weight | attn_rel_b\.weight
    | ^(position_embd|token_types)\.weight$
    | altup | laurel | per_layer_model_proj
    | ssm_conv1d | shortconv\.conv\.weight
    | time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight
    | \.(position_embd|rel_pos|patch_embd|patch_merger) | sam\.(pos_embd|neck\.|net_)""",
    re.VERBOSE,
)


def choose_types(mix: str, shapes: Mapping[str, tuple[int, ...]], model: ModelFacts) -> dict[str, Choice]:
    """The type of every tensor of a model, whatever order they come in.

    `shapes` has GGUF's names ("blk.0.attn_v.weight") and numpy's axis order, so a row's width comes last.
    """
    policy = MIXES[ALIASES.get(mix, mix)]
    heads = ("output.weight",) if "output.weight" in shapes else _EMBEDDINGS
    value_count = sum(_kind(name) == "value" for name in shapes)
    seen: Counter[str | None] = Counter()
    choices = {}
    for name in sorted(shapes, key=lambda name: (_layer(name), name)):
        shape = shapes[name]
        if not is_quantizable(name, shape):
            choices[name] = Choice(None, None, "llama-quantize leaves it float")
            continue
        kind = _kind(name)
        # Shared and routed experts put several down projections in one layer, so there a count would run ahead.
        position = _layer(name) if kind == "down" and model.experts > 1 else seen[kind]
        seen[kind] += 1
        site = _Site(position, value_count if kind == "value" else model.layers, model)
        wanted, reason = _head_type(policy, shape[-1], site) if name in heads else _body_type(policy, kind, site)
        choices[name] = Choice(fit_to_width(wanted, shape[-1]), wanted, reason)
    return {name: choices[name] for name in shapes}


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    """False for what every mix leaves float: vectors, norms, routers, positions and a few small matrices."""
    return any(size > 1 for size in shape[:-1]) and name.endswith("weight") and not _NEVER_QUANTIZED.search(name)


def fit_to_width(format_name: str, width: int) -> str | None:
    """The first format along a chain of fallbacks whose blocks fill a row, or None if the chain runs out."""
    fitting = fitting_format(get_format(format_name), width)
    return fitting.name if fitting else None


def _layer(name: str) -> int:
    found = _LAYER.match(name)
    return int(found[1]) if found else -1


def _kind(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(name)), None)


def _head_type(policy: Mix, width: int, site: _Site) -> tuple[str, str]:
    block = get_format(policy.base).block
    if policy.base != "f16" and _FALCON.holds(site):
        return "q8_0", f"head {_FALCON.words}"
    if width % block:
        return "q8_0", f"head whose width is not a multiple of {block}"
    return policy.head, "head"


def _body_type(policy: Mix, kind: str | None, site: _Site) -> tuple[str, str]:
    small_beside_experts: _Steps = [] if policy.base == "f16" else [(_EIGHT_EXPERTS, "q8_0")]
    label, steps = {
        "value": ("V", small_beside_experts + policy.value),
        "key": ("K", small_beside_experts),
        "attention_output": ("attention output", policy.attention_output),
        "down": ("down projection", policy.down),
        None: ("", []),
    }[kind]
    wanted, words = next(((wanted, when.words) for when, wanted in steps if when.holds(site)), (policy.base, ""))
    return wanted, "base type" if wanted == policy.base else f"{label} {words}"
