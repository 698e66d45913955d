"""This process's resident memory, from Linux's /proc. Both functions raise OSError where there is none."""

import ctypes
import gc
import re
from collections.abc import Callable
from pathlib import Path


def resident_bytes() -> int:
    release_free_memory()
    return _status("VmRSS")


def peak_bytes(work: Callable[[], object]) -> int:
    release_free_memory()
    # ru_maxrss cannot be reset, and starts from the parent's. VmHWM can.
    Path("/proc/self/clear_refs").write_text("5")
    work()
    return _status("VmHWM")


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
