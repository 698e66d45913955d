"""Schemes: what a user asks for, checked and put in canonical form before any model is loaded."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from qbench_kernels.encoding import NEED_IMPORTANCE
from qbench_quantizers.activations.formats import UPSTREAM, activation_format, is_static
from qbench_quantizers.common.errors import QbenchError, at, described, did_you_mean
from qbench_quantizers.common.options import family_of, given_options, require_choice
from qbench_quantizers.formats import format_names, get_format
from qbench_quantizers.formats.ggml import EFFORTS, NORMAL
from qbench_quantizers.planning import methods
from qbench_quantizers.planning.endpoint import ENDPOINT_KEYS, EXAMPLE_URL, SERVER, Endpoint, is_url, parse_endpoint
from qbench_quantizers.planning.matching import Pattern, explain_no_match, parse_match
from qbench_quantizers.planning.mixes import ALIASES, MIXES
from qbench_quantizers.planning.roles import ParameterInfo
from qbench_quantizers.planning.third_party import THIRD_PARTY_KEYS, ThirdParty, parse_text, parse_third_party
from qbench_quantizers.ranges import MINMAX, estimator_name

KEEP = "keep"

# Each names an activation format: for what flows through the model, as against what it stores.
_FLOW_KEYS = ("activations", "kv_cache", "matmuls")
_RULE_FLOW_KEYS = (*_FLOW_KEYS, "input", "output")
_SCHEME_KEYS = (
    *("weights", "head", "mix", "rules", "method", "effort", *_FLOW_KEYS, "ranges", "strict", "file", "runtime"),
    *THIRD_PARTY_KEYS,
    *ENDPOINT_KEYS,
)
_MIX_NAMES = sorted([*MIXES, *ALIASES])
# The types in which llama.cpp can keep keys and values.
CACHE_TYPES = ("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_1", "q5_0", "q4_1", "q4_0", "iq4_nl")
_MAX_RULES = 10_000
_TABLE_FORMAT = "int8"
_RULE_KEYS = ("match", "weights", *_RULE_FLOW_KEYS)

# For the weights and the activations alike.
W8A8 = {"int8-w8a8": "int8", "fp8-w8a8": "fp8"}


@dataclass(frozen=True)
class Rule:
    """Formats for the parameters that match. Each is a canonical name, KEEP, or None to leave it to later rules."""

    match: tuple[Pattern, ...]  # all of them must hold
    weights: str | None
    activations: str | None = None
    kv_cache: str | None = None
    matmuls: str | None = None
    input: str | None = None  # of the modules that it matches themselves
    output: str | None = None

    def matched(self, parameters: Sequence[ParameterInfo], place: str) -> list[ParameterInfo]:
        """The parameters that the rule matches. Raises if there are none."""
        if found := [one for one in parameters if all(pattern.holds(one.locations) for pattern in self.match)]:
            return found
        raise QbenchError(f"{place}.match: {explain_no_match(self.match, [one.locations for one in parameters])}")

    def to_dict(self) -> dict[str, Any]:
        keys = {key: getattr(self, key) for key in _RULE_KEYS} | {"match": [pattern.text for pattern in self.match]}
        return {key: value for key, value in keys.items() if value}


@dataclass(frozen=True)
class Scheme:
    """Maps parameters to formats. Rules come first, then `head`, then `mix` or `weights`. Or a file has chosen."""

    name: str
    weights: str | None = None  # None with a mix or a file
    head: str | None = None  # None when the mix or the file chooses
    mix: str | None = None
    rules: tuple[Rule, ...] = ()
    method: str | None = None  # None: round to nearest, with no calibration
    file: str | None = None  # a GGUF file, as the user wrote it
    runtime: str | None = None  # None: torch
    folder: Path = field(default=Path(), compare=False)  # what `file` is relative to
    outside: ThirdParty | None = None  # another library quantizes, in place of every other key
    activations: str | None = None  # the inputs that the weights multiply
    kv_cache: str | None = None
    matmuls: str | None = None  # functional ones. None: as `activations`, in the user's own modules; KEEP: none
    ranges: str | None = None  # the estimator of static ranges. None: min-max
    strict: bool = True
    effort: str | None = None  # of every format that has a wider search. None: the reference encoders'
    is_plain: bool = field(default=False, compare=False)  # it was given as a format's name, which leaves `head` open
    endpoint: Endpoint | None = None  # a server runs the model, in place of every other key

    @property
    def activation_formats(self) -> dict[str, str]:
        """Every activation format that it names, by the key's place, such as "rules[0].output"."""
        found = {key: getattr(self, key) for key in _FLOW_KEYS}
        for index, rule in enumerate(self.rules):
            found |= {f"rules[{index}].{key}": getattr(rule, key) for key in _RULE_FLOW_KEYS}
        return {key: name for key, name in found.items() if name not in (None, KEEP)}

    @property
    def cache_types(self) -> tuple[str, str] | None:
        """The GGML types of the cache's keys and of its values, where `kv_cache` names such."""
        names = (self.kv_cache or "").split("/")
        return (names[0], names[-1]) if names[0] in CACHE_TYPES else None

    @property
    def has_static_ranges(self) -> bool:
        return any(map(is_static, self.activation_formats.values()))

    @property
    def packs_weights(self) -> bool:
        """Whether it packs any weight, and does not ask only for activations or the KV cache."""
        formats = {self.weights, self.head, *(rule.weights for rule in self.rules)}
        return bool(self.mix or self.file or self.outside or formats - {KEEP, None})

    @property
    def needs_calibration(self) -> bool:
        """Whether its weights cannot be packed without data."""
        return methods.needs_data(self.method)

    @property
    def takes_calibration(self) -> bool:
        """Whether data would be used. A suite then always gives it."""
        return self.needs_calibration or self.has_static_ranges

    @property
    def path(self) -> Path | None:
        """Where `file` is."""
        return None if self.file is None else self.folder / os.path.expanduser(self.file)  # noqa: PTH111 - never raises

    def for_encoder(self) -> "Scheme":
        """The scheme as it applies to a model with no output head, whose token table may be most of its size.

        A format's name then packs that table too, at 8 bits.
        """
        return replace(self, head=_TABLE_FORMAT) if self.is_plain else self

    def to_dict(self) -> dict[str, Any]:
        """The scheme's meaning, which `parse_scheme` reads back. Spellings of one scheme give equal dicts."""
        if self.outside:
            return self.outside.to_dict()
        if self.endpoint:
            return self.endpoint.to_dict() | {"runtime": SERVER}
        order = ("weights", "mix", "head", "rules", "method", "effort", "file", "runtime", *_FLOW_KEYS, "ranges")
        keys = {key: getattr(self, key) for key in order} | {"rules": [rule.to_dict() for rule in self.rules]}
        return {key: value for key, value in keys.items() if value} | ({} if self.strict else {"strict": False})


