"""How a packed [rows, cols] weight is stored: named planes of raw bytes.

A plane is [rows, bytes], unless rows share it. It is then [matrices, bands, bytes]: the rows are those of a stack of
equal matrices, and a band is a whole matrix, or a tile's height of its rows.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

from qbench_kernels.elements import E2M1, E2M3, E3M0, E3M2, E4M3, E5M2, Element
from qbench_kernels.errors import QbenchError
from qbench_kernels.integers import Integers, integers_of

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
    "iq1_s": (256, 50),
    "iq1_m": (256, 56),
    "iq2_xxs": (256, 66),
    "iq2_xs": (256, 74),
    "iq2_s": (256, 82),
    "iq3_xxs": (256, 98),
    "iq3_s": (256, 110),
    "iq4_xs": (256, 136),
    "iq4_nl": (32, 18),
    "tq1_0": (256, 54),
    "tq2_0": (256, 66),
    "q1_0": (128, 18),
    "q2_0": (64, 18),
    "ggml_mxfp4": (32, 17),
    "ggml_nvfp4": (64, 36),
    "f8_e4m3": (1, 1),
    "f16": (1, 2),
    "bf16": (1, 2),
}
# kind: (family, block, element). The kinds of a family differ only in their element.
_SMALL_FLOATS = {
    "fp8": ("fp8", 1, E4M3),
    "fp8_e5m2": ("fp8", 1, E5M2),
    "fp8_tensor": ("fp8_tensor", 1, E4M3),
    "fp8_e5m2_tensor": ("fp8_tensor", 1, E5M2),
    "fp8_block": ("fp8_block", 1, E4M3),
    "fp8_e5m2_block": ("fp8_block", 1, E5M2),
    "mxfp4": ("ocp", 32, E2M1),
    "mxfp6": ("ocp", 32, E2M3),
    "mxfp6_e3m2": ("ocp", 32, E3M2),
    "mxfp8": ("ocp", 32, E4M3),
    "mxfp8_e5m2": ("ocp", 32, E5M2),
    "nvfp4": ("nvfp4", 16, E2M1),
    "mx4": ("mx4", 32, E2M1),
    "mx4_e3m0": ("mx4", 32, E3M0),
}
_DEFAULT_BLOCKS = (
    {"int8": 1, "int4": 32}
    | {kind: block for kind, (_, block, _) in _SMALL_FLOATS.items()}
    | {kind: weights for kind, (weights, _) in GGML_BLOCKS.items()}
)
_GROUPED = ("int4", "mx4")
_SHARED_PLANES = {"fp8_tensor": "scales", "fp8_block": "scales", "nvfp4": "tensor_scale"}
KINDS = tuple(_DEFAULT_BLOCKS)
# The side of the square that shares a scale in the family fp8_block.
TILE = 128
_FP8_TILES = {"fp8": (1, None), "fp8_tensor": (None, None), "fp8_block": (TILE, TILE)}
# A mistyped group would otherwise fill the memory with zeros.
_MOST_PADDING = 1 << 16

_Array = TypeVar("_Array")


@dataclass(frozen=True)
class Layout:
    """A way to store weights. A row's width is a multiple of `block`, unless the layout `pads`."""

    kind: str
    block: int

    def __post_init__(self) -> None:
        if self.kind not in KINDS:
            spec = integers_of(self.kind, self.block)
            if spec is None or spec.kind != self.kind:
                raise QbenchError(f'unknown layout "{self.kind}". Use one of: {", ".join(KINDS)}.')
            if self.block < 1 or (self.block > 1 and not spec.grouped):
                raise QbenchError(f"{self.kind}: there is no group of {self.block}. Use a positive number, or none.")
        elif self.family in _GROUPED:
            if self.block < 2 or self.block % 2:
                raise QbenchError(
                    f"{self.kind}: a group of {self.block} does not fill whole bytes. Use a positive even number."
                )
        elif self.block != _DEFAULT_BLOCKS[self.kind]:
            raise QbenchError(f"{self.kind}: the block is always {_DEFAULT_BLOCKS[self.kind]}. Leave the group out.")

    @property
    def family(self) -> str:
        """The kind without its element: fp8, fp8_tensor, fp8_block, ocp, nvfp4 or mx4.

        The integers other than int8 and int4 are the family intn. Any other kind is its own family.
        """
        if self.kind not in _DEFAULT_BLOCKS:
            return "intn"
        return _SMALL_FLOATS[self.kind][0] if self.kind in _SMALL_FLOATS else self.kind

    @property
    def element(self) -> Element:
        """The small float that each weight is, in the six families that have one."""
        return _SMALL_FLOATS[self.kind][2]

    @property
    def integers(self) -> Integers:
        """The integers that the weights are, in the families int8, int4 and intn."""
        spec = integers_of(self.kind, self.block)
        assert spec is not None
        return spec

    @property
    def tile(self) -> tuple[int | None, int | None]:
        """The rows and columns that share a scale. None stands for the whole axis."""
        if self.family in ("int8", "int4", "intn"):
            return self.integers.rows, self.integers.cols
        return _FP8_TILES.get(self.family, (1, self.block))

    @property
    def band(self) -> int | None:
        """How many rows read one row of the shared plane, or None if a whole matrix does."""
        return self.tile[0] if self.shared_plane == "scales" else None

    @property
    def pads(self) -> bool:
        """Whether a row of any width is stored, with zeros to fill its last block."""
        return self.family == "mx4"

    @property
    def shared_plane(self) -> str | None:
        """The name of the plane that rows share, if there is one."""
        if self.family == "intn":
            return None if self.integers.rows == 1 else "scales"
        return _SHARED_PLANES.get(self.family)

    @property
    def has_matrix_scale(self) -> bool:
        """Whether a scale depends on the whole matrix's range."""
        return self.shared_plane is not None and self.band is None

    def plane_bytes(self, cols: int) -> dict[str, int]:
        """Each plane's last dimension, for rows of `cols` weights. The first plane is "data"."""
        blocks = -(-cols // self.block)
        if cols < 0 or (cols % self.block and not self.pads):
            raise QbenchError(
                f"{self.kind}: a row of {cols} weights is not a whole number of blocks of {self.block}. "
                "Use a format whose block divides the width."
            )
        if self.block > max(cols, _MOST_PADDING) and cols:
            raise QbenchError(
                f"{self.kind}: a row of {cols} weights would be padded to {self.block}. Use a smaller group."
            )
        match self.family:
            case "int8" | "fp8" | "fp8_tensor":
                return {"data": cols, "scales": 4}
            case "fp8_block":
                return {"data": cols, "scales": 4 * -(-cols // TILE)}
            case "int4":
                return {"data": cols // 2, "scales": 2 * blocks, "zeros": (blocks + 1) // 2}
            case "intn":
                return self.integers.plane_bytes(cols)
            case "ocp" if self.element.bits == 6:
                return {"data": cols // 2, "high": cols // 4, "scales": blocks}
            case "ocp":
                return {"data": cols * self.element.bits // 8, "scales": blocks}
            case "nvfp4":
                return {"data": cols // 2, "scales": blocks, "tensor_scale": 4}
            case "mx4":
                return {"data": blocks * (self.block // 2 + 1)}
            case _:
                return {"data": blocks * GGML_BLOCKS[self.kind][1]}

    def plane_shapes(self, out: int, cols: int, matrices: int = 1) -> dict[str, tuple[int, ...]]:
        """Each plane's shape, for a stack of matrices [out, cols]."""
        bands = -(-out // self.band) if self.band else 1
        return {
            name: (matrices, bands, width) if name == self.shared_plane else (matrices * out, width)
            for name, width in self.plane_bytes(cols).items()
        }

    def check(self, planes: Mapping[str, Any], cols: int) -> int:
        """The row count of `planes`, arrays or tensors, once they are seen to hold rows of `cols` weights."""
        names = self.plane_bytes(cols).keys()
        if planes.keys() != names:
            raise QbenchError(f"{self.kind}: got the planes {sorted(planes)}. Pass exactly {sorted(names)}.")
        rows = len(planes["data"]) if planes["data"].ndim else 0
        matrices, out = 1, rows
        if self.shared_plane and (shared := planes[self.shared_plane]).ndim == 3:
            if len(shared) and rows % len(shared) == 0:
                matrices, out = len(shared), rows // len(shared)
            elif rows == 0:
                # An empty stack does not tell how high its matrices are.
                matrices, out = 0, shared.shape[1] * (self.band or 1)
        for name, wanted in self.plane_shapes(out, cols, matrices).items():
            shape, dtype = tuple(planes[name].shape), str(planes[name].dtype).removeprefix("torch.")
            if shape != wanted or dtype != "uint8":
                raise QbenchError(
                    f'{self.kind}: plane "{name}" is {dtype} {list(shape)}, but {rows} rows of {cols} weights take '
                    f"uint8 {list(wanted)}. Pass the planes as they were encoded."
                )
        return rows

    def take_rows(self, planes: Mapping[str, _Array], indices: Any) -> dict[str, _Array]:
        """The planes of the rows at `indices`, an int64 array or tensor [n]. Each row becomes a matrix of its own."""
        return {
            name: self.shared_by(planes, indices) if name == self.shared_plane else plane[indices]  # type: ignore[index]
            for name, plane in planes.items()
        }

    def shared_by(self, planes: Mapping[str, Any], indices: Any) -> Any:
        """What the rows at `indices` read of the shared plane, as [n, 1, bytes]."""
        assert self.shared_plane
        shared = planes[self.shared_plane]
        if not len(indices):
            return planes["data"][:0].reshape(0, 1, shared.shape[2])
        out = len(planes["data"]) // len(shared)
        return shared[indices // out, indices % out // (self.band or out)][:, None]


def layout(kind: str, group: int | None = None) -> Layout:
    """The layout called `kind`. Only integers in groups and the mx4 family have a choice of `group`."""
    return Layout(kind, _DEFAULT_BLOCKS.get(kind, 1) if group is None else group)
