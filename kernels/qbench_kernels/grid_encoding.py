"""Encodes the IQ2 and IQ3 types, whose codes are points of a grid."""

import numpy as np
from numpy.typing import NDArray

from qbench_kernels import core
from qbench_kernels.errors import QbenchError
from qbench_kernels.grid_lattice import lattice
from qbench_kernels.layouts import Layout


def encode_grid(
    layout: Layout, weight: NDArray[np.float32], importance: NDArray[np.float32] | None
) -> tuple[dict[str, NDArray[np.uint8]], bool]:
    """The planes of a non-empty, contiguous weight [rows, cols], and whether it and every stored number is finite."""
    module = core.compiled()
    if module is None:
        raise QbenchError(f"{layout.kind} needs the compiled core. Use another format.")
    tables = lattice(layout.kind)
    data = np.empty((len(weight), layout.plane_bytes(weight.shape[1])["data"]), np.uint8)
    return {"data": data}, module.encode_grid(layout.kind, tables.lists, tables.candidates, weight, importance, data)
