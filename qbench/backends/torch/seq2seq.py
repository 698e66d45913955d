"""An encoder-decoder model, which lm-eval scores and which is timed as it generates."""

from functools import cached_property
from typing import Any

import torch

from qbench.backends.torch.clocks import idle_clock
from qbench.backends.torch.decode.speed import prompt_ids
from qbench.backends.torch.kernel_log import KernelLog
from qbench.backends.torch.loading import checkpoints as loading
from qbench.backends.torch.loading.modules import TorchModel
from qbench.backends.torch.model import Occupant, score_task
from qbench.backends.torch.weights import quantize_and_weigh
from qbench.protocols.inputs import CalibrationWindows, Round, Setup, TimingSetup
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Speed
from qbench.system import memory
from qbench.workers.calls import Progress
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.planning.scheme import Scheme

MODEL_CLASS = "AutoModelForSeq2SeqLM"


class Seq2seqSubject(Occupant):
    """It answers the calls that a `Subject` does, but for fidelity."""

    def __init__(self, setup: Setup) -> None:
        super().__init__(resolve_device(setup.device))
        self._setup = setup
        loaded = TorchModel(setup, MODEL_CLASS, "logits")
        self._model, self._stored_dtype, self._kernels = loaded.module, loaded.stored_dtype, KernelLog()

    def quantize(self, scheme: Scheme | None, calibration: CalibrationWindows | None = None) -> MeasurementResult:
        """A calibration window's first half goes to the encoder, and the decoder is taught the second."""
        inputs = None
        if calibration is not None:
            windows = (torch.tensor([ids], device=self._device).tensor_split(2, dim=1) for ids in calibration.ids)
            inputs = [
                {"input_ids": prompt, "decoder_input_ids": torch.cat([self._start(1), rest], 1), "use_cache": False}
                for prompt, rest in windows
            ]

        def probe() -> None:
            self._model(input_ids=self._start(1), decoder_input_ids=self._start(1))

        with self._kernels.watching():
            weights = quantize_and_weigh(self._model, scheme, self._stored_dtype, inputs, probe)
        return self._kernels.noted(weights, self._model)

    def memory(self, speed: Speed, machine: str) -> MeasurementResult:
        def generate(batch: int) -> None:
            self.time_round(speed, batch, speed.generate)

        for batch in speed.batch if self._device.type == "cuda" else ():
            generate(batch)  # a kernel's first call takes scratch memory to check and tune itself
        peaks = memory.measure_peaks([self._device], generate, speed.batch, machine, self._idle_bytes)
        return self._kernels.noted(peaks, self._model)

    @torch.inference_mode()
    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        """The prefill is the encoder's pass and the decoder's first step."""
        ids, token = prompt_ids(self._model.config, speed, batch).to(self._device), self._start(batch)
        clock, cache = idle_clock(self._device), None
        with self._kernels.watching():
            marks = [clock.mark()]
            encoded = self._model.get_encoder()(input_ids=ids)
            for step in range(steps + 1):
                output = self._model(
                    encoder_outputs=encoded, decoder_input_ids=token, past_key_values=cache, use_cache=True
                )
                token, cache = output.logits[:, -1:].argmax(-1), output.past_key_values
                if step in (0, steps):
                    token.cpu()  # waits for the device
                    marks.append(clock.mark())
        prefill, setup = clock.between(*marks[:2]), TimingSetup("encoder-decoder", None, None, clock.name)
        return self._kernels.noted_round(Round(prefill, prefill, clock.between(*marks[1:]), setup), self._model)

    def task(self, *asked: Any, progress: Progress) -> MeasurementResult:
        with self._kernels.watching():
            scored = score_task(self._model, self._tokenizer, self._setup.cache, *(*asked, progress))
        return self._kernels.noted(scored, self._model)

    @cached_property
    def _tokenizer(self) -> Any:
        return loading.load_tokenizer(self._setup.folder, self._setup.trust_remote_code)

    def _start(self, batch: int) -> torch.Tensor:
        return torch.full((batch, 1), self._model.generation_config.decoder_start_token_id, device=self._device)
