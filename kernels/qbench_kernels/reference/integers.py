"""The arithmetic and the bytes of the integer layouts, in plain torch. Codes and zero points are whole floats."""

from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn.functional import pad

from qbench_kernels.integers import Integers
from qbench_kernels.reference.decode_ggml import reinterpret
from qbench_kernels.reference.encode_elements import Encoded, in_units
from qbench_kernels.reference.encode_search import divide
from qbench_kernels.reference.tiles import spread, tile_ranges


def fit(spec: Integers, low: Tensor, high: Tensor) -> tuple[Tensor, Tensor | None]:
    """The scales, as they are stored, and the zero points, for ranges that hold 0."""
    reach = torch.maximum(-low, high) if spec.symmetric else high - low
    scales = divide(reach, spec.steps).abs()  # abs: a tile of -0 has the scale +0
    if spec.grouped:
        scales = scales.half().float()
    return scales, None if spec.symmetric else in_units(-low, scales).round().clamp(0, spec.highest).abs()


def nearest_codes(spec: Integers, weight: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
    """Ties go to the even number of steps. Adding 0 leaves no -0, which no stored code stands for."""
    return (in_units(weight, scales).round() + (0 if zeros is None else zeros)).clamp(spec.lowest, spec.highest)


def encode(spec: Integers, weight: Tensor, extremes: tuple[float, float] | None = None) -> Encoded:
    """For some rows of a matrix that has one scale, `extremes` are the whole matrix's least and largest value."""
    tile = spec.rows, spec.cols
    spanned = weight.new_tensor([extremes]) if extremes is not None and spec.rows is None else weight
    scales, zeros = fit(spec, *tile_ranges(spanned, tile))
    wide_zeros = None if zeros is None else spread(zeros, tile, *weight.shape)
    codes = nearest_codes(spec, weight, spread(scales, tile, *weight.shape), wide_zeros)
    planes = pack(spec, codes, scales, zeros)
    if spec.rows != 1:
        planes["scales"] = planes["scales"][None]
    return planes, bool((scales * max(spec.highest, -spec.lowest)).isfinite().all())


def pack(spec: Integers, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> dict[str, Tensor]:
    """The planes of codes [rows, cols] under scales [n, groups], with a row of scales for each of the n."""
    if spec.kind == "int8":
        planes = {"data": codes.to(torch.int8).contiguous().view(torch.uint8)}
    else:
        planes = {"data": to_stream(codes + _offset(spec), spec.bits)}
    if spec.grouped:
        planes["scales"] = as_bytes(scales.half())
        return planes if zeros is None else planes | {"zeros": to_stream(zeros, spec.bits)}
    return planes | {"scales": as_bytes(scales if zeros is None else torch.stack([scales, zeros], -1).flatten(1))}


def unpack(spec: Integers, planes: Mapping[str, Tensor], cols: int) -> tuple[Tensor, Tensor, Tensor | None]:
    """What `pack` took, from planes that are not empty."""
    if spec.kind == "int8":
        codes = planes["data"].view(torch.int8).float()
    else:
        codes = from_stream(planes["data"], spec.bits, cols).float() - _offset(spec)
    scales = reinterpret(planes["scales"], torch.float16 if spec.grouped else torch.float32)
    if spec.symmetric:
        return codes, scales, None
    if spec.grouped:
        return codes, scales, from_stream(planes["zeros"], spec.bits, scales.shape[1]).float()
    return codes, scales[:, 0::2], scales[:, 1::2]


def decode(spec: Integers, planes: Mapping[str, Tensor], cols: int) -> Tensor:
    """Each row has its own row of scales."""
    codes, scales, zeros = unpack(spec, planes, cols)
    tile = 1, spec.cols
    centred = codes if zeros is None else codes - spread(zeros, tile, *codes.shape)
    return centred * spread(scales, tile, *codes.shape)


def as_bytes(numbers: Tensor) -> Tensor:
    """The bytes [n, k * itemsize] of numbers [n, k]."""
    flat = numbers.flatten().clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).view(len(numbers), numbers.shape[1] * numbers.element_size())


def to_stream(codes: Tensor, bits: int) -> Tensor:
    """Each row of unsigned codes as a stream of bits. Eight codes fill `bits` bytes."""
    count = codes.shape[1]
    eights = pad(codes.byte(), (0, -count % 8)).view(len(codes), -(-count // 8), 8)
    stream = eights.new_zeros(*eights.shape[:2], bits)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        stream[..., byte] |= eights[..., place] << shift
        if shift + bits > 8:
            stream[..., byte + 1] |= eights[..., place] >> 8 - shift
    return stream.flatten(1)[:, : -(-count * bits // 8)].contiguous()


def from_stream(stream: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` codes of each row, as uint8."""
    runs = -(-count // 8)
    stream = pad(stream, (0, runs * bits - stream.shape[1])).reshape(len(stream), runs, bits)
    eights = stream.new_empty(len(stream), runs, 8)
    for place in range(8):
        byte, shift = divmod(place * bits, 8)
        eights[..., place] = stream[..., byte] >> shift
        if shift + bits > 8:
            eights[..., place] |= stream[..., byte + 1] << 8 - shift
    return eights.flatten(1)[:, :count] & (1 << bits) - 1


def _offset(spec: Integers) -> int:
    return 1 << spec.bits - 1 if spec.symmetric else 0
