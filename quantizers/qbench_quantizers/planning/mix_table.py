"""llama-quantize's mixes as data, as of llama.cpp b9222. `mixes` applies them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple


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
    "q2_k_s": Mix(
        "q2_k",
        value=_GROUPED_VALUE,
        down=[(_FIRST_EIGHTH, "q4_k")],
        needs_importance=True,
    ),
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
    "mxfp4_moe": Mix("q8_0", head="q8_0", stacked="ggml_mxfp4"),
    "f16": Mix("f16", head="f16"),
    "bf16": Mix("bf16", head="bf16"),
}
ALIASES: Mapping[str, str] = {"q3_k": "q3_k_m", "q4_k": "q4_k_m", "q5_k": "q5_k_m"}
