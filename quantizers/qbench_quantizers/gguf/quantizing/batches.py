"""Packs chunks into batches that each fill one buffer, so that many small tensors cost a device one round trip.

What goes up to the device lies at the buffer's front, and what comes down at its back, so each way is a single copy.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from qbench_quantizers.gguf.container.tensors import FLOAT_TYPES
from qbench_quantizers.gguf.quantizing.file_plan import Step
from qbench_quantizers.gguf.quantizing.streaming import Chunk, Destination, bytes_of, chunks
from qbench_quantizers.planning.mixes import F32

BUFFERS = 4  # one each to read into, to encode and to write from, and one to spare
_LARGEST_BUFFER = 64 << 20  # about 25M weights, which give every thread of a large GPU a few blocks
_PIECES = 8  # a large tensor fills a buffer in this many, so that as many threads can read it
_MOST_CHUNKS = 64  # those that stay on the host take no room, and would never end a batch
_ALIGNMENT = 256
_FAULT_BYTES = 8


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
    """All buffers together take up to half of `memory`, or more if one row of these steps needs it.

    It is a power of two, since torch rounds pinned memory up to one.
    """
    share = min(memory // 2 // BUFFERS, _LARGEST_BUFFER)
    row = max(_room(step, 1, step.source.cols if step.importance else 256) for step in steps)
    return 1 << max(share.bit_length() - 1, (row - 1).bit_length())


def batches(
    steps: Sequence[Step],
    destinations: Sequence[Destination],
    on_device: Callable[[Step], bool],
    size: int,
    host_chunk_weights: int,
) -> Iterator[Batch]:
    batch = Batch(0, size)
    for step, destination in zip(steps, destinations, strict=True):
        served = on_device(step)
        limit = host_chunk_weights
        if served:
            weight, _, data, _ = _sizes(step, 1, 256)
            limit = size // _PIECES * 256 // (weight + data)
        for chunk in chunks(step, destination, limit):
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
