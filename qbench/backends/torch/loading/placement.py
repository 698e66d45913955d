"""Where a model's tensors are, and the memory of the GPUs that hold them."""

import json
from collections.abc import Callable
from itertools import chain
from typing import Any

import torch

from qbench.compat.torch import clone_tensors, free_cublas_workspaces
from qbench.system.memory import release_free_memory


def device_map_on(device: torch.device, given: str | None) -> Any:
    """A model's `device_map`, from JSON. On the CPU, none: a strategy such as "auto" would take any GPU it finds."""
    device_map = json.loads(given or "null")
    return None if device.type == "cpu" and isinstance(device_map, str) else device_map


def devices_of(model: Any) -> list[torch.device]:
    return list(dict.fromkeys(tensor.device for tensor in chain(model.parameters(), model.buffers())))


def gpus_of(model: Any) -> list[torch.device]:
    return [device for device in devices_of(model) if device.type == "cuda"]


def is_spread(model: Any) -> bool:
    return len(devices_of(model)) > 1


def notices(model: Any, device: torch.device) -> list[str]:
    """Notices of how the placement bears on speed and memory. `device` is the run's."""
    lines = []
    if device.type != "cpu" and any(one.type == "cpu" for one in devices_of(model)):
        lines.append("device_map runs some of the model on the CPU. Its speed includes that part, and its memory not.")
    if (count := len(gpus_of(model))) > 1:
        lines.append(f"The model is spread over {count} GPUs, and its memory is the sum of their peaks.")
    return lines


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
