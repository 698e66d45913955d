"""Reads and writes names with options: `family:key=value,...`. A true-or-false key alone means true."""

from collections.abc import Collection, Mapping
from typing import Any

from qbench_quantizers.common.errors import QbenchError, did_you_mean

_READERS: dict[type, tuple[Any, str]] = {
    bool: ({"true": True, "false": False}.__getitem__, "true or false"),
    int: (int, "a whole number"),
    float: (float, "a number"),
}


def family_of(text: str) -> str:
    return text.partition(":")[0].strip().lower()


def given_options(text: str, examples: Mapping[str, object]) -> dict[str, Any]:
    """The options that `text` sets. Each is read as the type of its example."""
    family, colon, options = (part.strip() for part in text.lower().partition(":"))
    if colon and not examples:
        raise QbenchError(f'{family} takes no options. Write "{family}" alone.')
    values = {}
    for option in options.split(",") if colon else ():
        key, equals, value = (part.strip() for part in option.partition("="))
        if key not in examples:
            hint = did_you_mean(key, examples)
            raise QbenchError(f'{family}: unknown option "{key}".{hint} Its options are: {", ".join(examples)}.')
        if key in values:
            raise QbenchError(f'{family}: the option "{key}" is given twice. Keep one.')
        read, expected = _READERS.get(type(examples[key]), (str, "text"))
        try:
            values[key] = read(value if equals or not isinstance(examples[key], bool) else "true")
        except (KeyError, ValueError):
            example = f"{family}:{key}={examples[key]}".lower()
            raise QbenchError(f'{family}: {key} is "{value}". Give {expected}, as in "{example}".') from None
    return values


def require_choice(family: str, option: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        hint = did_you_mean(value, choices)
        raise QbenchError(f'{family}: unknown {option} "{value}".{hint} Use one of: {", ".join(choices)}.')


def canonical_name(family: str, **options: tuple[object, object]) -> str:
    """`family:key=value,...` from each option's (value, default), leaving out the defaults."""
    chosen = ",".join(f"{key}={value}" for key, (value, default) in options.items() if value != default)
    return f"{family}:{chosen}" if chosen else family
