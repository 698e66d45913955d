"""Runs a file in ONNX Runtime, on the CPU."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnxruntime
from numpy.typing import NDArray

from qbench_quantizers.common.errors import QbenchError

Feed = dict[str, NDArray[Any]]


class RuntimeRefusal(QbenchError):
    """ONNX Runtime could not load or run a model. The text is its own reason."""


class Session:
    """An ONNX Runtime session, with its default options unless the arguments say otherwise."""

    def __init__(self, path: Path, *, optimize: bool = True, threads: int = 0) -> None:
        options = onnxruntime.SessionOptions()
        options.log_severity_level = 4  # what fails is raised as well
        options.intra_op_num_threads = threads
        # Between runs its threads would spin, at the cost of another session that takes turns with it.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if not optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        with _refusals():
            self._session = onnxruntime.InferenceSession(
                str(path), options, providers=["CPUExecutionProvider"], enable_fallback=False
            )
        self.inputs: list[str] = [one.name for one in self._session.get_inputs()]
        self.outputs: list[str] = [one.name for one in self._session.get_outputs()]

    def run(self, feed: Mapping[str, NDArray[Any]], outputs: Sequence[str] | None = None) -> dict[str, Any]:
        names = list(outputs or self.outputs)
        with _refusals():
            return dict(zip(names, self._session.run(names, dict(feed)), strict=True))


@contextmanager
def _refusals() -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each of its status codes is a class of its own
        cause = " ".join(str(error).split()).removeprefix("[ONNXRuntimeError] : ").rstrip(". ")
        raise RuntimeRefusal(cause) from None
