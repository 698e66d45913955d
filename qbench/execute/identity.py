"""What figures depend on besides the model and the data: the code that runs, and the machine."""

import importlib.metadata
import os
import platform
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

import qbench
import qbench_kernels
import qbench_quantizers
from qbench.artifacts.code import code_digest
from qbench.runtimes import Build
from qbench.runtimes.registry import ENTRY_POINT_GROUP as RUNTIME_GROUP
from qbench.runtimes.registry import get_runtime, plug_ins
from qbench.store.cache import Cache, digest
from qbench.system.driver import driver_version
from qbench_kernels import core
from qbench_quantizers.planning.scheme import ONNX_RUNTIME

_LIBRARIES = ("torch", "transformers", "tokenizers", "safetensors", "numpy", "gguf", "lm_eval", "datasets")
# Those that load, tokenize, render or score for some cells only.
_OTHER_LIBRARIES = (
    *("accelerate", "ml_dtypes", "sentencepiece", "tiktoken", "jinja2", "regex", "pandas", "pyarrow", "pyyaml"),
    *("scipy", "scikit-learn", "sacrebleu", "rouge_score", "nltk", "evaluate", "timm", "torchvision", "kernels"),
)
# These only read samples, so a change to them repeats no measurement. `search` keys its own.
_NOT_MEASURING = ("cli", "explain", "gates", "leaderboard", "pytest_plugin", "report", "search", "stats")
_SETTINGS = re.compile(r"(OMP|GOMP|KMP|MKL|ONEDNN|DNNL)_|ATEN_CPU_CAPABILITY$")
_GPU_SETTINGS = re.compile(
    r"PYTORCH_(CUDA_)?ALLOC_CONF$|PYTORCH_NO_CUDA_MEMORY_CACHING$|CUDA_LAUNCH_BLOCKING$|CUBLAS|TRITON_INTERPRET$"
    r"|NVIDIA_TF32_OVERRIDE$|TORCH_ALLOW_TF32_CUBLAS_OVERRIDE$|TRITON_F32_DEFAULT$"
)
_COMPILED_ON_USE = (".cu", ".cuh", ".h", ".hpp", ".cpp", ".inc")


def library_versions(names: tuple[str, ...] = _LIBRARIES) -> dict[str, str]:
    versions = {}
    for name in names:
        with suppress(importlib.metadata.PackageNotFoundError):
            versions[name] = importlib.metadata.version(name)
    return versions


def code_fingerprint(cache: Cache) -> str:
    packages = sorted(file.parent for file in Path(qbench.__file__).parent.glob("*/__init__.py"))
    folders = [folder for folder in packages if folder.name not in _NOT_MEASURING]
    folders += [Path(str(package.__file__)).parent for package in (qbench_quantizers, qbench_kernels)]
    parts: list[Any] = [cache.files_digest(folder, folder.rglob("*.py")) for folder in folders]
    parts.append(_native_sources_digest(Path(qbench_kernels.__file__).parent, cache))
    if compiled := core.compiled():
        binary = Path(str(compiled.__file__))
        parts.append(cache.files_digest(binary.parent, [binary]))
    points = importlib.metadata.entry_points()
    groups = [group for group in points.groups if group.startswith("qbench.") and group != RUNTIME_GROUP]
    parts.append(sorted(_plug_in_digest(point, cache) for group in groups for point in points.select(group=group)))
    return digest(parts, core.describe(), library_versions(_LIBRARIES + _OTHER_LIBRARIES), platform.python_version())


def _plug_in_digest(point: importlib.metadata.EntryPoint, cache: Cache) -> str:
    code = code_digest(point.module, cache, with_data=True)
    return digest(point.group, point.name, point.value, point.dist and point.dist.version, code)


def _native_sources_digest(package: Path, cache: Cache) -> str:
    """CUDA sources are compiled on first use. A wheel has them in the package, and a checkout beside it."""
    folders = [package, *(package.parent / name for name in ("cuda", "cpu") if package.parent.name == "kernels")]
    files = [file for folder in folders for file in folder.rglob("*") if file.suffix in _COMPILED_ON_USE]
    return cache.files_digest(package, files)


def runtime_build(name: str, cache: Cache) -> dict[str, str]:
    """An outside runtime as it is installed here. It enters the keys of its own cells only."""
    if name == ONNX_RUNTIME:
        versions = library_versions(("onnx", ONNX_RUNTIME, "onnxruntime-gpu"))
        version = versions.get(ONNX_RUNTIME) or versions.get("onnxruntime-gpu", "of an unknown version")
        return {"version": f"ONNX Runtime {version}", "fingerprint": digest(versions)}
    version, files, settings = Build(*get_runtime(name).build())
    point = plug_ins().get(name)
    parts = sorted(cache.file_digest(file) for file in {Path(file).resolve() for file in files})
    source = point and _plug_in_digest(point, cache)
    return {"version": str(version), "fingerprint": digest(str(version), parts, sorted(settings), source)}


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


def environment(runtime: dict[str, Any]) -> dict[str, Any]:
    return {
        "qbench": qbench.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        **{key: value for key, value in runtime.items() if value is not None and key != "devices"},
        "machine": machine_fingerprint(runtime),
        "packages": library_versions(),
    }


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
