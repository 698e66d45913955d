"""Where a file's chunks are encoded: in the compiled core, on a GPU, or by the torch references on any device."""

import importlib
import warnings
from collections.abc import Collection
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from qbench_kernels import core, encoding
from qbench_kernels.encoding import REACHES, Floats, refit
from qbench_kernels.layouts import layout
from qbench_quantizers.common.devices import parse_device
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats.ggml import HIGH


class Encoder(Protocol):
    """Encodes float32 rows as the blocks of a GGML type."""

    name: str
    parallel: bool  # whether each thread is to run it on a chunk of its own
    chunk_weights: int  # the size that suits it
    bytes_per_weight: int  # the most that a chunk takes on its way, with what is read and written

    def prepare(self, types: Collection[str]) -> None:
        """Builds what these types need, and settles `name`. It warns of each slower path that it falls back to."""

    def encode(self, type: str, weight: Floats, importance: Floats | None) -> NDArray[np.uint8]: ...


class CoreEncoder:
    parallel = True
    chunk_weights = 1 << 19
    bytes_per_weight = 24

    def __init__(self) -> None:
        self.name = f"cpu ({core.describe()})"

    def prepare(self, types: Collection[str]) -> None:
        pass

    def encode(self, type: str, weight: Floats, importance: Floats | None) -> NDArray[np.uint8]:
        return encoding.encode(layout(type), weight, importance)["data"]


class RefittingEncoder:
    """The encoder for effort=high, which improves another encoder's blocks."""

    def __init__(self, first: Encoder) -> None:
        self._first, self.name = first, f"{first.name}, at high effort"
        self.parallel, self.chunk_weights = first.parallel, first.chunk_weights
        self.bytes_per_weight = first.bytes_per_weight + 16

    def prepare(self, types: Collection[str]) -> None:
        if REACHES.keys().isdisjoint(types):
            message = f"--effort {HIGH} has no effect: no tensor is converted to a k-quant, Q4_0 to Q8_0 or IQ4."
            warnings.warn(message, RuntimeWarning, stacklevel=1)

    def encode(self, type: str, weight: Floats, importance: Floats | None) -> NDArray[np.uint8]:
        data = self._first.encode(type, weight, importance)
        return refit(type, weight, importance, data) if type in REACHES else data


def choose_encoder(device: str, threads: int, effort: str | None = None) -> Encoder:
    name = parse_device(device)
    if effort == HIGH:
        if name not in ("auto", "cpu"):
            raise QbenchError(f"--effort {HIGH} runs on the CPU only. Leave out --device {device}.")
        return RefittingEncoder(choose_encoder("cpu", threads))
    if name in ("auto", "cpu") and core.compiled():
        return CoreEncoder()
    # By name, since nothing that the command imports may import torch.
    on_device: Encoder = importlib.import_module("qbench_quantizers.gguf.quantizing.torch_encoders").encoder_on(
        name, threads
    )
    return on_device