def scheme_names() -> list[str]:
    """Every name that is a scheme by itself: the formats, W8A8, then llama-quantize's mixes and their aliases."""
    names = [name for name in format_names() if name not in _MIX_NAMES] + [*W8A8, *_MIX_NAMES]
    calibrated = {*NEED_IMPORTANCE, *(name for name, mix in MIXES.items() if mix.needs_importance)}
    return [name for name in names if name not in calibrated]


def parse_scheme(spec: str | Mapping[str, Any], name: str | None = None, folder: Path | None = None) -> Scheme:
    """Reads a scheme's name, or a table of its keys. A `file` is relative to `folder`, or to the working directory."""
    if isinstance(spec, str):
        return _checked(_parse_name(spec, name))
    if not isinstance(spec, Mapping):
        raise QbenchError(f'a scheme is a name such as "int8" or a table of keys, not {described(spec)}.')
    if endpoint := parse_endpoint(spec):
        return Scheme(name or SERVER, runtime=SERVER, endpoint=endpoint)
    if outside := parse_third_party(spec, folder):
        return Scheme(name or "custom", outside=outside)
    _check_keys(spec, _SCHEME_KEYS, "")
    with at("method"):
        method = methods.parse_method(spec["method"]) if "method" in spec else None
    runtime = _parse_runtime(spec.get("runtime", "torch"))
    with at("kv_cache"):
        cache = _parse_cache_types(spec.get("kv_cache"), is_required="file" in spec and runtime is not None)
    if "file" in spec:
        if extra := next((key for key in spec if key not in ("file", "runtime", cache and "kv_cache")), None):
            raise QbenchError(f"{extra}: a file's weights are already quantized. Remove {extra} or file.")
        file = parse_text(spec["file"], "file", 'the path of a GGUF file, such as "model.gguf"')
        folder = (folder or Path()).absolute()
        return Scheme(name or Path(file).name, file=file, runtime=runtime, folder=folder, kv_cache=cache)
    if "mix" in spec and "weights" in spec:
        raise QbenchError("weights: a mix already chooses every weight's format. Remove weights or mix, or use rules.")
    mix, effort = _parse_mix(spec["mix"]) if "mix" in spec else (None, None)
    effort = _parse_choice(spec, "effort", EFFORTS) if "effort" in spec else effort
    weights = None if mix else _parse_format(spec.get("weights", KEEP), "weights")
    head = None if mix and "head" not in spec else _parse_format(spec.get("head", KEEP), "head")
    rules = _parse_rules(spec.get("rules", []))
    flows: dict[str, Any] = {"kv_cache": cache} if cache else {}
    flows |= {key: _parse_flow(spec[key], key) for key in _FLOW_KEYS if key in spec and key not in flows}
    flows = {key: value for key, value in flows.items() if value != KEEP or key == "matmuls"}
    with at("ranges"):
        ranges = estimator_name(spec["ranges"]) if "ranges" in spec else MINMAX
    if not isinstance(strict := spec.get("strict", True), bool):
        raise QbenchError(f"strict: expected true or false, not {described(strict)}.")
    flows |= {"ranges": None if ranges == MINMAX else ranges, "strict": strict}
    scheme = Scheme(name or "custom", weights, head, mix, rules, method, None, runtime, effort=effort, **flows)
    if not scheme.packs_weights and not scheme.activation_formats:
        raise QbenchError('weights: the scheme packs nothing. Name a format, as in weights = "int8", or a mix.')
    if "ranges" in spec and not scheme.has_static_ranges:
        raise QbenchError('ranges: no quantizer is static. Remove ranges, or write a format such as "int8:static".')
    return _checked(scheme)


