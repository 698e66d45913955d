"""The tables that the IQ types' codes index. They are the `gguf` package's, which is imported when one is first needed.

Each is made once and shared, so it is read-only.
"""

import functools
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from qbench_kernels.errors import QbenchError

# kind: (points, weights in a point)
GRID_SHAPES = {"iq2_xxs": (256, 8), "iq2_xs": (512, 8), "iq2_s": (1024, 8), "iq3_xxs": (256, 4), "iq3_s": (512, 4)}
IQ4_KINDS = ("iq4_nl", "iq4_xs")

_Scalar = TypeVar("_Scalar", bound=np.generic)


@functools.cache
def grid(kind: str) -> NDArray[np.uint8]:
    """The magnitudes [points, weights in a point] that an IQ2 or IQ3 type decodes to, before scales and signs."""
    source = _gguf_type(kind)
    source.init_grid()
    return _frozen(np.array(source.grid, np.uint8).reshape(GRID_SHAPES[kind]))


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
