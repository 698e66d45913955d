"""The layouts in which models are released as small floats: FP8 with its scales, and gpt-oss's MXFP4."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import torch

from qbench_kernels.elements import E2M1, E4M3, E5M2
from qbench_quantizers.activations.formats import activation_format
from qbench_quantizers.checkpoint.quantized.layout import FP8_DTYPES, WIDE_FLOATS, CodedWeight, Layout, Rounding
from qbench_quantizers.checkpoint.quantized.matrices import MX_BLOCK, Encoding, Matrix, unpack_bits
from qbench_quantizers.granularity import ROW, TENSOR, Tile

_SCALES = (*WIDE_FLOATS, "F8_E8M0", "U8")


class Fp8(Layout):
    """FP8 codes under the weight's own name. Its `_scale_inv` or `_scale` multiplies them, despite the first's name."""

    def configure(self) -> None:
        self.setting("fmt", ("e4m3", "e5m2"), final=True)
        self.setting("store_dtype", ("fp8",), final=True)
        self.is_static = self.setting("activation_scheme", ("dynamic", "static"), final=True) == "static"
        self.format = activation_format("fp8:static" if self.is_static else "fp8")
        self.block = None
        if (sides := self.settings.get("weight_block_size")) is not None:
            if not (isinstance(sides, list) and len(sides) == 2 and all(type(n) is int and n > 0 for n in sides)):
                raise self.refusal(f"weight_block_size = {sides!r:.80}", "It reads two positive numbers.")
            self.block = Tile(*sides)
            self.format = self.format if self.is_static else activation_format(f"fp8:scale={sides[1]}")
        if self.setting("scale_fmt", ("float", "ue8m0"), final=True) == "ue8m0" and not self.is_static:
            self.format = replace(self.format, name=f"{self.format.name} in powers of two", rule="rceil")
        if self.setting("kv_cache_scheme", ("", "static"), final=True):
            self.cache = activation_format("fp8:static")
        self.setting("expert_dtype", ("fp8",), final=self.method != "fp8" or self.cache is not None)

    def weights(self) -> Iterator[CodedWeight]:
        for name, header in self.headers.items():
            if header.dtype not in FP8_DTYPES or len(shape := header.shape) < 2:
                continue
            scale = (self.present(f"{name}_scale_inv", f"{name}_scale") or (f"{name}_scale_inv",))[0]
            count = math.prod(self.need(scale, _SCALES)) // math.prod(shape[:-2])
            is_table = "embed" in name and count == 1
            tile = self.block if self.block and not is_table else TENSOR if count == 1 else ROW
            self.need_tiles(scale, _SCALES, shape, tile)
            encoding = Encoding(8, tile, E4M3 if header.dtype == FP8_DTYPES[0] else E5M2)
            prefix = name.removesuffix("weight") if name.endswith(".weight") else f"{name}_"
            ranges = self.present(f"{prefix}activation_scale", f"{prefix}input_scale", f"{prefix}input_scale_ub")
            inputs = None if "embed" in name else self._inputs((*ranges, f"{prefix}input_scale")[0])
            read = partial(self._matrices, name, scale, encoding)
            yield CodedWeight(name, shape, encoding, (name, scale, *ranges), read, inputs)

    def _inputs(self, scale: str) -> Rounding:
        return Rounding(self.format, scale if self.is_static else None)

    def _matrices(self, name: str, scale: str, encoding: Encoding) -> Iterator[Matrix]:
        codes = self.read(name).view(torch.uint8)
        scales = self.scales(scale, tuple(codes.shape), encoding.tile)
        for own, own_scales in zip(codes.reshape(-1, *codes.shape[-2:]), scales, strict=True):
            yield Matrix(encoding, own, own_scales)


class FbgemmFp8(Fp8):
    """FP8 with a scale for each output channel, and a bound on the activations."""

    def configure(self) -> None:
        super().configure()
        self.bound = self.settings.get("activation_scale_ub", 1200.0)
        if type(self.bound) not in (int, float) or not self.bound > 0:
            raise self.refusal(f"activation_scale_ub = {self.bound!r:.80}", "It reads a positive number.")

    def _inputs(self, scale: str) -> Rounding:
        return Rounding(self.format, bound=self.bound)


class Mxfp4(Layout):
    """A stack of experts as `_blocks` [experts, out, in / 32, 16] of two codes a byte, and `_scales` of exponents."""

    def configure(self) -> None:
        """It has no settings but the modules that stay float, which the tensors show."""

    def weights(self) -> Iterator[CodedWeight]:
        for name in self.ending("_blocks"):
            parts = blocks, scales = f"{name}_blocks", f"{name}_scales"
            experts, rows, count, _ = self.need(blocks, ("U8",), axes=4)
            self.need(blocks, ("U8",), (experts, rows, count, 16))
            self.need(scales, ("U8", "F8_E8M0"), (experts, rows, count))
            shape, encoding = (experts, rows, 32 * count), Encoding(4, MX_BLOCK, E2M1, is_mx=True)
            read = partial(self._matrices, name, shape, encoding)
            yield CodedWeight(name, shape, encoding, parts, read, transposed=True)

    def _matrices(self, name: str, shape: tuple[int, ...], encoding: Encoding) -> Iterator[Matrix]:
        scales = self.scales(f"{name}_scales", shape, MX_BLOCK)
        for blocks, own in zip(self.read(f"{name}_blocks"), scales, strict=True):
            yield Matrix(encoding, unpack_bits(blocks.flatten(1), 4, shape[-1]), own)
