"""The energy that a GPU uses, from its own counter in NVIDIA's management library (NVML)."""

import ctypes
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

# The counter moves about ten times a second, so a figure is good to 5%.
_LEAST_SECONDS, _MOST_SECONDS = 2.0, 3.0

Counter = Callable[[], float | None]  # joules so far, or None where the GPU does not count them


def joules_per_call(device: torch.device, work: Callable[[], object]) -> float | None:
    """The whole board's energy for one call of `work`, which is repeated and must wait for the GPU."""
    with _counter(device) as joules:
        return measure(joules, work)


def measure(joules: Counter, work: Callable[[], object], now: Callable[[], float] = time.monotonic) -> float | None:
    """The mean power between two moves of the counter, times the seconds of one call."""
    last, start = joules(), now()
    if last is None:
        return None
    moves: list[tuple[float, float]] = []
    calls = 0
    # The first move may still cover idle time, so the measurement starts at it.
    while len(moves) < 2 or moves[-1][0] - moves[0][0] < _LEAST_SECONDS:
        work()
        calls += 1
        reading = joules()
        if reading is None or (reading == last and now() - (moves[-1][0] if moves else start) > _MOST_SECONDS):
            return None
        if reading != last:
            moves.append((now(), last := reading))
    (began, before), (ended, after) = moves[0], moves[-1]
    return (after - before) / (ended - began) * (ended - start) / calls


@contextmanager
def _counter(device: torch.device) -> Iterator[Counter]:
    try:
        nvml = ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        yield lambda: None
        return
    handle, millijoules = ctypes.c_void_p(), ctypes.c_ulonglong()
    uuid = f"GPU-{torch.cuda.get_device_properties(device).uuid}".encode()
    found = not (nvml.nvmlInit_v2() or nvml.nvmlDeviceGetHandleByUUID(uuid, ctypes.byref(handle)))

    def joules() -> float | None:
        counted = found and not nvml.nvmlDeviceGetTotalEnergyConsumption(handle, ctypes.byref(millijoules))
        return millijoules.value / 1000 if counted else None

    try:
        yield joules
    finally:
        nvml.nvmlShutdown()
