"""Failures of a running model: outputs that are not finite, and a lack of memory, whichever library reports it."""

import re

from qbench_kernels.errors import QbenchError

_ON_THE_GPU = re.compile(
    r"(CUDA|MPS backend|Triton Error \[CUDA\])( error)?:? out of memory|CUDA_ERROR_OUT_OF_MEMORY|_STATUS_ALLOC_FAILED"
)
_ON_THE_HOST = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|Cannot allocate memory")
_WANTED = re.compile(r"[Tt]ried to allocate ([\d.]+ \w+)")
_LEFT = re.compile(r"total capacity of ([\d.]+ \w+) of which ([\d.]+ \w+) is free")
_REMEDY = "Lower speed.batch, speed.prompt or a `context`, use a 16-bit `dtype` or a smaller model, or free some."


class NotFiniteError(Exception):
    """The model produced NaN or an infinity."""


class UnavailableError(QbenchError):
    """A figure cannot be had for this model. It is then null with this reason, and the cell does not fail."""


class OutOfMemoryError(QbenchError):
    """It may succeed once another model has made room."""


class TooLargeError(QbenchError):
    """A figure would take more memory than there is. It is null with this reason, and a later run tries again."""


def ran_out(error: BaseException) -> OutOfMemoryError | None:
    """The error in plain words, if it or any that led to it is a failed allocation."""
    link: BaseException | None = error
    seen = set()
    while link is not None and id(link) not in seen and not isinstance(link, TooLargeError):
        if isinstance(link, OutOfMemoryError):
            return OutOfMemoryError(str(link))
        if isinstance(link, RuntimeError) and _ON_THE_GPU.search(str(link)):
            return shortage("GPU memory", _figures(str(link)))
        on_the_host = isinstance(link, RuntimeError | OSError) and _ON_THE_HOST.search(str(link))
        if on_the_host or isinstance(link, MemoryError):
            return shortage("memory", _figures(str(link)))
        seen.add(id(link))
        link = link.__cause__ or link.__context__
    return None


def shortage(what: str, figures: str) -> OutOfMemoryError:
    return OutOfMemoryError(f"out of {what}{figures and ': '}{figures}. {_REMEDY}")


def _figures(message: str) -> str:
    wanted, left = _WANTED.search(message), _LEFT.search(message)
    parts = [wanted and f"{wanted[1]} more were needed", left and f"{left[2]} of {left[1]} were free"]
    return ", and ".join(filter(None, parts))
