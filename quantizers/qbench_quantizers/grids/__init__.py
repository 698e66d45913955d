"""A format as a grid of values, for code that chooses a weight's codes or scales itself, or reads them back."""

import torch

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import Format, get_format
from qbench_quantizers.formats.registry import export_format
from qbench_quantizers.grids.base import Grid, Scales
from qbench_quantizers.packed import PackedTensor

__all__ = ["Grid", "Scales", "for_export", "grid_of"]


def grid_of(format: str | Format) -> Grid | None:
    """The grid that a format declares. None for the GGML types, the unscaled floats and plug-ins that have none."""
    format = get_format(format)
    if not callable(make := getattr(format, "grid", None)):
        return None
    grid: Grid = make()
    grid.format = format  # A plug-in that writes a built-in format's planes may borrow that one's grid.
    return grid


def for_export(packed: PackedTensor, target: str) -> PackedTensor:
    """The same values, in the built-in format that the weight's own format names for an export target."""
    own, wanted = packed.format, export_format(packed.format, target)
    assert wanted is not None
    if own.layout == wanted.layout:
        return packed
    source, destination = grid_of(own), grid_of(wanted)
    moved = destination.pack(*source.unpack(packed)) if source and destination else None
    if moved is None or not torch.equal(moved.decode(), packed.decode()):
        raise QbenchError(
            f"{own.name} says that it exports as {wanted.name}, but its values do not carry over. Give it that "
            "format's layout, or a grid with the same codes and scales."
        )
    return moved
