"""llama.cpp, through the C interface that llama-cpp-python binds. Its settings are those of llama.cpp's programs."""

import ctypes
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbench.runtimes import Build
from qbench.runtimes import llama_library as library
from qbench_kernels.errors import QbenchError
from qbench_quantizers.gguf.container.tensors import TENSOR_TYPES

_POSITION_STEP = 256  # llama.cpp sizes each sequence's cache in these
# Its libraries turn kernels on and off by these. The rest are for its programs, or name places.
_SWITCHES = re.compile(r"GGML_(?!NO_BACKTRACE)|LLAMA_(?!ARG_|API_|CACHE|CPP_|LOG_)")
# Of a model that cannot go back: how many of its states are kept, and the fewest tokens that one must spare.
_KEPT_STATES, _WORTH_KEEPING = 3, 16

Ids = NDArray[np.int32]


class LlamaCpp:
    def build(self) -> Build:
        # It is compiled where it is installed, so one version can be many builds that give different figures.
        version, libraries = library.installed()
        switches = [f"{name}={value}" for name, value in os.environ.items() if _SWITCHES.match(name)]
        return Build(f"{library.PACKAGE} {version}", libraries, switches)

    def load(self, file: Path, threads: int) -> "LlamaModel":
        return LlamaModel(file, threads)


class LlamaModel:
    """A file's weights, on the given GPUs or else on the CPU. `cache_types` are those of its keys and its values."""

    def __init__(
        self,
        file: Path,
        threads: int,
        *,
        gpus: Sequence[library.Gpu] = (),
        cache_types: tuple[str, str] | None = None,
        mapped: bool = False,
        vocabulary_only: bool = False,
    ) -> None:
        self.api = api = library.api()
        self.gpus, self._threads, self._cache_types = gpus, threads, cache_types
        settings = api.llama_model_default_params()
        self._devices = (ctypes.c_void_p * (len(gpus) + 1))(*(gpu.handle for gpu in gpus))  # a null ends the list
        settings.devices = ctypes.addressof(self._devices)
        settings.n_gpu_layers, settings.vocab_only = -1 if gpus else 0, vocabulary_only
        # A mapped file stays resident beside the copies that llama.cpp repacks, so those weights would count twice.
        if hasattr(settings, "load_mode"):
            settings.load_mode = api.LLAMA_LOAD_MODE_MMAP if mapped else api.LLAMA_LOAD_MODE_NONE
        else:
            settings.use_mmap = mapped
        library.forget_errors()
        self.handle = api.llama_model_load_from_file(os.fsencode(file), settings)
        if not self.handle:
            raise self.failure(f"cannot load {file.name}")
        self.vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self.handle))

    @property
    def is_causal(self) -> bool:
        """Whether its architecture predicts each token from those before it alone."""
        return not (self.api.llama_model_has_encoder(self.handle) or self.api.llama_model_is_diffusion(self.handle))

    def close(self) -> None:
        self.api.llama_model_free(self.handle)

    def session(self, sequences: int, positions: int, observer: Any = None) -> "_Session":
        """`observer` is a callback of ggml's scheduler, which is shown each node of the graph."""
        settings = self.api.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx = sequences, sequences * (positions + -positions % _POSITION_STEP)
        settings.n_threads = settings.n_threads_batch = self._threads
        settings.offload_kqv = settings.op_offload = bool(self.gpus)
        settings.swa_full = False  # a layer with a sliding window keeps little more than that window
        if self._cache_types is not None:
            settings.type_k, settings.type_v = (TENSOR_TYPES[type].number for type in self._cache_types)
        if observer is not None:
            settings.cb_eval = observer
        library.forget_errors()
        context = self.api.llama_init_from_model(self.handle, settings)
        if not context:
            cache = f" in a {'/'.join(dict.fromkeys(self._cache_types))} cache" if self._cache_types else ""
            raise self.failure(f"cannot hold {sequences * positions} tokens{cache}")
        return _Session(self, context, sequences)

    def failure(self, what: str) -> QbenchError:
        return library.failure(what, on_gpu=bool(self.gpus))


