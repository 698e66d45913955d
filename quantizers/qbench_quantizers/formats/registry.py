"""Finds a format by name, among the built-in ones and those that installed packages register."""

from collections.abc import Callable

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.plug_ins import Registry
from qbench_quantizers.formats.base import Format, KernelFormat
from qbench_quantizers.formats.floating import BF16, F16, fp8
from qbench_quantizers.formats.ggml import GGML_FORMATS
from qbench_quantizers.formats.integer import integers
from qbench_quantizers.formats.microscaling import mx4, mxfp4, mxfp6, mxfp8, nvfp4

BUILT_IN: dict[str, Format | Callable[..., Format]] = {
    **{f"int{bits}": integers(bits) for bits in range(8, 1, -1)},
    "fp8": fp8,
    "mxfp8": mxfp8,
    "mxfp6": mxfp6,
    "mxfp4": mxfp4,
    "nvfp4": nvfp4,
    "mx4": mx4,
    **GGML_FORMATS,
    "f16": F16,
    "bf16": BF16,
}

_MEMBERS = tuple(member for member in vars(Format) if not member.startswith("_"))
_FORMATS = Registry[Format]("format", BUILT_IN, _MEMBERS, hint="`qbench formats` lists them all.")


def format_names() -> list[str]:
    """The name of every format, built-in ones first. No plug-in is imported."""
    return _FORMATS.names()


def all_formats() -> list[Format]:
    """Every format, with its default options."""
    return [get_format(name) for name in format_names()]


def get_format(spec: str | Format) -> Format:
    """The format that a text such as "q4_k" or "mx4:rounding=ceil,group=16" names. A format is returned as it is."""
    if isinstance(spec, str):
        return _FORMATS.get(spec)
    if not all(hasattr(spec, member) for member in _MEMBERS):
        raise QbenchError(f'{spec!r} is not a format. Give a name such as "int8".')
    is_old_pickle = isinstance(spec, KernelFormat) and "exports" not in vars(spec)
    return _FORMATS.get(spec.name) if is_old_pickle else spec


def export_format(format: str | Format, target: str) -> Format | None:
    """The built-in format that stands for this one in an export. None if the format declares none for the target."""
    name = getattr(get_format(format), "exports", {}).get(target)
    return None if name is None else get_format(name)


def fitting_format(format: Format, cols: int) -> Format | None:
    """The first format that fits rows of `cols` weights, from `format` along its chain of fallbacks."""
    tried = set()
    while cols % format.block:
        tried.add(format.name)
        if format.fallback is None or format.fallback in tried:
            return None
        format = get_format(format.fallback)
    return format
