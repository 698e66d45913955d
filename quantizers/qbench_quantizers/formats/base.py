"""What a format is, and the implementation that the built-in ones share."""

import math
import pkgutil
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Protocol, TypeGuard

from qbench_kernels import decoding, encoding
from qbench_kernels.encoding import Floats as Floats
from qbench_kernels.encoding import Peak
from qbench_kernels.encoding import Planes as Planes
from qbench_kernels.layouts import Layout
from qbench_kernels.rounding import Rounding, resolve

GGUF, COMPRESSED_TENSORS, ONNX = EXPORT_TARGETS = ("gguf", "compressed-tensors", "onnx")

_DEFAULT_ROUNDING = Rounding()


class Format(Protocol):
    """A way to store a [rows, cols] weight as planes of bytes. Each row is encoded on its own."""

    @property
    def name(self) -> str:
        """Lower case, with the options that differ from their defaults: `get_format(name)` gives this format."""

    @property
    def summary(self) -> str:
        """One line for `qbench formats`."""

    @property
    def granularity(self) -> str:
        """What shares a scale, in a few words."""

    @property
    def block(self) -> int:
        """A row's width is a multiple of this."""

    @property
    def fallback(self) -> str | None:
        """The format to try when a width does not fit."""

    @property
    def uses_importance(self) -> bool: ...

    @property
    def layout(self) -> Layout | None:
        """The kernels that read these planes. With None, a matmul decodes first."""

    def nbytes(self, rows: int, cols: int) -> int:
        """The bytes in all planes together."""

    def encode(self, weight: Floats, importance: Floats | None = None) -> Planes:
        """Planes, each uint8 [rows, n], for a float32 weight [rows, cols] and an importance [cols]."""

    def decode(self, planes: Planes, cols: int) -> Floats:
        """The float32 weight [rows, cols] that the planes stand for."""


class FormatDescriptor(Format, Protocol):
    """A format with its optional members. Read them with `has_grid`, `grids.grid_of` and `export_format`."""

    @property
    def grid(self) -> Callable[[], Any] | None:
        """Makes the format's `grids.Grid`, which GPTQ and training need. Only calling it may import torch."""

    @property
    def exports(self) -> Mapping[str, str]:
        """For each of EXPORT_TARGETS that can hold its weights, the built-in format with the same codes and scales."""


@dataclass(frozen=True, kw_only=True)
class KernelFormat:
    """A format that `qbench_kernels` encodes, decodes and multiplies by. Its rows may share a plane."""

    name: str
    summary: str
    granularity: str
    layout: Layout
    fallback: str | None = None
    uses_importance: bool = False
    needs_importance: bool = False
    rounding: Rounding = _DEFAULT_ROUNDING
    least_peak: float = 0.0  # NVFP4's scale for a matrix also fits a weight of this magnitude
    grid_class: str | None = None  # "module:name", within `grids`
    exports: Mapping[str, str] = field(default_factory=dict, compare=False)

    @property
    def grid(self) -> Callable[[], Any] | None:
        if self.grid_class is None or not has_plain_encoder(self):
            return None
        return lambda: pkgutil.resolve_name(f"qbench_quantizers.grids.{self.grid_class}")(self)

    @property
    def block(self) -> int:
        return self.layout.block

    def nbytes(self, rows: int, cols: int) -> int:
        return sum(map(math.prod, self.layout.plane_shapes(rows, cols).values()))

    def encode(
        self, weight: Floats, importance: Floats | None = None, *, first_row: int = 0, peak: Peak | None = None
    ) -> Planes:
        """For a part of a tensor, `first_row` says where it starts and `peak` is its matrix's `peak_of`."""
        rounding = replace(resolve(self.layout, self.rounding), first_row=first_row)
        if self.least_peak:
            peak = max(self.least_peak, peak if isinstance(peak, float) else encoding.largest_magnitude(weight))
        return encoding.encode(self.layout, weight, importance, rounding=rounding, peak=peak)

    def decode(self, planes: Planes, cols: int) -> Floats:
        return decoding.decode(self.layout, planes, cols)


def needs_importance(format: Format) -> bool:
    """Whether the format cannot encode without an importance. One that says nothing can."""
    return bool(getattr(format, "needs_importance", False))


def has_grid(format: Format) -> bool:
    return callable(getattr(format, "grid", None))


def has_plain_encoder(format: Format) -> TypeGuard[KernelFormat]:
    """Whether the kernels' own encoder makes the format's bytes, so that a grid or a GPU gives the same ones."""
    return isinstance(format, KernelFormat) and type(format).encode is KernelFormat.encode
