"""NF4, from QLoRA (Dettmers et al., 2023), as a qbench format. Install it with `pip install examples/nf4`."""

from dataclasses import dataclass
from statistics import NormalDist

import numpy as np

import qbench


def _quantiles(count: int) -> np.ndarray:
    """Evenly spaced quantiles of a normal distribution above its median, the largest scaled to 1."""
    top = 1 - (1 / 30 + 1 / 32) / 2
    values = np.array([NormalDist().inv_cdf(share) for share in np.linspace(0.5, top, count + 1)[1:]])
    return values / values[-1]


LEVELS = np.concatenate([-_quantiles(7)[::-1], [0], _quantiles(8)]).astype(np.float32)
EDGES = (LEVELS[1:] + LEVELS[:-1]) / 2


@dataclass(frozen=True)
class NF4:
    block: int = 64  # an option, as in "nf4:block=128"
    summary = "4-bit NormalFloat: 16 quantiles of a normal distribution, with an fp32 scale for each block"
    fallback, uses_importance, layout = "int8", False, None

    def __post_init__(self) -> None:
        if self.block < 2 or self.block % 2:
            raise qbench.QbenchError(f"nf4: a block of {self.block} does not fill bytes. Use a positive even number.")

    @property
    def name(self) -> str:
        return "nf4" if self.block == 64 else f"nf4:block={self.block}"

    @property
    def granularity(self) -> str:
        return f"blocks of {self.block}"

    def nbytes(self, rows: int, cols: int) -> int:
        return rows * (cols // 2 + 4 * (cols // self.block))

    def encode(self, weight: np.ndarray, importance: np.ndarray | None = None) -> dict[str, np.ndarray]:
        rows, cols = weight.shape
        blocks = weight.reshape(rows, cols // self.block, self.block)
        peaks = np.abs(blocks).max(axis=2)
        scaled = blocks / np.where(peaks > 0, peaks, 1)[..., None]
        codes = np.searchsorted(EDGES, scaled).astype(np.uint8).reshape(rows, cols)
        return {"codes": codes[:, 0::2] << 4 | codes[:, 1::2], "peaks": peaks.view(np.uint8)}

    def decode(self, planes: dict[str, np.ndarray], cols: int) -> np.ndarray:
        pairs, peaks = planes["codes"], planes["peaks"].view(np.float32)
        values = LEVELS[np.stack([pairs >> 4, pairs & 15], axis=-1)].reshape(*peaks.shape, self.block)
        return (values * peaks[..., None]).reshape(len(pairs), cols)
