"""A packed weight as the Triton kernels take it: its planes, its sizes and its layout's tile decoder."""

import functools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from qbench_kernels.ggml import codebooks
from qbench_kernels.gpu.decoding import decoders, decoders_ggml, decoders_grid
from qbench_kernels.layouts import GGML_BLOCKS, Layout


class Reader(NamedTuple):
    decoder: Any
    option: str | int | tuple[int, ...] | None = None  # None stands for the layout's block
    gap: int = 16


READERS = {
    "int8": Reader(decoders.per_channel, "int8"),
    "fp8": Reader(decoders.per_channel, "e4m3"),
    "fp8_e5m2": Reader(decoders.per_channel, "e5m2"),
    "fp8_tensor": Reader(decoders.per_tensor, "e4m3"),
    "fp8_e5m2_tensor": Reader(decoders.per_tensor, "e5m2"),
    "fp8_block": Reader(decoders.per_block, "e4m3"),
    "fp8_e5m2_block": Reader(decoders.per_block, "e5m2"),
    "int4": Reader(decoders.int4),
    "mxfp4": Reader(decoders.mxfp4),
    "mxfp6": Reader(decoders.mxfp6, 2),
    "mxfp6_e3m2": Reader(decoders.mxfp6, 3),
    "mxfp8": Reader(decoders.mxfp8, "e4m3"),
    "mxfp8_e5m2": Reader(decoders.mxfp8, "e5m2"),
    "nvfp4": Reader(decoders.nvfp4),
    "mx4": Reader(decoders.mx4),
    "mx4_e3m0": Reader(decoders.mx4_e3m0),
    "q2_k": Reader(decoders_ggml.q2_k, gap=32),
    "q3_k": Reader(decoders_ggml.q3_k, gap=32),
    "q4_k": Reader(decoders_ggml.q4_k, gap=32),
    "q5_k": Reader(decoders_ggml.q5_k, gap=32),
    "q6_k": Reader(decoders_ggml.q6_k, gap=64),
    "q4_0": Reader(decoders_ggml.q4_0),
    "q4_1": Reader(decoders_ggml.q4_1),
    "q5_0": Reader(decoders_ggml.q5_0),
    "q5_1": Reader(decoders_ggml.q5_1),
    "q8_0": Reader(decoders_ggml.q8_0),
    "iq1_s": Reader(decoders_grid.iq1_s),
    "iq1_m": Reader(decoders_grid.iq1_m),
    "iq2_xxs": Reader(decoders_grid.iq2_xxs),
    "iq2_xs": Reader(decoders_grid.iq2_xs),
    "iq2_s": Reader(decoders_grid.iq2_s),
    "iq3_xxs": Reader(decoders_grid.iq3_xxs),
    "iq3_s": Reader(decoders_grid.iq3_s),
    "iq4_xs": Reader(decoders_ggml.iq4_xs),
    "iq4_nl": Reader(decoders_ggml.iq4_nl),
    "tq1_0": Reader(decoders_ggml.tq1_0),
    "tq2_0": Reader(decoders_ggml.tq2_0, gap=32),
    "ggml_mxfp4": Reader(decoders_ggml.ggml_mxfp4),
    "ggml_nvfp4": Reader(decoders_ggml.ggml_nvfp4),
    "q1_0": Reader(decoders_ggml.q1_0),
    "q2_0": Reader(decoders_ggml.q2_0),
    "f8_e4m3": Reader(decoders_ggml.f8_e4m3),
    "f16": Reader(decoders_ggml.unscaled, "f16"),
    "bf16": Reader(decoders_ggml.unscaled, "bf16"),
}


class Operands:
    """Shares the memory of the planes, which are contiguous and not empty."""

    def __init__(self, layout: Layout, planes: Mapping[str, Tensor], cols: int) -> None:
        data, reader = planes["data"], _reader(layout, cols)
        self.layout, self.device = layout, data.device
        self.rows, self.cols, self.gap = len(data), cols, reader.gap
        self.align = (
            _alignment(layout) if cols % 32 == 0 and all(p.data_ptr() % 16 == 0 for p in planes.values()) else 0
        )
        scales = planes["scales"] if "scales" in planes else _table(layout.kind, data.device)
        third = next((plane for name, plane in planes.items() if name not in ("data", "scales")), None)
        height = self.rows // next((len(plane) for plane in planes.values() if plane.ndim == 3), 1)
        option = layout.block if reader.option is None else reader.option
        self.planes, self.height = (data, scales, third), height
        # Every kernel's arguments from `data` to GAP.
        self.arguments = *self.planes, self.rows, cols, height, reader.decoder, self.align, option, reader.gap


def _reader(layout: Layout, cols: int) -> Reader:
    if layout.family in ("int8", "fp8") and cols % 128 == 0:
        return READERS[layout.kind]._replace(decoder=decoders.per_channel_apart, gap=64)
    if layout.kind in READERS or layout.integers is None:
        return READERS[layout.kind]
    return Reader(decoders.intn, tuple(map(int, layout.integers.arguments)))


def _alignment(layout: Layout) -> int:
    """Of each field, in a weight of whole units whose planes are aligned."""
    if layout.kind.startswith("mx4"):
        return 1
    return math.gcd(GGML_BLOCKS[layout.kind][1], 16) if layout.kind in GGML_BLOCKS and layout.block > 1 else 16


@functools.cache
def _table(kind: str, device: torch.device) -> Tensor | None:
    if kind in codebooks.GRID_SHAPES:
        return torch.tensor(codebooks.grid(kind).view(np.uint8), device=device)
    return torch.tensor(codebooks.iq4_values().view(np.uint8), device=device) if kind in codebooks.IQ4_KINDS else None
