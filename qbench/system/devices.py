"""What a worker does to take up its place on a machine. Only workers import this."""

import torch


def gpu_names() -> list[str]:
    return [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]


def occupy(device: str, threads: int | None) -> None:
    """Otherwise whatever names no GPU, such as `empty_cache` or a kernel launch, would land on the first."""
    if device.startswith("cuda:"):
        torch.cuda.set_device(device)
    if device.startswith("cuda"):
        # cuDNN's attention builds a plan for each new length, which costs more than a decode step or a task's item.
        torch.backends.cuda.enable_cudnn_sdp(False)
    if threads is not None and threads != torch.get_num_threads():
        torch.set_num_threads(threads)
