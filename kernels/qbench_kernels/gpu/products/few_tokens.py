"""The product with 1 to 32 tokens of 16-bit floats, by the CUDA kernel in cuda/few_tokens/."""

import functools
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from qbench_kernels.compat import stream_of
from qbench_kernels.gpu.cuda import nvrtc
from qbench_kernels.gpu.cuda.cuda_program import Program, architecture
from qbench_kernels.gpu.decoding.operands import Operands
from qbench_kernels.gpu.launch import Bound, hardware
from qbench_kernels.gpu.products.few_tokens_plan import Plan, launch_sizes
from qbench_kernels.gpu.products.matmul import adding_parts

SOURCE = "few_tokens/product.cu"

_JOB = struct.Struct("7Q5i4x")  # `Job` in product.cu
# In repeated products. More of either slows the small kernels that run meanwhile.
_EARLY_TILES, _PREFETCHED_BYTES = 2, 4 << 20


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
