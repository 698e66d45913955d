"""The grids of the small floats: FP8, the MX formats and NVFP4."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from qbench_kernels.elements import E4M3, Element
from qbench_kernels.reference import encode_mx
from qbench_kernels.reference.decode import e8m0_values, element_values, stored_codes
from qbench_kernels.reference.decode_ggml import reinterpret
from qbench_kernels.reference.encode_elements import element_codes, in_units, pack_fields, power_of_two
from qbench_kernels.reference.encode_search import divide
from qbench_kernels.reference.integers import as_bytes
from qbench_kernels.reference.tiles import tile_peaks
from qbench_quantizers.formats.base import KernelFormat
from qbench_quantizers.grids.base import LayoutGrid, Scales


def nearest_float(values: Tensor, element: Element) -> Tensor:
    """Rounds float32 values to a small float, saturating. Ties go to even, and the sign of a zero is kept."""
    values = values.clamp(-element.largest, element.largest)
    powers = (values.view(torch.int32) >> 23 & 255).clamp(min=128 - element.bias)
    gaps = (powers - element.mantissa_bits << 23).view(torch.float32)
    return (values / gaps).round() * gaps


class _FloatGrid(LayoutGrid):
    element: Element

    def __init__(self, format: KernelFormat) -> None:
        super().__init__(format)
        self.element = format.layout.element
        self.bits, self.lowest, self.highest = self.element.bits, -self.element.largest, self.element.largest

    def holds(self, codes: Tensor) -> bool:
        return torch.equal(nearest_float(codes, self.element), codes)

    def _code_planes(self, codes: Tensor) -> dict[str, Tensor]:
        return encode_mx.code_planes(self.element, element_codes(self.element, codes))

    def _codes(self, planes: Mapping[str, Tensor]) -> Tensor:
        return element_values(self.element, stored_codes(self.element, planes))


class Fp8Grid(_FloatGrid):
    scale_dtype = torch.float32

    def storable(self, step: Tensor, zero: Tensor | None = None, matrix: Tensor | None = None) -> Scales:
        return Scales(step.detach().float().clamp(min=0))

    def fit_scales(self, weight: Tensor) -> Scales:
        return Scales(divide(tile_peaks(weight, self._sides), self.highest))

    def round_codes(self, weight: Tensor, scales: Scales, first_column: int) -> Tensor:
        return nearest_float(in_units(weight, self.spread(scales.scale, *weight.shape[-2:])), self.element)

    def to_planes(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        return self._code_planes(codes) | {"scales": as_bytes(scales.scale)}

    def from_planes(self, planes: Mapping[str, Tensor], cols: int) -> tuple[Tensor, Scales]:
        return self._codes(planes), Scales(reinterpret(planes["scales"], torch.float32))


class OcpGrid(_FloatGrid):
    scale_dtype = torch.float8_e8m0fnu

    def storable(self, step: Tensor, zero: Tensor | None = None, matrix: Tensor | None = None) -> Scales:
        """The nearest power of two, by its logarithm."""
        step = step.detach().float()
        return _powers(step.clamp(min=0).log2().round().clamp(-127, 127 - self.element.top_power).int() + 127, step)

    def _holds_scales(self, scales: Scales) -> bool:
        return torch.equal(e8m0_values(_exponents(scales.scale)), scales.scale)

    def fit_scales(self, weight: Tensor) -> Scales:
        peaks = tile_peaks(weight, self._sides)
        return _powers(encode_mx.ocp_exponents(self.element, peaks, self.rounding.scale), peaks)

    def round_codes(self, weight: Tensor, scales: Scales, first_column: int) -> Tensor:
        gains = encode_mx.ocp_gains(_exponents(scales.scale), self.rounding.scale)
        return nearest_float(weight * self.spread(gains, *weight.shape[-2:]), self.element)

    def to_planes(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        return self._code_planes(codes) | {"scales": _exponents(scales.scale).byte()}

    def from_planes(self, planes: Mapping[str, Tensor], cols: int) -> tuple[Tensor, Scales]:
        return self._codes(planes), Scales(e8m0_values(planes["scales"]))


class Mx4Grid(OcpGrid):
    def fit_scales(self, weight: Tensor) -> Scales:
        peaks = tile_peaks(weight, self._sides)
        exponents = encode_mx.mx4_exponents(self.element, peaks.flatten(0, -2)[..., None], self.rounding)
        return _powers(exponents.view(peaks.shape), peaks)

    def round_codes(self, weight: Tensor, scales: Scales, first_column: int) -> Tensor:
        scaled = weight * self.spread(power_of_two(127 - _exponents(scales.scale)), *weight.shape[-2:])
        codes = encode_mx.mx4_codes(self.element, scaled.nan_to_num().flatten(0, -2), self.rounding, first_column)
        return torch.where(scaled.isnan(), scaled, element_values(self.element, codes).view(scaled.shape))

    def to_planes(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        group = self.layout.block
        groups = pad(element_codes(self.element, codes), (0, -codes.shape[1] % group)).reshape(len(codes), -1, group)
        return {"data": torch.cat([pack_fields(groups, 4), _exponents(scales.scale).byte()[..., None]], 2)}

    def from_planes(self, planes: Mapping[str, Tensor], cols: int) -> tuple[Tensor, Scales]:
        groups = planes["data"].reshape(len(planes["data"]), -1, self.layout.block // 2 + 1)
        return self._codes({"data": groups[..., :-1].flatten(1)})[:, :cols], Scales(e8m0_values(groups[..., -1]))


class Nvfp4Grid(_FloatGrid):
    scale_dtype = torch.float8_e4m3fn
    has_matrix_scale = True

    def storable(self, step: Tensor, zero: Tensor | None = None, matrix: Tensor | None = None) -> Scales:
        """Without a `matrix` scale, it takes the one under which the largest step just fits."""
        step = step.detach().float().clamp(min=0)
        matrix = divide(tile_peaks(step, (None, None)), E4M3.largest) if matrix is None else matrix.detach().float()
        scale = element_values(E4M3, encode_mx.nvfp4_scale_codes(step, matrix))
        return Scales(torch.where(step.isfinite(), scale, torch.nan), matrix=matrix)

    def _holds_scales(self, scales: Scales) -> bool:
        return torch.equal(element_values(E4M3, element_codes(E4M3, scales.scale.abs())), scales.scale)

    def fit_scales(self, weight: Tensor) -> Scales:
        peaks = tile_peaks(weight, self._sides)
        largest = tile_peaks(peaks, (None, None)).clamp(min=getattr(self.format, "least_peak", 0.0))
        return self.storable(divide(peaks, self.highest), matrix=encode_mx.nvfp4_tensor_scale(largest))

    def round_codes(self, weight: Tensor, scales: Scales, first_column: int) -> Tensor:
        assert scales.matrix is not None
        gains = encode_mx.nvfp4_gains(scales.scale, scales.matrix)
        return nearest_float(weight * self.spread(gains, *weight.shape[-2:]), self.element)

    def to_planes(self, codes: Tensor, scales: Scales) -> dict[str, Tensor]:
        assert scales.matrix is not None
        stored = {"scales": element_codes(E4M3, scales.scale), "tensor_scale": as_bytes(scales.matrix)}
        return self._code_planes(codes) | stored

    def from_planes(self, planes: Mapping[str, Tensor], cols: int) -> tuple[Tensor, Scales]:
        matrix = reinterpret(planes["tensor_scale"], torch.float32)
        return self._codes(planes), Scales(element_values(E4M3, planes["scales"]), matrix=matrix)


def _exponents(scales: Tensor) -> Tensor:
    """The E8M0 byte of a power of two, as int32. That of 2^-127, a subnormal, is 0 too."""
    return scales.view(torch.int32) >> 23 & 255


def _powers(exponents: Tensor, sources: Tensor) -> Scales:
    """Scales from E8M0 exponents. One whose source is NaN or Inf is NaN, so that it cannot be packed."""
    scales = (exponents << 23).clamp(min=1 << 22).view(torch.float32)
    return Scales(torch.where(sources.isfinite(), scales, torch.nan))
