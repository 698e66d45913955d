"""Packed planes to floats, on numpy arrays. Only a missing core brings in torch."""

import functools
from collections.abc import Mapping
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

import numpy as np
from numpy.typing import ArrayLike, NDArray

from qbench_kernels import core
from qbench_kernels.errors import QbenchError
from qbench_kernels.ggml import codebooks
from qbench_kernels.layouts import Layout

if TYPE_CHECKING:
    from qbench_kernels._core import Codebook, Weight

Planes = Mapping[str, NDArray[np.uint8]]


def bind(layout: Layout, planes: Planes, cols: int) -> "Weight | None":
    """The core's handle on the planes, or None without a core. Contiguous planes are shared, not copied."""
    module = core.compiled()
    if module is None:
        return None
    arrays = {
        "shared" if name == layout.shared_plane else name: np.ascontiguousarray(plane) for name, plane in planes.items()
    }
    if layout.family == "intn":
        handle = module.Weight(layout.integers.arguments, cols, **arrays)
    else:
        handle = module.Weight(layout.kind, layout.block, cols, **arrays, codebook=_codebook(module, layout.kind))
    return cast("Weight", handle)


@functools.cache
def _codebook(module: ModuleType, kind: str) -> "Codebook | None":
    if kind in codebooks.GRID_SHAPES:
        points = codebooks.grid(kind)
    elif kind in codebooks.IQ4_KINDS:
        points = codebooks.iq4_values()[:, None]
    else:
        return None
    codebook: Codebook = module.Codebook(kind, points, codebooks.signs())
    return codebook


def check_indices(indices: NDArray[Any], rows: int) -> None:
    """Refuse anything but integers from 0 to rows - 1."""
    if indices.size == 0:
        return
    if indices.dtype.kind not in "iu":
        raise QbenchError(f"decode: the row indices are {indices.dtype}. Pass integers.")
    for index in (int(indices.min()), int(indices.max())):
        if not 0 <= index < rows:
            raise QbenchError(f"decode: no row {index} in a weight of {rows} rows. Use indices from 0 to {rows - 1}.")


def decode_bound(
    handle: "Weight", rows: int, cols: int, indices: NDArray[Any] | None, dtype: str = "float32"
) -> NDArray[Any]:
    """`decode`, from a handle. A `dtype` of "float16" or "bfloat16" gives their bits as uint16."""
    shape: tuple[int, ...] = (rows,)
    if indices is not None:
        check_indices(indices, rows)
        shape, indices = indices.shape, np.ascontiguousarray(indices.reshape(-1), np.int64)
    out: NDArray[Any] = np.empty((*shape, cols), np.float32 if dtype == "float32" else np.uint16)
    if dtype == "float32":
        handle.decode(out, indices)
    else:
        handle.decode_halves(out, dtype == "bfloat16", indices)
    return out


def decode(layout: Layout, planes: Planes, cols: int, indices: ArrayLike | None = None) -> NDArray[np.float32]:
    """All the weights [rows, cols], or the rows at `indices` as [*indices.shape, cols]."""
    rows = layout.check(planes, cols)
    chosen = None if indices is None else np.asarray(indices)
    handle = bind(layout, planes, cols)
    if handle is not None:
        return decode_bound(handle, rows, cols, chosen)

    import torch

    from qbench_kernels.reference import decode as reference

    shape: tuple[int, ...] = (rows,)
    if chosen is not None:
        check_indices(chosen, rows)
        shape = chosen.shape
        planes = layout.take_rows(planes, chosen.reshape(-1).astype(np.int64))
    tensors = {name: torch.from_numpy(plane.copy()) for name, plane in planes.items()}
    return reference.decode(layout, tensors, cols).numpy().reshape(*shape, cols)
