"""Finds a runtime by name, among the built-in ones and those that installed packages register."""

from importlib import metadata

from qbench.runtimes import Runtime
from qbench.runtimes.llama import LlamaCpp
from qbench_kernels.errors import QbenchError
from qbench_quantizers.scheme import LLAMA_CPP, ONNX_RUNTIME

ENTRY_POINT_GROUP = "qbench.runtimes"

_BUILT_IN: dict[str, Runtime] = {LLAMA_CPP: LlamaCpp()}
_REMEDY = "Repair or uninstall its package."


def plug_ins() -> dict[str, metadata.EntryPoint]:
    """None is imported, and none can take a built-in name."""
    points = {point.name.lower(): point for point in metadata.entry_points(group=ENTRY_POINT_GROUP)}
    return {name: point for name, point in points.items() if name not in ("torch", ONNX_RUNTIME, *_BUILT_IN)}


def get_runtime(name: str) -> Runtime:
    if name in _BUILT_IN:
        return _BUILT_IN[name]
    point = plug_ins().get(name)
    if point is None:
        raise QbenchError(f'no installed package provides the runtime "{name}". Install the one that does.')
    try:
        entry = point.load()
        runtime: Runtime = entry() if callable(entry) else entry
    except Exception as error:  # a plug-in can fail in any way
        raise QbenchError(
            f'the plug-in runtime "{name}" ({point.value}) failed to load: {error!r}. {_REMEDY}'
        ) from None
    if missing := [member for member in ("build", "load") if not hasattr(runtime, member)]:
        raise QbenchError(f'the plug-in runtime "{name}" lacks {" and ".join(missing)}. {_REMEDY}')
    return runtime
