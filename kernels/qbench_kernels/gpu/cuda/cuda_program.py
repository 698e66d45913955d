"""Runs a cubin on torch's streams. It calls the driver directly, so nothing links to torch or to a runtime."""

import ctypes
import functools
import struct
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_void_p
from typing import NamedTuple

import torch

# A thread of a search can take 255 registers, and small groups of them spread a small weight over more of the GPU.
_GROUP_THREADS = 128
_OUT_OF_MEMORY = 2
_MOST_DYNAMIC_SHARED_BYTES = 8  # a function's attribute
# A CUlaunchAttribute that lets a kernel start before the previous one has ended.
_OVERLAP = (ctypes.c_int * 18)(6, 0, 1)
_CONFIGURATION = struct.Struct("7I3Q")  # CUlaunchConfig


class Sizes(NamedTuple):
    """Of one launch."""

    programs: int
    threads: int
    shared_bytes: int

    def configuration(self, stream: int, *, overlap: bool) -> bytes:
        sizes = self.programs, 1, 1, self.threads, 1, 1, self.shared_bytes
        return _CONFIGURATION.pack(*sizes, stream, ctypes.addressof(_OVERLAP), overlap)


def architecture(device: torch.device) -> str:
    return "sm_{}{}".format(*torch.cuda.get_device_capability(device))


class Program:
    """A cubin on one GPU. Each of its kernels takes one structure. It stays loaded until the process ends."""

    def __init__(self, cubin: bytes, device: torch.device) -> None:
        self._device = device
        self._context, self._module = c_void_p(), c_void_p()
        self._kernels: dict[str, c_void_p] = {}
        handle = ctypes.c_int()
        _call("cuInit", 0)
        _call("cuDeviceGet", byref(handle), device.index)
        _call("cuDevicePrimaryCtxRetain", byref(self._context), handle)  # the one that torch uses
        with self._current():
            _call("cuModuleLoadData", byref(self._module), cubin)

    def launch(self, kernel: str, threads: int, argument: ctypes.Structure) -> None:
        """Queues at least `threads` threads on torch's current stream."""
        grid, group = (-(-threads // _GROUP_THREADS), 1, 1), (_GROUP_THREADS, 1, 1)
        stream = c_void_p(torch.cuda.current_stream(self._device).cuda_stream)
        arguments = (c_void_p * 1)(ctypes.addressof(argument))
        with self._current():
            _call("cuLaunchKernel", self._kernel(kernel), *grid, *group, 0, stream, arguments, None)

    def allow_shared_bytes(self, kernel: str, most: int) -> None:
        with self._current():
            _call("cuFuncSetAttribute", self._kernel(kernel), _MOST_DYNAMIC_SHARED_BYTES, most)

    def resident_clusters(self, kernel: str, sizes: Sizes) -> int:
        """How many of the kernel's clusters can run at once."""
        count, configuration = ctypes.c_int(), sizes.configuration(0, overlap=False)
        with self._current():
            _call("cuOccupancyMaxActiveClusters", byref(count), self._kernel(kernel), configuration)
        return count.value

    def bind(self, kernel: str, sizes: Sizes, *, overlap: bool) -> Callable[[bytes, int], None]:
        """A function that queues the kernel, given its structure's bytes and a stream, in a few microseconds.

        With `overlap` the kernel may start early, and must itself wait for the previous one.
        """
        with self._current():
            function, queue = self._kernel(kernel), _driver().cuLaunchKernelEx

        def launch(argument: bytes, stream: int) -> None:
            arguments = sizes.configuration(stream, overlap=overlap), function, byref(c_char_p(argument)), None
            if queue(*arguments):  # Nothing was queued. Most often this thread has yet to be given the context.
                with self._current():
                    _call("cuLaunchKernelEx", *arguments)

        return launch

    def _kernel(self, name: str) -> c_void_p:
        if name not in self._kernels:
            kernel = c_void_p()
            _call("cuModuleGetFunction", byref(kernel), self._module, name.encode())
            self._kernels[name] = kernel
        return self._kernels[name]

    @contextmanager
    def _current(self) -> Iterator[None]:
        """The calling thread may have another GPU's context, or none."""
        _call("cuCtxPushCurrent_v2", self._context)
        try:
            yield
        finally:
            _call("cuCtxPopCurrent_v2", byref(c_void_p()))


@functools.cache
def _driver() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _call(name: str, *arguments: object) -> None:
    function = getattr(_driver(), name)
    status = function(*arguments)
    if status == _OUT_OF_MEMORY:
        # The driver allocates code and the threads' stacks itself, and torch may be hoarding the room.
        torch.cuda.empty_cache()
        status = function(*arguments)
    if status:
        text = c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        message = f"{name}: {(text.value or b'unknown error').decode()} (CUDA error {status})"
        raise torch.OutOfMemoryError(message) if status == _OUT_OF_MEMORY else RuntimeError(message)
