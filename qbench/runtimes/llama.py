"""llama.cpp, through the C interface that llama-cpp-python binds. Its settings are llama.cpp's own defaults."""

import ctypes
import importlib.metadata
import importlib.util
import os
import re
from collections import deque
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from qbench.runtimes import Build
from qbench_kernels.errors import QbenchError

_PACKAGE = "llama-cpp-python"
_LOG_ERROR = 4  # ggml's level
_POSITION_STEP = 256  # llama.cpp sizes each sequence's cache in these
# Its libraries turn kernels on and off by these. The rest are for its programs, or name places.
_SWITCHES = re.compile(r"GGML_(?!NO_BACKTRACE)|LLAMA_(?!ARG_|API_|CACHE|CPP_|LOG_)")


class LlamaCpp:
    def build(self) -> Build:
        spec = importlib.util.find_spec("llama_cpp")
        try:
            version = importlib.metadata.version(_PACKAGE)
        except importlib.metadata.PackageNotFoundError:
            spec = None
        if spec is None or spec.origin is None:
            raise QbenchError(
                f"llama.cpp runs through {_PACKAGE}, which is not installed. "
                f"Run `pip install '{_PACKAGE}>=0.3.36,<0.4'`."
            )
        # It is compiled where it is installed, so one version can be many builds that give different figures.
        folder = Path(os.environ.get("LLAMA_CPP_LIB_PATH") or Path(spec.origin).with_name("lib"))
        libraries = [path for stem in ("*llama*", "*ggml*") for path in folder.glob(stem) if path.is_file()]
        switches = [f"{name}={value}" for name, value in os.environ.items() if _SWITCHES.match(name)]
        return Build(f"{_PACKAGE} {version}", libraries, switches)

    def load(self, file: Path, threads: int) -> "_Model":
        return _Model(file, threads)


def tokenize(file: Path, texts: list[str]) -> list[list[int]]:
    """The ids that the file's own tokenizer gives, with no special token added or recognized. Reads no weights."""
    LlamaCpp().build()
    with closing(_Model(file, 1, vocabulary_only=True)) as model:
        return list(map(model.tokenize, texts))


class _Model:
    def __init__(self, file: Path, threads: int, *, vocabulary_only: bool = False) -> None:
        os.environ.setdefault("GGML_NO_BACKTRACE", "1")  # or a failed assertion starts a debugger
        try:
            import llama_cpp
        except (ImportError, OSError, RuntimeError, AttributeError) as error:  # the last three, from its libraries
            raise QbenchError(f"{_PACKAGE} cannot be loaded: {error}. Install it again.") from None
        self.api, self._threads = llama_cpp, threads
        self._errors: deque[str] = deque(maxlen=8)
        self._logger = llama_cpp.llama_log_callback(self._log)
        llama_cpp.llama_log_set(self._logger, ctypes.c_void_p())
        llama_cpp.llama_backend_init()
        settings = llama_cpp.llama_model_default_params()
        settings.n_gpu_layers, settings.vocab_only = 0, vocabulary_only
        # A mapped file stays resident beside the copies that llama.cpp repacks, so those weights would count twice.
        if hasattr(settings, "load_mode"):
            settings.load_mode = llama_cpp.LLAMA_LOAD_MODE_NONE
        else:
            settings.use_mmap = False
        self._handle = llama_cpp.llama_model_load_from_file(os.fsencode(file), settings)
        if not self._handle:
            self.close()
            raise self.failure(f"cannot load {file.name}")
        self._tokenizer = llama_cpp.llama_model_get_vocab(self._handle)
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(self._tokenizer)

    def tokenize(self, text: str) -> list[int]:
        content = text.encode()
        ids = (self.api.llama_token * (3 * len(content) + 8))()  # a space can become three byte tokens
        return list(ids[: self.api.llama_tokenize(self._tokenizer, content, len(content), ids, len(ids), False, False)])

    def close(self) -> None:
        self.api.llama_model_free(self._handle)
        self.api.llama_log_set(self.api.llama_log_callback(), ctypes.c_void_p())  # it must not outlive `_logger`

    def session(self, sequences: int, positions: int) -> "_Session":
        settings = self.api.llama_context_default_params()
        settings.n_seq_max, settings.n_ctx = sequences, sequences * (positions + -positions % _POSITION_STEP)
        settings.n_threads = settings.n_threads_batch = self._threads
        settings.offload_kqv = settings.op_offload = False  # a GPU build would still send large batches there
        context = self.api.llama_init_from_model(self._handle, settings)
        if not context:
            raise self.failure(f"cannot hold {sequences} sequences of {positions} tokens")
        return _Session(self, context)

    def failure(self, what: str) -> QbenchError:
        cause = self._errors[0].rstrip(".") if self._errors else "it gave no reason"
        self._errors.clear()
        return QbenchError(f"llama.cpp {what}: {cause}.")

    def _log(self, level: int, text: bytes, _: object) -> None:
        if level == _LOG_ERROR:
            self._errors.append(text.decode(errors="replace").strip())


class _Session:
    def __init__(self, model: _Model, context: Any) -> None:
        self._model, self._api, self._context = model, model.api, context
        self._memory, self._most_tokens = self._api.llama_get_memory(context), self._api.llama_n_batch(context)
        self._length = 0

    def run(self, ids: NDArray[np.int32], start: int, outputs: int) -> NDArray[np.float32]:
        sequences, count = ids.shape
        if start < self._length and not self._api.llama_memory_seq_rm(self._memory, -1, start, -1):
            raise self._model.failure("cannot go back to an earlier position")
        self._length = start + count
        logits = np.empty((sequences, outputs, self._model.vocabulary), np.float32)
        step, first = max(self._most_tokens // sequences, 1), count - outputs
        for low in range(0, count, step):
            high = min(low + step, count)
            self._decode(ids[:, low:high], start + low, max(first - low, 0))
            if high > first:
                part = logits[:, max(low - first, 0) : high - first]
                part[:] = np.ctypeslib.as_array(self._api.llama_get_logits(self._context), part.shape)
        return logits

    def close(self) -> None:
        self._api.llama_free(self._context)

    def _decode(self, ids: NDArray[np.int32], start: int, first_output: int) -> None:
        owner, column = np.indices(ids.shape, np.int32).reshape(2, -1)
        columns = {
            "token": np.ascontiguousarray(ids, np.int32),
            "pos": column + np.int32(start),
            "n_seq_id": np.ones_like(owner),
            "seq_id": owner.ctypes.data + owner.itemsize * np.arange(ids.size, dtype=np.uintp),  # a list for each token
            "logits": (column >= first_output).astype(np.int8),
        }
        kinds = dict(self._api.llama_batch._fields_)
        pointers = {name: values.ctypes.data_as(kinds[name]) for name, values in columns.items()}
        if status := self._api.llama_decode(self._context, self._api.llama_batch(n_tokens=ids.size, **pointers)):
            raise self._model.failure(f"failed to run {ids.size} tokens, with status {status}")
