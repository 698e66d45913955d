"""GPTQ (Frantar et al., 2022): columns are rounded one by one, and each makes up for the errors of those before it."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qbench_kernels.ggml.blocks import BlockType
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import Format
from qbench_quantizers.formats.ggml import block_type_of, codebook_type_of
from qbench_quantizers.grids import grid_of
from qbench_quantizers.methods.codebooks import round_to_codebook, sub_block_order
from qbench_quantizers.packed import PackedTensor, encode

_BLOCK = 128
# A pivot below this share of its diagonal entry is mostly float32's rounding error.
_LEAST_PIVOT = 1e-5
_RESCUES = (0.01, 0.1, 1.0)


class _Rounding(NamedTuple):
    round: Callable[[int, Tensor], tuple[Tensor, Tensor]]  # a column's index and targets [out] -> its codes and values
    pack: Callable[[Tensor], PackedTensor]  # from all codes [out, in]


def encode_gptq(weight: Tensor, format: Format, hessian: Tensor, damp: float, actorder: bool) -> PackedTensor:
    """Packs a weight by GPTQ. Its scales are fitted once, beforehand, so the order of columns need not be stored."""
    if codebook_type_of(format) is not None:
        order = sub_block_order(format, hessian, actorder).to(weight.device)
        return round_to_codebook(weight, format, order, *factorize(hessian, order, damp))
    width = weight.shape[1]
    order = hessian.diagonal().argsort(descending=True, stable=True) if actorder else torch.arange(width)
    order = order.to(weight.device)
    feedback, columns = factorize(hessian, order, damp)[0], order.tolist()
    blocks = block_type_of(format)
    rounding = (
        _on_grid(weight, format, hessian, damp) if blocks is None else _in_blocks(weight, format, blocks, hessian, damp)
    )

    # Both are [in, out], so that a column is contiguous. A row of `errors` is a weight until it has been rounded.
    errors = weight.T[order].float().contiguous()
    codes = torch.empty_like(errors)
    for start in range(0, width, _BLOCK):
        stop = min(start + _BLOCK, width)
        targets = torch.addmm(errors[start:stop], feedback[start:stop, :start], errors[:start])
        for step in range(start, stop):
            target = torch.addmv(targets[step - start], errors[start:step].T, feedback[step, start:step])
            codes[columns[step]], values = rounding.round(columns[step], target)
            errors[step] -= values
    return rounding.pack(codes.T.contiguous())


def _on_grid(weight: Tensor, format: Format, hessian: Tensor, damp: float) -> _Rounding:
    grid = grid_of(format)
    assert grid is not None
    importance = hessian.diagonal() / hessian.diagonal().mean() + max(damp, _RESCUES[0])
    scales, width = grid.fit(weight, importance), weight.shape[1]
    group = grid.tile.cols or width
    by_group = [grid.at(scales, first).map(Tensor.contiguous) for first in range(0, width, group)]

    def round(column: int, target: Tensor) -> tuple[Tensor, Tensor]:
        own = by_group[column // group]
        codes = grid.round(target[:, None], own, first_column=column)
        return codes[:, 0], grid.values(codes, own)[:, 0]

    return _Rounding(round, lambda codes: grid.pack(codes, scales))


def _in_blocks(weight: Tensor, format: Format, type: BlockType, hessian: Tensor, damp: float) -> _Rounding:
    """Rounding for a GGML type. Its own search finds the scales, with each column's mean square as importance."""
    rows, squares = len(weight), hessian.diagonal() / hessian.diagonal().mean()
    plain = encode(weight, format, squares + max(damp, _RESCUES[0]))
    fields = type.read_scales(plain.planes["data"].cpu().numpy())
    units, parts = torch.from_numpy(fields).to(weight.device).split([2, 2 * type.count], 1)
    # Each is [sub-blocks, out].
    steps, drops = (units[..., None] * parts.view(-1, 2, type.count)).permute(1, 0, 2).reshape(2, rows, -1).mT
    steps, drops = steps.contiguous(), drops.contiguous()
    gains = torch.where(steps != 0, steps.reciprocal(), 0)
    evenly = torch.arange(type.levels[0], type.levels[1] + 1)
    levels = (evenly if type.table is None else torch.tensor(type.table)).to(weight.device, torch.float32)
    midpoints = (levels[1:] + levels[:-1]) / 2

    def round(column: int, target: Tensor) -> tuple[Tensor, Tensor]:
        sub = column // type.size
        codes = torch.bucketize((target + drops[sub]) * gains[sub], midpoints)
        return codes, levels[codes] * steps[sub] - drops[sub]

    def pack(codes: Tensor) -> PackedTensor:
        data = torch.from_numpy(type.write(fields, codes.byte().cpu().numpy()))
        return PackedTensor(format, weight.shape, {"data": data.view(rows, -1).to(weight.device)})

    return _Rounding(round, pack)


def median_diagonal(matrix: Tensor) -> Tensor:
    """The median of the diagonal's entries that are not 0, or 1 if all are."""
    return torch.where(matrix.diagonal() > 0, matrix.diagonal(), torch.nan).nanmedian().nan_to_num(1.0)


def factorize(hessian: Tensor, order: Tensor, damp: float, *, by_median: bool = False) -> tuple[Tensor, Tensor]:
    """How much of each earlier column's error (weight - value) is added to a column before it is rounded.

    With H = V Vᵀ and V upper triangular, that is V[earlier, column] / V[column, column]. It gives the same codes as
    the paper's updates by the Cholesky factor of H's inverse, and needs one factorization and no inverse.
    Beside it comes V[column, column]², which is what a column's squared error then costs. `damp` and those costs
    are in units of the diagonal's mean, or with `by_median` of its median, which a few huge inputs do not move.
    """
    backwards = order.flip(0)
    matrix = hessian[backwards[:, None], backwards]
    matrix /= median_diagonal(hessian) if by_median else matrix.diagonal().mean()
    diagonal = matrix.diagonal() * (1 + 10 * _LEAST_PIVOT * by_median)  # or those inputs' pivots could vanish
    for added in (damp, *(more for more in _RESCUES if more > damp)):
        # A column that was always zero has no tie to any other, and so is rounded to nearest.
        matrix.diagonal().copy_(torch.where(diagonal > 0, diagonal + added, 1.0))
        lower, failed = torch.linalg.cholesky_ex(matrix)
        pivots = lower.diagonal().clone()
        if not failed and (pivots.square() > _LEAST_PIVOT * matrix.diagonal()).all():
            feedback: Tensor = lower.div_(pivots).flip(0, 1).T
            return feedback.contiguous(), pivots.flip(0).square()
    raise QbenchError("its inputs overflow float32 when they are squared. Check the calibration inputs.")
