"""What can be known of NVIDIA's driver without torch, and without starting CUDA."""

import ctypes
import os
import re
from contextlib import suppress
from pathlib import Path


def driver_version() -> str | None:
    with suppress(OSError):
        if found := re.search(r"\s(\d+\.\d+(\.\d+)?)\s", Path("/proc/driver/nvidia/version").read_text()):
            return found[1]
    with suppress(OSError, AttributeError):  # WSL and some sandboxes have no such file
        library, version = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.create_string_buffer(96)
        if library.nvmlInit_v2() == 0:
            library.nvmlSystemGetDriverVersion(version, len(version))
            library.nvmlShutdown()
            return version.value.decode() or None
    return None


def cuda_has_started() -> bool:
    """Whether anything in this process has initialized the driver. No process that it forks can then use a GPU."""
    try:
        library = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
    except OSError:
        return False
    return bool(library.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
