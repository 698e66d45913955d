"""Which type each tensor gets under one of llama-quantize's mixes, as of llama.cpp b9222."""

import re
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from qbench_quantizers.formats import fitting_format, get_format
from qbench_quantizers.planning.matching import Expression

F32 = "f32"  # a type and a mix in files, but no format: it packs nothing
HEAD = "output.weight"
EMBEDDINGS = ("token_embd.weight", "per_layer_token_embd.weight")


@dataclass(frozen=True)
class ModelFacts:
    """All that a mix asks about a model beyond its tensors' names and shapes."""

    architecture: str  # as in GGUF's general.architecture
    layers: int
    heads: int = 1
    kv_heads: int = 1  # of the first layer; 0 when it has no attention
    experts: int = 0
    has_importance: bool = False


class LayerPosition(NamedTuple):
    """A tensor's place among those of its kind."""

    position: int
    total: int
    model: ModelFacts
    stacked: bool = False  # it holds several matrices, such as a layer's experts


class _When(NamedTuple):
    words: str
    holds: Callable[[LayerPosition], bool]


def _is_sensitive(layer: LayerPosition) -> bool:
    middle = range(layer.total // 8, 7 * layer.total // 8)
    return layer.position not in middle or layer.position in middle[2::3]


def _is_70b(layer: LayerPosition) -> bool:
    """Whether llama.cpp calls the model 70B. It goes by the architecture and the depth, not the parameter count."""
    model = layer.model
    if model.architecture in ("llama", "llama-embed") and model.heads == model.kv_heads:
        return False
    return _DEPTH_OF_70B.get(model.architecture) == model.layers


def _both(first: _When, second: _When) -> _When:
    return _When(f"{first.words} {second.words}", lambda layer: first.holds(layer) and second.holds(layer))


_DEPTH_OF_70B = {"llama": 80, "llama-embed": 80, "deci": 80, "qwen2": 80, "olmo": 80, "jais2": 68}

_ALWAYS = _When("in every layer", lambda layer: True)
_FIRST_TWO = _When("in the first 2 layers", lambda layer: layer.position < 2)
_FIRST_FOUR = _When("in the first 4 layers", lambda layer: layer.position < 4)
_FIRST_EIGHTH = _When("in the first eighth of the layers", lambda layer: layer.position < layer.total // 8)
_FIRST_SIXTEENTH = _When("in the first sixteenth of the layers", lambda layer: layer.position < layer.total // 16)
_SENSITIVE = _When("in the outer layers and every third", _is_sensitive)
_GROUPED = _When("with 4 or more heads to a KV head", lambda layer: 0 < 4 * layer.model.kv_heads <= layer.model.heads)
FALCON = _When("of a Falcon", lambda layer: layer.model.architecture == "falcon")
EIGHT_EXPERTS = _When("of an 8-expert model", lambda layer: layer.model.experts == 8)
_70B = _When("of a 70B model", _is_70b)
_WITH_IMPORTANCE = _When("with importance weights", lambda layer: layer.model.has_importance)
_WITHOUT_IMPORTANCE = _When("without importance weights", lambda layer: not layer.model.has_importance)
_MANY_EXPERTS = _When("of a model with 4 or more experts", lambda layer: layer.model.experts >= 4)
_MIDDLE = _When("in the inner layers", lambda layer: layer.total // 8 <= layer.position < 7 * layer.total // 8)

Steps = list[tuple[_When, str]]


@dataclass(frozen=True)
class Mix:
    """A base type, and for some kinds of tensor a list of exceptions, of which the first that holds wins."""

    base: str
    head: str = "q6_k"
    embedding: str | None = None  # when it is not also the head, and not of the base type
    stacked: str | None = None  # for every tensor that holds several matrices
    query: Steps = field(default_factory=list)
    key: Steps = field(default_factory=list)
    value: Steps = field(default_factory=list)
    beside_eight_experts: str = "q8_0"  # K and V are then a small part of the model
    attention_output: Steps = field(default_factory=list)
    gate_and_up: Steps = field(default_factory=list)
    down: Steps = field(default_factory=list)
    counts_experts_apart: bool = False  # a layer's shared and routed experts each take a place, as if two layers
    needs_importance: bool = False


def _output_steps(base: str, otherwise: str | None = None) -> Steps:
    return [(FALCON, base), (EIGHT_EXPERTS, "q5_k"), *([(_ALWAYS, otherwise)] if otherwise else [])]


def _iq2(base: str, raised: str, attention_output: str) -> Mix:
    return Mix(
        base,
        head="q5_k",
        embedding=raised,
        value=[(_GROUPED, "q4_k"), (_MANY_EXPERTS, "q4_k"), (_ALWAYS, raised)],
        beside_eight_experts="q4_k",
        attention_output=[(EIGHT_EXPERTS, "q5_k"), (_ALWAYS, attention_output)],
        down=[(_FIRST_EIGHTH, raised)],
        counts_experts_apart=True,
        needs_importance=True,
    )


def _iq4(base: str) -> Mix:
    return Mix(
        base,
        value=[(_GROUPED, "q5_k")],
        attention_output=_output_steps(base),
        down=[(_both(_FIRST_EIGHTH, _WITHOUT_IMPORTANCE), "q5_k")],
    )


_GROUPED_VALUE: Steps = [(_both(_70B, _GROUPED), "q5_k"), (_GROUPED, "q4_k")]

MIXES: Mapping[str, Mix] = {
    "q2_k": Mix(
        "q2_k",
        value=[(_70B, "q5_k"), (_GROUPED, "q4_k"), (_ALWAYS, "q3_k")],
        attention_output=_output_steps("q2_k", "q3_k"),
        down=[(_ALWAYS, "q3_k")],
    ),
    "q2_k_s": Mix("q2_k", value=_GROUPED_VALUE, down=[(_FIRST_EIGHTH, "q4_k")], needs_importance=True),
    "q3_k_s": Mix("q3_k", value=[(_70B, "q5_k")], attention_output=_output_steps("q3_k")),
    "q3_k_m": Mix(
        "q3_k",
        value=[(_70B, "q5_k"), (_FIRST_TWO, "q5_k"), (_ALWAYS, "q4_k")],
        attention_output=_output_steps("q3_k", "q4_k"),
        down=[(_FIRST_SIXTEENTH, "q5_k"), (_both(FALCON, _SENSITIVE), "q4_k"), (FALCON, "q3_k"), (_ALWAYS, "q4_k")],
    ),
    "q3_k_l": Mix(
        "q3_k",
        value=[(_ALWAYS, "q5_k")],
        attention_output=[(FALCON, "q4_k"), (EIGHT_EXPERTS, "q3_k"), (_ALWAYS, "q5_k")],
        down=[(FALCON, "q4_k"), (_ALWAYS, "q5_k")],
    ),
    "q4_k_s": Mix(
        "q4_k",
        value=[(_70B, "q5_k"), (_FIRST_FOUR, "q5_k")],
        attention_output=_output_steps("q4_k"),
        down=[(FALCON, "q4_k"), (_FIRST_EIGHTH, "q5_k")],
    ),
    "q4_k_m": Mix(
        "q4_k",
        value=[(_SENSITIVE, "q6_k"), (_70B, "q5_k")],
        attention_output=_output_steps("q4_k"),
        down=[(_both(FALCON, _FIRST_SIXTEENTH), "q6_k"), (_both(FALCON, _SENSITIVE), "q5_k"), (_SENSITIVE, "q6_k")],
    ),
    "q5_k_s": Mix("q5_k"),
    "q5_k_m": Mix("q5_k", value=[(_SENSITIVE, "q6_k")], down=[(_SENSITIVE, "q6_k")]),
    "q6_k": Mix("q6_k"),
    "q4_0": Mix("q4_0", down=[(_both(_FIRST_EIGHTH, _WITH_IMPORTANCE), "q4_1")]),
    "q4_1": Mix("q4_1"),
    "q5_0": Mix("q5_0", down=[(_both(_FIRST_EIGHTH, _WITH_IMPORTANCE), "q5_1")]),
    "q5_1": Mix("q5_1"),
    "q8_0": Mix("q8_0", head="q8_0"),
    "iq1_s": _iq2("iq1_s", "q2_k", "iq2_xxs"),
    "iq1_m": _iq2("iq1_m", "q2_k", "iq2_xxs"),
    "iq2_xxs": _iq2("iq2_xxs", "q2_k", "iq2_xxs"),
    "iq2_xs": _iq2("iq2_xs", "q2_k", "iq2_xs"),
    "iq2_s": _iq2("iq2_xs", "iq3_s", "iq3_s"),
    "iq2_m": _iq2("iq2_s", "iq3_s", "iq3_s"),
    "iq3_xxs": Mix(
        "iq3_xxs",
        head="q5_k",
        embedding="iq3_s",
        query=[(_ALWAYS, "iq2_s")],
        key=[(_ALWAYS, "iq2_s")],
        value=[*_GROUPED_VALUE, (_WITHOUT_IMPORTANCE, "iq3_s")],
        attention_output=_output_steps("iq3_xxs", "iq3_s"),
        down=[(_both(_FIRST_EIGHTH, _WITHOUT_IMPORTANCE), "q4_k"), (_WITHOUT_IMPORTANCE, "q3_k")],
        needs_importance=True,
    ),
    "iq3_xs": Mix(
        "iq3_s",
        query=[(_ALWAYS, "iq3_xxs")],
        key=[(_ALWAYS, "iq3_xxs")],
        value=_GROUPED_VALUE,
        attention_output=_output_steps("iq3_s"),
        gate_and_up=[(_MIDDLE, "iq3_xxs")],
        needs_importance=True,
    ),
    "iq3_s": Mix("iq3_s", value=_GROUPED_VALUE, attention_output=_output_steps("iq3_s")),
    "iq3_m": Mix(
        "iq3_s",
        value=[(_70B, "q5_k"), (_ALWAYS, "q4_k")],
        attention_output=_output_steps("iq3_s", "q4_k"),
        down=[(_FIRST_EIGHTH, "q4_k"), (_both(EIGHT_EXPERTS, _SENSITIVE), "q4_k")],
    ),
    "iq4_nl": _iq4("iq4_nl"),
    "iq4_xs": _iq4("iq4_xs"),
    "tq1_0": Mix("tq1_0", embedding="q4_k"),
    "tq2_0": Mix("tq2_0", embedding="q4_k"),
    "q1_0": Mix("q1_0"),
    "q2_0": Mix("q2_0", embedding="q4_k"),  # as of llama-cpp-python 0.3.38
    "mxfp4_moe": Mix("q8_0", head="q8_0", stacked="ggml_mxfp4"),
    "f16": Mix("f16", head="f16"),
    "bf16": Mix("bf16", head="bf16"),
}
ALIASES: Mapping[str, str] = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}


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
# The same for architectures that came after b9222, as of llama-cpp-python 0.3.38. Some of these must be floats to run.
_LATER_NAMES = re.compile(r"(ffn_gate_tid2eid|engram_gate|conv2d_spatial)\.weight")
_INDEXER, _INKLING = r"indexer\.(attn_q_b|attn_k|proj)", r"_(conv|clip|res_query)\.weight|attn_rel_bias\.weight|\.loop_"
_INDEXER_INPUTS = r"indexer\.[kq]_proj\.weight"
_LATER_ARCHITECTURES = {
    "glm5-next": rf"hc_|{_INDEXER}|indexer_compressor_|(ssm_([fg]_[ab]|beta)|attn_(kv_a_mqa|[kv]_b))\.weight",
    "inkling2": _INKLING,
    "inkling2_loop": _INKLING,
    "kimi-k31": _INDEXER,
    "limite": r"attn_(ve_)?gate\.weight|mudd_",
    "metis16": r"^(depth_mem|cont)_|stream_embd|attn_pass_lora|ffn_exp_embd|hc_",
    "minimax-m3": _INDEXER_INPUTS,
    "qwen4exp": _INDEXER_INPUTS,
    "vllm-decision2": r"^decision\.",
    "xing4_0": "hc_",
    "zaya1": "ffn_router_|cca_conv_grp",
}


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
        if not is_quantizable(name, shape) or _stays_in_later_builds(name, model.architecture):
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


def _stays_in_later_builds(name: str, architecture: str) -> bool:
    own = _LATER_ARCHITECTURES.get(architecture)
    return bool(_LATER_NAMES.search(name) or (own and re.search(own, name)))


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
