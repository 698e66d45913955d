"""Finds a runtime by name, among the built-in ones and those that installed packages register."""

from importlib import metadata

from qbench.runtimes import Runtime
from qbench.runtimes.llama import LlamaCpp
from qbench_kernels.errors import QbenchError
from qbench_quantizers.common.plug_ins import broken, installed, load
from qbench_quantizers.planning.scheme import LLAMA_CPP, ONNX_RUNTIME

ENTRY_POINT_GROUP = "qbench.runtimes"

_BUILT_IN: dict[str, Runtime] = {LLAMA_CPP: LlamaCpp()}


def plug_ins() -> dict[str, metadata.EntryPoint]:
    """None is imported, and none can take a built-in name."""
    points = installed(ENTRY_POINT_GROUP)
    return {name: point for name, point in points.items() if name not in ("torch", ONNX_RUNTIME, *_BUILT_IN)}


def get_runtime(name: str) -> Runtime:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    point = plug_ins().get(name)
    if point is None:
        raise QbenchError(f'no installed package provides the runtime "{name}". Install the one that does.')
    runtime: Runtime = load("runtime", point, call=True)
    if missing := [member for member in ("build", "load") if not hasattr(runtime, member)]:
        raise broken("runtime", name, f"lacks {' and '.join(missing)}")
    return runtime
