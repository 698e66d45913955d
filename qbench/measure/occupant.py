"""What the runner asks of every worker that holds a model, to decide which models fit together."""

from contextlib import suppress

import torch

from qbench.measure import memory


class Occupant:
    def __init__(self, device: torch.device) -> None:
        """Comes before the model is loaded."""
        self._device, self._idle_bytes = device, 0
        with suppress(OSError):
            self._idle_bytes = memory.resident_bytes(device)

    def free_bytes(self) -> int:
        return memory.free_bytes(self._device)

    def float_width(self) -> int:
        """The bytes that a parameter takes while this model loads."""
        return 4

    def release(self) -> None:
        """Gives back all the memory that the model itself does not need."""
        memory.free_bytes(self._device)
