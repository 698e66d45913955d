"""A GGUF file that a runtime has loaded, in a worker."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from qbench.backends.torch.decode.speed import prompt_ids
from qbench.backends.torch.loading import checkpoints
from qbench.backends.torch.scoring import reference
from qbench.backends.torch.scoring.logits import slice_length
from qbench.protocols.inputs import LoadOptions, Round, TimingSetup
from qbench.protocols.models import LoadedModel
from qbench.runtimes import Runtime, Session
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Speed
from qbench.workloads.text.tokens import common_length
from qbench_kernels.errors import QbenchError
from qbench_quantizers.dispatch import quantize
from qbench_quantizers.gguf.container.header import open_model
from qbench_quantizers.planning.scheme import Scheme

_LEAST_ROOM = 512  # positions


class RuntimeModel(LoadedModel):
    """Runs one sequence at a time, and only from where it parts from the one before."""

    def __init__(self, name: str, runtime: Runtime, file: Path, options: LoadOptions) -> None:
        self._name, self._file = name, file
        self._config = checkpoints.load_config(options.folder, options.trust_remote_code)
        super().__init__(options)
        self._model = runtime.load(file, options.threads)
        self._session: Session | None = None
        self._room, self._cached_ids = 0, list[int]()
        self._timed: dict[int, tuple[Session, TimingSetup]] = {}  # by batch size

    def logits(self, ids: Sequence[int], first: int) -> Iterator[Any]:
        ids, step = list(ids), slice_length(self._config)
        if self._session is None or len(ids) > self._room:
            self._close_session()
            self._room = max(_LEAST_ROOM, 1 << (len(ids) - 1).bit_length())
            self._session = self._model.session(1, self._room)
        start = min(common_length(ids, self._cached_ids), first)
        for low in range(first, len(ids), step):
            high = min(low + step, len(ids))
            logits = self._session.run(np.array([ids[start:high]], np.int32), start, high - low)
            if logits.shape != (expected := (1, high - low, self._config.get_text_config().vocab_size)):
                raise QbenchError(f"the runtime gave logits of shape {logits.shape}, and the model's are {expected}.")
            self._cached_ids, start = ids[:high], high
            yield logits[0]

    def exact_logits(self, ids: Sequence[int], first: int) -> Iterator[torch.Tensor]:
        return reference.sequence_logits(self._exact, ids, first)

    def reset(self) -> None:
        self._cached_ids = []

    def measure(self, function: Callable[..., MeasurementResult], /, *args: Any, **options: Any) -> MeasurementResult:
        try:
            return function(self, *args, **options)
        finally:
            self._close_session()
            vars(self).pop("_exact", None)

    def run_once(self, speed: Speed, batch: int) -> None:
        with closing(self._model.session(batch, speed.prompt + speed.generate)) as session:
            self._generate(session, speed, batch, speed.generate)

    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        if batch not in self._timed:
            setup = TimingSetup(self._name, _step_bytes(self._file, batch))
            self._timed[batch] = self._model.session(batch, speed.prompt + speed.generate), setup
        session, setup = self._timed[batch]
        return self._generate(session, speed, batch, steps)._replace(setup=setup)

    @cached_property
    def _exact(self) -> Any:
        """The same file in qbench's kernels, which decode each weight exactly and work in float32."""
        options = self.options
        model, _ = checkpoints.load_model(options.folder, "float32", torch.device("cpu"), options.trust_remote_code)
        quantize(model, Scheme("exact", file=str(self._file)))
        return model

    def _close_session(self) -> None:
        if self._session is not None:
            self._session.close()
        self._session, self._cached_ids = None, []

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
    """The bytes of weights that a decode step reads. None with experts: a runtime hides which ones ran."""
    tensors = open_model(file).tensors
    if any(tensor.matrices > 1 for tensor in tensors.values()):
        return None
    looked_up = {"position_embd.weight": 1} | ({"token_embd.weight": batch} if "output.weight" in tensors else {})
    return sum(looked_up.get(name, tensor.rows) * tensor.row_bytes for name, tensor in tensors.items())
