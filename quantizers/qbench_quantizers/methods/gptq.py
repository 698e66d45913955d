"""GPTQ (Frantar et al., 2022): columns are rounded one by one, and each makes up for the errors of those before it."""

import torch
from torch import Tensor

from qbench_quantizers.errors import QbenchError
from qbench_quantizers.formats import Format
from qbench_quantizers.grids import grid_of
from qbench_quantizers.packed import PackedTensor

_BLOCK = 128
# A pivot below this share of its diagonal entry is mostly float32's rounding error.
_LEAST_PIVOT = 1e-5
_RESCUES = (0.01, 0.1, 1.0)


def encode_gptq(weight: Tensor, format: Format, hessian: Tensor, damp: float, actorder: bool) -> PackedTensor:
    """The scales are fitted once, to the weight as it is given. So the order of columns leaves no trace in storage."""
    grid = grid_of(format)
    assert grid is not None
    scales, width = grid.fit(weight), weight.shape[1]
    order = hessian.diagonal().argsort(descending=True, stable=True) if actorder else torch.arange(width)
    order = order.to(weight.device)
    feedback, columns = _feedback(hessian, order, damp), order.tolist()
    group = grid.tile.cols or width
    by_group = [grid.at(scales, first).map(Tensor.contiguous) for first in range(0, width, group)]

    # Both are [in, out], so that a column is contiguous. A row of `errors` is a weight until it has been rounded.
    errors = weight.T[order].float().contiguous()
    codes = torch.empty_like(errors)
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        targets = torch.addmm(errors[start:stop], feedback[start:stop, :start], errors[:start])
        for step in range(start, stop):
            column = columns[step]
            target = torch.addmv(targets[step - start], errors[start:step].T, feedback[step, start:step])
            own = by_group[column // group]
            rounded = grid.round(target[:, None], own, first_column=column)
            codes[column] = rounded[:, 0]
            errors[step] -= grid.values(rounded, own)[:, 0]
    return grid.pack(codes.T.contiguous(), scales)


def _feedback(hessian: Tensor, order: Tensor, damp: float) -> Tensor:
    """How much of each earlier column's error (weight - value) is added to a column before it is rounded.

    With H = V Vᵀ and V upper triangular, that is V[earlier, column] / V[column, column]. It gives the same codes as
    the paper's updates by the Cholesky factor of H's inverse, and needs one factorization and no inverse.
    """
    backwards = order.flip(0)
    matrix = hessian[backwards[:, None], backwards]
    diagonal = matrix.diagonal() / matrix.diagonal().mean()
    matrix /= matrix.diagonal().mean()
    for added in (damp, *(more for more in _RESCUES if more > damp)):
        # A column that was always zero has no tie to any other, and so is rounded to nearest.
        matrix.diagonal().copy_(torch.where(diagonal > 0, diagonal + added, 1.0))
        lower, failed = torch.linalg.cholesky_ex(matrix)
        pivots = lower.diagonal().clone()
        if not failed and (pivots.square() > _LEAST_PIVOT * matrix.diagonal()).all():
            feedback: Tensor = lower.div_(pivots).flip(0, 1).T
            return feedback.contiguous()
    raise QbenchError("its inputs overflow float32 when they are squared. Check the calibration inputs.")
