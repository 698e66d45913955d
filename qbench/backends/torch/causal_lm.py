"""One model under one scheme, loaded in a worker process. The model that is scored is the model that is timed."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any, Concatenate, ParamSpec

import torch

from qbench.backends.torch import importance
from qbench.backends.torch.decode.speed import forget_loops, generate_eagerly, time_generation
from qbench.backends.torch.kernel_log import KernelLog, paths_of
from qbench.backends.torch.loading import checkpoints as loading
from qbench.backends.torch.loading import dtypes, placement, random_models
from qbench.backends.torch.loading import quantized as outside
from qbench.backends.torch.loading.model_classes import check_causal
from qbench.backends.torch.model import Occupant, score_task
from qbench.backends.torch.scoring import reference
from qbench.backends.torch.weights import Errors, describe_weights, load_and_weigh, quantize_and_weigh
from qbench.measurements import divergence as fidelity
from qbench.protocols.inputs import CalibrationWindows, Loading, Round, Windows
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Speed
from qbench.system import memory
from qbench.workers.calls import Progress
from qbench_quantizers.common.atomic import atomic_file
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.inference.narrowing import widened
from qbench_quantizers.plan import Plan
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving.api import save
from qbench_quantizers.saving.heap import settle_heap

_P = ParamSpec("_P")
_SCATTERED = (
    "There was no room to move the packed weights out of the float weights' blocks, so reserved memory is overstated."
)

Calibration = Path | CalibrationWindows | None  # a path holds a recorded importance


def _naming_kernels(
    measure: Callable[Concatenate[Any, _P], MeasurementResult],
) -> Callable[Concatenate[Any, _P], MeasurementResult]:
    def noted(subject: "_Held", /, *arguments: _P.args, **options: _P.kwargs) -> MeasurementResult:
        with subject._kernels.watching():
            return subject._kernels.noted(measure(subject, *arguments, **options), subject._model)

    return noted


class _Held(Occupant):
    """The measurements, however the model arrives. `folder` is always the float model's, and gives the tokenizer."""

    _model: Any

    def __init__(
        self,
        folder: Path,
        dtype: str | None,
        device: str,
        trust_remote_code: bool,
        cache: Cache,
        how: Loading | None = None,
        is_baseline: bool = False,
    ) -> None:
        self._folder, self._dtype, self._trust_remote_code, self._cache = folder, dtype, trust_remote_code, cache
        super().__init__(resolve_device(device))
        self._how, self._is_baseline = how or Loading(), is_baseline
        self._device_map = placement.device_map_on(self._device, self._how.device_map)
        self._kernels = KernelLog()
        self._load()

    def _load(self) -> None:
        raise NotImplementedError

    def save(self, folder: Path) -> None:
        save(self._model, folder, tokenizer=False, partial=True)

    @_naming_kernels
    def memory(self, speed: Speed, machine: str) -> MeasurementResult:
        settle_heap()  # as after streaming, so that every model is measured alike
        generate, notices = functools.partial(generate_eagerly, self._model, speed), []
        if self._device.type == "cuda":
            forget_loops(self._model)
            try:
                if paths_of(self._model) and not placement.is_spread(self._model):
                    memory.compact(self._model, self._device)
            except torch.OutOfMemoryError:
                notices.append(_SCATTERED)
            for batch in speed.batch:  # a kernel's first call takes scratch memory to check and tune itself
                generate(batch, 1)
        devices = placement.gpus_of(self._model) or [self._device]
        measurement = memory.measure_peaks(devices, generate, speed.batch, machine, self._idle_bytes)
        measurement.notices += notices + placement.notices(self._model, self._device)
        return measurement

    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        settle_heap()
        with self._kernels.watching():
            return self._kernels.noted_round(time_generation(self._model, speed, batch, steps), self._model)

    def float_width(self) -> int:
        """The bytes to allow for each parameter while a cell loads: on a CPU, it is quantized from float32."""
        return int(self._model.dtype.itemsize) if self._device.type == "cuda" else 4

    def release(self) -> None:
        forget_loops(self._model)
        super().release()

    @_naming_kernels
    def fidelity(self, windows: Windows, path: Path, head_path: Path | None, progress: Progress) -> MeasurementResult:
        """`head_path` holds the baseline's output head. Without it, this model's must be the same."""
        head = reference.float_head(self._model) if head_path is None else reference.read_head(head_path, self._device)
        with path.open("rb") as file:
            pairs = fidelity.against_reference(self._model, head, windows, file)
            return fidelity.measure_fidelity(pairs, windows, progress)

    @_naming_kernels
    def perplexity(self, windows: Windows, progress: Progress) -> MeasurementResult:
        return fidelity.measure_losses(self._model, windows, progress)

    @_naming_kernels
    def task(self, *asked: Any, progress: Progress) -> MeasurementResult:
        return score_task(self._model, self._tokenizer, self._cache, *(*asked, progress))

    @functools.cached_property
    def _tokenizer(self) -> Any:
        return loading.load_tokenizer(self._folder, self._trust_remote_code)


