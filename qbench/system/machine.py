"""The hardware, the installed libraries and the settings that figures depend on, read without importing torch."""

import importlib.metadata
import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

from qbench.store.cache import digest
from qbench.system.driver import driver_version

LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "numpy", "gguf", "lm_eval", "datasets")
_SETTINGS = re.compile(r"(OMP|GOMP|KMP|MKL|ONEDNN|DNNL)_|ATEN_CPU_CAPABILITY$")
_GPU_SETTINGS = re.compile(
    r"PYTORCH_(CUDA_)?ALLOC_CONF$|PYTORCH_NO_CUDA_MEMORY_CACHING$|CUDA_LAUNCH_BLOCKING$|CUBLAS|TRITON_INTERPRET$"
    r"|NVIDIA_TF32_OVERRIDE$|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE$|TRITON_F32_DEFAULT$"
)


def library_versions(names: tuple[str, ...] = LIBRARIES) -> dict[str, str]:
    versions = {}
    for name in names:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def hardware() -> dict[str, Any]:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return {"cpu": _cpu_name(), "cores": cores, "memory_bytes": psutil.virtual_memory().total}


def runtime_settings() -> list[Any]:
    """All that decides which device and how many threads torch will pick, read without importing it."""
    gpus = []
    for card in sorted(Path("/proc/driver/nvidia/gpus").glob("*/information")):
        with suppress(OSError):
            gpus.append(card.read_text())
    devices = sorted(node.name for node in Path("/dev").glob("nvidia*"))
    chosen = [os.environ.get(name) for name in ("CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER")]
    return [hardware(), gpus, devices, tuning(), chosen, driver_version(), library_versions(("triton",))]


def device_identity(runtime: dict[str, Any]) -> list[Any]:
    """What decides a device's arithmetic. On a GPU, `kernels` holds Triton's version."""
    parts = [runtime.get(key) for key in ("device", "device_name", "kernels", "driver", "cuda")]
    if runtime["device"] == "cuda":
        parts.append(sorted(item for item in os.environ.items() if _GPU_SETTINGS.match(item[0])))
    return parts


def tuning() -> list[tuple[str, str]]:
    """The environment variables that change how fast the same code runs on the same machine."""
    return sorted(item for item in os.environ.items() if _SETTINGS.match(item[0]))


def machine_fingerprint(runtime: dict[str, Any]) -> str:
    """Equal for the same kind of hardware at the same thread count, which is where absolute speeds compare."""
    return digest([runtime[key] for key in ("cpu", "cores", "threads", "device", "device_name")])


def _cpu_name() -> str:
    with suppress(OSError):
        first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
        fields = dict(re.findall(r"^(.+?)\s*: (.*)$", first, re.MULTILINE))
        # Cloud hosts give several generations one name, so the family and model numbers are kept.
        if {"model name", "cpu family", "model"} <= fields.keys():
            return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"
        if "CPU part" in fields:
            return f"{platform.machine()} (implementer {fields.get('CPU implementer')}, part {fields['CPU part']})"
    return platform.processor() or platform.machine()
