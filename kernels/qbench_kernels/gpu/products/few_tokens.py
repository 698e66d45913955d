"""The product with 1 to 32 tokens of 16-bit floats, by the CUDA kernel in cuda/few_tokens/."""

import functools
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import NamedTuple

import torch
from torch import Tensor

from qbench_kernels.compat import stream_of
from qbench_kernels.gpu.cuda import nvrtc
from qbench_kernels.gpu.cuda.cuda_program import Program, Sizes, architecture
from qbench_kernels.gpu.decoding.operands import Operands
from qbench_kernels.gpu.launch import Bound, Hardware, hardware
from qbench_kernels.gpu.products.matmul import adding_parts
from qbench_kernels.layouts import Layout, layout

LAYOUTS = tuple(map(layout, ("q4_k", "q6_k", "int4", "int8", "fp8", "mxfp4", "mx4", "nvfp4")))

_MOST_TOKENS = 32
_LARGEST_CLUSTER = 8
SOURCE = "few_tokens/product.cu"

_JOB = struct.Struct("7Q5i4x")  # `Job` in product.cu
# In repeated products. More of either slows the small kernels that run meanwhile.
_EARLY_TILES, _PREFETCHED_BYTES = 2, 4 << 20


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


class RepeatedProducts:
    """Products that run again and again in one order, as in a decode step, on weights that nothing writes meanwhile.

    Each then starts to read its weight while the kernel before it still runs, and ends by prefetching the next one's.
    """

    def __init__(self) -> None:
        self._following: dict[int, tuple[int, int]] = {}
        self._last = 0

    @contextmanager
    def running(self) -> Iterator[None]:
        """One pass. Its first kernel must be an ordinary launch, which waits for all earlier work."""
        token, self._last = _repeated.set(self), 0
        try:
            yield
        finally:
            _repeated.reset(token)

    def after(self, data: Tensor) -> tuple[int, int]:
        """The address and size of the weight that came after this one in the previous pass, or zeros."""
        self._following[self._last] = data.data_ptr(), data.nbytes
        self._last = data.data_ptr()
        return self._following.get(self._last, (0, 0))


_repeated: ContextVar[RepeatedProducts | None] = ContextVar("repeated products", default=None)


@functools.cache
def _program(found: Plan, dtype: torch.dtype, device: torch.device) -> Program:
    program = Program(nvrtc.build(SOURCE, architecture(device), found.macros(dtype)), device)
    program.allow_shared_bytes("product", hardware(device).shared_bytes)
    return program


def few_tokens(weight: Operands, shape: torch.Size, *, found: Plan, dtype: torch.dtype) -> Bound:
    """The product for inputs of `shape`, by what `plan` found. A bias has their dtype."""
    count, rows, program = shape[:-1].numel(), weight.rows, _program(found, dtype, weight.device)
    sizes = launch_sizes(found, rows, hardware(weight.device), functools.partial(program.resident_clusters, "product"))
    launch, stream = program.bind("product", sizes, overlap=found.hopper), stream_of(weight.device)
    planes = [0 if plane is None else plane.data_ptr() for plane in weight.planes]
    result, warps = (*shape[:-1], rows), sizes.programs * found.warps

    def run(out: Tensor, x: Tensor, bias: Tensor | None) -> Tensor:
        ahead, following, share = 0, 0, 0
        if (repeated := _repeated.get()) is not None:
            ahead, (following, size) = _EARLY_TILES, repeated.after(weight.planes[0])
            share = min(size, _PREFETCHED_BYTES) // (16 * warps) * 16
        tensors = out.data_ptr(), x.data_ptr(), 0 if bias is None else bias.data_ptr()
        launch(_JOB.pack(*tensors, *planes, following, count, rows, weight.height, ahead, share), stream())
        return out

    if found.parts == 1 or found.clustered:
        return lambda x, bias: run(x.new_empty(result), x, bias)
    add_parts = adding_parts(weight, count, found.parts)

    def product_in_parts(x: Tensor, bias: Tensor | None) -> Tensor:
        out = x.new_empty(result)
        add_parts(out, run(x.new_empty(found.parts, count, rows, dtype=torch.float32), x, None), bias)
        return out

    return product_in_parts
