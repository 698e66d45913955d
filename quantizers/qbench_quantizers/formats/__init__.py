"""Formats: how one tensor is stored. Nothing here imports torch."""

from qbench_quantizers.formats.base import Floats, Format, Planes, needs_importance
from qbench_quantizers.formats.registry import all_formats, fitting_format, format_names, get_format

__all__ = [
    "Floats",
    "Format",
    "Planes",
    "all_formats",
    "fitting_format",
    "format_names",
    "get_format",
    "needs_importance",
]
