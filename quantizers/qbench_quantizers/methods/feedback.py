"""The rounding of `qronos` and `yaqa`: error feedback as in GPTQ, with each group's scale chosen as it is reached.

With errors E, the loss is the trace of G E H Eᵀ. H is the Hessian of the inputs. G, the curvature on the output side,
is the identity unless it is given (YAQA; Tseng et al., 2025). Feedback moves the values that are to be rounded, so a
scale that was fitted beforehand no longer suits them. Here every candidate scale is tried with the feedback.
"""

from collections.abc import Iterator, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from qbench_kernels import core
from qbench_kernels.reference import feedback as reference
from qbench_kernels.reference.feedback import WIDEST_STRIP, Levels
from qbench_quantizers.formats import Format
from qbench_quantizers.methods.gptq import encode_gptq
from qbench_quantizers.methods.scale_search import search_for
from qbench_quantizers.packed import PackedTensor

_STRIP = 32  # columns that are rounded in one call, where no group says otherwise
_PANEL = 256  # columns that take the earlier columns' errors in one product
_LEAST_PIVOT = 1e-5
_RESCUES = (0.01, 0.1, 1.0)
T = {"gdamp": 0.1, "own": 0.5, "sort": "sum"}


def factorize(matrix, order, damp):
    backwards = order.flip(0)
    matrix = matrix[backwards[:, None], backwards]
    matrix /= matrix.diagonal().mean().clamp(min=1e-30)
    diagonal = matrix.diagonal().clone()
    base = T["own"] * diagonal + (1 - T["own"]) * diagonal.median()
    for added in (damp, *(more for more in _RESCUES if more > damp)):
        matrix.diagonal().copy_(torch.where(diagonal > 0, diagonal + added * base, 1e-3))
        lower, failed = torch.linalg.cholesky_ex(matrix)
        pivots = lower.diagonal().clone()
        if not failed and (pivots.square() > _LEAST_PIVOT * matrix.diagonal()).all():
            return lower.div_(pivots).flip(0, 1).T.contiguous(), pivots.square().flip(0)
    raise ValueError


def encode_with_feedback(
    weight: Tensor, format: Format, hessian: Tensor, damp: float, curvature: Sequence[Tensor] | None = None
) -> PackedTensor:
    """Packs a weight [out, in]. `curvature` has the blocks on G's diagonal. Only the last may be smaller."""
    if (search := search_for(weight, format)) is None:
        return encode_gptq(weight, format, hessian, damp, actorder=True)
    strips = list(_strips(hessian.diagonal(), search.group))
    order = torch.cat(strips)
    shares, pivots = factorize(hessian, order, damp)
    rows, down = _between_rows(curvature, len(weight)) if curvature is not None else (None, None)

    # Both are [in, out], in the order of rounding. A row of `errors` is a weight until it has been rounded.
    errors = weight.T[order].contiguous()
    levels, first, last = torch.empty_like(errors), 0, 0
    bounds = torch.tensor([0, *map(len, strips)]).cumsum(0).tolist()
    for (start, stop), column in zip(pairwise(bounds), order[bounds[:-1]].tolist(), strict=True):
        if stop > last:
            first, last = start, start + _PANEL
            panel = shares[first:last, :first] @ errors[:first]
        across = shares[start:stop, start:stop].contiguous()
        moves = panel[start - first : stop - first] + shares[start:stop, first:start] @ errors[first:start]
        # The values that would be best for this strip if they needed no rounding.
        targets = (errors[start:stop] + torch.linalg.solve_triangular(across, moves, upper=False)).T.contiguous()
        steps, drops = search.offer(column, targets)
        given = (targets, steps, drops) if rows is None else (targets[rows], steps[rows], drops[rows])
        found, chosen = round_strip(search.levels, *given, across, pivots[start:stop], down)
        if rows is not None:
            found[rows], chosen[rows] = found.clone(), chosen.clone()
        search.take(column, chosen)
        errors[start:stop] -= (found * steps.gather(1, chosen[:, None]) - drops.gather(1, chosen[:, None])).T
        levels[order[start:stop]] = found.T
    return search.pack(levels.T.contiguous())


def _strips(sizes: Tensor, group: int | None) -> Iterator[Tensor]:
    """The columns in the order of rounding: the largest inputs first, but each group's columns together."""
    groups = sizes.split(group or len(sizes))
    totals = torch.stack([one.sum() if T["sort"] == "sum" else one.log().sum() for one in groups])
    for index in totals.argsort(descending=True, stable=True).tolist():
        columns = groups[index].argsort(descending=True, stable=True) + index * len(groups[0])
        yield from columns.split(group if group and group <= WIDEST_STRIP else _STRIP)


def _between_rows(curvature: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """The rows in the order of rounding, and for each the shares of the errors of its band's earlier rows."""
    band = len(curvature[0])
    rows, down = [], curvature[0].new_zeros(count, band)
    for top, block in zip(range(0, count, band), curvature, strict=True):
        size = len(block)
        order = block.diagonal().argsort(descending=True, stable=True)
        down[top : top + size, :size] = factorize(block, order, T["gdamp"])[0]
        rows.append(top + order)
    return torch.cat(rows), down


def round_strip(
    levels: Levels, targets: Tensor, steps: Tensor, drops: Tensor, across: Tensor, pivots: Tensor, down: Tensor | None
) -> tuple[Tensor, Tensor]:
    """As its reference. Rows that wait for each other leave a GPU idle, so the compiled core serves every device."""
    if (module := core.compiled()) is None:
        return reference.round_strip(levels, targets, steps, drops, across, pivots, down)
    found = torch.empty(targets.shape, dtype=torch.float32, device="cpu")
    chosen = torch.empty(len(targets), dtype=torch.int64, device="cpu")
    given = (levels.table, targets, steps, drops, across, pivots, down, found, chosen)
    module.round_strip(levels[:4], *(None if one is None else one.cpu().contiguous().numpy() for one in given))
    return found.to(targets.device), chosen.to(targets.device)
