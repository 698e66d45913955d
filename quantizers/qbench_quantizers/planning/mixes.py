"""Which type each tensor gets under one of llama-quantize's mixes, as of llama.cpp b9222."""

import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from qbench_quantizers.formats import fitting_format, get_format
from qbench_quantizers.planning.expressions import Expression
from qbench_quantizers.planning.mix_table import ALIASES as ALIASES
from qbench_quantizers.planning.mix_table import (
    EIGHT_EXPERTS,
    FALCON,
    LayerPosition,
    Mix,
    Steps,
)
from qbench_quantizers.planning.mix_table import MIXES as MIXES
from qbench_quantizers.planning.mix_table import ModelFacts as ModelFacts

F32 = "f32"  # a type and a mix in files, but no format: it packs nothing
HEAD = "output.weight"
EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")


@dataclass(frozen=True, slots=True)
class Choice:
    format: str | None  # None: the tensor keeps its float type
    requested: str | None  # what the mix wanted, before any shape fallback
    reason: str


@dataclass(frozen=True)
class Overrides:
    """The options of llama-quantize that bear on types."""

    pure: bool = False
    leave_head: bool = False
    head: str | None = None
    embedding: str | None = None
    patterns: tuple[tuple[Expression, str], ...] = ()  # the first that is found in a name wins
    in_given_order: bool = False  # --keep-split counts tensors as they lie in the file, not by their layers


# Fused projections that contain V count as V.
_KINDS = {
    "value": re.compile(r"attn_(v|qkv|kv_b)\.weight"),
    "key": re.compile(r"attn_k\.weight"),
    "query": re.compile(r"attn_q\.weight"),
    "attention_output": re.compile(r"attn_output\.weight"),
    "up": re.compile(r"ffn_up"),
    "gate": re.compile(r"ffn_gate"),
    "down": re.compile(r"ffn_down"),
}
_LAYER = re.compile(r"blk\.([0-9]+)")
_NEVER_QUANTIZED = re.compile(
    r"""_norm\.weight | ffn_gate_inp\.weight | attn_rel_b\.weight
    | ^(position_embd|token_types)\.weight$
    | altup | laurel | per_layer_model_proj
    | ssm_conv1d | shortconv\.conv\.weight
    | time_mix_(first|[wva][012]|g[12]|decay_w[12]|lerp_fused)\.weight
    | \.(position_embd|rel_pos|patch_embd|patch_merger) | sam\.(pos_embd|neck\.|net_)""",
    re.VERBOSE,
)


def choose_types(
    mix: str, shapes: Mapping[str, tuple[int, ...]], model: ModelFacts, overrides: Overrides | None = None
) -> dict[str, Choice]:
    """The type of every tensor of a model, whatever order they come in.

    `shapes` has GGUF's names ("blk.0.attn_v.weight") and numpy's axis order, so a row's width comes last.
    """
    overrides = overrides or Overrides()
    policy = _policy(mix)
    heads = (HEAD,) if HEAD in shapes else EMBEDDINGS
    value_count = sum(_kind(name) == "value" for name in shapes)
    seen: Counter[str | None] = Counter()
    choices = {}
    for name in shapes if overrides.in_given_order else sorted(shapes, key=tensor_order):
        shape, kind = shapes[name], _kind(name)
        if not is_quantizable(name, shape):
            choices[name] = Choice(None, None, "llama-quantize leaves it float")
            continue
        if name == HEAD and overrides.leave_head:
            choices[name] = Choice(None, None, "--leave-output-tensor")
            continue
        if forced := _forced_type(mix, name, name in heads, overrides):
            # It takes no place in the count, so the tensors after it are treated as if one layer earlier.
            wanted, reason = forced
        else:
            # Shared and routed experts put several projections of a kind in one layer, so a count would run ahead.
            by_name = kind in ("up", "gate", "down") and model.experts > 1 and not policy.counts_experts_apart
            position = _layer(name) if by_name else seen[kind]
            seen[kind] += 1
            # A Hugging Face model may have a matrix for each expert, where its GGUF file has one stack.
            stacked = shape[-3] > 1 if len(shape) > 2 else "_exps." in name and model.experts > 1
            layer = LayerPosition(position, value_count if kind == "value" else model.layers, model, stacked)
            if name in heads:
                wanted, reason = _head_type(policy, shape[-1], layer)
            elif name in EMBEDDINGS and policy.embedding:
                wanted, reason = policy.embedding, "embedding"
            else:
                wanted, reason = _body_type(policy, kind, layer)
        choices[name] = Choice(fit_to_width(wanted, shape[-1]), wanted, reason)
    return {name: choices[name] for name in shapes}