def _checked(scheme: Scheme) -> Scheme:
    """Refuses keys that are each right, but do not go together."""
    formats = {"weights": scheme.weights, "head": scheme.head}
    formats |= {f"rules[{index}].weights": rule.weights for index, rule in enumerate(scheme.rules)}
    named = {key: name for key, name in formats.items() if name is not None and name != KEEP}
    if scheme.method and not scheme.packs_weights:
        raise QbenchError(
            'method: the scheme packs no weights. Name a format, as in weights = "int8", or remove method.'
        )
    methods.check_formats(named, scheme.method, scheme.mix, scheme.effort)
    return scheme


def for_onnx(scheme: Scheme) -> Scheme:
    """Refuses the keys that an ONNX graph cannot express. Formats are checked against a model's plan."""
    refuse_server(scheme)
    if key := "mix" if scheme.mix else "file" if scheme.file else scheme.outside and next(iter(scheme.to_dict())):
        raise QbenchError(f'{key}: ONNX cannot hold it. Use integers or fp8, as in weights = "int8".')
    flows = scheme.activation_formats
    if key := next((key for key in flows if key != "activations"), None):
        raise QbenchError(f"{key}: in ONNX only the scheme's own `activations` are quantized. Remove this key.")
    if key := next((f"rules[{index}]" for index, rule in enumerate(scheme.rules) if rule.activations), None):
        raise QbenchError(f'{key}.activations: in ONNX they follow the weights. Write weights = "{KEEP}" instead.')
    static = [activation_format(f"int8:static{more}").name for more in ("", ",symmetric=false")]
    if flows and scheme.activations not in static:
        raise QbenchError('activations: in ONNX they have 8 bits and static ranges. Write "int8:static".')
    if not scheme.packs_weights:
        raise QbenchError('weights: in ONNX only a packed weight gets quantized inputs. Add weights = "int8".')
    return replace(scheme, runtime="onnxruntime")


