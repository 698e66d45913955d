"""The private names of torch and Triton that the kernels need. tests/compat/test_kernels.py fails when one changes."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

# Whether torch.jit.trace is recording. The public function wraps this one, which costs time on every matmul.
is_tracing = torch._C._is_tracing


def in_forward_mode() -> bool:
    """Whether tensors may carry forward-mode tangents."""
    return forward_ad._current_level >= 0


def int8_matmul(left: Tensor, right: Tensor) -> Tensor:
    """The int32 product of two int8 matrices."""
    return torch._int_mm(left, right)


def fp8_matmul(left: Tensor, right: Tensor, one: Tensor) -> Tensor:
    """The float32 product of two FP8 matrices. `one` is a float32 1 on their device, which stands for both scales."""
    return torch._scaled_mm(left, right, one, one, out_dtype=torch.float32, use_fast_accum=False)


def stall_gpu(cycles: int) -> None:
    """Queues a kernel that does nothing for that many clock cycles."""
    torch.cuda._sleep(cycles)


def stream_of(device: torch.device) -> Callable[[], int]:
    """A function that gives the handle of torch's current stream on a GPU."""
    import triton

    return functools.partial(triton.runtime.driver.active.get_current_stream, device.index)


def launcher(compiled: Any, grid: tuple[int, ...]) -> tuple[Callable[..., None], tuple[Any, ...]]:
    """`run` and `handles`, where `run(stream, *handles, *arguments)` launches a compiled Triton kernel."""
    run = functools.partial(compiled.run, *(*grid, 1, 1)[:3])  # Reading `run` loads the kernel, so it comes first.
    # The last three would be a profiler's hooks and what they are told.
    return run, (compiled.function, compiled.packed_metadata, None, None, None)
