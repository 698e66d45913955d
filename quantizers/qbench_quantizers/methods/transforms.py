"""What a method does to a weight's columns, and so has to do to the weight's input too."""

import functools
import hashlib
import math
from collections.abc import Callable, Mapping
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.compat.torch_private import keeping_dtype
from qbench_quantizers.planning.methods import LARGEST_BLOCK

# Below this, blocks that divide the width mix too little, and the last block overlaps its neighbour instead.
_SMALLEST_DIVISOR = 32


class Transform(nn.Module):
    """Scales and rotates a layer's input: (x / scales) @ R, for a weight that is packed as (W * scales) @ R.

    R is orthogonal: a Hadamard matrix with fixed signs on each `block` columns. Either part may be absent.
    """

    scales: Tensor | None  # float32, [in] or [matrices, in]

    def __init__(self, scales: Tensor | None = None, block: int | None = None, device: Any = "cpu") -> None:
        super().__init__()
        self.register_buffer("scales", scales)
        self.block = block
        # No buffer, so that it is not saved and all layers share it.
        self._rotation = hadamard_matrix(block, torch.device(device)) if block else None

    def forward(self, x: Tensor, matrix: int | None = None) -> Tensor:
        wide = x.to(torch.promote_types(x.dtype, torch.float32))
        if self.scales is not None:
            wide = wide / (self.scales if matrix is None else self.scales[matrix])
        return self._rotate(wide).to(x.dtype)

    def undo(self, x: Tensor) -> Tensor:
        """The input that this would turn into x. Not for a stack."""
        return (self._rotate(x.float(), back=True) * self._columns(None, x)).to(x.dtype)

    def weight(self, weight: Tensor, matrix: int | None = None) -> Tensor:
        """The float32 values to pack for [..., out, in]. With `matrix`, `weight` is that one of a stack."""
        return self._rotate(weight.float() * self._columns(matrix, weight))

    def restore(self, values: Tensor, matrix: int | None = None) -> Tensor:
        """Undoes `weight`: decoded values as the weight that an untransformed input would be multiplied by."""
        wide = values.to(torch.promote_types(values.dtype, torch.float32))
        return (self._rotate(wide, back=True) / self._columns(matrix, values)).to(values.dtype)

    def describe(self) -> dict[str, Any]:
        """JSON, which `restore_transform` takes with `state_dict()`."""
        return {"scales": self.scales is not None, "hadamard": self.block}

    def extra_repr(self) -> str:
        return ", ".join(["scales"] * (self.scales is not None) + [f"hadamard={self.block}"] * bool(self.block))

    def _columns(self, matrix: int | None, like: Tensor) -> Tensor | float:
        if self.scales is None:
            return 1.0
        scales = (self.scales if matrix is None else self.scales[matrix]).to(like.device)
        return scales if scales.ndim == 1 else scales[:, None]

    def _rotate(self, x: Tensor, back: bool = False) -> Tensor:
        if self._rotation is None:
            return x
        rotation = (self._rotation.T if back else self._rotation).to(x)
        block, width = len(rotation), x.shape[-1]
        whole = width - width % block
        # Autocast would narrow these products.
        with torch.autocast(x.device.type, enabled=False):
            if whole == width:
                return (x.reshape(-1, block) @ rotation).view(x.shape)
            for start, stop in ((0, whole), (width - block, width))[:: -1 if back else 1]:
                part = x[..., start:stop]
                rotated = (part.reshape(-1, block) @ rotation).view(part.shape)
                x = torch.cat([x[..., :start], rotated, x[..., stop:]], -1)
        return x

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follows the model to a device, but not to a dtype: the packed codes were made for these very scales."""
        super()._apply(keeping_dtype(fn, lambda _: True), recurse)  # type: ignore[no-untyped-call]
        if self._rotation is not None:
            self._rotation = hadamard_matrix(len(self._rotation), fn(self._rotation[:0]).device)
        return self


def rotation_block(width: int, largest: int) -> int | None:
    """The block for a width: a power of two up to `largest`, which divides the width if a useful one does."""
    divisor = math.gcd(width, largest)
    block = divisor if divisor >= _SMALLEST_DIVISOR else min(largest, 1 << (width.bit_length() - 1))
    return block if block > 1 else None


def restore_transform(
    description: Mapping[str, Any], tensors: Mapping[str, Tensor], shape: tuple[int, ...], device: Any = "cpu"
) -> Transform:
    """Rebuilds a transform from its `describe()` and `state_dict()`, for a packed weight of `shape`."""
    if not isinstance(description, Mapping) or set(description) != {"scales", "hadamard"}:
        raise QbenchError(f"the transform {description!r} is not one that this version knows. Upgrade qbench.")
    block, scales = description["hadamard"], tensors.get("scales") if description["scales"] else None
    is_valid = type(block) is int and 1 < block <= min(shape[-1], LARGEST_BLOCK) and block.bit_count() == 1
    if block is not None and not is_valid:
        raise QbenchError(f"a Hadamard block of {block!r} does not fit the width {shape[-1]}. Save the model again.")
    if description["scales"]:
        wanted = (*shape[:-2], shape[-1])
        fits = scales is not None and scales.dtype == torch.float32 and scales.shape == wanted
        if scales is None or not fits or not (scales.isfinite() & (scales > 0)).all():
            raise QbenchError(f"the transform's scales are not positive float32 {list(wanted)}. Save the model again.")
        scales = scales.to(device)
    return Transform(scales, block, device)


@functools.cache
def hadamard_matrix(block: int, device: torch.device) -> Tensor:
    """Sylvester's matrix with signed rows. Without signs it would gather a constant input into one column.

    Saved models depend on these values, so the signs come from a hash and not from a library's generator.
    """
    matrix = np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    signs = 1.0 - 2 * (np.frombuffer(hashlib.shake_128(b"qbench").digest(block), np.uint8) & 1)
    with torch.inference_mode(False):
        return torch.tensor(signs[:, None] * matrix / math.sqrt(block), dtype=torch.float32, device=device)
