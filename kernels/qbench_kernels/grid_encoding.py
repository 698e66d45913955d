"""Encodes the IQ2 and IQ3 types, whose codes are points of a grid."""

import importlib

import numpy as np
from numpy.typing import NDArray

from qbench_kernels import core
from qbench_kernels.ggml.grid_lattice import lattice
from qbench_kernels.layouts import Layout

Floats = NDArray[np.float32]
Planes = dict[str, NDArray[np.uint8]]


def encode_grid(layout: Layout, weight: Floats, importance: Floats | None) -> tuple[Planes, bool]:
    """The planes of a non-empty, contiguous weight [rows, cols], and whether it and every stored number is finite."""
    if module := core.compiled():
        tables = lattice(layout.kind)
        data = np.empty((len(weight), layout.plane_bytes(weight.shape[1])["data"]), np.uint8)
        finite = module.encode_grid(layout.kind, tables.lists, tables.candidates, weight, importance, data)
    else:
        reference = importlib.import_module("qbench_kernels.reference.encode_grid")  # which imports torch
        data, finite = reference.encode_arrays(layout.kind, weight, importance)
    return {"data": data}, finite
