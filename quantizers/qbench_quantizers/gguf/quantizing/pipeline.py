"""Quantizes on a GPU in batches, so that reading, both copies, encoding and writing all overlap.

A batch is the chunks that fill one buffer, so many small tensors cost one round trip. What is uploaded lies at the
buffer's front and what is downloaded at its back, so each way is a single copy.

Readers fill a batch's buffer, one thread queues its work on the device, and another writes it out once the device
is done. The calling thread reuses a buffer only after that.
"""

import itertools
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import NamedTuple, NoReturn, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from qbench_kernels import core, decoding, encoding
from qbench_kernels.layouts import layout
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.gguf.container.tensors import FLOAT_TYPES
from qbench_quantizers.gguf.quantizing.file_plan import Step
from qbench_quantizers.gguf.quantizing.streaming import Chunk, Encoder, Worker, bytes_of, chunks, decode_into
from qbench_quantizers.planning.mixes import F32

BUFFERS = 4  # one each to read into, to encode and to write from, and one to spare
_LARGEST_BUFFER = 64 << 20  # about 25M weights, which give every thread of a large GPU a few blocks
_PIECES = 8  # a large tensor fills a buffer in this many, so that as many threads can read it
_MOST_CHUNKS = 64  # those that stay on the host take no room, and would never end a batch
_ALIGNMENT = 256
_FAULT_BYTES = 8

HOST_SHARE = 4  # the chunks that stay on the host may take one part in this many of the memory
_MOST_READERS = 8

Wait = Callable[[], None]


class Piece(NamedTuple):
    """A chunk that the device encodes, and its parts' places in the buffer."""

    chunk: Chunk
    uploaded: str  # the file's own type, unless that is quantized
    weight: slice
    importance: slice  # empty if there is none
    data: slice
    fault: slice  # an int64: 0, or the number of rows from the first that is out of range to the end


@dataclass
class Batch:
    front: int  # where the upload ends
    back: int  # where the download starts
    work: list[Piece | Chunk] = field(default_factory=list)  # in the file's order. A bare chunk stays on the host.

    @property
    def pieces(self) -> list[Piece]:
        return [item for item in self.work if isinstance(item, Piece)]

    def add(self, chunk: Chunk) -> None:
        weight, importance, data, fault = _sizes(chunk.step, chunk.rows, chunk.cols)
        going_up = self._take_front(weight), self._take_front(importance)
        coming_down = self._take_back(data), self._take_back(fault)
        self.work.append(Piece(chunk, _uploaded(chunk.step), *going_up, *coming_down))

    def _take_front(self, size: int) -> slice:
        start, self.front = self.front, self.front + _padded(size)
        return slice(start, start + size)

    def _take_back(self, size: int) -> slice:
        self.back -= _padded(size)
        return slice(self.back, self.back + size)


