"""GGML's block types in plain torch. Each decoder takes uint8 [blocks, bytes] and returns float32 weights."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from qbench_kernels.ggml import codebooks

# Twice the E2M1 values, under half the E8M0 scales: so GGML has no -0, and its top scale is a number.
_DOUBLED_E2M1 = [sign * value for sign in (1, -1) for value in (0, 1, 2, 3, 4, 6, 8, 12)]
_HALVED_E8M0 = [2.0 ** (byte - 128) for byte in range(256)]
# NVFP4's scales. GGML ignores their sign bit, and reads E4M3's first NaN as 0.
_HALVED_E4M3 = [
    (byte != 127) * (byte % 8 + 8 * (byte % 128 > 7)) * 2.0 ** (max(byte % 128 >> 3, 1) - 11) for byte in range(256)
]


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


def look_up(table: Sequence[float] | NDArray[Any], codes: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return torch.tensor(table, dtype=dtype, device=codes.device)[codes.int()]


def _on_grid(kind: str, blocks: Tensor, points: Tensor, signs: Tensor, scales: Tensor, unit: float) -> Tensor:
    """`signs` has a bit for each weight, and a sub-block's four-bit scale s stands for (2s + 1) * unit."""
    sizes = look_up(codebooks.grid(kind), points).flatten(1)
    return scaled(torch.where(fields(signs, 1, 1) == 1, -sizes, sizes), half_at(blocks, 0) * (2 * scales + 1) * unit)


def _all_signs(stored: Tensor) -> Tensor:
    return look_up(codebooks.signs(), stored & 127, torch.uint8)


def _signs_and_scales(words: Tensor) -> tuple[Tensor, Tensor]:
    """From bytes [blocks, 8, 4] that hold four fields of seven sign bits and then a scale."""
    a, b, c, d = words.unbind(2)
    stored = torch.stack([a, a >> 7 | b << 1, b >> 6 | c << 2, c >> 5 | d << 3], dim=2)
    return _all_signs(stored.flatten(1)), d >> 4


def _iq2_xxs(blocks: Tensor) -> Tensor:
    subs = blocks[:, 2:].reshape(-1, 8, 8)
    return _on_grid("iq2_xxs", blocks, subs[..., :4], *_signs_and_scales(subs[..., 4:]), 1 / 8)


def _iq2_xs(blocks: Tensor) -> Tensor:
    low, high = blocks[:, 2:66:2], blocks[:, 3:66:2]
    points = low | (high & 1).int() << 8
    return _on_grid("iq2_xs", blocks, points, _all_signs(high >> 1), fields(blocks[:, 66:], 4, 1), 1 / 8)


def _iq2_s(blocks: Tensor) -> Tensor:
    points = blocks[:, 2:34] | fields(blocks[:, 66:74], 2, 1).int() << 8
    return _on_grid("iq2_s", blocks, points, blocks[:, 34:66], fields(blocks[:, 74:], 4, 1), 1 / 8)


def _iq3_xxs(blocks: Tensor) -> Tensor:
    return _on_grid("iq3_xxs", blocks, blocks[:, 2:66], *_signs_and_scales(blocks[:, 66:].reshape(-1, 8, 4)), 1 / 4)


def _iq3_s(blocks: Tensor) -> Tensor:
    points = blocks[:, 2:66] | fields(blocks[:, 66:74], 1, 1).int() << 8
    return _on_grid("iq3_s", blocks, points, blocks[:, 74:106], fields(blocks[:, 106:], 4, 1), 1)


def _words(raw: Tensor) -> Tensor:
    return raw[:, 0::2].int() | raw[:, 1::2].int() << 8


def _threes(words: Tensor) -> Tensor:
    """The four lowest fields of three bits in each word."""
    return (words[..., None] >> torch.arange(0, 12, 3, device=words.device) & 7).flatten(1)


def _shifted(kind: str, points: Tensor, minus: Tensor, scales: Tensor) -> Tensor:
    """Each point of an IQ1 type, with its shift."""
    shifts = torch.where(minus != 0, -codebooks.IQ1_SHIFT, codebooks.IQ1_SHIFT)
    return scaled(look_up(codebooks.grid(kind), points) + shifts[..., None], scales)


def _iq1_s(blocks: Tensor) -> Tensor:
    words = _words(blocks[:, 34:])
    points, minus = blocks[:, 2:34] | _threes(words) << 8, (words >> 15).repeat_interleave(4, 1)
    return _shifted("iq1_s", points, minus, half_at(blocks, 0) * (2 * (words >> 12 & 7) + 1))


def _iq1_m(blocks: Tensor) -> Tensor:
    tops, nibbles = fields(blocks[:, 32:48], 4, 1).int(), blocks[:, 49::2] >> 4
    unit = half_at(nibbles[:, 0::2] | nibbles[:, 1::2] << 4, 0)
    points, scales = blocks[:, :32] | (tops & 7) << 8, _threes(_words(blocks[:, 48:]))
    return _shifted("iq1_m", points, tops >> 3, unit * (2 * scales + 1))


def _iq4_levels(nibbles: Tensor) -> Tensor:
    return look_up(codebooks.iq4_values(), fields(nibbles, 4, 16))


def _iq4_xs(blocks: Tensor) -> Tensor:
    scales = fields(blocks[:, 4:8], 4, 1) | fields(blocks[:, 2:4], 2, 1) << 4
    return scaled(_iq4_levels(blocks[:, 8:]), half_at(blocks, 0) * (scales.float() - 32))


def _tq1_0(blocks: Tensor) -> Tensor:
    # A byte is a base-3 fraction in 256ths. Times a power of 3, it loses the digits before the one wanted.
    runs = [(blocks[:, :32], 5), (blocks[:, 32:48], 5), (blocks[:, 48:52], 4)]
    rests = torch.cat([run.int() * 3**digit & 255 for run, digits in runs for digit in range(digits)], dim=1)
    return ((3 * rests >> 8) - 1) * half_at(blocks, 52)


def _mxfp4(blocks: Tensor) -> Tensor:
    return look_up(_DOUBLED_E2M1, fields(blocks[:, 1:], 4, 16)) * look_up(_HALVED_E8M0, blocks[:, :1])


def _nvfp4(blocks: Tensor) -> Tensor:
    return scaled(look_up(_DOUBLED_E2M1, fields(blocks[:, 4:], 4, 8)), look_up(_HALVED_E4M3, blocks[:, :4]))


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
    "iq2_xxs": _iq2_xxs,
    "iq2_xs": _iq2_xs,
    "iq2_s": _iq2_s,
    "iq3_xxs": _iq3_xxs,
    "iq3_s": _iq3_s,
    "iq4_xs": _iq4_xs,
    "iq4_nl": lambda blocks: _iq4_levels(blocks[:, 2:]) * half_at(blocks, 0),
    "tq1_0": _tq1_0,
    "tq2_0": lambda blocks: (fields(blocks[:, :64], 2, 32).float() - 1) * half_at(blocks, 64),
    "ggml_mxfp4": _mxfp4,
    "ggml_nvfp4": _nvfp4,
    "iq1_s": _iq1_s,
    "iq1_m": _iq1_m,
    "q1_0": lambda blocks: (2 * fields(blocks[:, 2:], 1, 1).float() - 1) * half_at(blocks, 0),
    "q2_0": lambda blocks: (fields(blocks[:, 2:], 2, 1).float() - 1) * half_at(blocks, 0),
    "f8_e4m3": lambda blocks: blocks.view(torch.float8_e4m3fn).float(),
}
