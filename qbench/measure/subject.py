"""One model under one scheme, loaded in a worker process. The model that is scored is the model that is timed."""

import functools
import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, Concatenate, ParamSpec

import torch

from qbench.measure import fidelity, importance, loading, memory, random_models, reference
from qbench.measure.inputs import CalibrationWindows, DataAccess, Progress, Round, TaskRequest, Windows
from qbench.measure.kernel_log import KernelLog
from qbench.measure.speed import forget_loops, generate_eagerly, time_generation
from qbench.measure.weights import quantize_and_weigh
from qbench.store.cache import Cache
from qbench.store.files import replacing
from qbench.store.measurement import Measurement
from qbench.suite.schema import Speed
from qbench_quantizers.model import kernel_paths, plan_model
from qbench_quantizers.scheme import Scheme

_P = ParamSpec("_P")
_SCATTERED = (
    "There was no room to move the packed weights out of the float weights' blocks, so reserved memory is overstated."
)


def _naming_kernels(
    measure: "Callable[Concatenate[Subject, _P], Measurement]",
) -> "Callable[Concatenate[Subject, _P], Measurement]":
    def noted(subject: "Subject", /, *arguments: _P.args, **options: _P.kwargs) -> Measurement:
        with subject._kernels.watching():
            return subject._kernels.noted(measure(subject, *arguments, **options), subject._model)

    return noted


class Subject:
    def __init__(
        self, folder: Path, dtype: str | None, device: str, trust_remote_code: bool, cache: Cache, random: bool = False
    ) -> None:
        self._folder, self._trust_remote_code, self._cache = folder, trust_remote_code, cache
        self._device = loading.resolve_device(device)
        self._idle_bytes = 0
        with suppress(OSError):
            self._idle_bytes = memory.resident_bytes(self._device)
        self._stored_dtype: torch.dtype | None = None
        if random:
            self._model = random_models.build_model(folder, dtype, self._device, trust_remote_code)
        else:
            self._model, self._stored_dtype = loading.load_model(folder, dtype, self._device, trust_remote_code)
        self._head_file: IO[bytes] | None = None
        self._kernels = KernelLog()

    @_naming_kernels
    def quantize(self, scheme: Scheme | None, keep_head: bool, calibrated: Path | None = None) -> Measurement:
        """With `keep_head`, a float head that is about to be replaced waits on disk, outside the memory measured."""
        replaced = scheme is not None and (scheme.file or plan_model(self._model, scheme).head_format)
        if keep_head and replaced and (head := reference.float_head(self._model)):
            self._cache.folder.mkdir(parents=True, exist_ok=True)
            self._head_file = tempfile.TemporaryFile(dir=self._cache.folder)  # noqa: SIM115 - goes with the process
            reference.write_frame(self._head_file, head)
            del head
        calibration = None if calibrated is None else importance.read(calibrated)
        return quantize_and_weigh(self._model, scheme, self._stored_dtype, calibration)

    def calibrate(self, calibration: CalibrationWindows, path: Path) -> None:
        importance.record(self._model, calibration, path)

    @_naming_kernels
    def memory(self, speed: Speed, machine: str) -> Measurement:
        generate, notices = functools.partial(generate_eagerly, self._model, speed), []
        if self._device.type == "cuda":
            forget_loops(self._model)
            try:
                if kernel_paths(self._model):
                    memory.compact(self._model, self._device)
            except torch.OutOfMemoryError:
                notices.append(_SCATTERED)
            for batch in speed.batch:  # a kernel's first call takes scratch memory to check and tune itself
                generate(batch, 1)
        measurement = memory.measure_peaks(self._device, generate, speed.batch, machine, self._idle_bytes)
        measurement.notices += notices
        return measurement

    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        with self._kernels.watching():
            return self._kernels.noted_round(time_generation(self._model, speed, batch, steps), self._model)

    def free_bytes(self) -> int:
        return memory.free_bytes(self._device)

    def float_width(self) -> int:
        """The bytes that a parameter takes while this model loads. A CPU may hold it in two dtypes for a moment."""
        return int(self._model.dtype.itemsize) if self._device.type == "cuda" else 4

    def release(self) -> None:
        """Gives back all the memory that the model itself does not need."""
        forget_loops(self._model)
        memory.free_bytes(self._device)

    def record_reference(self, windows: Windows, path: Path, progress: Progress) -> Measurement:
        with replacing(path) as scratch, scratch.open("wb") as file:
            return fidelity.measure_fidelity(fidelity.record_baseline(self._model, windows, file), windows, progress)

    @_naming_kernels
    def fidelity(self, windows: Windows, path: Path, progress: Progress) -> Measurement:
        head = reference.float_head(self._model)
        if self._head_file is not None:
            head = {name: part.to(self._device) for name, part in next(reference.read_frames(self._head_file)).items()}
        with path.open("rb") as file:
            pairs = fidelity.against_reference(self._model, head, windows, file)
            return fidelity.measure_fidelity(pairs, windows, progress)

    @_naming_kernels
    def task(
        self, request: TaskRequest, access: DataAccess, fingerprint: str, calibrated_on: str | None, progress: Progress
    ) -> Measurement:
        # Imported here, so that a suite with no tasks needs neither lm-eval nor datasets.
        from qbench.measure.datasets import DataLoader
        from qbench.measure.tasks import measure_task

        loader = DataLoader(access, self._cache)
        return measure_task(
            self._model, self._tokenizer, request, loader, fingerprint, progress, self._cache, calibrated_on
        )

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return loading.load_tokenizer(self._folder, self._trust_remote_code)
