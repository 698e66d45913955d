"""Keeps glibc from holding on to the memory of weights that have been freed."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # mallopt's parameters
_SMALL_WEIGHT = 1 << 18
_LARGEST_IN_HEAP = 32 << 20  # as far as glibc itself would raise the threshold, as large blocks are freed


def return_freed_pages() -> None:
    """Give freed pages back to the system. glibc keeps them, and seldom reuses those between live blocks."""
    _call("malloc_trim", 0)


@contextmanager
def weights_outside_heap() -> Iterator[None]:
    """A context in which each large block is mapped by itself, and so is unmapped when it is freed.

    In the heap, each float weight would leave a hole that is just too small for the next. The holes take no memory,
    but add up to the float model's size, which counts against `ulimit -d` and `ulimit -v`.
    """
    _call("mallopt", _MMAP_THRESHOLD, _SMALL_WEIGHT)
    try:
        yield
    finally:
        settle_heap()


def settle_heap() -> None:
    """Sets the thresholds that glibc would end at. Once one has been set, it no longer adapts them."""
    _call("mallopt", _MMAP_THRESHOLD, _LARGEST_IN_HEAP)
    _call("mallopt", _TRIM_THRESHOLD, 2 * _LARGEST_IN_HEAP)


def _call(name: str, *arguments: int) -> None:
    if os.name == "posix" and (function := getattr(ctypes.CDLL(None), name, None)):
        function(*arguments)
