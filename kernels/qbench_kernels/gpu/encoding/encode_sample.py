"""The input of the encoders' checks on first use."""

import numpy as np
import torch
from torch import Tensor


def sample(cols: int, dtype: torch.dtype) -> Tensor:
    """Ten rows on the CPU, on which a GPU's arithmetic could go its own way. Every layout can hold them."""
    rng = np.random.default_rng(0)
    values = rng.standard_t(4, (10, cols)).clip(-100, 100)
    values[1] = np.round(4 * values[1]) / 4  # ties
    values[2] = np.round(40 * values[2]).clip(-254, 254) / 2
    values[2, 0] = 127
    values[3] *= 0  # zeros of both signs
    values[4] = np.abs(values[4])
    values[5:9] *= [[1e-5], [1e-20], [1e-37], [1e-40]]  # subnormal scales and values
    return torch.tensor(values, device="cpu").to(dtype)
