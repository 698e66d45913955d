"""Peak memory of this process, or of its GPU, from a chosen moment on."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import torch

from qbench.store.measurement_result import MeasurementResult
from qbench.store.samples import MemorySamples, Samples
from qbench.system import resident
from qbench.system.errors import shortage


def measure_peaks(
    devices: list[torch.device], generate: Callable[[int], object], batches: list[int], machine: str, idle_bytes: int
) -> MeasurementResult:
    """Several devices are GPUs, whose peaks are added up."""
    device = devices[0]
    if device.type == "cuda":
        allocated, reserved = zip(*(_gpu_peaks(devices, partial(generate, batch)) for batch in batches), strict=True)
        samples = MemorySamples(
            machine=machine, batch=batches, peak_bytes=[*allocated], reserved_bytes=[*reserved], idle_bytes=idle_bytes
        )
        return MeasurementResult(samples=Samples(memory=samples))
    if device.type != "cpu":
        return MeasurementResult(unavailable=f"peak memory cannot be read on {device.type}")
    try:
        peaks = [peak_bytes(device, partial(generate, batch)) for batch in batches]
    except OSError as error:
        return MeasurementResult(unavailable=f"peak memory is read from Linux's /proc, which failed: {error}")
    samples = MemorySamples(machine=machine, batch=batches, peak_bytes=peaks, idle_bytes=idle_bytes)
    return MeasurementResult(samples=Samples(memory=samples))


def resident_bytes(device: torch.device) -> int:
    """Raises OSError where there is no /proc."""
    if device.type != "cuda":
        return resident.resident_bytes()
    resident.release_free_memory()
    return torch.cuda.memory_allocated(device)


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    if device.type == "cuda":
        return _gpu_peaks([device], work)[0]
    return resident.peak_bytes(work)


def _gpu_peaks(devices: list[torch.device], work: Callable[[], object]) -> tuple[int, int]:
    """Allocated, and reserved."""
    resident.release_free_memory()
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
    if clear_workspaces := getattr(torch._C, "_cuda_clearCublasWorkspaces", None):
        clear_workspaces()
    resident.release_free_memory()
    torch.cuda.empty_cache()
    try:
        with torch.cuda.stream(torch.cuda.Stream(device)):
            model._apply(torch.clone)
    finally:
        torch.cuda.synchronize(device)


def check_room(weight_bytes: int) -> None:
    """Of the host. Linux would grant the memory, and kill a process once it is filled."""
    if weight_bytes > (free := free_bytes(torch.device("cpu"))):
        raise shortage("memory", f"the weights take {weight_bytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")


def free_bytes(device: torch.device) -> int:
    resident.release_free_memory()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(device)[0])
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, KeyError):  # a container's limit is not in the machine's own figures
        group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((group / "memory.max").read_text()) - int(used))
    return free
