"""A causal language model in torch."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from qbench.backends.torch import importance
from qbench.backends.torch.decode.speed import forget_loops, generate_eagerly, time_generation
from qbench.backends.torch.kernel_log import paths_of
from qbench.backends.torch.loading import checkpoints, dtypes, placement, quantized, random_models
from qbench.backends.torch.models.base import TorchModel
from qbench.backends.torch.scoring import reference
from qbench.backends.torch.weights import Errors, describe_weights, load_and_weigh, quantize_and_weigh
from qbench.protocols.inputs import QUANTIZED, SAVED, STREAMED, Artifact, CalibrationWindows, Round
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Speed
from qbench.system import memory
from qbench_quantizers.common.atomic import atomic_file
from qbench_quantizers.inference.narrowing import widened
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.saving.streaming import can_stream, settle_heap

_STREAMING_MARGIN = 1.25  # times the float weights: with less room than that, a cell that can is packed as it loads
_SCATTERED = (
    "There was no room to move the packed weights out of the float weights' blocks, so reserved memory is overstated."
)


class CausalLM(TorchModel):
    def logits(self, ids: Sequence[int], first: int) -> Iterator[torch.Tensor]:
        return reference.sequence_logits(self.module, ids, first)

    def run_once(self, speed: Speed, batch: int) -> None:
        generate_eagerly(self.module, speed, batch)

    def peak_memory(self, speed: Speed, machine: str) -> MeasurementResult:
        settle_heap()  # as after streaming, so that every model is measured alike
        notices = []
        if self.device.type == "cuda":
            forget_loops(self.module)
            try:
                if paths_of(self.module) and not placement.is_spread(self.module):
                    placement.compact(self.module, self.device)
            except torch.OutOfMemoryError:
                notices.append(_SCATTERED)
        peaks = super().peak_memory(speed, machine)
        peaks.notices += notices + placement.notices(self.module, self.device)
        return peaks

    def release(self) -> None:
        forget_loops(self.module)
        super().release()

    def record_importance(self, calibration: CalibrationWindows, path: Path) -> None:
        with widened(self.module):
            importance.record(self.module, calibration, path)

    def record_head(self, path: Path) -> None:
        """Writes the output head, through which stored hidden states become logits."""
        with atomic_file(path) as partial, partial.open("wb") as file:
            reference.write_frame(file, reference.float_head(self.module) or {})

    def _time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        settle_heap()
        return time_generation(self.module, speed, batch, steps)

    def _load(self, artifact: Artifact) -> MeasurementResult | None:
        ref, trust = self.options.ref, self.options.trust_remote_code
        settings = (self.options.folder, ref.dtype, self.device, trust)
        device_map = placement.device_map_on(self.device, ref.device_map)
        weights = None
        if artifact.kind == SAVED:
            self.module, _ = checkpoints.load_saved(artifact.path, None, self.device, trust, device_map)
        elif artifact.kind == QUANTIZED:
            dtype = quantized.run_dtype(*settings)
            self.module, _ = quantized.load_checkpoint(artifact.path, dtype, self.device, trust, device_map)
        elif artifact.kind == STREAMED:
            assert artifact.scheme is not None
            self.module, weights = load_and_weigh(*settings, artifact.scheme, device_map, _inputs(artifact))
            checkpoints.check_causal(self.module)
        elif ref.random:
            self.module = random_models.build_model(*settings)
            weights = quantize_and_weigh(self.module, artifact.scheme, None, _inputs(artifact))
        else:
            weights = self._load_float(artifact.scheme, _inputs(artifact), device_map)
        return weights

    def _load_float(self, scheme: Scheme | None, calibration: Any, device_map: Any) -> MeasurementResult:
        """Loads the checkpoint and quantizes it. The baseline on a CPU needs only the room of its checkpoint."""
        folder, dtype, trust = self.options.folder, self.options.ref.dtype, self.options.trust_remote_code
        stored, chosen = checkpoints.dtypes_of(folder, dtype, self.device, trust)
        is_narrow = scheme is None and device_map is None and stored.itemsize < chosen.itemsize
        is_narrow = is_narrow and dtypes.keeps_stored_dtypes(dtype, self.device)
        if self.device.type == "cpu":
            margin = _STREAMING_MARGIN if scheme is not None and can_stream(scheme) else 1
            memory.check_room(int(margin * self.options.parameters) * (stored if is_narrow else chosen).itemsize)
        if is_narrow:
            self.module, plan = checkpoints.load_narrow(folder, trust)
            checkpoints.check_causal(self.module)
            return describe_weights(self.module, plan, Errors(), 0.0, stored, plan.numel)
        self.module, _ = checkpoints.load_model(folder, dtype, self.device, trust, device_map)
        checkpoints.check_causal(self.module)
        return quantize_and_weigh(self.module, scheme, stored, calibration)


def _inputs(artifact: Artifact) -> Any:
    """The calibration as `quantize` takes it. A path holds a recorded importance matrix."""
    if isinstance(artifact.calibration, Path):
        return importance.read(artifact.calibration)
    return artifact.calibration and list(importance.model_inputs(artifact.calibration))
