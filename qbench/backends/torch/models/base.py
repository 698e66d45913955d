"""What every model in torch can do, whatever its workload."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from qbench.backends.torch.kernel_log import KernelLog
from qbench.backends.torch.loading import placement, room
from qbench.backends.torch.loading.checkpoints import dtype_of
from qbench.backends.torch.weights import checkpoint_size
from qbench.protocols.inputs import Artifact, LoadOptions, Round
from qbench.protocols.models import LoadedModel
from qbench.store.measurement_result import MeasurementResult
from qbench.store.samples import MemorySamples, Samples
from qbench.store.suite_schema import Speed
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.save import save


class TorchModel(LoadedModel):
    """One torch module, which is both scored and timed. Each result names the kernels that really ran."""

    module: Any

    def __init__(self, artifact: Artifact, options: LoadOptions) -> None:
        self.device, self._kernels = resolve_device(options.device), KernelLog()
        super().__init__(options)
        if self.device.type == "cuda":
            self.idle_bytes = torch.cuda.memory_allocated(self.device)
        if options.memory is not None and options.ref.workload is not None:
            room.check_whole(options, self.device)
        with self._kernels.watching():
            found = self._load(artifact)
        self._weights = found and self._kernels.noted(found, self.module)
        if found and (weights := found.weights) and artifact.scheme is None:
            # A baseline that was cast to another dtype is not what its checkpoint holds.
            is_stored = weights.checkpoint_dtype == (weights.float_dtype or weights.dtype)
            weights.file_bytes = checkpoint_size(options.folder) if is_stored else None

    def _load(self, artifact: Artifact) -> MeasurementResult | None:
        """Sets `module`. Returns the size and error of its weights, unless the artifact came quantized."""
        raise NotImplementedError

    def _time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        raise NotImplementedError

    def run_once(self, speed: Speed, batch: int) -> None:
        self._time_round(speed, batch, speed.generate)

    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        with self._kernels.watching():
            return self._kernels.noted_round(self._time_round(speed, batch, steps), self.module)

    def torch_module(self) -> Any:
        return self.module

    def weights(self) -> MeasurementResult:
        return self._weights or super().weights()

    def measure(self, function: Callable[..., MeasurementResult], /, *args: Any, **options: Any) -> MeasurementResult:
        with self._kernels.watching():
            return self._kernels.noted(function(self, *args, **options), self.module)

    def save(self, folder: Path) -> None:
        save(self.module, folder, tokenizer=False, partial=True)

    def peak_memory(self, speed: Speed, machine: str) -> MeasurementResult:
        if self.device.type == "cpu":
            return super().peak_memory(speed, machine)
        if self.device.type != "cuda":
            return MeasurementResult(unavailable=f"peak memory cannot be read on {self.device.type}")
        for batch in speed.batch:  # a kernel's first call takes scratch memory to check and tune itself
            self.run_once(speed.model_copy(update={"generate": 1}), batch)
        gpus = placement.gpus_of(self.module) or [self.device]
        peaks = (placement.peak_gpu_bytes(gpus, partial(self.run_once, speed, batch)) for batch in speed.batch)
        allocated, reserved = map(list, zip(*peaks, strict=True))
        samples = MemorySamples(machine=machine, batch=speed.batch, peak_bytes=allocated, idle_bytes=self.idle_bytes)
        samples.reserved_bytes = reserved
        return MeasurementResult(samples=Samples(memory=samples))

    def has_room(self, parameters: float) -> bool:
        """Whether so many more parameters fit: in float32 on a CPU, and in the model's own dtype on a GPU."""
        if self.device.type != "cuda":
            return super().has_room(parameters)
        return room.free_bytes(self.device, self.options.memory) > dtype_of(self.module).itemsize * parameters

    def release(self) -> None:
        super().release()
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
