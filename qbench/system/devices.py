"""Chooses and describes the device that a worker runs on. Only workers import this."""

import importlib
from typing import Any

import torch

from qbench.system.driver import driver_version
from qbench_kernels import core, gpu
from qbench_quantizers.common.devices import resolve_device


def describe_runtime(device: str) -> dict[str, Any]:
    resolved = resolve_device(device)
    return {
        "device": resolved.type,
        "device_name": None,
        "devices": torch.cuda.device_count() if resolved == torch.device("cuda") else 1,
        "threads": torch.get_num_threads(),
        "kernels": core.describe(),
    } | (_describe_gpu(resolved) if resolved.type == "cuda" else {})


def _describe_gpu(device: torch.device) -> dict[str, Any]:
    found = torch.cuda.get_device_properties(device)
    kernels = "torch reference (the GPU kernels need Triton, and compute capability 8.0 or later)"
    if gpu.serves(device):
        kernels = f"triton {importlib.import_module('triton').__version__}"
    return {
        "device_name": found.name,
        "device_memory_bytes": found.total_memory,
        "capability": f"{found.major}.{found.minor}",
        "driver": driver_version(),
        "cuda": torch.version.cuda,
        "kernels": kernels,
    }


def gpu_names() -> list[str]:
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def occupy(device: str, threads: int | None) -> None:
    """Makes the device this process's default. A call that names no GPU would otherwise go to the first."""
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    if device.startswith("cuda"):
        # cuDNN's attention builds a plan for each new length, which costs more than a decode step or a task's item.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if threads is not None and threads != torch.get_num_threads():
        torch.set_num_threads(threads)
