"""What every worker that holds a model has in common."""

from contextlib import suppress
from typing import Any

import torch

from qbench.protocols.inputs import DataAccess, TaskRequest
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult
from qbench.system import memory
from qbench.workers.calls import Progress


class Occupant:
    """The runner asks these of it, to decide which models fit together."""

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


def score_task(
    model: Any,
    tokenizer: Any,
    cache: Cache,
    request: TaskRequest,
    access: DataAccess,
    fingerprint: str,
    progress: Progress,
) -> MeasurementResult:
    # Imported here, so that a suite with no tasks needs neither lm-eval nor datasets.
    from qbench.measurements.harness.tasks import measure_task
    from qbench.workloads.datasets.loader import DataLoader

    loader = DataLoader(access, cache)
    return measure_task(model, tokenizer, request, loader, fingerprint, progress, cache)
