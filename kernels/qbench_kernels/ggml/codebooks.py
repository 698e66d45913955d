"""The tables that the IQ types' codes index, and those that their encoders search. They are shared, and so read-only.

The codebooks are the `gguf` package's, which is imported when one is first needed. An IQ2 or IQ3 codebook keeps a few
hundred of the points whose coordinates are small odd numbers, and IQ1's keeps 2048 of those made of -1, 0 and 1. An
encoder rounds to that whole lattice, and where the point was not kept, it tries those at the few nearest distances,
which are called shells.
"""

import functools
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from qbench_kernels.errors import QbenchError

# kind: (points, weights in a point)
GRID_SHAPES = {
    "iq1_s": (2048, 8),
    "iq1_m": (2048, 8),
    "iq2_xxs": (256, 8),
    "iq2_xs": (512, 8),
    "iq2_s": (1024, 8),
    "iq3_xxs": (256, 4),
    "iq3_s": (512, 4),
}
IQ1_KINDS = ("iq1_s", "iq1_m")
IQ1_SHIFT = 0.125  # added to all eight levels of a point, or taken from them
IQ4_KINDS = ("iq4_nl", "iq4_xs")

_Scalar = TypeVar("_Scalar", bound=np.generic)
SHELLS = {"iq1_s": 3, "iq1_m": 3, "iq2_xxs": 2, "iq2_xs": 2, "iq2_s": 1, "iq3_xxs": 2, "iq3_s": 3}

# These are also `Lattice`'s, in kernels/cpu/encode/grids.h.
PADDING = 16
INDEX_SHIFT, SHELL_SHIFT = 16, 27


@functools.cache
def grid(kind: str) -> NDArray[np.int8]:
    """The levels [points, weights in a point] of an IQ1, IQ2 or IQ3 type, before scales, signs and shifts."""
    source = _gguf_type(kind)
    source.init_grid()
    return _frozen(np.array(source.grid, np.int8).reshape(GRID_SHAPES[kind]))


@functools.cache
def digits(kind: str) -> tuple[NDArray[np.uint8], NDArray[np.int8]]:
    """The grid with each level's rank in its place, and the levels in rising order."""
    levels, ranks = np.unique(grid(kind), return_inverse=True)
    return _frozen(ranks.astype(np.uint8).reshape(GRID_SHAPES[kind])), _frozen(levels)


@functools.cache
def signs() -> NDArray[np.uint8]:
    """For each seven stored sign bits, those of all eight weights. A set bit is a minus, and bit 0 is the first."""
    return _frozen(np.frombuffer(_gguf_type("iq2_xxs").ksigns, np.uint8).copy())


@functools.cache
def iq4_values() -> NDArray[np.int8]:
    """The 16 levels of iq4_nl and iq4_xs, in rising order."""
    return _frozen(np.array(_gguf_type("iq4_nl").kvalues, np.int8))


def _frozen(table: NDArray[_Scalar]) -> NDArray[_Scalar]:
    table.flags.writeable = False
    return table


def _gguf_type(kind: str) -> Any:
    try:
        from gguf import quants
    except ImportError as error:
        raise QbenchError(
            f"the IQ types take their codebooks from the gguf package ({error}). Run `pip install gguf`."
        ) from None
    return getattr(quants, kind.upper())


class Lattice(NamedTuple):
    """Point n of the lattice has the digits of n, lowest first, as its levels. Level k is the magnitude 2k + 1."""

    size: int  # the coordinates of a point
    levels: int
    bits: int  # that a level takes in a candidate
    lists: NDArray[np.int32]
    """[point, 2]: where its candidates start, and their count. A point that the codebook holds is its only one."""
    candidates: NDArray[np.int32]
    """Each is shell << SHELL_SHIFT | index << INDEX_SHIFT | levels. A list rises, and its last fills up to PADDING."""


@functools.cache
def lattice(kind: str) -> Lattice:
    """The read-only tables of one type. Threads that race here build equal ones."""
    # Decoders use slightly uneven magnitudes. The search takes them as evenly spaced, so only their order counts.
    ranks, present = digits(kind)
    codebook, levels = ranks.astype(np.intp), len(present)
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
