"""Where a file's chunks are encoded: in the compiled core, or by the torch references on a device."""

import importlib
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

from qbench_kernels import core, encoding
from qbench_kernels.encoding import Floats
from qbench_kernels.layouts import layout
from qbench_quantizers.gguf.request import parse_device


class Encoder(Protocol):
    name: str
    parallel: bool  # whether each thread is to run it on a chunk of its own
    chunk_weights: int  # the size that suits it
    bytes_per_weight: int  # the most that a chunk takes on its way, with what is read and written

    def encode(self, type: str, weight: Floats, importance: Floats | None) -> NDArray[np.uint8]: ...


class CoreEncoder:
    parallel = True
    chunk_weights = 1 << 19
    bytes_per_weight = 24

    def __init__(self) -> None:
        self.name = f"cpu ({core.describe()})"

    def encode(self, type: str, weight: Floats, importance: Floats | None) -> NDArray[np.uint8]:
        return encoding.encode(layout(type), weight, importance)["data"]


def choose_encoder(device: str, threads: int) -> Encoder:
    name = parse_device(device)
    if name in ("auto", "cpu") and core.compiled():
        return CoreEncoder()
    # By name, since nothing that the command imports may import torch.
    on_device: Encoder = importlib.import_module("qbench_quantizers.gguf.torch_encoder").TorchEncoder(name, threads)
    return on_device