def refuse_server(scheme: Scheme | None) -> None:
    """For all that needs the scheme's weights."""
    if scheme is not None and scheme.endpoint is not None:
        raise QbenchError("url: a server does not give out its weights, so it can only be measured. Use `qbench run`.")


def refuse_cache_types(scheme: Scheme | None) -> None:
    """For all that runs the scheme in torch."""
    if scheme is not None and scheme.cache_types:
        raise QbenchError(
            f'kv_cache: "{scheme.kv_cache}" is a type of llama.cpp\'s cache. Add runtime = "llama.cpp" in a suite, or '
            'name a format that torch rounds to, such as "int8".'
        )


def _parse_runtime(value: object) -> str | None:
    """The name of a backend, or None for torch. The backend itself checks the scheme."""
    if not isinstance(value, str) or not value.strip():
        raise QbenchError(f'runtime: expected a name such as "torch" or "llama.cpp", not {described(value)}.')
    return None if (name := value.strip().lower()) == "torch" else name


def _parse_choice(spec: Mapping[str, Any], key: str, choices: tuple[str, ...]) -> str | None:
    value = spec.get(key, choices[0])
    if not isinstance(value, str):
        raise QbenchError(f"{key}: expected one of {', '.join(choices)}, not {described(value)}.")
    require_choice(key, key, text := value.strip().lower(), choices)
    return None if text == choices[0] else text


def is_mix(text: str) -> bool:
    """Whether, as a scheme, this lower-case name means a mix."""
    return family_of(text) in _MIX_NAMES


def _is_format(text: str) -> bool:
    return family_of(text) in format_names()


def _parse_name(spec: str, name: str | None) -> Scheme:
    text = spec.strip().lower()
    if is_mix(text):
        mix, effort = _read_mix(text)
        return Scheme(name or text, mix=mix, effort=effort)
    if text in W8A8:
        return Scheme(name or text, W8A8[text], KEEP, activations=W8A8[text], is_plain=True)
    if is_url(text):
        raise QbenchError(f'it is an address. Write the scheme as a table, as in url = "{EXAMPLE_URL}".')
    if text.endswith(".gguf"):
        raise QbenchError(f'"{spec}" is a file. Write the scheme as a table, with file = "{spec}".')
    if _is_format(text):
        weights = get_format(text).name
        return Scheme(name or weights, weights, KEEP, is_plain=True)
    raise QbenchError(f'unknown scheme "{spec}".{did_you_mean(text, scheme_names())} `qbench formats` lists them all.')


def _read_mix(text: str) -> tuple[str, str | None]:
    """The mix and its effort, which is its only option."""
    family, values = family_of(text), given_options(text, {"effort": NORMAL})
    return ALIASES.get(family, family), _parse_choice(values, "effort", EFFORTS)


def _parse_mix(value: object) -> tuple[str, str | None]:
    with at("mix"):
        if not isinstance(value, str):
            raise QbenchError(f'expected the name of a mix, such as "q4_k_m", not {described(value)}.')
        text = value.strip().lower()
        if is_mix(text):
            return _read_mix(text)
        if _is_format(text):
            raise QbenchError(f'"{value}" is a format, not a mix. Write weights = "{value}".')
        raise QbenchError(f'unknown mix "{value}".{did_you_mean(text, _MIX_NAMES)} `qbench formats` lists them all.')


