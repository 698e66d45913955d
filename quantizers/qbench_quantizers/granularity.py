"""What shares a scale. For weights and activations alike it is a tile of a [rows, cols] matrix."""

import re
from dataclasses import dataclass

from qbench_quantizers.common.errors import QbenchError


@dataclass(frozen=True)
class Tile:
    """The rows and columns that share a scale. None is the whole axis. A row is an output channel or a token."""

    rows: int | None
    cols: int | None

    def spelling(self, row: str = "channel") -> str:
        """The text that `parse_tile` reads back."""
        if self.cols is None:
            return "tensor" if self.rows is None else row
        return str(self.cols) if self.rows == 1 else f"{self.rows}x{self.cols}"


TENSOR, ROW = Tile(None, None), Tile(1, None)


def parse_tile(text: str, row: str = "channel") -> Tile:
    """Reads "tensor", the name of a `row`, a block's length such as "32", or a tile such as "128x128"."""
    if text in ("tensor", row):
        return TENSOR if text == "tensor" else ROW
    if sizes := re.fullmatch(r"(?:([1-9][0-9]{0,8})x)?([1-9][0-9]{0,8})", text):
        return Tile(int(sizes[1] or 1), int(sizes[2]))
    raise QbenchError(f'unknown scale "{text}". Use tensor, {row}, a block such as 32, or a tile such as 128x128.')
