"""Encodes the IQ2 and IQ3 types, whose codes are points of a grid."""

import numpy as np
from numpy.typing import NDArray

from qbench_kernels import core
from qbench_kernels.grid_lattice import lattice
from qbench_kernels.layouts import Layout

Floats = NDArray[np.float32]
Encoded = tuple[dict[str, NDArray[np.uint8]], bool]


def encode_grid(layout: Layout, weight: Floats, importance: Floats | None) -> Encoded:
    """The planes of a non-empty, contiguous weight [rows, cols], and whether it and every stored number is finite."""
    module = core.compiled()
    if module is None:
        return _encode_with_torch(layout.kind, weight, importance)
    tables = lattice(layout.kind)
    data = np.empty((len(weight), layout.plane_bytes(weight.shape[1])["data"]), np.uint8)
    return {"data": data}, module.encode_grid(layout.kind, tables.lists, tables.candidates, weight, importance, data)


def _encode_with_torch(kind: str, weight: Floats, importance: Floats | None) -> Encoded:
    import torch

    from qbench_kernels.reference.encode_grid import encode_grid as encode_reference

    # Copies, because torch cannot share a read-only array.
    weights = None if importance is None else torch.tensor(importance, device="cpu")
    data, finite = encode_reference(kind, torch.tensor(weight, device="cpu"), weights)
    return {"data": data.numpy()}, finite
