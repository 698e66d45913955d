"""Identifies the code that measures, so that a change to it makes the cache miss."""

import importlib.metadata
import platform
from collections import Counter
from pathlib import Path
from typing import Any

import qbench_kernels
import qbench_quantizers
from qbench import _version
from qbench.artifacts.code import code_digest
from qbench.backends.registry import get_backend
from qbench.protocols.backend import Build
from qbench.store.cache import Cache, digest
from qbench.system.machine import LIBRARIES, library_versions, machine_fingerprint
from qbench_kernels import core
from qbench_quantizers.common.plug_ins import GROUPS, entry_points, forget_entry_points

# Those that load, tokenize, render or score for some cells only.
_OTHER_LIBRARIES = (
    *("accelerate", "ml_dtypes", "sentencepiece", "tiktoken", "jinja2", "regex", "pandas", "pyarrow", "pyyaml"),
    *("scipy", "scikit-learn", "sacrebleu", "rouge_score", "nltk", "evaluate", "timm", "torchvision", "kernels"),
)
# Code that only shows, judges or distributes results. A change to it repeats no measurement. `search` keys its own.
_NOT_MEASURING = (
    *("cli", "execute/cluster", "explain", "export", "gates", "leaderboard", "onnx", "pytest_plugin", "report"),
    *("comparison", "search", "shipping", "standalone", "stats", "testing"),
)
# A plug-in of these kinds is in the keys of its own cells or measurements only.
_KEYED_APART = ("backend", "runtime", "measurement")
_COMPILED_ON_USE = (".cu", ".cuh", ".h", ".hpp", ".cpp", ".inc")


def code_fingerprint(cache: Cache) -> str:
    """A digest of the code and the libraries that every measurement depends on."""
    own, *others = (Path(str(package.__file__)).parent for package in (_version, qbench_quantizers, qbench_kernels))
    left_out = tuple(f"{own / name}/" for name in _NOT_MEASURING)
    measuring = [file for file in own.glob("*/**/*.py") if not str(file).startswith(left_out)]
    measuring += [own / "stats" / name for name in ("plug_ins.py", "parts.py")]  # they shape samples, which are cached
    parts: list[Any] = [cache.files_digest(own, measuring), _native_sources_digest(others[1], cache)]
    parts += [cache.files_digest(folder, folder.rglob("*.py")) for folder in others]
    if compiled := core.compiled():
        binary = Path(str(compiled.__file__))
        parts.append(cache.files_digest(binary.parent, [binary]))
    forget_entry_points()  # a worker finds what is installed now, however old this process is
    points = (point for kind in GROUPS if kind not in _KEYED_APART for point in entry_points(kind))
    parts.append(sorted(_plug_in_digest(point, cache) for point in points))
    return digest(parts, core.describe(), library_versions(LIBRARIES + _OTHER_LIBRARIES), platform.python_version())


def plug_in_fingerprints(kind: str, name: str, cache: Cache) -> list[str]:
    """A digest of the plug-in of that name. The list is empty for one of qbench's own."""
    return [_plug_in_digest(point, cache) for point in entry_points(kind) if point.name.lower() == name]


def _plug_in_digest(point: importlib.metadata.EntryPoint, cache: Cache) -> str:
    code = code_digest(point.module, cache, with_data=True)
    return digest(point.group, point.name, point.value, point.dist and point.dist.version, code)


def _native_sources_digest(package: Path, cache: Cache) -> str:
    """A digest of the sources that are compiled on use. A wheel has them in the package, and a checkout beside it."""
    folders = [package, *(package.parent / name for name in ("cuda", "cpu") if package.parent.name == "kernels")]
    files = [file for folder in folders for file in folder.rglob("*") if file.suffix in _COMPILED_ON_USE]
    return cache.files_digest(package, files)


def backend_build(name: str, cache: Cache, device: str = "cpu") -> dict[str, str] | None:
    """A backend's version, fingerprint and own GPUs, as it is installed here. None if it adds nothing to qbench."""
    found = (backend := get_backend(name)).build()
    source = [one for kind in ("backend", "runtime") for one in plug_in_fingerprints(kind, name, cache)]
    if found is None and not source:
        return None
    version, files, settings = Build(*found or (name,))
    parts = sorted(cache.file_digest(file) for file in {Path(file).resolve() for file in files})
    build = {"version": str(version), "fingerprint": digest(str(version), parts, sorted(settings), source)}
    gpus = Counter([] if device == "cpu" else backend.gpus(device))
    named = ", ".join(gpu if count == 1 else f"{count} x {gpu}" for gpu, count in gpus.items())
    return build | ({"device": named} if named else {})


def environment(runtime: dict[str, Any]) -> dict[str, Any]:
    return {
        "qbench": _version.__version__,
        "python": platform.python_version(),
        "platform": f"{platform.system()} {platform.machine()}",
        **{key: value for key, value in runtime.items() if value is not None and key != "devices"},
        "machine": machine_fingerprint(runtime),
        "packages": library_versions(),
    }
