"""Finds a format by name, among the built-in ones and those that installed packages register."""

import functools
import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING

from qbench_quantizers.common import plug_ins
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.formats.base import Format
from qbench_quantizers.formats.floating import BF16, F16, fp8
from qbench_quantizers.formats.ggml import GGML_FORMATS
from qbench_quantizers.formats.integer import integers
from qbench_quantizers.formats.microscaling import NVFP4, mx4, mxfp4, mxfp6, mxfp8

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

ENTRY_POINT_GROUP = "qbench.formats"

# A format, or a function or class that makes one. Its parameters, which all have defaults, are the format's options.
Entry = Format | Callable[..., Format]

BUILT_IN: dict[str, Entry] = {
    **{f"int{bits}": integers(bits) for bits in range(8, 1, -1)},
    "fp8": fp8,
    "mxfp8": mxfp8,
    "mxfp6": mxfp6,
    "mxfp4": mxfp4,
    "nvfp4": NVFP4,
    "mx4": mx4,
    **GGML_FORMATS,
    "f16": F16,
    "bf16": BF16,
}

_MEMBERS = tuple(member for member in vars(Format) if not member.startswith("_"))
_OPTION_TYPES: dict[type, tuple[Callable[[str], object], str]] = {
    bool: ({"true": True, "false": False}.__getitem__, "true or false"),
    int: (int, "a whole number"),
    float: (float, "a number"),
}


def format_names() -> list[str]:
    """The name of every format, built-in ones first. No plug-in is imported."""
    return [*BUILT_IN, *sorted(_plug_ins().keys() - BUILT_IN.keys())]


def all_formats() -> list[Format]:
    """Every format, with its default options."""
    return [get_format(name) for name in format_names()]


def get_format(spec: str | Format) -> Format:
    """The format that a text such as "q4_k" or "mx4:rounding=ceil,group=16" names. A format is returned as it is."""
    if not isinstance(spec, str):
        if all(hasattr(spec, member) for member in _MEMBERS):
            return spec
        raise QbenchError(f'{spec!r} is not a format. Give a name such as "int8".')
    family, colon, options = (part.strip() for part in spec.lower().partition(":"))
    entry = BUILT_IN.get(family) or _load_plug_in(family)
    defaults = {key: p.default for key, p in inspect.signature(entry).parameters.items()} if callable(entry) else {}
    values = parse_options(family, options, defaults) if colon else {}
    found = entry(**values) if callable(entry) else entry
    if missing := [member for member in _MEMBERS if not hasattr(found, member)]:
        raise plug_ins.broken("format", family, f"lacks {', '.join(missing)}")
    return found


def fitting_format(format: Format, cols: int) -> Format | None:
    """The first format that fits rows of `cols` weights, from `format` along its chain of fallbacks."""
    tried = set()
    while cols % format.block:
        tried.add(format.name)
        if format.fallback is None or format.fallback in tried:
            return None
        format = get_format(format.fallback)
    return format


@functools.cache
def _plug_ins() -> dict[str, "EntryPoint"]:
    return plug_ins.installed(ENTRY_POINT_GROUP)


class UnknownFormatError(QbenchError):
    """Neither qbench nor an installed plug-in has the format."""


def _load_plug_in(family: str) -> Entry:
    point = _plug_ins().get(family)
    if point is None:
        raise UnknownFormatError(
            f'unknown format "{family}".{did_you_mean(family, format_names())} `qbench formats` lists them all.'
        )
    entry: Entry = plug_ins.load("format", point)
    return entry


def parse_options(family: str, text: str, defaults: dict[str, object]) -> dict[str, object]:
    if not defaults:
        raise QbenchError(f'{family} takes no options. Write "{family}" alone.')
    values: dict[str, object] = {}
    for option in text.split(","):
        key, _, value = (part.strip() for part in option.partition("="))
        if key not in defaults:
            hint = f"{did_you_mean(key, defaults)} Its options are: {', '.join(defaults)}."
            raise QbenchError(f'{family}: unknown option "{key}".{hint}')
        if key in values:
            raise QbenchError(f'{family}: the option "{key}" is given twice. Keep one.')
        parse, expected = _OPTION_TYPES.get(type(defaults[key]), (str, "text"))
        try:
            values[key] = parse(value)
        except (KeyError, ValueError):
            raise QbenchError(
                f'{family}: {key} is "{value}". Give {expected}, as in "{family}:{key}={defaults[key]}".'
            ) from None
    return values
