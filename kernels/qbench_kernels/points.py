"""Rounds columns of weights to a codebook's points with error feedback, in the compiled core or else in torch."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from qbench_kernels import core
from qbench_kernels.ggml import codebooks
from qbench_kernels.ggml.blocks import Floats
from qbench_kernels.ggml.codebook_types import CodebookType
from qbench_kernels.reference import points as reference


class Rounded(NamedTuple):
    """Each has the matrix's rows on its last axis."""

    errors: Tensor  # [columns, rows]: weight - value
    scales: Tensor  # [sub-blocks, rows]
    points: Tensor  # [columns / width, rows]
    signs: Tensor  # likewise: a bit for each weight of the point, or one for IQ1's shift


def round_to_points(
    type: CodebookType, weights: Tensor, targets: Tensor, feedback: Tensor, pivots: Tensor, units: Tensor
) -> Rounded:
    """Rounds up to 256 columns, which are whole sub-blocks, in their order. Each sub-block tries every scale.

    `weights` and `targets` are [columns, rows], and a target is a weight plus the feedback of columns before these.
    The loss is the sum over columns j of pivots[j] * (targets[j] + feedback[j, :j] @ errors[:j] - value)². `units` is
    [sub-blocks, rows]. The core works on the CPU, and the results are on the weights' device.
    """
    if (module := core.compiled()) is None:
        return Rounded(*reference.round_to_points(type, weights, targets, feedback, pivots, units))
    (columns, rows), (digits, levels) = weights.shape, codebooks.digits(type.kind)
    errors, scales = _array(weights).copy(), np.empty(units.shape, np.int32)
    codes = np.empty((columns // type.width, rows), np.int32)
    arguments = (int(type.signs), type.size, type.top_scale), digits, levels * np.float32(type.gain)
    module.round_to_points(*arguments, *map(_array, (targets, feedback, pivots, units)), errors, scales, codes)
    found = errors, scales, codes & 0xFFFF, codes >> 16
    return Rounded(*(torch.from_numpy(array).to(weights.device) for array in found))


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().to("cpu", torch.float32).contiguous().numpy()
