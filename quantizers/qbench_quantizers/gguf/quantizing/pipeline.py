"""Carries tensors through a device in batches, so that reading, both copies, encoding and writing all overlap.

Readers fill a batch's buffer, one thread queues its work on the device, and another writes it out once the device
says that it is done. The calling thread reuses a buffer only after that.
"""

import itertools
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from typing import NoReturn

import numpy as np
from numpy.typing import NDArray

from qbench_kernels import core, decoding, encoding
from qbench_kernels.layouts import layout
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.common.files import read_into
from qbench_quantizers.gguf.quantizing.batches import BUFFERS, Batch, Piece, batches, buffer_size
from qbench_quantizers.gguf.quantizing.encoders import Accelerator, Buffer
from qbench_quantizers.gguf.quantizing.file_plan import Step
from qbench_quantizers.gguf.quantizing.streaming import Chunk, Destination, Pace, Worker, bytes_of
from qbench_quantizers.planning.mixes import F32

HOST_SHARE = 4  # the chunks that stay on the host may take one part in this many of the memory
_MOST_READERS = 8

Wait = Callable[[], None]


def on_device(accelerator: Accelerator, step: Step) -> bool:
    return step.converts and step.source.numel > 0 and accelerator.serves(step.target.type)


def run_pipeline(
    steps: Sequence[Step],
    destinations: Sequence[Destination],
    accelerator: Accelerator,
    pace: Pace,
    threads: int,
    memory: int,
    advance: Callable[[Step, int], None],
) -> None:
    """As `streaming.stream`. The steps that the device does not take go through its worker, at `pace`."""
    worker = Worker(accelerator, pace)
    worker.prepare([step for step in steps if not on_device(accelerator, step)])
    size = buffer_size([step for step in steps if on_device(accelerator, step)], memory)
    work = batches(steps, destinations, lambda step: on_device(accelerator, step), size, pace.chunk_weights)
    buffers: list[Buffer] = []
    pending: deque[list[tuple[Chunk, Future[None]]]] = deque()

    def finish_oldest() -> None:
        for chunk, future in pending.popleft():
            future.result()
            advance(chunk.step, chunk.rows * chunk.cols)

    # On the way out the threads end first, so that nothing gives the device more work while it is waited for.
    with ExitStack() as held, ExitStack() as running:
        writer, launcher, carriers, readers = (
            ThreadPoolExecutor(count, initializer=core.set_threads, initargs=(1,))
            for count in (1, 1, pace.threads, min(threads, _MOST_READERS))
        )
        for pool in (writer, launcher, carriers, readers):
            running.callback(pool.shutdown, cancel_futures=True)

        for turn, batch in zip(itertools.cycle(range(BUFFERS)), work):
            if len(buffers) < BUFFERS:
                buffers.append(accelerator.buffer(size))
                held.callback(buffers[-1].close)
            else:
                finish_oldest()
            buffer = buffers[turn]
            reads = [readers.submit(_read, piece, buffer.host) for piece in batch.pieces]
            launched = launcher.submit(_launch, batch, buffer, reads)
            pending.append(
                [
                    (item.chunk, writer.submit(_write, item, buffer.host, launched))
                    if isinstance(item, Piece)
                    else (item, carriers.submit(worker.carry, item))
                    for item in batch.work
                ]
            )
        while pending:
            finish_oldest()


def _read(piece: Piece, host: NDArray[np.uint8]) -> None:
    chunk, source = piece.chunk, piece.chunk.step.source
    offset = source.offset + bytes_of(chunk.start, source.type)
    if piece.uploaded == source.type:
        read_into(source.path, offset, host[piece.weight])
    else:
        stored = np.empty((chunk.rows, bytes_of(chunk.cols, source.type)), np.uint8)
        read_into(source.path, offset, stored)
        weight = host[piece.weight].view(np.float32).reshape(chunk.rows, chunk.cols)
        if handle := decoding.bind(layout(source.type), {"data": stored}, chunk.cols):
            handle.decode(weight)
        else:
            weight[:] = decoding.decode(layout(source.type), {"data": stored}, chunk.cols)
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
    file, offset = chunk.destination
    file.write(offset + bytes_of(chunk.start, chunk.step.target.type), host[piece.data])


def _refuse(piece: Piece, row: NDArray[np.uint8]) -> NoReturn:
    """The device says only which row it could not store. The CPU's encoder says why, as it would have without one."""
    chunk, source = piece.chunk, piece.chunk.step.source
    if piece.uploaded == F32:
        weight = row.view(np.float32)
    else:
        weight = decoding.decode(layout(piece.uploaded), {"data": row}, chunk.cols)
    try:
        encoding.encode(layout(chunk.step.target.type), weight, chunk.importance)
    except QbenchError as error:
        raise QbenchError(f"{source.path}: {source.name}: {error}") from None
    raise QbenchError(f"{source.path}: {source.name}: the GPU refuses a row that the CPU encodes. Use --device cpu.")
