"""Converts tensors from one file into another in chunks of rows, within a budget of memory.

A thread takes a chunk all the way: it reads, widens, encodes and writes it. The chunk stays in that core's cache, and
no core waits for another at a tensor's end. There are more threads than may encode at once, so that some read and
write while the others compute.
"""

import importlib
import threading
import warnings
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import numpy as np
from numpy.typing import NDArray

from qbench_kernels import core, decoding, encoding
from qbench_kernels.encoding import REACHES, Floats, refit
from qbench_kernels.layouts import layout
from qbench_quantizers.common.devices import parse_device
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.common.files import read_into
from qbench_quantizers.formats.ggml import HIGH
from qbench_quantizers.gguf.container.file_types import is_supported
from qbench_quantizers.gguf.container.tensors import FLOAT_TYPES, TENSOR_TYPES
from qbench_quantizers.gguf.container.writer import Destination
from qbench_quantizers.gguf.quantizing.file_plan import Step
from qbench_quantizers.planning.mixes import F32

_WAITING_THREADS = 2  # one to read and one to write
_TILE_ROWS = 16  # the encoders work on this many rows at once
# Of the 300 MB that the process may use beyond its budget, this much is free for a row that the budget cannot hold.
_SPARE_BYTES = 64 << 20
_INFINITY_BITS = {"f32": 0x7F800000, "f16": 0x7C00, "bf16": 0x7F80}

Advance = Callable[[Step, int], None]  # a step, and how many more of its weights are written


class Encoder(Protocol):
    """Encodes float32 rows as the blocks of a GGML type."""

    name: str
    parallel: bool  # whether each thread is to run it on a chunk of its own
    chunk_weights: int  # the size that suits it
    bytes_per_weight: int  # the most that a chunk takes on its way, with what is read and written

    def prepare(self, types: Collection[str]) -> None:
        """Builds what these types need, and settles `name`. It warns of each slower path that it falls back to."""
        return

    def encode(self, type: str, weight: Floats, importance: Floats | None) -> NDArray[np.uint8]: ...


class CoreEncoder(Encoder):
    parallel = True
    chunk_weights = 1 << 19
    bytes_per_weight = 24

    def __init__(self) -> None:
        self.name = f"cpu ({core.describe()})"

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
    torch_encoders = importlib.import_module("qbench_quantizers.gguf.quantizing.torch_encoders")
    return cast("Encoder", torch_encoders.encoder_on(name, threads))


@dataclass(frozen=True)
class Schedule:
    threads: int
    encoding: int  # how many of them compute at once
    chunk_weights: int


class Chunk(NamedTuple):
    """Some rows of one tensor: the unit of work."""

    step: Step
    destination: Destination
    start: int  # in weights, from the start of the tensor
    rows: int
    cols: int
    importance: Floats | None

    def read_into(self, buffer: NDArray[np.uint8]) -> None:
        source = self.step.source
        read_into(source.path, source.offset + bytes_of(self.start, source.type), buffer)

    def write(self, data: NDArray[Any]) -> None:
        self.destination.write(bytes_of(self.start, self.step.target.type), data)


