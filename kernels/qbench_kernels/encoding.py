"""Packs float32 rows into a layout's planes, with the compiled core or else the torch references."""

from collections.abc import Iterable
from types import ModuleType

import numpy as np
from numpy.typing import NDArray

from qbench_kernels import core, decoding
from qbench_kernels.errors import QbenchError
from qbench_kernels.ggml.blocks import BLOCK_TYPES, Bytes, Reach
from qbench_kernels.ggml.codebooks import GRID_SHAPES, IQ4_KINDS, iq4_values, lattice
from qbench_kernels.layouts import Layout, layout
from qbench_kernels.rounding import SCALE_RULES, Rounding, resolve

Floats = NDArray[np.float32]
Planes = dict[str, NDArray[np.uint8]]
# A matrix's largest magnitude, or for the family intn its least and its largest value.
Peak = float | tuple[float, float]

# ggml has no search for these without an importance.
NEED_IMPORTANCE = ("iq1_s", "iq2_xxs", "iq2_xs")

# Larger importances overflow the searches' float32 sums, which can turn a block into zeros.
IMPORTANCE_LIMIT = 2.0**64
REACHES = {
    "q2_k": Reach(3, 3),
    "q3_k": Reach(8),
    "q4_k": Reach(6, 3),
    "q5_k": Reach(5, 3),
    "q6_k": Reach(20),
    "q4_0": Reach(20, 0, 1 / 80),
    "q4_1": Reach(8, 3, 1 / 48),
    "q5_0": Reach(24, 0, 1 / 160),
    "q5_1": Reach(8, 3, 1 / 80),
    "q8_0": Reach(24, 0, 1 / 512),
    "iq4_nl": Reach(20, 0, 1 / 80),
    "iq4_xs": Reach(8),
}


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


def largest_magnitude(weight: Floats) -> float:
    """NaN if the weight holds one."""
    return abs(float(np.maximum(weight.max(initial=0), -weight.min(initial=0))))


def peak_of(layout: Layout, parts: Iterable[Floats]) -> Peak:
    """What a layout that `has_matrix_scale` must know of a whole matrix, from its parts. They must be finite."""
    extremes = np.array([(part.min(initial=0), part.max(initial=0)) for part in parts], np.float32)
    require_finite(extremes)
    if layout.family == "intn":
        return float(extremes.min(initial=0)), float(extremes.max(initial=0))
    return largest_magnitude(extremes)


def encode(
    layout: Layout,
    weight: Floats,
    importance: Floats | None = None,
    *,
    rounding: Rounding | str | None = None,
    peak: Peak | None = None,
) -> Planes:
    """The uint8 planes of a matrix [rows, cols].

    `importance` [cols] weights the errors where a GGML type searches for its scales. `rounding` and `peak` are as in
    `reference.encode.encode`. The core works without the GIL, on as many threads as `core.set_threads` allows.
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
    rounding, shapes = resolve(layout, rounding), layout.plane_shapes(rows, cols)
    if weight.size == 0:
        return {name: np.zeros(shape, np.uint8) for name, shape in shapes.items()}
    if importance is None and layout.kind in NEED_IMPORTANCE:
        raise QbenchError(
            f"{layout.kind} needs an importance. Give each input column's mean square, or use iq2_s, which needs none."
        )

    if module := core.compiled():
        planes = {name: np.empty(shape, np.uint8) for name, shape in shapes.items()}
        if peak is None and layout.has_matrix_scale:
            peak = peak_of(layout, [weight])
        finite = _encode_with_core(module, layout, weight, importance, rounding, peak, planes)
    else:
        require_finite(weight)
        planes, finite = _encode_with_torch(layout, weight, importance, rounding, peak)
    if not finite:
        require_finite(weight)
        culprit = "values" if importance is None else "values or their importance"
        raise QbenchError(
            f"{culprit} are too large for {layout.kind} (the largest weight is {np.abs(peak or weight).max():.3g}): "
            "a stored number would not be finite. Use a format with more range, or keep this tensor float."
        )
    return planes


def _encode_with_core(
    module: ModuleType,
    layout: Layout,
    weight: Floats,
    importance: Floats | None,
    rounding: Rounding,
    peak: Peak | None,
    planes: Planes,
) -> bool:
    """Fills the planes, and returns whether the weight and every stored number are finite."""
    if layout.kind in GRID_SHAPES:
        tables, data = lattice(layout.kind), planes["data"]
        return bool(module.encode_grid(layout.kind, tables.lists, tables.candidates, weight, importance, data))
    outputs = dict(planes)
    if layout.family == "intn":
        if layout.shared_plane:
            outputs["scales"] = outputs["scales"][0]
        low, high = peak if isinstance(peak, tuple) else (0.0, 0.0)
        return bool(module.encode_integers(layout.integers.arguments, weight, low, high, **outputs))
    if layout.shared_plane:
        outputs["shared"] = outputs.pop(layout.shared_plane)[0]
    finite: bool = module.encode(
        layout.kind,
        layout.block,
        SCALE_RULES.index(str(rounding.scale)),
        weight,
        importance,
        **outputs,
        levels=iq4_values() if layout.kind in IQ4_KINDS else None,
        peak=peak or 0.0,
        stochastic_casting=rounding.stochastic_casting,
        scale_key=rounding.scale_key,
        element_key=rounding.element_key,
        first_row=rounding.first_row,
    )
    return finite


def _encode_with_torch(
    layout: Layout, weight: Floats, importance: Floats | None, rounding: Rounding, peak: Peak | None
) -> tuple[Planes, bool]:
    import torch

    from qbench_kernels.reference.encode import encode as encode_reference

    # Copies, because torch cannot share a read-only array.
    weights = None if importance is None else torch.tensor(importance, device="cpu")
    planes, finite = encode_reference(layout, torch.tensor(weight, device="cpu"), weights, rounding, peak)
    return {name: plane.numpy() for name, plane in planes.items()}, finite


def refit(kind: str, weight: Floats, importance: Floats | None, data: Bytes) -> Bytes:
    """For effort=high, a better `data` for `weight`. A block changes only if its sum of importance x error² falls."""
    if not weight.size:
        return data
    type, reach = BLOCK_TYPES[kind], REACHES[kind]
    weight = np.require(weight, np.float32, ["C", "A"])
    importance = None if importance is None else np.require(importance, np.float32, ["C", "A"])
    rows, cols = weight.shape
    earlier, fields = decoding.decode(layout(kind), {"data": data}, cols), type.read_scales(data)
    if module := core.compiled():
        codes, better = np.empty(weight.shape, np.uint8), np.empty((rows, len(fields) // rows), np.uint8)
        arguments = (type.size, type.count, *type.levels, *type.scales, type.is_affine, *reach)
        module.refit(arguments, type.table, weight, importance, earlier, fields.reshape(rows, -1), codes, better)
    else:
        from qbench_kernels.reference.refit import refit_blocks

        fields, codes, better = refit_blocks(type, reach, weight, importance, earlier, fields)
    blocks = type.write(fields, codes)
    return np.where(better.reshape(-1, 1), blocks, data.reshape(blocks.shape)).reshape(data.shape)
