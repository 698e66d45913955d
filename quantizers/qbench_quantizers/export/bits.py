"""Codes as the bit patterns that other libraries store."""

import torch
from torch import Tensor


def pack_bits(codes: Tensor, bits: int, multiple: int = 1) -> Tensor:
    """Pack each row of uint8 `codes` into a stream of bits, the lowest first, padded to a `multiple` of bytes."""
    rows, cols = codes.shape
    eights = torch.nn.functional.pad(codes, (0, -cols % (8 * multiple))).reshape(rows, -1, 8)
    words = torch.zeros(eights.shape[:2], dtype=torch.int64)
    for place in range(8):
        words |= eights[..., place].long() << bits * place
    stream = words[..., None].view(torch.uint8)[..., :bits].reshape(rows, -1)
    return stream[:, : -(-cols * bits // (8 * multiple)) * multiple].contiguous()


def exponent_bytes(scales: Tensor) -> Tensor:
    """Encode float32 powers of two as E8M0, which is float32's own exponent field, down to the subnormal 2^-127."""
    return (scales.contiguous().view(torch.int32) >> 23).to(torch.uint8)


def narrowest(values: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """Cast to the first of `dtypes` that changes no value, if there is one."""
    for dtype in dtypes:
        if dtype == values.dtype or torch.equal(values.to(dtype).to(values.dtype), values):
            return values.to(dtype)
    return values
