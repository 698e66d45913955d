from typing import overload

import numpy as np
from numpy.typing import NDArray

def supported_isas() -> list[str]: ...
def active_isa() -> str: ...
def set_isa(name: str) -> None: ...
def max_threads() -> int: ...
def set_threads(count: int) -> None: ...

class Codebook:
    def __init__(self, kind: str, points: NDArray[np.int8], signs: NDArray[np.uint8]) -> None: ...

class Weight:
    @overload
    def __init__(
        self,
        integers: tuple[int, bool, int, int],
        cols: int,
        data: NDArray[np.uint8],
        scales: NDArray[np.uint8] | None = None,
        zeros: NDArray[np.uint8] | None = None,
        shared: NDArray[np.uint8] | None = None,
    ) -> None: ...
    @overload
    def __init__(
        self,
        kind: str,
        block: int,
        cols: int,
        data: NDArray[np.uint8],
        scales: NDArray[np.uint8] | None = None,
        zeros: NDArray[np.uint8] | None = None,
        codebook: Codebook | None = None,
        high: NDArray[np.uint8] | None = None,
        shared: NDArray[np.uint8] | None = None,
    ) -> None: ...
    def decode(self, out: NDArray[np.float32], indices: NDArray[np.int64] | None = None) -> None: ...
    def decode_halves(
        self, out: NDArray[np.uint16], bfloat: bool, indices: NDArray[np.int64] | None = None
    ) -> None: ...
    def linear_w8a8(
        self,
        out: NDArray[np.float32],
        x: NDArray[np.float32],
        bias: NDArray[np.float32] | None = None,
        scale: float | None = None,
    ) -> None: ...
    def linear(
        self, out: NDArray[np.float32], x: NDArray[np.float32], bias: NDArray[np.float32] | None = None
    ) -> None: ...
