"""Packs float32 rows into a layout's planes, with the compiled core or else the torch references."""

import numpy as np
from numpy.typing import NDArray

from qbench_kernels import core, grid_encoding
from qbench_kernels.codebooks import GRID_SHAPES, IQ4_KINDS, iq4_values
from qbench_kernels.errors import QbenchError
from qbench_kernels.layouts import Layout

Floats = NDArray[np.float32]
Planes = dict[str, NDArray[np.uint8]]

# How mx4 rounds log2 of a group's peak, in the order of `Rounding` in kernels/cpu/encode/encode.h.
ROUNDINGS = ("nearest", "floor", "even", "ceil")

# ggml has no search for these without an importance.
NEED_IMPORTANCE = ("iq2_xxs", "iq2_xs")

# Larger importances overflow the searches' float32 sums, which can turn a block into zeros.
IMPORTANCE_LIMIT = 2.0**64


def require_finite(weight: Floats) -> None:
    """Raises unless every value is finite."""
    if not np.isfinite(weight).all():
        raise QbenchError("holds NaN, Inf or a value beyond float32. Repair the weights, or keep this tensor float.")


def require_valid_importance(importance: Floats) -> None:
    """Raises unless every value lies between 0 and IMPORTANCE_LIMIT."""
    if not np.isfinite(importance).all():
        raise QbenchError("the importance holds NaN or Inf. Measure it again, or leave it out.")
    if (importance < 0).any():
        raise QbenchError(
            "the importance holds a negative value. Give each input column's mean square, or leave it out."
        )
    if (importance > IMPORTANCE_LIMIT).any():
        raise QbenchError(
            f"the importance reaches {importance.max():.3g}. Divide it by a constant: only ratios matter."
        )


def encode(layout: Layout, weight: Floats, importance: Floats | None = None, *, rounding: str = "even") -> Planes:
    """The planes, each uint8 [rows, plane bytes], of a weight [rows, cols].

    `importance` [cols] steers the GGML types that search for their scales, and `rounding` is for mx4. The core
    works without the GIL, on as many threads as `core.set_threads` allows.
    """
    weight = np.require(weight, np.float32, ["C", "A"])
    rows, cols = weight.shape
    if importance is not None:
        importance = np.require(importance, np.float32, ["C", "A"])
        if importance.shape != (cols,):
            raise QbenchError(
                f"the importance has shape {list(importance.shape)}. Give one value for each of {cols} columns."
            )
        require_valid_importance(importance)
    if rounding not in ROUNDINGS:
        raise QbenchError(f'unknown rounding "{rounding}". Use one of: {", ".join(ROUNDINGS)}.')
    sizes = layout.plane_bytes(cols)
    if weight.size == 0:
        return {name: np.zeros((rows, size), np.uint8) for name, size in sizes.items()}
    if importance is None and layout.kind in NEED_IMPORTANCE:
        raise QbenchError(
            f"{layout.kind} needs an importance. Give each input column's mean square, or use iq2_s, which needs none."
        )

    if layout.kind in GRID_SHAPES:
        planes, finite = grid_encoding.encode_grid(layout, weight, importance)
    elif module := core.compiled():
        planes = {name: np.empty((rows, size), np.uint8) for name, size in sizes.items()}
        levels = iq4_values() if layout.kind in IQ4_KINDS else None
        finite = module.encode(
            layout.kind, layout.block, ROUNDINGS.index(rounding), weight, importance, **planes, levels=levels
        )
    else:
        require_finite(weight)
        planes, finite = _encode_with_torch(layout, weight, importance, rounding if layout.pads else None)
    if not finite:
        require_finite(weight)
        culprit = "values" if importance is None else "values or their importance"
        raise QbenchError(
            f"{culprit} are too large for {layout.kind} (the largest weight is {np.abs(weight).max():.3g}): "
            "a stored number would not be finite. Use a format with more range, or keep this tensor float."
        )
    return planes


def _encode_with_torch(
    layout: Layout, weight: Floats, importance: Floats | None, rounding: str | None
) -> tuple[Planes, bool]:
    import torch

    from qbench_kernels.reference.encode import encode as encode_reference

    # Copies, because torch cannot share a read-only array.
    weights = None if importance is None else torch.tensor(importance, device="cpu")
    planes, finite = encode_reference(layout, torch.tensor(weight, device="cpu"), weights, rounding)
    return {name: plane.numpy() for name, plane in planes.items()}, finite
