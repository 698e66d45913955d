"""A GGUF file that a runtime has loaded, in a worker."""

import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import PretrainedConfig

from qbench.backends.gguf import fit
from qbench.backends.torch.decode.speed import prompt_ids
from qbench.backends.torch.loading import causal, checkpoints
from qbench.backends.torch.scoring import reference
from qbench.backends.torch.scoring.logits import slice_length
from qbench.protocols.inputs import CalibrationWindows, LoadOptions, Round, TimingSetup
from qbench.protocols.models import LoadedModel
from qbench.runtimes import Model, Runtime, Session, llama_library
from qbench.runtimes.llama import LlamaCpp, LlamaModel
from qbench.runtimes.llama_importance import measure_importance
from qbench.runtimes.llama_tokenizer import FileTokenizer
from qbench.store.measurement_result import MeasurementResult
from qbench.store.suite_schema import Speed
from qbench.system import memory
from qbench.system.errors import OutOfMemoryError, TooLargeError, UnavailableError
from qbench.workloads.text.tokens import common_length
from qbench_kernels.errors import QbenchError
from qbench_quantizers.dispatch import quantize
from qbench_quantizers.gguf.container.header import GgufFile, open_model
from qbench_quantizers.gguf.container.importance import write_imatrix
from qbench_quantizers.planning.mixes import HEAD
from qbench_quantizers.planning.scheme import Scheme

_LEAST_ROOM = 512  # positions
_MOST_READ = 0.8  # of the free memory. A larger file is mapped, so that the system can page it in and out


class RuntimeModel(LoadedModel):
    """Runs one sequence at a time, and only from where it parts from the one before."""

    def __init__(
        self, name: str, runtime: Runtime, file: Path, options: LoadOptions, cache_types: tuple[str, str] | None = None
    ) -> None:
        self._name, self._file, self._cache_types = name, file, cache_types
        header = open_model(file, any_type=True)
        self._config, self._step_bytes, self._short_rope = file_config(header), _step_bytes(header), _short_rope(header)
        size = sum(path.stat().st_size for path in header.paths)
        if not options.ref.is_gguf:
            floats = checkpoints.load_config(options.folder, options.trust_remote_code).get_text_config().vocab_size
            self.kept_tokens = self._config.vocab_size if self._config.vocab_size < floats else None
        del header  # it holds the vocabulary, which would count as the model's memory
        super().__init__(options)
        self._gpus, self._is_mapped = list[llama_library.Gpu](), False
        self._model = self._load(runtime, size)
        self._session: Session | None = None
        self._room, self._cached_ids = 0, list[int]()
        self._timed: dict[int, tuple[Session, TimingSetup]] = {}  # by batch size

    def tokenizer(self) -> Any:
        """The reference's, so that every cell is given the same ids."""
        return self._file_tokenizer if self.options.ref.is_gguf else super().tokenizer()

    def config(self) -> Any:
        if not self.options.ref.is_gguf:
            return super().config()
        return file_config(open_model(self.options.file, any_type=True), self._file_tokenizer.stop_ids)

    def logits(self, ids: Sequence[int], first: int) -> Iterator[Any]:
        ids, step = list(ids), slice_length(self._config)
        most = self._short_rope if len(ids) <= self._short_rope else math.inf
        if self._session is None or not len(ids) <= self._room <= most:
            self._close_session()
            self._room = int(min(max(_LEAST_ROOM, 1 << (len(ids) - 1).bit_length()), most))
            self._session = self._model.session(1, self._room)
        start = min(common_length(ids, self._cached_ids), first)
        for low in range(first, len(ids), step):
            high = min(low + step, len(ids))
            logits = self._session.run(np.array([ids[start:high]], np.int32), start, high - low)
            if logits.shape != (expected := (1, high - low, self._config.vocab_size)):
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

    def record_importance(self, calibration: CalibrationWindows, path: Path) -> None:
        """Writes an imatrix file."""
        assert isinstance(self._model, LlamaModel)
        sums = measure_importance(self._model, open_model(self._file), calibration.ids)
        path.parent.mkdir(exist_ok=True)
        sizes = {"chunk_count": len(calibration.ids), "chunk_size": len(calibration.ids[0])}
        write_imatrix(path, sums, datasets=["calibration"], **sizes)

    def has_room(self, parameters: float) -> bool:
        if self._gpus:
            return sum(map(llama_library.free_bytes, self._gpus)) > 4 * parameters
        return super().has_room(parameters)

    def peak_memory(self, speed: Speed, machine: str) -> MeasurementResult:
        if self._gpus:
            return MeasurementResult(unavailable="llama.cpp ran on a GPU, and keeps no peak of its memory there")
        if self._is_mapped:  # with more memory free, the next run can measure it
            return MeasurementResult(unpaired="the file is larger than the free memory, so it was mapped")
        return super().peak_memory(speed, machine)

    def run_once(self, speed: Speed, batch: int) -> None:
        with closing(self._model.session(batch, speed.prompt + speed.generate)) as session:
            self._generate(session, speed, batch, speed.generate)

    def time_round(self, speed: Speed, batch: int, steps: int) -> Round:
        if batch not in self._timed:
            setup = TimingSetup(self._name, self._step_bytes(batch))
            self._timed[batch] = self._model.session(batch, speed.prompt + speed.generate), setup
        session, setup = self._timed[batch]
        return self._generate(session, speed, batch, steps)._replace(setup=setup)

    def _load(self, runtime: Runtime, size: int) -> Model:
        if not isinstance(runtime, LlamaCpp):
            return runtime.load(self._file, self.options.threads)
        if self.options.own_gpus:
            self._gpus = llama_library.chosen(llama_library.gpus(), self.options.device)
            if not self._gpus:
                raise QbenchError("llama.cpp no longer finds the GPU that it found when the run began. Run again.")
        self._is_mapped = size > _MOST_READ * memory.free_bytes(self.options.memory)
        threads, types = self.options.threads, self._cache_types
        return LlamaModel(self._file, threads, gpus=self._gpus, cache_types=types, mapped=self._is_mapped)

    @cached_property
    def _file_tokenizer(self) -> FileTokenizer:
        return FileTokenizer(self.options.file)

    @cached_property
    def _exact(self) -> Any:
        """The same file in qbench's kernels, which decode each weight exactly and work in float32."""
        options = self.options
        if self._cache_types is not None:
            raise UnavailableError("it would be mostly the error of the KV cache's type")
        if why := fit.why_unmatched(open_model(self._file, any_type=True), options):
            raise UnavailableError(why)
        try:
            model = causal.load_floats(options, "float32", torch.device("cpu"))
        except OutOfMemoryError:
            raise TooLargeError("a second copy of the model does not fit in memory beside the runtime's") from None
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