def buffer_size(steps: Sequence[Step], memory: int) -> int:
    """Return one buffer's size. All together take up to half of `memory`, or more if one row needs it.

    It is a power of two, since torch rounds pinned memory up to one.
    """
    share = min(memory // 2 // BUFFERS, _LARGEST_BUFFER)
    row = max(_room(step, 1, step.source.cols if step.importance else 256) for step in steps)
    return 1 << max(share.bit_length() - 1, (row - 1).bit_length())


def batches(steps: Sequence[Step], worker: Worker, accelerator: "Accelerator", size: int) -> Iterator[Batch]:
    batch = Batch(0, size)
    for step in steps:
        limit = worker.schedule.chunk_weights
        if served := on_device(accelerator, step):
            weight, _, data, _ = _sizes(step, 1, 256)
            limit = size // _PIECES * 256 // (weight + data)
        for chunk in chunks(step, worker.destinations[step.target.name], limit):
            needed = _room(step, chunk.rows, chunk.cols) if served else 0
            if needed > batch.back - batch.front or len(batch.work) == _MOST_CHUNKS:
                yield batch
                batch = Batch(0, size)
            if served:
                batch.add(chunk)
            else:
                batch.work.append(chunk)
    yield batch


def _uploaded(step: Step) -> str:
    return step.source.type if step.source.type in FLOAT_TYPES else F32


def _sizes(step: Step, rows: int, cols: int) -> tuple[int, int, int, int]:
    importance = bytes_of(cols, F32) if step.importance else 0
    return bytes_of(rows * cols, _uploaded(step)), importance, bytes_of(rows * cols, step.target.type), _FAULT_BYTES


def _room(step: Step, rows: int, cols: int) -> int:
    return sum(map(_padded, _sizes(step, rows, cols)))


def _padded(size: int) -> int:
    return size + -size % _ALIGNMENT


class Buffer(Protocol):
    """Room for one batch, on the host and on a device."""

    host: NDArray[np.uint8]

    def submit(self, batch: Batch) -> Callable[[], None]:
        """Queues the upload, the encoding and the download. Returns at once, with a way to wait for the last."""

    def close(self) -> None:
        """Waits until the device has let go of it."""


@runtime_checkable
class Accelerator(Encoder, Protocol):
    """An encoder that, once prepared, takes some types in batches while the host goes on."""

    def serves(self, type: str) -> bool: ...

    def buffer(self, size: int) -> Buffer: ...


def on_device(accelerator: Accelerator, step: Step) -> bool:
    return step.converts and step.source.numel > 0 and accelerator.serves(step.target.type)


def run_pipeline(steps: Sequence[Step], worker: Worker, accelerator: Accelerator, threads: int, memory: int) -> None:
    """Do what `streaming.stream` does, on a device. The steps that it does not take are left to `worker`."""
    worker.prepare([step for step in steps if not on_device(accelerator, step)])
    size = buffer_size([step for step in steps if on_device(accelerator, step)], memory)
    buffers: list[Buffer] = []
    pending: deque[list[tuple[Chunk, Future[None]]]] = deque()

    # On the way out the threads end first, so that nothing gives the device more work while it is waited for.
    with ExitStack() as held, ExitStack() as running:
        writer, launcher, host_workers, readers = (
            ThreadPoolExecutor(count, initializer=core.set_threads, initargs=(1,))
            for count in (1, 1, worker.schedule.threads, min(threads, _MOST_READERS))
        )
        for pool in (writer, launcher, host_workers, readers):
            running.callback(pool.shutdown, cancel_futures=True)

        for turn, batch in zip(itertools.cycle(range(BUFFERS)), batches(steps, worker, accelerator, size)):
            if len(buffers) < BUFFERS:
                buffers.append(accelerator.buffer(size))
                held.callback(buffers[-1].close)
            else:
                worker.finish(pending.popleft())
            buffer = buffers[turn]
            reads = [readers.submit(_read, piece, buffer.host) for piece in batch.pieces]
            launched = launcher.submit(_launch, batch, buffer, reads)
            pending.append(
                [
                    (item.chunk, writer.submit(_write, item, buffer.host, launched))
                    if isinstance(item, Piece)
                    else (item, host_workers.submit(worker.process, item))
                    for item in batch.work
                ]
            )
        while pending:
            worker.finish(pending.popleft())


def _read(piece: Piece, host: NDArray[np.uint8]) -> None:
    chunk, source = piece.chunk, piece.chunk.step.source
    if piece.uploaded == source.type:
        chunk.read_into(host[piece.weight])
    else:
        chunk.read_into(stored := np.empty((chunk.rows, bytes_of(chunk.cols, source.type)), np.uint8))
        decode_into(host[piece.weight].view(np.float32).reshape(chunk.rows, chunk.cols), source.type, stored)
    if chunk.importance is not None:
        host[piece.importance].view(np.float32)[:] = chunk.importance


def _launch(batch: Batch, buffer: Buffer, reads: Sequence[Future[None]]) -> Wait:
    for read in reads:
        read.result()
    return buffer.submit(batch)


def _write(piece: Piece, host: NDArray[np.uint8], launched: Future[Wait]) -> None:
    wait = launched.result()
    wait()
    chunk = piece.chunk
    if from_end := int(host[piece.fault].view(np.int64)[0]):
        _refuse(piece, host[piece.weight].reshape(chunk.rows, -1)[[-from_end]])
    chunk.write(host[piece.data])


def _refuse(piece: Piece, row: NDArray[np.uint8]) -> NoReturn:
    """Raise the CPU encoder's error for a row that the device could not store. The device tells only which row."""
    chunk, source = piece.chunk, piece.chunk.step.source
    if piece.uploaded == F32:
        weight = row.view(np.float32)
    else:
        weight = decoding.decode(layout(piece.uploaded), {"data": row}, chunk.cols)
    with at(source.path, source.name):
        encoding.encode(layout(chunk.step.target.type), weight, chunk.importance)
        raise QbenchError("the GPU refuses a row that the CPU encodes. Use --device cpu.")
