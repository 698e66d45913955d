"""Which kernels really ran. One that fails its check on first use warns once, and a slower path takes over."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from qbench.measure.inputs import Round
from qbench.store.measurement import Measurement
from qbench_kernels.gpu.trust import KernelWarning
from qbench_quantizers.model import kernel_paths


class KernelLog:
    def __init__(self) -> None:
        self._faults: dict[str, None] = {}

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Every warning is still shown."""
        with warnings.catch_warnings(action="always", category=KernelWarning):
            show = warnings.showwarning

            def keep(message: Warning | str, category: type[Warning], *place: Any, **more: Any) -> None:
                if issubclass(category, KernelWarning):
                    self._faults[str(message)] = None
                show(message, category, *place, **more)

            warnings.showwarning = keep
            yield

    def noted(self, measurement: Measurement, model: Any) -> Measurement:
        """Call it after the work. Every fault so far is included, since each still decides the path."""
        with self.watching():
            measurement.kernels = kernel_paths(model)
        measurement.kernel_faults = list(self._faults)
        return measurement

    def noted_round(self, seconds: Round, model: Any) -> Round:
        found = self.noted(Measurement(), model)
        return seconds._replace(setup=seconds.setup._replace(kernels=found.kernels, kernel_faults=found.kernel_faults))
