"""A GPU's free and peak memory."""

from collections.abc import Callable

import torch

from qbench.compat.torch import clone_tensors, free_cublas_workspaces
from qbench.system.memory import release_free_memory


def free_gpu_bytes(device: torch.device) -> int:
    release_free_memory()
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info(device)[0])


def peak_gpu_bytes(devices: list[torch.device], work: Callable[[], object]) -> tuple[int, int]:
    """The most memory that was allocated during the work, and the most that was reserved, summed over the GPUs."""
    release_free_memory()
    torch.cuda.empty_cache()
    for device in devices:
        torch.cuda.reset_peak_memory_stats(device)
    work()
    for device in devices:
        torch.cuda.synchronize(device)
    return sum(map(torch.cuda.max_memory_allocated, devices)), sum(map(torch.cuda.max_memory_reserved, devices))


def compact(model: torch.nn.Module, device: torch.device) -> None:
    """Moves a packed model to fresh GPU memory, as if it had been loaded packed.

    Its tensors lie in the blocks that the float weights left, and would keep those reserved. torch's allocator shares
    no block between streams, so copies that are made on another stream get blocks of their own.
    """
    torch.cuda.synchronize(device)
    free_cublas_workspaces()
    release_free_memory()
    torch.cuda.empty_cache()
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            clone_tensors(model)
    finally:
        torch.cuda.synchronize(device)
