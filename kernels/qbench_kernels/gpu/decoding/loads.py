"""Reads a thread's bytes from a row, in the widest loads that their alignment allows.

A `line` is one row of a plane for each thread: (pointers to its first byte, its length in bytes). ALIGN is a power of
two that divides every address read. An ALIGN of 0 promises nothing, not even that the bytes lie inside the row: they
are read one at a time, and as zeros past its end.
"""

import triton
import triton.language as tl

from qbench_kernels.gpu.registers import concatenate, join4, low_half, split4


@triton.jit
def line_of(plane: tl.tensor, row: tl.tensor, length: tl.tensor) -> tl.tuple:
    return plane + row.to(tl.int64) * length, length


@triton.jit
def load_scalar(line: tl.tuple, at: tl.tensor, BYTES: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    """An unsigned number of 1, 2 or 4 bytes, as uint32."""
    start, length = line
    if ALIGN == 0 and BYTES == 1:
        value = tl.load(start + at, at < length, 0).to(tl.uint32)
    elif ALIGN < BYTES:
        HALF: tl.constexpr = BYTES // 2
        value = load_scalar(line, at, HALF, ALIGN) | load_scalar(line, at + HALF, HALF, ALIGN) << 8 * HALF
    else:
        TYPE: tl.constexpr = tl.uint8 if BYTES == 1 else tl.uint16 if BYTES == 2 else tl.uint32
        value = tl.load((start + at).to(tl.pointer_type(TYPE))).to(tl.uint32)
    return value


@triton.jit
def load_half(line: tl.tuple, at: tl.tensor, ALIGN: tl.constexpr) -> tl.tensor:
    return low_half(load_scalar(line, at, 2, ALIGN))


@triton.jit
def _vector(address: tl.tensor, WORDS: tl.constexpr, mask: tl.tensor) -> tl.tensor:
    """[n, WORDS] in one instruction, from int64 addresses that are aligned to its size."""
    pointers = tl.multiple_of(address.to(tl.pointer_type(tl.uint32)), 4 * WORDS)
    if mask is None:
        words = tl.load(pointers[:, None] + tl.arange(0, WORDS)[None, :])
    else:
        words = tl.load(pointers[:, None] + tl.arange(0, WORDS)[None, :], mask[:, None])
    return words


@triton.jit
def _aligned_words(address: tl.tensor, WORDS: tl.constexpr, mask: tl.tensor) -> tl.tuple:
    if WORDS == 1:
        words = (tl.load(address.to(tl.pointer_type(tl.uint32)), mask),)
    elif WORDS == 2:
        first, second = _vector(address, 2, mask).split()
        words = first, second  # type: ignore[assignment]
    else:
        words = split4(_vector(address, 4, mask))
    return words


@triton.jit
def _realigned(address: tl.tensor, COUNT: tl.constexpr, WIDTH: tl.constexpr) -> tl.tuple:
    """COUNT words from any address: loads the aligned vectors of WIDTH words that hold them, and slides those down.

    No vector is read unless it holds a wanted byte, so none can fall outside the allocation.
    """
    skipped = address.to(tl.uint32) & 4 * WIDTH - 1
    first = address & -4 * WIDTH
    words = _aligned_words(first, WIDTH, None)
    for i in tl.static_range(WIDTH, COUNT, WIDTH):
        words = words + _aligned_words(first + 4 * i, WIDTH, None)
    words = words + _aligned_words(first + 4 * COUNT, WIDTH, skipped != 0)
    for step in tl.static_range(1, WIDTH // 2 + 1):
        slid = ()
        for i in tl.static_range(len(words) - step):
            slid = slid + (tl.where(skipped & 4 * step != 0, words[i + step], words[i]),)  # type: ignore[assignment]
        words = slid
    bits = ((skipped & 3) * 8).to(tl.uint64)
    result = ()
    for i in tl.static_range(COUNT):
        result = result + (((words[i + 1].to(tl.uint64) << 32 | words[i].to(tl.uint64)) >> bits).to(tl.uint32),)  # type: ignore[assignment]
    return result


@triton.jit
def load_words(line: tl.tuple, at: tl.tensor, COUNT: tl.constexpr, ALIGN: tl.constexpr) -> tl.tensor:
    """uint32 [n, COUNT], for a COUNT of 4, 8, 16 or 32."""
    address = (line[0] + at).to(tl.int64)
    if ALIGN == 0:
        places = at[:, None] + 4 * tl.arange(0, COUNT)[None, :]
        words = load_scalar((line[0][:, None], line[1]), places, 4, 0)
    elif ALIGN < 4 and COUNT == 8:
        w = _realigned(address, 8, 2)
        words = concatenate(join4(w[0], w[1], w[2], w[3]), join4(w[4], w[5], w[6], w[7]))
    elif COUNT > 4:
        words = concatenate(
            load_words(line, at, COUNT // 2, ALIGN), load_words(line, at + 2 * COUNT, COUNT // 2, ALIGN)
        )
    elif ALIGN == 16:
        words = _vector(address, 4, None)
    elif ALIGN == 8:
        words = concatenate(_vector(address, 2, None), _vector(address + 8, 2, None))
    elif ALIGN == 4:
        pointer = address.to(tl.pointer_type(tl.uint32))
        words = join4(tl.load(pointer), tl.load(pointer + 1), tl.load(pointer + 2), tl.load(pointer + 3))
    else:
        w = _realigned(address, 4, 1)
        words = join4(w[0], w[1], w[2], w[3])
    return words
