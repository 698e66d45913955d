"""Finds a runtime by name, among the built-in ones and those that installed packages register."""

from importlib import metadata

from qbench.runtimes import Runtime
from qbench.runtimes.llama import LlamaCpp
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.plug_ins import GROUPS, Registry
from qbench_quantizers.planning.scheme import LLAMA_CPP, ONNX_RUNTIME

ENTRY_POINT_GROUP = GROUPS["runtime"]

RUNTIMES = Registry[Runtime]("runtime", {LLAMA_CPP: LlamaCpp()}, ("build", "load"))


def plug_ins() -> dict[str, metadata.EntryPoint]:
    """None is imported, and none can take a built-in name."""
    return {name: point for name, point in RUNTIMES.plug_ins().items() if name not in ("torch", ONNX_RUNTIME)}


def get_runtime(name: str) -> Runtime:
    if name != LLAMA_CPP and name not in plug_ins():
        raise QbenchError(f'no installed package provides the runtime "{name}". Install the one that does.')
    return RUNTIMES.get(name)
