"""The host's free memory, and this process's own. The latter is read from Linux's /proc, or raises OSError."""

import ctypes
import gc
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import psutil

from qbench.system.errors import shortage

is_worker = False  # the fork server sets it in each process that it starts


def resident_bytes() -> int:
    release_free_memory()
    return _status("VmRSS")


def peak_bytes(work: Callable[[], object]) -> int:
    release_free_memory()
    # ru_maxrss cannot be reset, and starts from the parent's. VmHWM can.
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return _status("VmHWM")


def check_room(weight_bytes: int, limit: int | None = None) -> None:
    """Refuses weights that would not fit. Linux would grant the memory, and kill a process once it is filled."""
    if weight_bytes > (free := max(free_bytes(limit), 0)):
        raise shortage("memory", f"the weights take {weight_bytes / 1e9:,.1f} GB, and {free / 1e9:,.1f} GB are free")


def free_bytes(limit: int | None = None) -> int:
    """The memory that is free. With a `limit`, no more than what the run's processes have left of it."""
    release_free_memory()
    free = int(psutil.virtual_memory().available)
    with suppress(OSError, ValueError, KeyError):  # a container's limit is not in the machine's own figures
        group = Path("/sys/fs/cgroup", Path("/proc/self/cgroup").read_text().rpartition("::/")[2].strip())
        used = dict(line.split() for line in (group / "memory.stat").read_text().splitlines())["anon"]
        free = min(free, int((group / "memory.max").read_text()) - int(used))
    return free if limit is None else min(free, limit - run_bytes())


def run_bytes() -> int:
    """The memory of this process, and in a worker that of the whole run: its parent, fork server and other workers."""
    own = psutil.Process()
    if not is_worker or (server := own.parent()) is None:
        return private_bytes([own])
    return private_bytes(filter(None, (server.parent(), server, *server.children())))


def private_bytes(processes: Iterable[psutil.Process]) -> int:
    """The memory that no file backs, with pages that the processes share counted once."""
    total = 0
    for process in processes:
        with suppress(psutil.Error):  # it has ended
            try:
                lines = Path(f"/proc/{process.pid}/smaps_rollup").read_text()
            except OSError:
                lines = ""
            found = re.findall(r"^Pss_(?:Anon|Shmem):\s+(\d+) kB", lines, re.MULTILINE)
            total += 1024 * sum(map(int, found)) if found else process.memory_info().rss
    return total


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
