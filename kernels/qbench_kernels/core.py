"""The compiled core, and the instruction set that it runs.

Importing this module starts no threads, so a process may fork afterwards.
"""

import functools
import importlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from types import ModuleType

from qbench_kernels.errors import QbenchError

ISAS = ("baseline", "avx2", "avx512")

_disabled = False


@functools.cache
def _load() -> ModuleType | None:
    cap = os.environ.get("QBENCH_ISA", "").strip().lower() or ISAS[-1]
    if cap not in ISAS:
        raise QbenchError(f'QBENCH_ISA: unknown instruction set "{cap}". Use {", ".join(ISAS)}, or unset it.')
    try:
        module = importlib.import_module("qbench_kernels._core")
    except ModuleNotFoundError:
        # A core that is present but fails to load raises ImportError: that is a broken install, so it propagates.
        return None
    module.set_isa(module.supported_isas()[: ISAS.index(cap) + 1][-1])
    return module


def compiled() -> ModuleType | None:
    """The module `qbench_kernels._core`, or None where it was not built."""
    return None if _disabled else _load()


def supported_isas() -> tuple[str, ...]:
    """The instruction sets that this CPU runs, narrowest first, whatever QBENCH_ISA says."""
    module = compiled()
    return tuple(module.supported_isas()) if module else ()


def isa() -> str | None:
    """The instruction set in use: the widest that the CPU runs and QBENCH_ISA allows. None without a core."""
    module = compiled()
    return str(module.active_isa()) if module else None


def describe() -> str:
    """What computes on the CPU, in words for a report."""
    return isa() or "torch reference (no compiled core)"


def set_threads(count: int) -> None:
    """Limit the core to `count` threads in calls from this Python thread. Each worker of a pool sets its own."""
    if count < 1:
        raise QbenchError(f"the core cannot run on {count} threads. Give 1 or more.")
    if module := compiled():
        module.set_threads(count)


@contextmanager
def use_isa(name: str | None) -> Iterator[None]:
    """Run the whole process on one instruction set, or with None as if the core were not built."""
    global _disabled
    module = _load()
    supported = module.supported_isas() if module else []
    if name is not None and name not in supported:
        raise QbenchError(f'instruction set "{name}" is not available here. Use one of: {[*supported, None]}.')
    was_disabled, previous = _disabled, module.active_isa() if module else None
    _disabled = name is None
    if module and name:
        module.set_isa(name)
    try:
        yield
    finally:
        _disabled = was_disabled
        if module:
            module.set_isa(previous)
