"""Peak memory of this process, or of its GPU, from a chosen moment on."""

import ctypes
import gc
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil
import torch


def resident_bytes(device: torch.device) -> int:
    """Raises OSError where there is no /proc."""
    _release_free_memory()
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else _status("VmRSS")


def peak_bytes(device: torch.device, work: Callable[[], object]) -> int:
    _release_free_memory()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        work()
        return torch.cuda.max_memory_allocated(device)
    # ru_maxrss cannot be reset, and starts from the parent's. VmHWM can.
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return _status("VmHWM")


def free_bytes(device: torch.device) -> int:
    _release_free_memory()
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return int(torch.cuda.mem_get_info(device)[0])
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, KeyError):  # a container's limit is not in the machine's own figures
        group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((group / "memory.max").read_text()) - int(used))
    return free


def _release_free_memory() -> None:
    gc.collect()
    # glibc keeps freed pages for reuse, so the float weights would still count.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _status(field: str) -> int:
    found = re.search(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    if found is None:
        raise OSError(f"/proc/self/status has no {field}")
    return int(found[1]) * 1024
