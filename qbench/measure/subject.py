"""One model under one scheme, loaded in a worker process. The model that is scored is the model that is timed."""

import functools
import tempfile
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from qbench.measure import fidelity, importance, loading, memory, reference
from qbench.measure.inputs import CalibrationWindows, DataAccess, Progress, Round, TaskRequest, Windows
from qbench.measure.speed import generate_eagerly, time_generation
from qbench.measure.weights import quantize_and_weigh
from qbench.store.cache import Cache
from qbench.store.files import replacing
from qbench.store.measurement import Measurement
from qbench.suite.schema import Speed
from qbench_quantizers.model import plan_model
from qbench_quantizers.scheme import Scheme


class Subject:
    def __init__(self, folder: Path, dtype: str | None, device: str, trust_remote_code: bool, cache: Cache) -> None:
        self._folder, self._trust_remote_code, self._cache = folder, trust_remote_code, cache
        self._device = loading.resolve_device(device)
        self._idle_bytes = 0
        with suppress(OSError):
            self._idle_bytes = memory.resident_bytes(self._device)
        self._model, self._stored_dtype = loading.load_model(folder, dtype, self._device, trust_remote_code)
        self._head_file: IO[bytes] | None = None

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

    def memory(self, speed: Speed, machine: str) -> Measurement:
        generate = functools.partial(generate_eagerly, self._model, speed)
        return memory.measure_peaks(self._device, generate, speed.batch, machine, self._idle_bytes)

    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        return time_generation(self._model, speed, batch, steps)

    def free_bytes(self) -> int:
        return memory.free_bytes(self._device)

    def record_reference(self, windows: Windows, path: Path, progress: Progress) -> Measurement:
        with replacing(path) as scratch, scratch.open("wb") as file:
            return fidelity.measure_fidelity(fidelity.record_baseline(self._model, windows, file), windows, progress)

    def fidelity(self, windows: Windows, path: Path, progress: Progress) -> Measurement:
        head = reference.float_head(self._model)
        if self._head_file is not None:
            head = {name: part.to(self._device) for name, part in next(reference.read_frames(self._head_file)).items()}
        with path.open("rb") as file:
            pairs = fidelity.against_reference(self._model, head, windows, file)
            return fidelity.measure_fidelity(pairs, windows, progress)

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