def _parse_format(value: object, path: str) -> str:
    with at(path):
        if not isinstance(value, str):
            raise QbenchError(f'expected a format such as "int8", or "{KEEP}", not {described(value)}.')
        text = value.strip().lower()
        if text == KEEP:
            return KEEP
        if _is_format(text):
            return get_format(text).name
        if mix := MIXES.get(text.partition(":")[0]):
            raise QbenchError(
                f'"{value}" is a mix, not a format. Write the format "{mix.base}" here, '
                f'or mix = "{text}" for the whole scheme.'
            )
        if text in W8A8:
            raise QbenchError(
                f'"{value}" is a scheme, not a format. Write "{W8A8[text]}" here, and activations = "{W8A8[text]}".'
            )
        hint = did_you_mean(text, [KEEP, *format_names()])
        raise QbenchError(f'unknown format "{value}".{hint} `qbench formats` lists them all; "{KEEP}" means float.')


def _parse_cache_types(value: object, *, is_required: bool) -> str | None:
    """One of GGML's types, or two for keys and values as in "q8_0/q4_0". None if the value is of another kind."""
    if not isinstance(value, str):
        return None
    names = [name.strip() for name in value.lower().split("/")]
    if len(names) <= 2 and set(names) <= set(CACHE_TYPES):
        return "/".join(dict.fromkeys(names))
    if is_required or len(names) > 1 or names[0].startswith(("q", "iq")):
        raise QbenchError(
            f'llama.cpp has no cache of type "{value}". Use one of {", ".join(CACHE_TYPES)}, or one for keys and one '
            'for values, as in "q8_0/q4_0".'
        )
    return None


def _parse_flow(value: object, path: str) -> str:
    text = value.strip().lower() if isinstance(value, str) else None
    if text == KEEP or (text == UPSTREAM and path.endswith(("activations", "input"))):
        return text
    with at(path):
        format = activation_format(value)
        if format.axis is not None and not path.endswith(("input", "output")):
            raise QbenchError("a matmul or a cache decides its own axis. Remove axis: it is for input and output.")
    return format.name


def _parse_rules(value: object) -> tuple[Rule, ...]:
    example = '{ match = "*.mlp.*", weights = "int8" }'
    if not isinstance(value, list | tuple):
        raise QbenchError(f"rules: expected a list such as [{example}], not {described(value)}.")
    if len(value) > _MAX_RULES:
        raise QbenchError(f"rules: there are over {_MAX_RULES:,}. Let each match several weights, with * or {{a,b}}.")
    rules = []
    for index, rule in enumerate(value):
        path = f"rules[{index}]"
        if not isinstance(rule, Mapping):
            raise QbenchError(f"{path}: expected a table such as {example}, not {described(rule)}.")
        _check_keys(rule, _RULE_KEYS, f"{path}.")
        for key in ("match",) if rule.keys() & set(_RULE_FLOW_KEYS) else ("match", "weights"):
            if key not in rule:
                raise QbenchError(f"{path}.{key}: this key is missing. A rule looks like {example}.")
        match = parse_match(rule["match"], f"{path}.match")
        weights = _parse_format(rule["weights"], f"{path}.weights") if "weights" in rule else None
        flows = {key: _parse_flow(rule[key], f"{path}.{key}") for key in _RULE_FLOW_KEYS if key in rule}
        rules.append(Rule(match, weights, **flows))
    return tuple(rules)


def _check_keys(table: Mapping[Any, Any], allowed: tuple[str, ...], prefix: str) -> None:
    for key in table:
        if key not in allowed:
            hint = did_you_mean(str(key), allowed)
            raise QbenchError(f"{prefix}{key}: unknown key.{hint} The keys here are {', '.join(allowed)}.")
