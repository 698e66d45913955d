"""The models that have a `workload`, in torch."""

import numpy as np
import torch
from numpy.typing import NDArray

from qbench.backends.torch.clocks import idle_clock
from qbench.backends.torch.decode.speed import prompt_ids
from qbench.backends.torch.kernel_log import scales_across_tokens
from qbench.backends.torch.loading.modules import WorkloadModule
from qbench.backends.torch.models.base import TorchModel
from qbench.backends.torch.weights import quantize_and_weigh
from qbench.protocols.inputs import Artifact, CalibrationBatches, LoadOptions, Round, TimingSetup
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Speed
from qbench.workloads import Feed
from qbench.workloads.items.model import CalibrationFeeds, SinglePassModel
from qbench.workloads.registry import get_workload

_PROBE_TOKENS = 8


class TorchSinglePass(TorchModel, SinglePassModel):
    """A classifier or an embedder."""

    loop = "forward"
    run_once, _time_round = SinglePassModel.run_once, SinglePassModel.time_round

    def forward(self, feed: Feed) -> NDArray[np.float32]:
        return self._loaded.run(feed)

    def scoring_batch(self) -> int | None:
        return 1 if scales_across_tokens(self.module) else None

    def _load(self, artifact: Artifact) -> MeasurementResult:
        self._loaded = loaded = WorkloadModule(self.options)
        self.module, calibration = loaded.module, artifact.calibration
        self.describe(loaded.processor, loaded.classes)
        inputs = calibration and [loaded.arguments(feed) for feed in calibration.feeds]
        weights = quantize_and_weigh(
            self.module, artifact.scheme, loaded.stored_dtype, inputs, lambda: loaded.run(self.feed(1, _PROBE_TOKENS))
        )
        if calibration is not None:
            weights.protocol, weights.notices = calibration.protocol, weights.notices + calibration.notices
        return weights


def calibration_batches(options: LoadOptions) -> CalibrationBatches:
    """The items that calibrate, as the model takes them."""
    processor = WorkloadModule(options, weights=False).processor
    feeds = CalibrationFeeds(options, get_workload(str(options.ref.workload)), processor)
    return CalibrationBatches(list(feeds), feeds.protocol, feeds.notices)


class Seq2seq(TorchModel):
    """An encoder-decoder model, which lm-eval scores and which is timed as it generates."""

    def _load(self, artifact: Artifact) -> MeasurementResult:
        """Loads and quantizes. A calibration window's first half goes to the encoder, and the rest to the decoder."""
        loaded, inputs = WorkloadModule(self.options), None
        self.module = loaded.module
        if artifact.calibration is not None:
            halves = (torch.tensor([ids], device=self.device).tensor_split(2, 1) for ids in artifact.calibration.ids)
            inputs = [
                {"input_ids": prompt, "decoder_input_ids": torch.cat([self._start(1), rest], 1), "use_cache": False}
                for prompt, rest in halves
            ]

        def probe() -> None:
            self.module(input_ids=self._start(1), decoder_input_ids=self._start(1))

        return quantize_and_weigh(self.module, artifact.scheme, loaded.stored_dtype, inputs, probe)

    @torch.inference_mode()
    def _time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        """Times one generation. The prefill is the encoder's pass and the decoder's first step."""
        ids, token = prompt_ids(self.module.config, speed, batch).to(self.device), self._start(batch)
        clock, cache = idle_clock(self.device), None
        marks = [clock.mark()]
        encoded = self.module.get_encoder()(input_ids=ids)
        for step in range(steps + 1):
            output = self.module(
                encoder_outputs=encoded, decoder_input_ids=token, past_key_values=cache, use_cache=True
            )
            token, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
            if step in (0, steps):
                token.cpu()  # waits for the device
                marks.append(clock.mark())
        prefill = clock.between(*marks[:2])
        return Round(prefill, prefill, clock.between(*marks[1:]), TimingSetup("encoder-decoder", clock=clock.name))

    def _start(self, batch: int) -> torch.Tensor:
        return torch.full((batch, 1), self.module.generation_config.decoder_start_token_id, device=self.device)
