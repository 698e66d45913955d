"""GGML's block types in plain torch. Each decoder takes uint8 [blocks, bytes] and returns float32 weights."""

from collections.abc import Callable

import torch
from torch import Tensor


def reinterpret(raw: Tensor, dtype: torch.dtype) -> Tensor:
    """The bytes [n, k * itemsize] as float32 [n, k]. They are copied first, as a slice may be misaligned."""
    aligned = raw.flatten().clone(memory_format=torch.contiguous_format)
    return aligned.view(dtype).view(len(raw), -1).float()


def half_at(blocks: Tensor, at: int) -> Tensor:
    return reinterpret(blocks[:, at : at + 2], torch.float16)


def fields(raw: Tensor, bits: int, run: int) -> Tensor:
    """Split bytes [n, k] into fields: for each `run` bytes, all their lowest fields, then the next, and so on."""
    shifts = torch.arange(0, 8, bits, dtype=torch.uint8, device=raw.device)
    runs = raw.reshape(len(raw), -1, 1, run)
    return ((runs >> shifts[:, None]) & ((1 << bits) - 1)).flatten(1)


def scaled(codes: Tensor, scales: Tensor, mins: Tensor | None = None) -> Tensor:
    """Codes [n, weights] under one scale, and one subtracted minimum, for each of [n, sub-blocks]."""
    values = codes.reshape(*scales.shape, -1) * scales[..., None]
    return values if mins is None else values - mins[..., None]


def _five_bit_codes(raw: Tensor) -> Tensor:
    return fields(raw[:, 4:], 4, 16) | fields(raw[:, :4], 1, 1) << 4


def _six_bit_scales(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """The eight scales and eight minimums of q4_k and q5_k."""
    scales, mins, shared = blocks[:, 4:8], blocks[:, 8:12], blocks[:, 12:16]
    scales = torch.cat([scales & 63, shared & 15 | scales >> 6 << 4], dim=1)
    mins = torch.cat([mins & 63, shared >> 4 | mins >> 6 << 4], dim=1)
    return half_at(blocks, 0) * scales, half_at(blocks, 2) * mins


def _q2_k(blocks: Tensor) -> Tensor:
    scales, mins = blocks[:, :16] & 15, blocks[:, :16] >> 4
    return scaled(fields(blocks[:, 16:80], 2, 32), half_at(blocks, 80) * scales, half_at(blocks, 82) * mins)


def _q3_k(blocks: Tensor) -> Tensor:
    codes = fields(blocks[:, 32:96], 2, 32) | fields(blocks[:, :32], 1, 32) << 2
    scales = fields(blocks[:, 96:104], 4, 8) | fields(blocks[:, 104:108], 2, 4) << 4
    return scaled(codes.float() - 4, half_at(blocks, 108) * (scales.float() - 32))


def _q4_k(blocks: Tensor) -> Tensor:
    return scaled(fields(blocks[:, 16:], 4, 32), *_six_bit_scales(blocks))


def _q5_k(blocks: Tensor) -> Tensor:
    codes = fields(blocks[:, 48:], 4, 32) | fields(blocks[:, 16:48], 1, 32) << 4
    return scaled(codes, *_six_bit_scales(blocks))


def _q6_k(blocks: Tensor) -> Tensor:
    codes = fields(blocks[:, :128], 4, 64) | fields(blocks[:, 128:192], 2, 32) << 4
    return scaled(codes.float() - 32, half_at(blocks, 208) * blocks[:, 192:208].view(torch.int8))


DECODERS: dict[str, Callable[[Tensor], Tensor]] = {
    "q2_k": _q2_k,
    "q3_k": _q3_k,
    "q4_k": _q4_k,
    "q5_k": _q5_k,
    "q6_k": _q6_k,
    "q4_0": lambda blocks: (fields(blocks[:, 2:], 4, 16).float() - 8) * half_at(blocks, 0),
    "q4_1": lambda blocks: fields(blocks[:, 4:], 4, 16) * half_at(blocks, 0) + half_at(blocks, 2),
    "q5_0": lambda blocks: (_five_bit_codes(blocks[:, 2:]).float() - 16) * half_at(blocks, 0),
    "q5_1": lambda blocks: _five_bit_codes(blocks[:, 4:]) * half_at(blocks, 0) + half_at(blocks, 2),
    "q8_0": lambda blocks: blocks[:, 2:].view(torch.int8) * half_at(blocks, 0),
    "f16": lambda blocks: half_at(blocks, 0),
    "bf16": lambda blocks: reinterpret(blocks, torch.bfloat16),
}
