"""Floats in the fewest bits that hold them."""

import torch
from torch import Tensor


def narrowest(values: Tensor, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    """Cast to the first of `dtypes` that changes no value, if there is one."""
    for dtype in dtypes:
        if dtype == values.dtype or torch.equal(values.to(dtype).to(values.dtype), values):
            return values.to(dtype)
    return values
