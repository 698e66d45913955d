"""Integers of 2 to 8 bits on an even grid."""

import functools
import re
from collections.abc import Callable

from qbench_kernels.integers import Integers
from qbench_kernels.layouts import layout
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.options import canonical_name
from qbench_quantizers.formats.base import EXPORT_TARGETS, Format, KernelFormat
from qbench_quantizers.granularity import ROW, Tile, parse_tile


def integers(bits: int) -> Callable[..., Format]:
    """Returns the function that makes int<bits> from its options."""
    family, usual = f"int{bits}", ROW if bits == 8 else Tile(1, 32)

    @functools.cache
    def make(symmetric: bool = bits == 8, scale: str | None = None, group: str | None = None) -> Format:
        tile = _tile(family, scale, group) or usual
        spec = Integers(bits, symmetric, tile.rows, tile.cols)
        sharing = {"group" if spec.grouped else "scale": (tile.spelling(), usual.spelling())}
        shared_by, granularity = _sharing(tile)
        stored = f"an {'fp16' if spec.grouped else 'fp32'} scale"
        if not symmetric:
            size = f"{'an' if bits == 8 else 'a'} {bits}-bit" if spec.grouped else "a"
            stored += f" and {size} zero point"
        name = canonical_name(family, symmetric=(symmetric, bits == 8), **sharing).lower()
        return KernelFormat(
            name=name,
            summary=f"{'symmetric ' * symmetric}{bits}-bit integers, with {stored} for each {shared_by}",
            granularity=granularity,
            layout=layout(spec.kind, tile.cols if spec.grouped else None),
            fallback="int8" if spec.grouped else None,
            grid_class="integer:IntegerGrid",
            exports=dict.fromkeys(EXPORT_TARGETS, name),
        )

    return make


def _tile(family: str, scale: str | None, group: str | None) -> Tile | None:
    """Reads what shares a scale. `group=64` is another way to write `scale=64`."""
    if group is not None:
        if scale is not None:
            raise QbenchError(f"{family}: group and scale both say what shares a scale. Keep one.")
        if not re.fullmatch(r"\+?0*[1-9][0-9]{0,8}", group):
            raise QbenchError(f'{family}: group is "{group}". Give a whole number above 0, as in "{family}:group=32".')
        return Tile(1, int(group))
    with at(family):
        return None if scale is None else parse_tile(scale)


def _sharing(tile: Tile) -> tuple[str, str]:
    """What shares a scale, in long words and in short ones."""
    if tile.cols is None:
        return ("output channel", "per-channel") if tile == ROW else ("matrix", "per-tensor")
    if tile.rows == 1:
        return f"group of {tile.cols}", f"groups of {tile.cols}"
    return f"tile of {tile.rows} x {tile.cols}", f"tiles of {tile.rows} x {tile.cols}"