def choose_schedule(steps: Sequence[Step], encoder: Encoder, threads: int, memory: int, share: int = 1) -> Schedule:
    """Use the threads that were asked for, and the encoder's best chunk size, as far as `memory / share` allows."""
    # Only an importance ties a block to its row. Without one a tensor is a plain run of blocks.
    widest = max((step.source for step in steps if step.importance), key=lambda tensor: tensor.cols, default=None)
    row = max(widest.cols if widest else 0, 256)
    room = memory // share // encoder.bytes_per_weight
    if widest and row * encoder.bytes_per_weight > memory + _SPARE_BYTES:
        raise QbenchError(
            f"{widest.path}: {widest.name}: one row of {row:,} weights does not fit the memory allowed. "
            f"Give --mem {(row * encoder.bytes_per_weight >> 20) + 1}M or more."
        )
    encoding = threads if encoder.parallel else 1
    count = max(min(encoding + _WAITING_THREADS, room // (_TILE_ROWS * row)), 1)
    return Schedule(count, min(encoding, count), min(max(encoder.chunk_weights, _TILE_ROWS * row), room // count))


def stream(steps: Sequence[Step], worker: "Worker") -> None:
    """Read, convert and write every step."""
    worker.prepare(steps)
    pending: deque[tuple[Chunk, Future[None]]] = deque()
    pool = ThreadPoolExecutor(worker.schedule.threads, initializer=core.set_threads, initargs=(1,))
    try:
        for step in steps:
            for chunk in chunks(step, worker.destinations[step.target.name], worker.schedule.chunk_weights):
                pending.append((chunk, pool.submit(worker.process, chunk)))
                if len(pending) > 4 * worker.schedule.threads:
                    worker.finish([pending.popleft()])
        worker.finish(pending)
    finally:
        pool.shutdown(cancel_futures=True)


def chunks(step: Step, destination: Destination, limit: int) -> Iterator[Chunk]:
    source = step.source
    if not source.numel:
        yield Chunk(step, destination, 0, 0, 0, None)
    elif step.importance:
        span = source.numel // source.matrices
        for matrix in range(source.matrices):
            importance = step.importance.read(matrix * source.cols, (matrix + 1) * source.cols)
            for start, rows in _row_ranges(span, source.cols, limit):
                yield Chunk(step, destination, matrix * span + start, rows, source.cols, importance)
    else:
        # 256 is a multiple of every block. The rest is still whole blocks, since the tensor's own rows are.
        whole = source.numel // 256 * 256
        for start, rows in _row_ranges(whole, 256, limit):
            yield Chunk(step, destination, start, rows, 256, None)
        if whole < source.numel:
            yield Chunk(step, destination, whole, 1, source.numel - whole, None)


def _row_ranges(weights: int, cols: int, limit: int) -> Iterator[tuple[int, int]]:
    fitting = max(limit // cols, 1)
    rows = fitting // _TILE_ROWS * _TILE_ROWS or fitting
    for start in range(0, weights, rows * cols):
        yield start, min(rows, (weights - start) // cols)


def bytes_of(weights: int, type: str) -> int:
    return weights // TENSOR_TYPES[type].block * TENSOR_TYPES[type].block_bytes


class Worker:
    """Reads, converts and writes chunks, in any number of threads."""

    def __init__(
        self, encoder: Encoder, schedule: Schedule, destinations: Mapping[str, Destination], advance: Advance
    ) -> None:
        self._encoder, self.schedule, self.destinations, self._advance = encoder, schedule, destinations, advance
        self._computing = threading.Semaphore(schedule.encoding)
        self._buffers = threading.local()

    def prepare(self, steps: Sequence[Step]) -> None:
        """Build the tables that some types need on first use, so that the threads do not all build them at once."""
        for type in {step.source.type for step in steps if is_supported(step.source.type)}:
            self._widen(type, np.zeros((1, bytes_of(256, type)), np.uint8), 256)
        for type in {step.target.type for step in steps if step.converts} - {F32}:
            self._encoder.encode(type, np.zeros((1, 256), np.float32), np.ones(256, np.float32))

    def process(self, chunk: Chunk) -> None:
        if not chunk.rows:
            return
        source = chunk.step.source
        data = self._buffer("stored", (chunk.rows, bytes_of(chunk.cols, source.type)), np.uint8)
        chunk.read_into(data)
        with at(source.path, source.name), self._computing:
            result = self._convert(chunk, data)
        chunk.write(result)

    def finish(self, pending: Iterable[tuple[Chunk, Future[None]]]) -> None:
        """Wait until each chunk is written, and tell `advance` of it: in order, and in the calling thread."""
        for chunk, future in pending:
            future.result()
            self._advance(chunk.step, chunk.rows * chunk.cols)

    def _convert(self, chunk: Chunk, data: NDArray[np.uint8]) -> NDArray[Any]:
        source, target = chunk.step.source.type, chunk.step.target.type
        if source != target and target != F32:
            weight = self._widen(source, data, chunk.cols)
            return self._encoder.encode(target, weight, chunk.importance)
        if source in FLOAT_TYPES:
            finite = _all_finite(data, source)
        else:
            finite = not is_supported(source) or _all_finite(self._widen(source, data, chunk.cols), F32)
        if not finite:
            raise QbenchError("holds NaN or Inf. Download or convert the model again.")
        return data if source == target else self._widen(source, data, chunk.cols)

    def _widen(self, type: str, data: NDArray[np.uint8], cols: int) -> Floats:
        if type == F32:
            return data.view(np.float32)
        return decode_into(self._buffer("widened", (len(data), cols), np.float32), type, data)

    def _buffer(self, name: str, shape: tuple[int, int], dtype: type[np.generic]) -> NDArray[Any]:
        """Return this thread's reusable buffer. A fresh one for each chunk would cost a page fault for each 4 kB."""
        size = shape[0] * shape[1]
        kept: NDArray[Any] | None = getattr(self._buffers, name, None)
        if kept is None or kept.size < size:
            kept = np.empty(size, dtype)
            setattr(self._buffers, name, kept)
        return kept[:size].reshape(shape)


def decode_into(weight: Floats, type: str, data: NDArray[np.uint8]) -> Floats:
    """Fill `weight` with the float32 values of the stored rows in `data`, and return it."""
    if handle := decoding.bind(layout(type), {"data": data}, weight.shape[1]):
        handle.decode(weight)
    else:
        weight[:] = decoding.decode(layout(type), {"data": data}, weight.shape[1])
    return weight


def _all_finite(data: NDArray[Any], type: str) -> bool:
    """Check by two integer maxima, far quicker than `isfinite`: Inf and NaN are the largest values of each sign."""
    size, infinity = TENSOR_TYPES[type].block_bytes, _INFINITY_BITS[type]
    sign = 1 << (8 * size - 1)
    return bool(data.view(f"i{size}").max() < infinity and data.view(f"u{size}").max() < sign | infinity)
