"""A format as a grid of values, for those who choose a weight's codes or scales themselves, or read them back."""

from qbench_quantizers.formats import Format, get_format
from qbench_quantizers.formats.base import KernelFormat
from qbench_quantizers.grids.base import Grid, Scales
from qbench_quantizers.grids.floating import Fp8Grid, Mx4Grid, Nvfp4Grid, OcpGrid
from qbench_quantizers.grids.integer import IntegerGrid

__all__ = ["Grid", "Scales", "grid_of"]

_GRIDS: dict[str, type[Grid]] = {
    **dict.fromkeys(("int8", "int4", "intn"), IntegerGrid),
    **dict.fromkeys(("fp8", "fp8_tensor", "fp8_block"), Fp8Grid),
    "ocp": OcpGrid,
    "mx4": Mx4Grid,
    "nvfp4": Nvfp4Grid,
}


def grid_of(format: str | Format) -> Grid | None:
    """None for the GGML types, the unscaled floats and plug-ins, whose own `encode` alone knows how they round."""
    format = get_format(format)
    if not isinstance(format, KernelFormat) or type(format).encode is not KernelFormat.encode:
        return None
    grid = _GRIDS.get(format.layout.family)
    return grid(format) if grid else None