class _Session:
    """A recurrent state cannot go back, and a sliding window only so far. Such a model then reads its tokens again."""

    def __init__(self, model: LlamaModel, context: Any, sequences: int) -> None:
        self._model, self._api, self._context = model, model.api, context
        self._memory, self._most_tokens = self._api.llama_get_memory(context), self._api.llama_n_batch(context)
        self._window = max(self._api.llama_model_n_swa(model.handle), 1)
        self._ids: Ids = np.empty((sequences, 0), np.int32)  # those that it has read
        self._states: dict[int, Any] = {}  # by the number of those tokens that each had read

    def run(self, ids: Ids, start: int, outputs: int) -> NDArray[np.float32]:
        if start < self._ids.shape[1]:
            self._go_back(start)
        return self._read(ids, outputs)

    def close(self) -> None:
        self._api.llama_free(self._context)

    def _go_back(self, start: int) -> None:
        kept, self._states = self._ids[:, :start], {at: state for at, state in self._states.items() if at <= start}
        if start and all(self._trim(sequence, start) for sequence in range(len(kept))):
            self._ids = kept
            return
        self._api.llama_memory_clear(self._memory, False)
        resumed = max(self._states, default=0)
        if resumed:
            state = self._states[resumed]
            if not self._api.llama_state_seq_set_data(self._context, state, len(state), 0):
                raise self._model.failure("cannot go back to an earlier position")
        self._ids = kept[:, :resumed]
        self._read(kept[:, resumed:], 0)
        # A task's next choice or item is likely to part from this one at the same place.
        if len(kept) == 1 and start - resumed >= _WORTH_KEEPING and len(self._states) < _KEPT_STATES:
            state = (ctypes.c_uint8 * self._api.llama_state_seq_get_size(self._context, 0))()
            if self._api.llama_state_seq_get_data(self._context, state, len(state), 0):
                self._states[start] = state

    def _trim(self, sequence: int, start: int) -> bool:
        """Drops the positions from `start` on, if the cache still holds all that the next token would attend to."""
        earliest = self._api.llama_memory_seq_pos_min(self._memory, sequence)  # of a recurrent state, its last
        is_whole = earliest <= max(start - self._window, 0)
        return is_whole and bool(self._api.llama_memory_seq_rm(self._memory, sequence, start, -1))

    def _read(self, ids: Ids, outputs: int) -> NDArray[np.float32]:
        sequences, count = ids.shape
        logits = np.empty((sequences, outputs, self._model.vocabulary), np.float32)
        step, first = max(self._most_tokens // sequences, 1), count - outputs
        for low in range(0, count, step):
            high = min(low + step, count)
            self._decode(ids[:, low:high], max(first - low, 0))
            if high > first:
                if not (found := self._api.llama_get_logits(self._context)):
                    raise self._model.failure("gives no logits for this model")
                part = logits[:, max(low - first, 0) : high - first]
                part[:] = np.ctypeslib.as_array(found, part.shape)
        return logits

    def _decode(self, ids: Ids, first_output: int) -> None:
        owner, column = np.indices(ids.shape, np.int32).reshape(2, -1)
        columns = {
            "token": np.ascontiguousarray(ids, np.int32),
            "pos": column + np.int32(self._ids.shape[1]),
            "n_seq_id": np.ones_like(owner),
            "seq_id": owner.ctypes.data + owner.itemsize * np.arange(ids.size, dtype=np.uintp),  # a list for each token
            "logits": (column >= first_output).astype(np.int8),
        }
        kinds = dict(self._api.llama_batch._fields_)
        pointers = {name: values.ctypes.data_as(kinds[name]) for name, values in columns.items()}
        library.forget_errors()
        if status := self._api.llama_decode(self._context, self._api.llama_batch(n_tokens=ids.size, **pointers)):
            raise self._model.failure(f"failed to run {ids.size} tokens, with status {status}")
        self._ids = np.hstack([self._ids, ids])
