"""The backend of the pytest fixture: torch, on copies of models that the caller holds."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from qbench.backends.torch.decode.speed import time_generation
from qbench.backends.torch.importance import model_inputs
from qbench.backends.torch.loading.checkpoints import check_causal
from qbench.backends.torch.models.base import TorchModel
from qbench.backends.torch.models.causal_lm import CausalLM
from qbench.backends.torch.preflight import TorchInspector
from qbench.backends.torch.weights import quantize_and_weigh
from qbench.protocols.backend import Backend, Inspector
from qbench.protocols.inputs import Artifact, LoadOptions, Round
from qbench.protocols.jobs import CellSpec, Job
from qbench.protocols.models import LoadedModel, Logits, Timing, TorchModule
from qbench.protocols.pool import WorkerPool
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Speed
from qbench.workloads.text.tokens import max_positions
from qbench_quantizers.common.errors import QbenchError, at


@dataclass(eq=False)
class InMemoryBackend(Backend):
    model: Any
    tokenizer: Any
    quantized: Any = None  # a copy that another tool has quantized. It stands in for every scheme

    capabilities, in_process = frozenset({TorchModule, Logits, Timing}), True

    def check(self, cell: CellSpec) -> frozenset[type]:
        if cell.scheme is not None and cell.scheme.runtime is not None:
            raise QbenchError(f"runtime: {cell.scheme.runtime} needs processes of its own. Put the scheme in a suite.")
        return self.capabilities

    def inspect(self, options: LoadOptions) -> Inspector:
        return _Inspector(self, options)

    def prepare(self, job: Job, pool: WorkerPool) -> Artifact:
        return Artifact("module", Path(), None, job.scheme, job.calibration)

    def load(self, artifact: Artifact, options: LoadOptions) -> LoadedModel:
        return _Copy(self, artifact, options)


class _Inspector(TorchInspector):
    def __init__(self, backend: InMemoryBackend, options: LoadOptions) -> None:
        super().__init__(options)
        self._backend = backend

    def check_model(self, items: bool) -> int | None:
        return max_positions(self.skeleton().config)

    def skeleton(self) -> Any:
        return self._backend.model

    def float_model(self) -> Any:
        return _Copy(self._backend, Artifact("module", Path()), self.options).module

    def tokenizer(self, needed_by: str) -> Any:
        if not hasattr(tokenizer := self._backend.tokenizer, "convert_ids_to_tokens"):
            raise QbenchError(f"tokenizer: expected a Hugging Face tokenizer, not a {type(tokenizer).__name__}.")
        return tokenizer

    def check_scheme(self, scheme: Any, checkpoint: Path | None) -> dict[str, Any]:
        super().check_scheme(None if self._backend.quantized is not None else scheme, checkpoint)
        return {}


class _Copy(TorchModel):
    """A copy of the caller's model, since even a forward pass can change observers, rotary caches or weights."""

    logits = CausalLM.logits

    def __init__(self, backend: InMemoryBackend, artifact: Artifact, options: LoadOptions) -> None:
        self._backend = backend
        super().__init__(artifact, options)

    def tokenizer(self) -> Any:
        return self._backend.tokenizer

    def _time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        return time_generation(self.module, speed, batch, steps)

    def _load(self, artifact: Artifact) -> MeasurementResult | None:
        backend, scheme = self._backend, artifact.scheme
        is_quantized = scheme is not None and backend.quantized is not None
        try:
            self.module = copy.deepcopy(backend.quantized if is_quantized else backend.model).eval()
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:  # an attribute can refuse in any way
            raise QbenchError(f"the model is measured on a copy, and copy.deepcopy failed: {error}") from None
        if is_quantized:
            return None
        inputs = artifact.calibration and list(model_inputs(artifact.calibration))
        weights = quantize_and_weigh(self.module, scheme, None, inputs)
        if scheme is None:
            with at("model"):
                check_causal(self.module)
        elif scheme.path is not None:
            from qbench.backends.torch.gguf_metadata import compare_with_model  # It imports gguf, which is slow.

            compare_with_model(scheme.path, backend.model, backend.tokenizer).note_in(weights)
        return weights
