"""Kernels that a user puts in front of the built-in ones. Nothing here imports torch."""

import inspect
import math
import threading
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self, overload

from qbench_quantizers.common.errors import QbenchError, at, did_you_mean
from qbench_quantizers.common.plug_ins import GROUPS, entry_points
from qbench_quantizers.formats import Format, get_format

# op: what its kernels and their predicates are called with
OPS = {
    "linear": ("x", "packed", "bias"),
    "w8a8": ("x", "packed", "bias", "scale"),
    "decode": ("packed", "dtype"),
    "embedding": ("indices", "packed", "dtype"),
}

Function = Callable[..., Any]
Formats = str | Format | Sequence[str | Format]


@dataclass(frozen=True, eq=False)
class Kernel:
    """A registered kernel. It stays until `remove`, or the end of a `with` block. Calling it calls the function."""

    op: str
    formats: tuple[str, ...]
    function: Function
    predicate: Function | None
    priority: float
    name: str

    @property
    def package(self) -> str:
        return str(getattr(self.function, "__module__", "")).partition(".")[0]

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def remove(self) -> None:
        with _changing:
            for format in self.formats:
                if others := tuple(kernel for kernel in KERNELS.get(format, ()) if kernel is not self):
                    KERNELS[format] = others
                else:
                    KERNELS.pop(format, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()


class _Running(threading.local):
    kernels: tuple[Kernel, ...] = ()


# By format, in the order in which they are tried. It is empty unless there are some, which callers check first.
KERNELS: dict[str, tuple[Kernel, ...]] = {}
_changing = threading.Lock()
_running = _Running()
_plug_ins_loaded = False


@overload
def register_kernel(
    op: str,
    format: Formats,
    kernel: Function,
    *,
    predicate: Function | None = None,
    priority: float = 0,
    name: str | None = None,
) -> Kernel: ...
@overload
def register_kernel(
    op: str, format: Formats, *, predicate: Function | None = None, priority: float = 0, name: str | None = None
) -> Callable[[Function], Kernel]: ...
def register_kernel(
    op: str,
    format: Formats,
    kernel: Function | None = None,
    *,
    predicate: Function | None = None,
    priority: float = 0,
    name: str | None = None,
) -> Kernel | Callable[[Function], Kernel]:
    """Runs `kernel` for an op on weights of a format, or of several. Without `kernel`, it is a decorator.

    The ops are linear(x, packed, bias), w8a8(x, packed, bias, scale), decode(packed, dtype) and
    embedding(indices, packed, dtype). Of the kernels whose `predicate` accepts the same arguments, the one with the
    highest `priority` runs, and of equals the latest. If there is none, the built-in kernel does.
    """
    if not isinstance(op, str) or op not in OPS:
        hint = did_you_mean(op, OPS) if isinstance(op, str) else ""
        raise QbenchError(f"register_kernel: unknown op {op!r}.{hint} Use one of: {', '.join(OPS)}.")
    formats = _format_names(op, format)
    if isinstance(priority, bool) or not isinstance(priority, int | float) or math.isnan(priority):
        raise QbenchError(f"register_kernel: the priority is {priority!r}. Give a number: the highest goes first.")
    if name is not None and not (isinstance(name, str) and name.strip() and name.isprintable()):
        raise QbenchError(f"register_kernel: the name is {name!r}. Give one line of text, or leave it out.")
    if predicate is not None:
        _check_function("predicate", predicate, op)

    def register(function: Function) -> Kernel:
        _check_function("kernel", function, op)
        function = function.function if isinstance(function, Kernel) else function
        label = name or getattr(function, "__name__", type(function).__name__)
        added = Kernel(op, formats, function, predicate, priority, label)
        with _changing:
            for one in formats:
                KERNELS[one] = tuple(sorted((added, *KERNELS.get(one, ())), key=lambda each: -each.priority))
        return added

    return register if kernel is None else register(kernel)


def _format_names(op: str, format: Formats) -> tuple[str, ...]:
    given = format if isinstance(format, Sequence) and not isinstance(format, str) else [format]
    with at("register_kernel"):
        names = tuple(dict.fromkeys(get_format(one).name for one in given))
    if not names:
        raise QbenchError('register_kernel: the list of formats is empty. Name one, such as "int8".')
    if op == "w8a8" and (others := [name for name in names if name not in ("int8", "fp8")]):
        raise QbenchError(f'register_kernel: w8a8 never runs on {others[0]}. Use "int8" or "fp8", or the op "linear".')
    return names


def _check_function(role: str, function: object, op: str) -> None:
    remedy = f"Pass a function of ({', '.join(OPS[op])})."
    if not callable(function):
        raise QbenchError(f"register_kernel: the {role} is {function!r}. {remedy}")
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):  # A compiled function need not tell.
        return
    try:
        signature.bind(*OPS[op])
    except TypeError:
        raise QbenchError(f"register_kernel: the {role} for {op} takes {signature}. {remedy}") from None


