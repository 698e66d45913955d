"""Encoders that need torch: the references on any device, and the CUDA kernels where one is trusted."""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np
import torch
from numpy.typing import NDArray

from qbench_kernels.encoding import Floats, require_finite
from qbench_kernels.gpu.encoding import ggml
from qbench_kernels.layouts import layout
from qbench_kernels.reference.encode import encode
from qbench_quantizers.common.devices import resolve_device
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.gguf.container.tensors import FLOAT_TYPES, ggml_name
from qbench_quantizers.gguf.quantizing.pipeline import Batch, Piece
from qbench_quantizers.gguf.quantizing.streaming import Encoder

# One piece has too few blocks to fill a GPU, so a batch's pieces run side by side.
_STREAMS = 8


class TorchEncoder(Encoder):
    parallel = False  # torch has threads of its own, and a device has one queue
    chunk_weights = 1 << 23
    bytes_per_weight = 256  # the searches keep dozens of arrays of a chunk's size

    def __init__(self, device: str, threads: int) -> None:
        self._device, self._threads = resolve_device(device), threads
        self.name = f"{self._device} (torch references)"

    def encode(self, type: str, weight: Floats, importance: Floats | None) -> NDArray[np.uint8]:
        require_finite(weight)
        torch.set_num_threads(self._threads)
        with within_memory(self._device):
            weighting = None if importance is None else torch.tensor(importance, device=self._device)
            rows = torch.tensor(weight, device=self._device)
            planes, finite = encode(layout(type), rows, weighting)
        if not finite:
            raise QbenchError(
                f"values are too large for {ggml_name(type)} (the largest weight is {np.abs(weight).max():.3g}): "
                "a stored number would not be finite. Use a type with more range."
            )
        return planes["data"].contiguous().cpu().numpy()


@contextmanager
def within_memory(device: torch.device) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise QbenchError(f"{device} ran out of memory. Lower --mem, or use --device cpu.") from None


def encoder_on(device: str, threads: int) -> TorchEncoder:
    """Return the encoder for a value of `--device`. Only CUDA has kernels beyond the torch references."""
    name = str(resolve_device(device, auto=("cuda", "mps")))
    return (CudaEncoder if name.startswith("cuda") else TorchEncoder)(name, threads)


class CudaEncoder(TorchEncoder):
    def __init__(self, device: str, threads: int) -> None:
        super().__init__(device, threads)
        self._encoders: dict[str, ggml.BlockEncoder] = {}
        self._streams: list[torch.cuda.Stream] = []

    def prepare(self, types: Collection[str]) -> None:
        with within_memory(self._device):
            ggml.build_ahead(types, self._device, self._threads)
            found = {type: ggml.encoder(type, self._device) for type in sorted(types)}
        self._encoders = {type: encoder for type, encoder in found.items() if encoder}
        if self._encoders:
            others = ", ".join(ggml_name(type) for type, encoder in found.items() if encoder is None)
            self.name = f"{self._device} (CUDA encoders{others and ', and torch references for '}{others})"

    def serves(self, type: str) -> bool:
        return type in self._encoders

    def buffer(self, size: int) -> "PinnedBuffer":
        # The encoders' own, which has an index: each thread has its own idea of plain "cuda".
        device = next(iter(self._encoders.values())).device
        self._streams = self._streams or [torch.cuda.Stream(device) for _ in range(_STREAMS)]
        with within_memory(device):
            return PinnedBuffer(size, self._encoders, self._streams)


class PinnedBuffer:
    """Host memory that the GPU copies from and to on its own, and its twin on the GPU."""

    def __init__(
        self, size: int, encoders: Mapping[str, ggml.BlockEncoder], streams: Sequence[torch.cuda.Stream]
    ) -> None:
        self._encoders, self._encoding = encoders, streams
        self._device = streams[0].device
        self._copying = torch.cuda.Stream(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._copying):
            self._pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
            self._twin = torch.empty(size, dtype=torch.uint8, device=self._device)
        self.host = self._pinned.numpy()

    def submit(self, batch: Batch) -> Callable[[], None]:
        pieces = batch.pieces
        streams = self._encoding[: len(pieces)]
        with within_memory(self._device), torch.cuda.device(self._device), torch.cuda.stream(self._copying):
            self._twin[: batch.front].copy_(self._pinned[: batch.front], non_blocking=True)
            for stream in streams:
                stream.wait_stream(self._copying)
            for piece, stream in zip(pieces, itertools.cycle(streams)):
                with torch.cuda.stream(stream):
                    launch(self._encoders[piece.chunk.step.target.type], piece, self._twin)
            for stream in streams:
                self._copying.wait_stream(stream)
            self._pinned[batch.back :].copy_(self._twin[batch.back :], non_blocking=True)
            done = torch.cuda.Event(blocking=True)  # the writer sleeps, and does not spin
            done.record(self._copying)
        return done.synchronize

    def close(self) -> None:
        for stream in (*self._encoding, self._copying):
            stream.synchronize()


def launch(encoder: ggml.BlockEncoder, piece: Piece, buffer: torch.Tensor) -> None:
    chunk, dtype = piece.chunk, getattr(torch, FLOAT_TYPES[piece.uploaded])
    weight = buffer[piece.weight].view(dtype).view(chunk.rows, chunk.cols)
    importance = None if chunk.importance is None else buffer[piece.importance].view(torch.float32)
    encoder.launch(weight, importance, buffer[piece.data], buffer[piece.fault].view(torch.int64))
