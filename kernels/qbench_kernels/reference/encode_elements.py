"""From scaled values to codes, and from codes to bytes, in plain torch."""

from collections.abc import Callable

import torch
from torch import Tensor

from qbench_kernels.elements import Element

# The planes, and whether every number that they stand for is finite.
Encoded = tuple[dict[str, Tensor], bool]


def in_units(x: Tensor, scale: Tensor) -> Tensor:
    return torch.where(scale > 0, x / scale, 0.0)


def power_of_two(exponents: Tensor) -> Tensor:
    """2^exponents, for int32 exponents from -126 to 127."""
    return ((exponents + 127) << 23).view(torch.float32)


def element_codes(element: Element, values: Tensor, to_whole: Callable[[Tensor], Tensor] = torch.round) -> Tensor:
    """Saturating uint8 codes. `to_whole` rounds a magnitude that is counted in the steps between its neighbours."""
    sizes = values.abs().clamp(max=element.largest)
    least = 1 - element.bias
    powers = ((sizes.view(torch.int32) >> 23) - 127).clamp(min=least)
    steps = to_whole(sizes * power_of_two(element.mantissa_bits - powers))
    codes = ((powers - least) << element.mantissa_bits) + steps.int()
    return codes.byte() | values.signbit().byte() << (element.bits - 1)


def pack_fields(codes: Tensor, bits: int) -> Tensor:
    """Bytes that hold the codes along the last axis, the first in the lowest bits."""
    count = 8 // bits
    codes = torch.nn.functional.pad(codes.byte(), (0, -codes.shape[-1] % count))
    packed = codes[..., 0::count].contiguous()
    for place in range(1, count):
        packed |= codes[..., place::count] << (bits * place)
    return packed
