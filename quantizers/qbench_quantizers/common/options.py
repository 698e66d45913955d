"""Reads texts of the form `family:key=value,...`, in which a switch may stand alone."""

from collections.abc import Mapping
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
            listed = ", ".join(examples)
            raise QbenchError(
                f'{family}: unknown option "{key}".{did_you_mean(key, examples)} Its options are: {listed}.'
            )
        if key in values:
            raise QbenchError(f'{family}: the option "{key}" is given twice. Keep one.')
        read, expected = _READERS.get(type(examples[key]), (str, "text"))
        try:
            values[key] = read(value if equals or not isinstance(examples[key], bool) else "true")
        except (KeyError, ValueError):
            example = f"{family}:{key}={examples[key]}".lower()
            raise QbenchError(f'{family}: {key} is "{value}". Give {expected}, as in "{example}".') from None
    return values
