"""Which products the CUDA kernel for few tokens serves, and the sizes that it is built and launched with."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch

from qbench_kernels.gpu.cuda.cuda_program import Sizes
from qbench_kernels.gpu.decoding.operands import Operands
from qbench_kernels.gpu.launch import Hardware
from qbench_kernels.layouts import Layout, layout

LAYOUTS = tuple(map(layout, ("q4_k", "q6_k", "int4", "int8", "fp8", "mxfp4", "mx4", "nvfp4")))

_MOST_TOKENS = 32
_LARGEST_CLUSTER = 8


class Plan(NamedTuple):
    """How the kernel divides a weight's columns. A block is 256 of them, and an octet 8 tokens."""

    layout: Layout
    blocks: int
    tokens: int  # the most: 1, 8, 16 or 32
    hopper: bool  # or later: it has the copy engine, clusters and dependent launches
    warps: int
    each: int  # blocks to a warp
    per_processor: int  # programs
    stages: int  # tiles in shared memory

    @property
    def octets(self) -> int:
        return -(-self.tokens // 8)

    @property
    def parts(self) -> int:
        return -(-self.blocks // (self.warps * self.each))

    @property
    def clustered(self) -> bool:
        return self.hopper and self.parts > 1

    def tile(self) -> dict[str, int]:
        """The macros that say where a tile's bytes lie in shared memory."""
        widths, width = self.layout.plane_bytes(256), self.warps * self.each
        data, zeros = widths["data"], widths.get("zeros", 0)
        scales = widths.get("scales", 0) if self.layout.block > 1 else 0
        # A share that may start between multiples of 16 bytes is copied with its neighbours.
        copied = width * data + (14 if data % 16 else 0)
        # The padding puts a warp's reads of eight rows in different banks.
        pitch = _rounded_up(copied, 128) + (32 if self.layout.kind in ("q4_k", "int8", "fp8") else 16)
        sizes = {"DATA_BYTES": data, "SCALE_BYTES": scales, "ZERO_BYTES": zeros, "PITCH": pitch}
        return sizes | {"TILE": 16 * (pitch + self.blocks * (scales + zeros))}

    def macros(self, dtype: torch.dtype) -> dict[str, object]:
        kinds = {"LAYOUT": self.layout.kind, "FLOAT16": int(dtype == torch.float16), "HOPPER": int(self.hopper)}
        sizes = {"BLOCKS": self.blocks, "OCTETS": self.octets, "WARPS": self.warps, "EACH": self.each}
        depths = {"PER_SM": self.per_processor, "STAGES": self.stages, "ONE_TOKEN": int(self.tokens == 1)}
        return {**kinds, **sizes, **depths, **self.tile()}

    def sizes(self, rows: int, groups: int) -> Sizes:
        """Of a launch in which `groups` sets of programs take tiles of 16 rows in turn."""
        inbox = _rounded_up(-(-rows // (16 * groups)), self.parts) if self.clustered else 0
        shared_bytes = self.stages * self.tile()["TILE"] + 64 + (2 * self.warps + inbox) * self.octets * 512
        return Sizes(groups * self.parts, 32 * self.warps, shared_bytes)

    def fits(self, rows: int, groups: int, gpu: Hardware) -> bool:
        return (self.sizes(rows, groups).shared_bytes + 1024) * self.per_processor <= gpu.shared_bytes


def _rounded_up(number: int, step: int) -> int:
    return -(-number // step) * step


def plan(weight: Operands, tokens: int, dtype: torch.dtype, gpu: Hardware) -> Plan | None:
    """None where the kernel does not serve the product."""
    if not (
        weight.layout in LAYOUTS
        and dtype in (torch.bfloat16, torch.float16)
        and tokens <= _MOST_TOKENS
        and weight.align
        and weight.rows % 16 == weight.cols % 256 == 0
    ):
        return None
    return _plan(weight.layout, weight.cols // 256, next(most for most in (1, 8, 16, 32) if tokens <= most), gpu)


@functools.cache
def _plan(spec: Layout, blocks: int, tokens: int, gpu: Hardware) -> Plan | None:
    for warps, each, per_processor in _shapes(spec.kind, tokens):
        # The parts are made as equal as they can be.
        warps = -(-blocks // (-(-blocks // (warps * each)) * each))
        for stages in (3, 2) if tokens == 1 and spec.block > 1 else (2,):
            found = Plan(spec, blocks, tokens, gpu.major >= 9, warps, each, per_processor, stages)
            if found.fits(16, 1, gpu) and not (found.hopper and found.parts > _LARGEST_CLUSTER):
                return found
    return None


def _shapes(kind: str, tokens: int) -> list[tuple[int, int, int]]:
    """The most warps, blocks to a warp and programs to a multiprocessor, best first by a sweep on an H100."""
    if tokens > 16:
        return [(8, 1, 1), (4, 1, 1)]
    if kind in ("int8", "fp8") or (tokens == 16 and kind not in ("q4_k", "q6_k")):
        return [(16, 1, 1), (8, 1, 1)]
    return [*[(4, 2, 2)] * (tokens == 16), (8, 2, 1), (8, 1, 1)]


def launch_sizes(found: Plan, rows: int, gpu: Hardware, resident: Callable[[Sizes], int]) -> Sizes:
    """`resident` says how many clusters run at once. They do not reach every multiprocessor."""

    def spread(sizes: Sizes) -> Sizes:
        # A program that starts early takes any room that it finds. Asking for more keeps them evenly spread.
        least = gpu.shared_bytes // (found.per_processor + 1) if found.hopper else 0
        return sizes._replace(shared_bytes=max(sizes.shared_bytes, least))

    tiles, wave = rows // 16, max(1, gpu.processors * found.per_processor // found.parts)
    if found.clustered:
        wave = min(wave, resident(spread(found.sizes(16 * wave, wave))))
    groups = wave
    # One wave of programs is the fastest, but the sums that a cluster exchanges must fit in shared memory.
    while not found.fits(rows, groups, gpu):
        groups += wave
    rounds = -(-tiles // groups)
    return spread(found.sizes(rows, -(-tiles // rounds)))
