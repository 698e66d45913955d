"""A causal language model in torch."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from qbench.backends.torch import importance
from qbench.backends.torch.decode.speed import forget_loops, generate_eagerly, time_generation
from qbench.backends.torch.kernel_log import paths_of
from qbench.backends.torch.loading import causal, placement, room
from qbench.backends.torch.models.base import TorchModel
from qbench.backends.torch.scoring import reference
from qbench.backends.torch.scoring.generation import limit_cache
from qbench.protocols.inputs import Artifact, CalibrationWindows, Round
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Speed
from qbench.system.errors import TooLargeError
from qbench_quantizers.common.atomic import atomic_file
from qbench_quantizers.common.heap import settle_heap
from qbench_quantizers.inference.narrowing import widened
from qbench_quantizers.layers.blocks import blocks_of

_SCATTERED = (
    "There was no room to move the packed weights out of the float weights' blocks, so reserved memory is overstated."
)


class CausalLM(TorchModel):
    def logits(self, ids: Sequence[int], first: int) -> Iterator[torch.Tensor]:
        return reference.sequence_logits(self.module, ids, first)

    def run_once(self, speed: Speed, batch: int) -> None:
        generate_eagerly(self.module, speed, batch)

    def peak_memory(self, speed: Speed, machine: str) -> MeasurementResult:
        self._check_whole()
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
        if not blocks_of(self.module) and causal.can_widen(self.module, self.options, self.device):
            with widened(self.module):
                importance.record(self.module, calibration, path)
            return
        self.module = None  # a float32 block may need its room
        try:
            importance.record(causal.load_floats(self.options, self.options.ref.dtype, self.device), calibration, path)
        finally:
            self._load(self._artifact)

    def record_head(self, path: Path) -> None:
        """Writes the output head, through which stored hidden states become logits."""
        with atomic_file(path) as partial, partial.open("wb") as file:
            reference.write_frame(file, reference.float_head(self.module) or {})

    def _time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        self._check_whole()
        settle_heap()
        return time_generation(self.module, speed, batch, steps)

    def _load(self, artifact: Artifact) -> MeasurementResult | None:
        self._artifact = artifact
        self.module, weights = causal.load(artifact, self.options, self.device)
        if blocks := blocks_of(self.module):
            limit_cache(self.module, blocks.spare_bytes)
        elif self.options.memory is not None:  # two caches exist while a batch's rows change, beside other work
            limit_cache(self.module, room.free_bytes(self.device, self.options.memory) // 3)
        return weights

    def _check_whole(self) -> None:
        if blocks_of(self.module):
            raise TooLargeError(
                "the model does not fit in memory, and reading it block by block is not how it would run"
            )