def takes_patterns(mix: str, overrides: Overrides) -> bool:
    """Whether --tensor-type applies. It is ignored with --pure and in a file of floats, where there is one type."""
    return not overrides.pure and _policy(mix).base not in (F32, "f16", "bf16")


def tensor_order(name: str) -> tuple[int, str]:
    """The key by which llama-quantize visits and writes tensors."""
    return _layer(name), name


def is_quantizable(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a mix may pack the tensor. Vectors, norms, routers, positions and a few small matrices stay float."""
    return any(size > 1 for size in shape[:-1]) and name.endswith("weight") and not _NEVER_QUANTIZED.search(name)


def fit_to_width(format_name: str, width: int) -> str | None:
    """The first format along a chain of fallbacks whose blocks fill a row, or None if the chain runs out."""
    if format_name == F32:
        return F32
    fitting = fitting_format(get_format(format_name), width)
    return fitting.name if fitting else None


def _policy(mix: str) -> Mix:
    return Mix(F32) if mix == F32 else MIXES[ALIASES.get(mix, mix)]


def _layer(name: str) -> int:
    found = _LAYER.match(name)
    return int(found[1]) if found else -1


def _kind(name: str) -> str | None:
    return next((kind for kind, pattern in _KINDS.items() if pattern.search(name)), None)


def _forced_type(mix: str, name: str, is_head: bool, overrides: Overrides) -> tuple[str, str] | None:
    if overrides.embedding and name in EMBEDDINGS:
        return overrides.embedding, "--token-embedding-type"
    if overrides.head and name == HEAD:
        return overrides.head, "--output-tensor-type"
    if not takes_patterns(mix, overrides):
        return _policy(mix).stacked or _policy(mix).base, "--pure" if overrides.pure else "base type"
    for pattern, wanted in overrides.patterns:
        if pattern.search(name):
            return wanted, f"--tensor-type {pattern.pattern}"
    return (overrides.head, "--output-tensor-type") if overrides.head and is_head else None


def _head_type(policy: Mix, width: int, layer: LayerPosition) -> tuple[str, str]:
    block = get_format(policy.base).block
    if FALCON.holds(layer):
        return "q8_0", f"head {FALCON.words}"
    if width % block:
        return "q8_0", f"head whose width is not a multiple of {block}"
    return policy.head, "head"


def _body_type(policy: Mix, kind: str | None, layer: LayerPosition) -> tuple[str, str]:
    if policy.stacked and layer.stacked:
        return policy.stacked, "experts"
    small_beside_experts: Steps = [(EIGHT_EXPERTS, policy.beside_eight_experts)]
    label, steps = {
        "query": ("Q", policy.query),
        "key": ("K", small_beside_experts + policy.key),
        "value": ("V", small_beside_experts + policy.value),
        "attention_output": ("attention output", policy.attention_output),
        "up": ("up projection", policy.gate_and_up),
        "gate": ("gate", policy.gate_and_up),
        "down": ("down projection", policy.down),
        None: ("", []),
    }[kind]
    wanted, words = next(((wanted, when.words) for when, wanted in steps if when.holds(layer)), (policy.base, ""))
    return wanted, "base type" if wanted == policy.base else f"{label} {words}"
