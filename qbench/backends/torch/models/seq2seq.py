"""An encoder-decoder model in torch, which lm-eval scores and which is timed as it generates."""

import torch

from qbench.backends.torch.clocks import idle_clock
from qbench.backends.torch.decode.speed import prompt_ids
from qbench.backends.torch.loading.modules import WorkloadModule
from qbench.backends.torch.models.base import TorchModel
from qbench.backends.torch.weights import quantize_and_weigh
from qbench.protocols.inputs import Artifact, Round, TimingSetup
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Speed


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
