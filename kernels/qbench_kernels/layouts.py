"""How a packed [rows, cols] weight is stored: named planes of raw bytes, each indexed by row."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from qbench_kernels.errors import QbenchError

# kind: (weights, bytes) in one block
GGML_BLOCKS = {
    "q2_k": (256, 84),
    "q3_k": (256, 110),
    "q4_k": (256, 144),
    "q5_k": (256, 176),
    "q6_k": (256, 210),
    "q4_0": (32, 18),
    "q4_1": (32, 20),
    "q5_0": (32, 22),
    "q5_1": (32, 24),
    "q8_0": (32, 34),
    "iq2_xxs": (256, 66),
    "iq2_xs": (256, 74),
    "iq2_s": (256, 82),
    "iq3_xxs": (256, 98),
    "iq3_s": (256, 110),
    "iq4_xs": (256, 136),
    "iq4_nl": (32, 18),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "ggml_mxfp4": (32, 17),
    "f16": (1, 2),
    "bf16": (1, 2),
}
_DEFAULT_BLOCKS = {"int8": 1, "fp8": 1, "int4": 32, "mxfp4": 32, "mx4": 32} | {
    kind: weights for kind, (weights, _) in GGML_BLOCKS.items()
}
_GROUPED = ("int4", "mx4")
KINDS = tuple(_DEFAULT_BLOCKS)


@dataclass(frozen=True)
class Layout:
    """A way to store weights. A row's width is a multiple of `block`."""

    kind: str
    block: int

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            raise QbenchError(f'unknown layout "{self.kind}". Use one of: {", ".join(KINDS)}.')
        if self.kind in _GROUPED:
            if self.block < 2 or self.block % 2:
                raise QbenchError(
                    f"{self.kind}: a group of {self.block} does not fill whole bytes. Use a positive even number."
                )
        elif self.block != _DEFAULT_BLOCKS[self.kind]:
            raise QbenchError(f"{self.kind}: the block is always {_DEFAULT_BLOCKS[self.kind]}. Leave the group out.")

    def plane_bytes(self, cols: int) -> dict[str, int]:
        """The bytes that one row of `cols` weights takes in each plane."""
        blocks, rest = divmod(cols, self.block)
        if cols < 0 or rest:
            raise QbenchError(
                f"{self.kind}: a row of {cols} weights is not a whole number of blocks of {self.block}. "
                "Use a format whose block divides the width."
            )
        match self.kind:
            case "int8" | "fp8":
                return {"data": cols, "scales": 4}
            case "int4":
                return {"data": cols // 2, "scales": 2 * blocks, "zeros": (blocks + 1) // 2}
            case "mxfp4":
                return {"data": cols // 2, "scales": blocks}
            case "mx4":
                return {"data": cols // 2 + blocks}
            case _:
                return {"data": blocks * GGML_BLOCKS[self.kind][1]}

    def check(self, planes: Mapping[str, Any], cols: int) -> int:
        """The row count of `planes`, arrays or tensors, once they are seen to hold rows of `cols` weights."""
        widths = self.plane_bytes(cols)
        if planes.keys() != widths.keys():
            raise QbenchError(f"{self.kind}: got the planes {sorted(planes)}. Pass exactly {sorted(widths)}.")
        rows = len(planes["data"]) if planes["data"].ndim else 0
        for name, width in widths.items():
            shape, dtype = list(planes[name].shape), str(planes[name].dtype).removeprefix("torch.")
            if shape != [rows, width] or dtype != "uint8":
                raise QbenchError(
                    f'{self.kind}: plane "{name}" is {dtype} {shape}, but {rows} rows of {cols} weights take '
                    f"uint8 {[rows, width]}. Pass the planes as they were encoded."
                )
        return rows


def layout(kind: str, group: int | None = None) -> Layout:
    """The layout called `kind`. Only int4 and mx4 have a choice of `group`."""
    return Layout(kind, _DEFAULT_BLOCKS.get(kind, 1) if group is None else group)
