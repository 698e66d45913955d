"""Marks moments in a device's work, and gives the seconds between them."""

import time
from typing import Any

import torch

from qbench.protocols.inputs import EVENTS, HOST


class Clock:
    """The host's clock. It is right only at moments when the device has nothing left to do."""

    name = HOST

    def mark(self) -> Any:
        return time.perf_counter()

    def between(self, start: Any, end: Any) -> float:
        return float(end - start)


def idle_clock(device: torch.device) -> Clock:
    """A clock for the device, once that has finished its earlier work."""
    wait_for(device)
    return _Events(device) if device.type == "cuda" else Clock()


def wait_for(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)
    elif device.type == "mps":
        torch.mps.synchronize()


class _Events(Clock):
    """The GPU's own clock. Time that it spends waiting for Python counts too."""

    name = EVENTS

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)

    def mark(self) -> Any:
        event: Any = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event

    def between(self, start: Any, end: Any) -> float:
        end.synchronize()
        return float(start.elapsed_time(end)) / 1000
