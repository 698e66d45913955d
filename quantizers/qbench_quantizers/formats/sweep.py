"""High effort for NVFP4 and the OCP MX formats: each block takes the nearby storable scale with the least error."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbench_kernels.elements import E4M3, Element
from qbench_quantizers.formats.base import Floats, KernelFormat, Planes

# Steps from the usual scale's byte, the nearest first so that it wins a tie. NVFP4's span about 0.75 to 1.9 times
# that scale, and so include the one that takes a block's peak to 4 in place of 6.
_NVFP4_STEPS = (0, -1, 1, -2, 2, -3, 3, 4, 5, 6, 7)
_OCP_STEPS = (0, 1, -1)
_E4M3_BYTES = (8, 126)  # the normal, finite ones
_PART = 1 << 16  # weights that are swept at a time, so that they stay in the cache
_EXPONENT = np.int32(0x7F800000)


@dataclass(frozen=True, kw_only=True)
class Swept(KernelFormat):
    """The same storage as the plain format. A block changes only if its sum of importance x error² falls."""

    @property
    def grid(self) -> Callable[[], Any] | None:
        plain = KernelFormat(**{key: getattr(self, key) for key in KernelFormat.__dataclass_fields__})
        return plain.grid

    def encode(self, weight: Floats, importance: Floats | None = None, **part: Any) -> Planes:
        planes = super().encode(weight, importance, **part)
        if not weight.size:
            return planes
        weights = np.ones(weight.shape[1], np.float32) if importance is None else importance
        weights = (weights / (weights.max() or 1)).astype(np.float32)
        height = max(_PART // weight.shape[1], 1)
        for rows in (slice(start, start + height) for start in range(0, len(weight), height)):
            own = {name: plane if name == self.layout.shared_plane else plane[rows] for name, plane in planes.items()}
            with np.errstate(all="ignore"):  # an error that is not finite never wins
                self._sweep(weight[rows], weights, own)
        return planes

    def _sweep(self, weight: Floats, importance: Floats, planes: Planes) -> None:
        """Rewrites the blocks of `planes` that a nearby scale serves better."""
        element, size = self.layout.element, self.layout.block
        stored = planes["scales"].reshape(-1)
        candidates, steps = self._candidates(stored, planes)
        # [size, blocks], so that every loop runs along the blocks. In units of the usual step no square overflows.
        blocks = weight.reshape(-1, size)
        sizes = np.ascontiguousarray(np.abs(blocks).T) / steps[0]
        weights = np.tile(importance.reshape(-1, size).T, len(weight))
        errors = np.empty(steps.shape, np.float32)
        for error, ratio in zip(errors, steps / steps[0], strict=True):
            scaled = sizes / ratio
            scaled -= _nearest(scaled, element)
            error[:] = np.einsum("ij,ij->j", scaled * scaled, weights) * ratio**2
        best = np.where(np.isfinite(errors[0]), np.nan_to_num(errors, nan=np.inf).argmin(0), 0)
        changed = np.flatnonzero(best)
        scaled = blocks[changed] / steps[best[changed], changed][:, None]
        codes = (
            _codes(_nearest(np.abs(scaled), element), element) | np.signbit(scaled).view(np.uint8) << element.bits - 1
        )
        stored[changed] = candidates[best[changed], changed]
        fields = (
            {"data": (codes & 15, 4), "high": (codes >> 4, 2)} if element.bits == 6 else {"data": (codes, element.bits)}
        )
        for name, (values, bits) in fields.items():
            packed = sum(values[:, place :: 8 // bits] << place * bits for place in range(8 // bits))
            planes[name].reshape(len(stored), -1)[changed] = packed

    def _candidates(self, stored: NDArray[np.uint8], planes: Planes) -> tuple[NDArray[np.int32], Floats]:
        """The bytes of the scales to try, [candidates, blocks], and what each multiplies a code by."""
        usual = stored.astype(np.int32)
        if self.layout.family == "nvfp4":
            tried = (usual + np.array(_NVFP4_STEPS, np.int32)[:, None]).clip(*_E4M3_BYTES)
            scales = ((tried << 23 - E4M3.mantissa_bits) + (127 - E4M3.bias << 23)).view(np.float32)
            return tried, scales * planes["tensor_scale"].reshape(-1).view(np.float32)[0]
        tried = (usual + np.array(_OCP_STEPS, np.int32)[:, None]).clip(1, 254 - self.layout.element.top_power)
        # The byte 0 is not divided by as the others are, so such a block stays as it is.
        return tried, np.where(usual > 0, (tried << 23).view(np.float32), np.float32(np.nan))


def _nearest(sizes: Floats, element: Element) -> Floats:
    """Rounds magnitudes to a small float, saturating: a sum with a large power of two drops the bits that it lacks."""
    sizes = np.minimum(sizes, np.float32(element.largest))
    powers = np.maximum(sizes.view(np.int32) & _EXPONENT, np.int32(128 - element.bias << 23))
    powers += np.int32(23 - element.mantissa_bits << 23)
    sizes += powers.view(np.float32)
    sizes -= powers.view(np.float32)
    return sizes


def _codes(sizes: Floats, element: Element) -> NDArray[np.uint8]:
    """The bits of magnitudes that the small float holds."""
    least = np.float32(2.0 ** (1 - element.bias))
    normal = (sizes.view(np.int32) >> 23 - element.mantissa_bits) - (127 - element.bias << element.mantissa_bits)
    return np.where(sizes < least, sizes / least * (1 << element.mantissa_bits), normal).astype(np.uint8)
