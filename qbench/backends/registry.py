"""Finds a backend by name, among the built-in ones and those that installed packages register."""

from pathlib import Path

from qbench.backends.fake import FakeBackend
from qbench.backends.gguf.backend import RUNTIMES, GgufBackend
from qbench.backends.onnxruntime.backend import OnnxBackend
from qbench.backends.server.backend import ServerBackend
from qbench.backends.torch.backend import TorchBackend
from qbench.protocols.backend import Backend
from qbench.store.results import ONNX_RUNTIME, TORCH
from qbench_quantizers.common.errors import QbenchError, did_you_mean
from qbench_quantizers.common.plug_ins import Registry
from qbench_quantizers.planning.endpoint import SERVER

BACKENDS = Registry[Backend](
    "backend", {TORCH: TorchBackend, ONNX_RUNTIME: OnnxBackend, SERVER: ServerBackend, "fake": FakeBackend}
)


def get_backend(name: str) -> Backend:
    """Each runtime of GGUF files, llama.cpp among them, is a backend too."""
    if name not in BACKENDS.built_in and name in RUNTIMES.names():
        return GgufBackend(name)
    if name not in BACKENDS.built_in and name not in BACKENDS.plug_ins():
        names = [one for one in (*BACKENDS.names(), *RUNTIMES.names()) if one not in ("fake", SERVER)]
        listed = " or ".join(f'"{one}"' for one in names)
        raise QbenchError(f'unknown runtime "{name}".{did_you_mean(name, names)} Use {listed}, or install its package.')
    kind = BACKENDS.entry(name)
    if not (isinstance(kind, type) and issubclass(kind, Backend)) or kind.__abstractmethods__:
        raise BACKENDS.broken(name, "is no subclass of qbench.backends.Backend with a `load` method")
    return kind(name)


def backend_of_file(file: Path) -> str | None:
    """The name of the backend that runs this kind of file as a model, if any does."""
    suffix = file.suffix.lower()
    return next((name for name in BACKENDS.built_in if suffix and get_backend(name).suffix == suffix), None)