class Subject(_Held):
    """It starts as the float model. The baseline stays so, and on a CPU needs only the room of its checkpoint."""

    def _load(self) -> None:
        settings = (self._folder, self._dtype, self._device, self._trust_remote_code)
        self._stored_dtype: torch.dtype | None = None
        self._narrow_plan: Plan | None = None
        if self._how.random:
            self._model = random_models.build_model(*settings)
            return
        stored, chosen = loading.dtypes_of(*settings)
        is_narrow = self._is_baseline and self._device_map is None and stored.itemsize < chosen.itemsize
        is_narrow = is_narrow and dtypes.keeps_stored_dtypes(self._dtype, self._device)
        if self._device.type == "cpu":
            memory.check_room(self._how.room * (stored if is_narrow else chosen).itemsize)
        if is_narrow:
            self._model, self._narrow_plan = loading.load_narrow(self._folder, self._trust_remote_code)
        else:
            self._model, _ = loading.load_model(*settings, self._device_map)
        self._stored_dtype = stored
        check_causal(self._model)

    @_naming_kernels
    def quantize(self, scheme: Scheme | None, calibration: Calibration = None) -> MeasurementResult:
        if scheme is None and (plan := self._narrow_plan) is not None:
            return describe_weights(self._model, plan, Errors(), 0.0, self._stored_dtype, plan.numel)
        return quantize_and_weigh(self._model, scheme, self._stored_dtype, _inputs(calibration))

    def calibrate(self, calibration: CalibrationWindows, path: Path) -> None:
        with widened(self._model):
            importance.record(self._model, calibration, path)

    def record_reference(self, windows: Windows, path: Path, progress: Progress) -> MeasurementResult:
        with atomic_file(path) as scratch, scratch.open("wb") as file:
            return fidelity.measure_fidelity(fidelity.record_baseline(self._model, windows, file), windows, progress)

    def record_head(self, path: Path) -> None:
        with atomic_file(path) as scratch, scratch.open("wb") as file:
            reference.write_frame(file, reference.float_head(self._model) or {})


class StreamedSubject(_Held):
    """Each weight is packed as it is read, so the float model never exists."""

    def _load(self) -> None:
        pass

    @_naming_kernels
    def quantize(self, scheme: Scheme, calibration: Calibration = None) -> MeasurementResult:
        settings = (self._folder, self._dtype, self._device, self._trust_remote_code)
        self._model, measurement = load_and_weigh(*settings, scheme, self._device_map, _inputs(calibration))
        check_causal(self._model)
        return measurement


class CalibratedSubject(_Held):
    """A calibrated, quantized model, loaded from the cache so that calibration runs only once."""

    def _load(self) -> None:
        assert self._how.quantized is not None
        settings = (self._device, self._trust_remote_code, self._device_map)
        self._model, _ = loading.load_saved(self._how.quantized, None, *settings)


class CheckpointSubject(_Held):
    """It comes from a checkpoint that is already quantized."""

    def _load(self) -> None:
        assert self._how.quantized is not None
        dtype = outside.run_dtype(self._folder, self._dtype, self._device, self._trust_remote_code)
        settings = (dtype, self._device, self._trust_remote_code, self._device_map)
        self._model, _ = outside.load_checkpoint(self._how.quantized, *settings)


def _inputs(calibration: Calibration) -> Any:
    if isinstance(calibration, Path):
        return importance.read(calibration)
    return None if calibration is None else list(importance.model_inputs(calibration))