def file_config(file: GgufFile, stop_ids: Sequence[int] = ()) -> Any:
    """What scoring and generation read from a model's config."""
    sizes = {"vocab_size": fit.vocabulary_size(file), "max_position_embeddings": fit.setting(file, "context_length")}
    return PretrainedConfig(**sizes, eos_token_id=list(stop_ids) or None, pad_token_id=next(iter(stop_ids), None))


def _short_rope(file: GgufFile) -> int:
    """The length up to which a model with two ropes, such as Phi-3, takes the short one. 0 for other models.

    llama.cpp chooses by a session's room, and not by what it holds. So a short input needs a small session.
    """
    has_two = "rope_factors_long.weight" in file.tensors
    return (fit.setting(file, "rope.scaling.original_context_length") or 0) if has_two else 0


def _step_bytes(file: GgufFile) -> Callable[[int], int | None]:
    """The bytes of weights that a decode step reads, by batch size. None with experts: a runtime hides which ran."""
    tensors = file.tensors
    if any(tensor.matrices > 1 for tensor in tensors.values()):
        return lambda batch: None
    tables = {"position_embd.weight", "per_layer_token_embd.weight", HEAD in tensors and "token_embd.weight"}
    row_bytes = {name: tensor.nbytes // tensor.rows for name, tensor in tensors.items() if name in tables}
    whole = sum(tensor.nbytes for name, tensor in tensors.items() if name not in tables)
    whole += row_bytes.pop("position_embd.weight", 0)  # the sequences are all at one position
    return lambda batch: whole + batch * sum(row_bytes.values())