def run(op: str, format: str, arguments: tuple[Any, ...], wanted: tuple[Any, ...], tracked: bool = False) -> Any:
    """The result of the first kernel that accepts the call, or None.

    `wanted` is the result's shape, dtype and device, and `tracked` whether autograd must be able to follow it.
    """
    outer = _running.kernels
    for kernel in KERNELS.get(format, ()):
        # A kernel that calls its own op again gets the next in line.
        if kernel.op != op or kernel in outer:
            continue
        _running.kernels = (*outer, kernel)
        try:
            if kernel.predicate is None or kernel.predicate(*arguments):
                return _checked(kernel, format, kernel.function(*arguments), wanted, tracked)
        finally:
            _running.kernels = outer
    return None


def _checked(kernel: Kernel, format: str, result: Any, wanted: tuple[Any, ...], tracked: bool) -> Any:
    place = f'the {kernel.op} kernel "{kernel.name}" for {format}'
    found = tuple(getattr(result, fact, None) for fact in ("shape", "dtype", "device"))
    is_tensor = hasattr(result, "requires_grad")
    if not is_tensor or found != wanted:
        got = _describe(*found) if is_tensor else f"a {type(result).__name__}"
        raise QbenchError(f"{place} returned {got}. It must return a tensor of {_describe(*wanted)}.")
    if tracked and not result.requires_grad:
        raise QbenchError(
            f"{place} dropped its input's gradient. Make it differentiable, run under torch.no_grad(), or give it a "
            "predicate that declines while torch.is_grad_enabled()."
        )
    return result


def _describe(shape: Any, dtype: Any, device: Any) -> str:
    return f"{dtype} {list(shape)} on {device}"


def path(op: str, format: str, built_in: str) -> str:
    """What runs for a matmul, in words for a report. Which way a predicate goes is not known before the call."""
    others = [f"{other} by {chain}" for other in ("decode", "embedding") if (chain := _chain(other, format, "qbench"))]
    return "; ".join([_chain(op, format, built_in) or built_in, *others])


def _chain(op: str, format: str, built_in: str) -> str | None:
    links: list[str] = []
    for kernel in KERNELS.get(format, ()):
        if kernel.op == op and kernel.predicate is None:
            return ", else ".join([*links, f"user kernel {kernel.name}"])
        if kernel.op == op:
            links.append(f"user kernel {kernel.name} where it applies")
    return ", else ".join([*links, built_in]) if links else None


def load_plug_ins() -> None:
    """Imports, once, the modules that installed packages name. One that fails leaves the built-in kernels to run."""
    global _plug_ins_loaded
    if _plug_ins_loaded:
        return
    _plug_ins_loaded = True
    for point in entry_points("kernel"):
        try:
            point.load()
        except Exception as error:
            message = f'the plug-in kernels "{point.name}" ({point.value}) failed to load: {error!r}.'
            warnings.warn(f"{message} Repair or uninstall their package.", stacklevel=2)


def warn_if_left_behind() -> None:
    """Warns of kernels that worker processes will lack: they have only those of installed packages."""
    if not KERNELS:
        return
    group, packages = GROUPS["kernel"], {point.module.partition(".")[0] for point in entry_points("kernel")}
    every = (kernel for kernels in KERNELS.values() for kernel in kernels)
    if names := sorted({kernel.name for kernel in every if kernel.package not in packages}):
        warnings.warn(
            f"the kernels {', '.join(names)} are registered in this process only, and a suite's cells run in others. "
            f'To measure them, install their module under the entry-point group "{group}".',
            stacklevel=3,
        )
