"""Schemes: what a user asks for, checked and put in canonical form before any model is loaded."""

import reprlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from qbench_quantizers.errors import QbenchError, did_you_mean
from qbench_quantizers.formats import format_names, get_format
from qbench_quantizers.matching import Pattern, parse_pattern
from qbench_quantizers.mixes import ALIASES, MIXES

KEEP = "keep"

_SCHEME_KEYS = ("weights", "head", "mix", "rules")
_RULE_KEYS = ("match", "weights")
_UNSUPPORTED_KEYS = {
    "activations": "activations stay float",
    "method": "weights are rounded to nearest",
    "runtime": "models run in torch",
    "file": "weights come from the model's own checkpoint",
}


@dataclass(frozen=True)
class Rule:
    match: tuple[Pattern, ...]  # all of them must hold
    weights: str  # a format's canonical name, or KEEP


@dataclass(frozen=True)
class Scheme:
    """Maps parameters to formats. Rules come first, then `head`, then `mix` or `weights`."""

    name: str
    weights: str | None = None  # None with a mix
    head: str | None = None  # None when the mix chooses
    mix: str | None = None
    rules: tuple[Rule, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        """The scheme's meaning, which `parse_scheme` reads back. Spellings of one scheme give equal dicts."""
        rules = [{"match": [pattern.text for pattern in rule.match], "weights": rule.weights} for rule in self.rules]
        keys = {"weights": self.weights, "mix": self.mix, "head": self.head, "rules": rules}
        return {key: value for key, value in keys.items() if value}


def scheme_names() -> list[str]:
    """Every name that is a scheme by itself: the formats, then llama-quantize's mixes and their aliases."""
    mixes = _mix_names()
    return [name for name in format_names() if name not in mixes] + mixes


def parse_scheme(spec: str | Mapping[str, Any], name: str | None = None) -> Scheme:
    """Reads a scheme's name, or a table with the keys `weights`, `head`, `mix` and `rules`."""
    if isinstance(spec, str):
        return _parse_name(spec, name)
    if not isinstance(spec, Mapping):
        raise QbenchError(f'a scheme is a name such as "int8" or a table of keys, not {_describe(spec)}.')
    _check_keys(spec, _SCHEME_KEYS, "")
    if "mix" in spec and "weights" in spec:
        raise QbenchError("weights: a mix already chooses every weight's format. Remove weights or mix, or use rules.")
    mix = _parse_mix(spec["mix"]) if "mix" in spec else None
    weights = None if mix else _parse_format(spec.get("weights", KEEP), "weights")
    head = None if mix and "head" not in spec else _parse_format(spec.get("head", KEEP), "head")
    rules = _parse_rules(spec.get("rules", []))
    if {weights, head, *(rule.weights for rule in rules)} == {KEEP}:
        raise QbenchError('weights: the scheme packs nothing. Name a format, as in weights = "int8", or a mix.')
    return Scheme(name or "custom", weights, head, mix, rules)


def _mix_names() -> list[str]:
    return sorted([*(name for name, mix in MIXES.items() if not mix.needs_importance), *ALIASES])


def _is_format(text: str) -> bool:
    return text.partition(":")[0].strip() in format_names()


def _parse_name(spec: str, name: str | None) -> Scheme:
    text = spec.strip().lower()
    if text in MIXES or text in ALIASES:
        return Scheme(name or text, mix=_runnable_mix(text))
    if _is_format(text):
        weights = get_format(text).name
        return Scheme(name or weights, weights, KEEP)
    if text.partition(":")[0] in MIXES:
        raise QbenchError(f'"{spec}": a mix takes no options. Write "{text.partition(":")[0]}".')
    raise QbenchError(f'unknown scheme "{spec}".{did_you_mean(text, scheme_names())} `qbench formats` lists them all.')


def _runnable_mix(text: str) -> str:
    mix = ALIASES.get(text, text)
    if MIXES[mix].needs_importance:
        raise QbenchError(
            f'the mix "{mix}" needs an importance matrix, which schemes cannot supply. Use "{MIXES[mix].base}".'
        )
    return mix


def _parse_mix(value: object) -> str:
    with _at("mix"):
        if not isinstance(value, str):
            raise QbenchError(f'expected the name of a mix, such as "q4_k_m", not {_describe(value)}.')
        text = value.strip().lower()
        if text in MIXES or text in ALIASES:
            return _runnable_mix(text)
        if _is_format(text):
            raise QbenchError(f'"{value}" is a format, not a mix. Write weights = "{value}".')
        raise QbenchError(f'unknown mix "{value}".{did_you_mean(text, _mix_names())} `qbench formats` lists them all.')


def _parse_format(value: object, path: str) -> str:
    with _at(path):
        if not isinstance(value, str):
            raise QbenchError(f'expected a format such as "int8", or "{KEEP}", not {_describe(value)}.')
        text = value.strip().lower()
        if text == KEEP:
            return KEEP
        if _is_format(text):
            return get_format(text).name
        if text in MIXES:
            raise QbenchError(
                f'"{value}" is a mix, not a format. Write the format "{MIXES[text].base}" here, '
                f'or mix = "{text}" for the whole scheme.'
            )
        hint = did_you_mean(text, [KEEP, *format_names()])
        raise QbenchError(f'unknown format "{value}".{hint} `qbench formats` lists them all; "{KEEP}" means float.')


def _parse_rules(value: object) -> tuple[Rule, ...]:
    example = '{ match = "*.mlp.*", weights = "int8" }'
    if not isinstance(value, list | tuple):
        raise QbenchError(f"rules: expected a list such as [{example}], not {_describe(value)}.")
    rules = []
    for index, rule in enumerate(value):
        path = f"rules[{index}]"
        if not isinstance(rule, Mapping):
            raise QbenchError(f"{path}: expected a table such as {example}, not {_describe(rule)}.")
        _check_keys(rule, _RULE_KEYS, f"{path}.")
        for key in _RULE_KEYS:
            if key not in rule:
                raise QbenchError(f"{path}.{key}: this key is missing. A rule looks like {example}.")
        match = _parse_match(rule["match"], f"{path}.match")
        rules.append(Rule(match, _parse_format(rule["weights"], f"{path}.weights")))
    return tuple(rules)


def _parse_match(value: object, path: str) -> tuple[Pattern, ...]:
    if isinstance(value, list | tuple) and value:
        texts = {f"{path}[{index}]": text for index, text in enumerate(value)}
    else:
        texts = {path: value}
    patterns = []
    for place, text in texts.items():
        with _at(place):
            if not isinstance(text, str):
                raise QbenchError(f'expected a pattern such as "*.mlp.*", not {_describe(text)}.')
            patterns.append(parse_pattern(text))
    return tuple(patterns)


def _check_keys(table: Mapping[Any, Any], allowed: tuple[str, ...], prefix: str) -> None:
    for key in table:
        if key in _UNSUPPORTED_KEYS:
            raise QbenchError(f"{prefix}{key}: this key is not supported: {_UNSUPPORTED_KEYS[key]}. Remove it.")
        if key not in allowed:
            hint = did_you_mean(str(key), allowed)
            raise QbenchError(f"{prefix}{key}: unknown key.{hint} The keys here are {', '.join(allowed)}.")


def _describe(value: object) -> str:
    return f"the {type(value).__name__} {reprlib.repr(value)}" if value is not None else "None"


@contextmanager
def _at(path: str) -> Iterator[None]:
    try:
        yield
    except QbenchError as error:
        raise QbenchError(f"{path}: {error}") from None
