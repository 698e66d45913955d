"""A GGUF file in an outside runtime, loaded in a worker process. It answers the calls that a `Subject` does."""

import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qbench.backends.torch.decode.speed import prompt_ids
from qbench.backends.torch.loading import checkpoints as loading
from qbench.backends.torch.model import Occupant, score_task
from qbench.backends.torch.scoring import reference
from qbench.backends.torch.weights import quantize_and_weigh
from qbench.measurements.divergence import LogitPairs, measure_fidelity
from qbench.measurements.harness.logits_model import HostedModel
from qbench.protocols.inputs import Round, TimingSetup, Windows
from qbench.runtimes import Session
from qbench.runtimes.registry import get_runtime
from qbench.store.cache import Cache
from qbench.store.measurement_result import MeasurementResult
from qbench.store.samples import Samples
from qbench.store.suite_schema import Speed
from qbench.system import memory
from qbench.workers.calls import Progress
from qbench_quantizers.dispatch import plan_model, quantize
from qbench_quantizers.formats.ggml import with_effort
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.gguf.conversion.architectures import sliding_window
from qbench_quantizers.planning.scheme import Scheme

_CPU = torch.device("cpu")


def weigh_file(
    folder: Path, dtype: str | None, trust_remote_code: bool, scheme: Scheme, file: Path
) -> MeasurementResult:
    """The size and error of the file that a scheme names, or that was made for its mix."""
    assert scheme.runtime is not None
    # Whatever the baseline's dtype, the runtime keeps the file's floats as they are.
    model, stored_dtype = loading.load_model(folder, dtype and "float32", _CPU, trust_remote_code)
    chosen = {entry.name: entry for entry in plan_model(model, scheme).entries} if scheme.mix else {}
    measurement = quantize_and_weigh(model, Scheme(scheme.name, file=str(file)), stored_dtype)
    weights = measurement.weights
    assert weights is not None
    for row in weights.plan:  # a file does not say why a tensor has its type, nor that it fell back
        stored = row.format and with_effort(row.format, scheme.effort)
        if (entry := chosen.get(row.name)) is not None and entry.format == stored:
            row.format, row.requested, row.reason = entry.format, entry.requested, entry.reason
    weights.dtype, weights.kernels = dtype or weights.dtype, dict.fromkeys(weights.kernels, scheme.runtime)
    if scheme.file and (window := sliding_window(model.config)) and window < model.config.max_position_embeddings:
        measurement.notices.append(
            f"the model's sliding window is {window:,} tokens, and a GGUF file has none: on longer inputs "
            f"{scheme.runtime} differs from the baseline whatever the weights"
        )
    return measurement


class HostedSubject(Occupant):
    """The checkpoint gives the tokenizer. Its weights are loaded only for a comparison, after memory is measured."""

    def __init__(
        self, folder: Path, dtype: str | None, trust_remote_code: bool, cache: Cache, runtime: str, file: Path
    ) -> None:
        self._folder, self._dtype, self._trust_remote_code, self._cache = folder, dtype, trust_remote_code, cache
        self._runtime, self._file = runtime, file
        self._config = loading.load_config(folder, trust_remote_code)
        super().__init__(_CPU)
        self._model = get_runtime(runtime).load(file, torch.get_num_threads())
        self._timed: dict[int, tuple[Session, TimingSetup]] = {}  # by batch size

    def memory(self, speed: Speed, machine: str) -> MeasurementResult:
        def generate(batch: int) -> None:
            with closing(self._model.session(batch, speed.prompt + speed.generate)) as session:
                self._generate(session, speed, batch, speed.generate)

        return memory.measure_peaks([_CPU], generate, speed.batch, machine, self._idle_bytes)

    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        if batch not in self._timed:
            setup = TimingSetup(self._runtime, _step_bytes(self._file, batch), None)
            self._timed[batch] = self._model.session(batch, speed.prompt + speed.generate), setup
        session, setup = self._timed[batch]
        return self._generate(session, speed, batch, steps)._replace(setup=setup)

    def fidelity(self, windows: Windows, path: Path, progress: Progress) -> MeasurementResult:
        original = self._load(self._dtype)
        head, token = reference.float_head(original), torch.tensor([windows.ids[0][:1]])
        with path.open("rb") as file:
            # The baseline may have run on a GPU, in a narrower dtype than this copy has on the CPU.
            dtype = loading.dtype_of(original)
            frames = (
                {name: part.to(dtype) if name == "hidden" else part for name, part in frame.items()}
                for frame in reference.read_frames(file)
            )
            expected = (reference.replay(original, head, frame, token) for frame in frames)
            return self._compare(expected, windows, progress)

    def agreement(self, windows: Windows, progress: Progress) -> MeasurementResult:
        """The runtime against the same file in our kernels, which decode each weight exactly and work in float32."""
        decoded = self._load("float32")
        quantize(decoded, Scheme("exact", file=str(self._file)))
        slices = (reference.window_slices(decoded, torch.tensor([ids]), windows.first) for ids in windows.ids)
        compared = self._compare((part.logits for window in slices for part in window), windows, progress)
        return MeasurementResult(samples=Samples(runtime=compared.samples.fidelity))

    def task(self, *asked: Any, progress: Progress) -> MeasurementResult:
        tokenizer = loading.load_tokenizer(self._folder, self._trust_remote_code)
        with closing(HostedModel(self._model, self._config, self._folder)) as model:
            return score_task(model, tokenizer, self._cache, *(*asked, progress))

    def _load(self, dtype: str | None) -> Any:
        return loading.load_model(self._folder, dtype, _CPU, self._trust_remote_code)[0]

    def _compare(self, expected: Iterator[torch.Tensor], windows: Windows, progress: Progress) -> MeasurementResult:
        def pairs(model: HostedModel) -> LogitPairs:
            for ids in windows.ids:
                model.forget()  # each window runs whole, as in llama-perplexity, whatever it shares with the last
                for actual in model.tail_logits(ids, len(ids) - windows.first):
                    yield next(expected), actual[None]

        with closing(HostedModel(self._model, self._config, self._folder)) as model:
            return measure_fidelity(pairs(model), windows, progress)

    def _generate(self, session: Session, speed: Speed, batch: int, steps: int) -> Round:
        def greedy(ids: Any, position: int) -> Any:
            return session.run(ids, position, 1).argmax(axis=2).astype(np.int32)

        prompt = prompt_ids(self._config, speed, batch).numpy().astype(np.int32)
        start = time.perf_counter()
        token = greedy(prompt, 0)
        first = time.perf_counter()
        for step in range(steps):
            token = greedy(token, speed.prompt + step)
        return Round(first - start, first - start, time.perf_counter() - first)


def _step_bytes(file: Path, batch: int) -> int | None:
    """As `weight_bytes_per_step` counts them. None with experts, since a runtime does not show which it chose."""
    tensors = open_model(file).tensors
    if any(tensor.matrices > 1 for tensor in tensors.values()):
        return None
    looked_up = {"position_embd.weight": 1} | ({"token_embd.weight": batch} if "output.weight" in tensors else {})
    return sum(looked_up.get(name, tensor.rows) * tensor.row_bytes for name, tensor in tensors.items())
