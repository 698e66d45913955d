"""The host's free memory, and this process's own. The latter is read from Linux's /proc, or raises OSError."""

import ctypes
import gc
import re
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import psutil

from qbench.system.errors import shortage


def resident_bytes() -> int:
    release_free_memory()
    return _status("VmRSS")


def peak_bytes(work: Callable[[], object]) -> int:
    release_free_memory()
    # ru_maxrss cannot be reset, and starts from the parent's. VmHWM can.
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return _status("VmHWM")


def check_room(weight_bytes: int) -> None:
    """Refuses weights that would not fit. Linux would grant the memory, and kill a process once it is filled."""
    if weight_bytes > (free := free_bytes()):
        raise shortage("memory", f"the weights take {weight_bytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")


def free_bytes() -> int:
    release_free_memory()
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, KeyError):  # a container's limit is not in the machine's own figures
        group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((group / "memory.max").read_text()) - int(used))
    return free


def release_free_memory() -> None:
    gc.collect()
    # glibc keeps freed pages for reuse, so the float weights would still count.
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def _status(field: str) -> int:
    found = re.search(rf"^{field}:\s+(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    if found is None:
        raise OSError(f"/proc/self/status has no {field}")
    return int(found[1]) * 1024
