"""Records a step's kernels in a CUDA graph, which then runs with one launch and no Python."""

import functools
import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from qbench.compat.torch import stop_allocating_to

Step = Callable[[], Tensor]


def record(step: Step, device: torch.device) -> Step:
    """Runs `step` once, and returns a function that repeats its kernels on the same memory.

    `step` must keep all its state in tensors that it changes in place.
    """
    with torch.cuda.device(device):
        torch.cuda.synchronize()
        with torch.cuda.stream(_side_stream(torch.cuda.current_device())):
            step()  # compiles, tunes, and gives cuBLAS its workspace for this stream: a capture allows none of it
            torch.cuda.synchronize()
            gc.collect()  # an old graph that was freed during the capture would spoil it
            torch.cuda.empty_cache()  # nor can a capture take back cached memory
            with _capturing() as graph, _refusing_to_wait():
                result = step()

    def replay() -> Tensor:
        graph.replay()
        return result

    return replay


@functools.cache
def _side_stream(index: int) -> Any:
    """The stream to capture on, as the default one cannot be. Graphs share it: each costs a cuBLAS workspace."""
    return torch.cuda.Stream(index)


@contextmanager
def _capturing() -> Iterator[torch.cuda.CUDAGraph]:
    """Captures a graph. Unlike `torch.cuda.graph`, it leaves the process usable when the capture fails."""
    graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
    _begin(graph, pool)
    try:
        yield graph
        graph.capture_end()
    except BaseException:
        _abandon(graph, pool)
        raise


def _begin(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    # The random generator's graph state is made here, and shared with any graph of the caller's own.
    with torch.inference_mode(False):
        graph.capture_begin(pool=pool, capture_error_mode="thread_local")


def _abandon(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    with warnings.catch_warnings(action="ignore"):  # that a graph is empty
        with suppress(RuntimeError):
            graph.capture_end()
            return
        # CUDA has voided the capture, and torch's allocator and generator still take it to be under way.
        with suppress(RuntimeError, AttributeError):
            stop_allocating_to(pool)
        with suppress(RuntimeError):  # the next launch reports the capture's error once more
            torch.zeros(1, device="cuda")
        empty = torch.cuda.CUDAGraph()
        _begin(empty, None)
        empty.capture_end()


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """Makes torch raise before it reads a value back from the GPU, which would void the capture."""
    previous = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # that the mode does not know every such call
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        with warnings.catch_warnings(action="ignore"):
            torch.cuda.set_sync_debug_mode(previous)
