"""What the IQ2 and IQ3 encoders look up: for each point of a whole lattice, the codebook's points that are near it.

A codebook keeps a few hundred of the points whose coordinates are small odd numbers. An encoder rounds to the whole
lattice, and where that point was not kept, it tries those at the few nearest distances, which are called shells.
"""

import functools
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from qbench_kernels.ggml import codebooks

SHELLS = {"iq2_xxs": 2, "iq2_xs": 2, "iq2_s": 1, "iq3_xxs": 2, "iq3_s": 3}

# These are also `Lattice`'s, in kernels/cpu/encode/grids.h.
PADDING = 16
INDEX_SHIFT, SHELL_SHIFT = 16, 26


class Lattice(NamedTuple):
    """Point n of the lattice has the digits of n, lowest first, as its levels. Level k is the magnitude 2k + 1."""

    size: int
    """The coordinates of a point."""
    levels: int
    bits: int
    """The bits that a level takes in a candidate."""
    lists: NDArray[np.int32]
    """[point, 2]: where its candidates start, and their count. A point that the codebook holds is its only one."""
    candidates: NDArray[np.int32]
    """Each is shell << SHELL_SHIFT | index << INDEX_SHIFT | levels. A list rises, and its last fills up to PADDING."""


@functools.cache
def lattice(kind: str) -> Lattice:
    """The read-only tables of one type. Threads that race here build equal ones."""
    # Decoders use slightly uneven magnitudes. The search takes them as evenly spaced, so only their order counts.
    magnitudes = codebooks.grid(kind)
    present = np.flatnonzero(np.bincount(magnitudes.ravel()))
    codebook, levels = np.searchsorted(present, magnitudes), len(present)
    size, bits = codebook.shape[1], (levels - 1).bit_length()

    points, indices, shells = _near_pairs(_squared_distances(codebook, levels), SHELLS[kind])
    packed = (codebook << bits * np.arange(size)).sum(1)
    ordered = np.sort(points << 32 | shells << SHELL_SHIFT | indices << INDEX_SHIFT | packed[indices])
    counts = np.bincount(points)
    padded = -(-counts // PADDING) * PADDING
    copies = np.ones(len(ordered), np.intp)
    copies[counts.cumsum() - 1] += padded - counts

    lists = np.stack([padded.cumsum() - padded, counts], axis=1).astype(np.int32)
    candidates = _aligned(np.repeat(ordered.astype(np.int32), copies))
    lists.flags.writeable = candidates.flags.writeable = False
    return Lattice(size, levels, bits, lists, candidates)


def _squared_distances(codebook: NDArray[np.intp], levels: int) -> NDArray[np.uint8]:
    """[lattice point, codebook point], in levels. The greatest is 4 * 7 * 7."""
    distances = np.zeros((1, len(codebook)), np.uint8)
    for coordinate in codebook.T:
        along = np.square(np.arange(levels)[:, None] - coordinate).astype(np.uint8)
        distances = (along[:, None] + distances).reshape(-1, len(codebook))
    return distances


def _near_pairs(distances: NDArray[np.uint8], shells: int) -> tuple[NDArray[np.int64], ...]:
    """The lattice point, the codebook point and the shell of every candidate."""
    radii = [distances.min(1, keepdims=True)]
    for _ in range(shells - 1):
        # Distances within the last radius wrap around to large bytes, which leaves the next one as the least.
        beyond = radii[-1] + 1
        radii.append((distances - beyond).min(1, keepdims=True) + beyond)
    near = distances <= np.where(radii[0] == 0, 0, radii[-1])
    points, indices = np.divmod(np.flatnonzero(near), distances.shape[1])
    found = distances[points, indices]
    shell = (found > 0).astype(np.int64) + sum(found > radius[points, 0] for radius in radii)
    return points.astype(np.int64), indices.astype(np.int64), shell


def _aligned(values: NDArray[np.int32]) -> NDArray[np.int32]:
    """A copy in which each PADDING candidates fill one cache line."""
    room = np.empty(len(values) + PADDING, np.int32)
    copy = room[-room.ctypes.data // 4 % PADDING :][: len(values)]
    copy[:] = values
    return copy
