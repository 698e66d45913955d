"""The rounding of `qronos` and `yaqa`: error feedback as in GPTQ, with each group's scale chosen as it is reached.

With errors E, the loss is the trace of G E H Eᵀ. H is the Hessian of the inputs. G, the curvature on the output side,
is the identity unless it is given (YAQA; Tseng et al., 2025). Feedback moves the values that are to be rounded, so a
scale that was fitted beforehand no longer suits them. Here every candidate scale is tried with the feedback.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from qbench_kernels import core
from qbench_kernels.reference import feedback as reference
from qbench_kernels.reference.feedback import Levels, picked
from qbench_quantizers.formats import Format
from qbench_quantizers.formats.ggml import codebook_type_of
from qbench_quantizers.methods.codebooks import round_in_waves, round_to_codebook, sub_block_order
from qbench_quantizers.methods.gptq import encode_gptq, factorize
from qbench_quantizers.methods.scale_search import ScaleSearch, search_for
from qbench_quantizers.packed import PackedTensor

_STRIP = 32  # columns that are rounded in one call, where no group says otherwise
_PANEL = 256  # columns that take the earlier columns' errors in one product
_CURVATURE_DAMP = 0.1
_SEARCH_GAIN = 1.2  # about how much larger the loss is under scales that were chosen beforehand


def encode_with_feedback(
    weight: Tensor, format: Format, hessian: Tensor, damp: float, curvature: Sequence[Tensor] | None = None
) -> PackedTensor:
    """Packs a weight [out, in]. `curvature` has the blocks on G's diagonal. Only the last may be smaller."""
    rows, down = _between_rows(curvature, len(weight)) if curvature is not None else (None, None)
    if codebook_type_of(format) is not None:
        order = sub_block_order(format, hessian, actorder=True)
        problem = weight, format, order, *factorize(hessian, order, damp, by_median=True)
        return round_to_codebook(*problem) if rows is None or down is None else round_in_waves(*problem, rows, down)
    if (search := search_for(weight, format)) is None:
        return encode_gptq(weight, format, hessian, damp, actorder=True)
    order = hessian.diagonal().argsort(descending=True, stable=True)
    shares, pivots = factorize(hessian, order, damp, by_median=True)
    # A group's scale can be chosen with the feedback only if its columns go together, which is a worse order.
    if search.is_fine:
        groups = _by_groups(hessian.diagonal(), search.group)
        factors = factorize(hessian, torch.cat(groups), damp, by_median=True)
        if factors[1].sum() < _SEARCH_GAIN * pivots.sum():
            del shares
            return search.pack(_round(weight, search, groups, *factors, rows, down, None))
        del factors
    settled = _settle(weight, search, pivots[order.argsort()])
    return search.pack(_round(weight, search, order.split(_STRIP), shares, pivots, rows, down, settled))


def _round(
    weight: Tensor,
    search: ScaleSearch,
    strips: Sequence[Tensor],
    shares: Tensor,
    pivots: Tensor,
    rows: Tensor | None,
    down: Tensor | None,
    settled: Tensor | None,
) -> Tensor:
    """The levels [out, in]. Without steps and drops that are `settled`, each strip is a group, and chooses its own."""
    # Both are [in, out]. A row of `errors`, which is in the order of rounding, is a weight until it has been rounded.
    errors = weight.T[torch.cat(list(strips))].contiguous()
    levels, first, last, stop = torch.empty_like(errors), 0, 0, 0
    for columns in strips:
        start, stop = stop, stop + len(columns)
        if stop > last:
            first, last = start, start + _PANEL
            panel = shares[first:last, :first] @ errors[:first]
        across = shares[start:stop, start:stop].contiguous()
        moves = panel[start - first : stop - first] + shares[start:stop, first:start] @ errors[first:start]
        # The values that would be best for this strip if they needed no rounding.
        targets = (errors[start:stop] + torch.linalg.solve_triangular(across, moves, upper=False)).T.contiguous()
        if settled is None:
            steps, drops = (part[:, None] for part in search.offer(int(columns[0]), targets))
        else:
            steps, drops = settled[:, :, columns // search.group, None]
        given = (targets, steps, drops) if rows is None else (targets[rows], steps[rows], drops[rows])
        found, chosen = round_strip(search.levels, *given, across, pivots[start:stop], down)
        if rows is not None:
            found[rows], chosen[rows] = found.clone(), chosen.clone()
        if settled is None:
            search.take(int(columns[0]), chosen)
        errors[start:stop] -= (found * picked(steps, chosen) - picked(drops, chosen)).T
        levels[columns] = found.T
    return levels.T.contiguous()


def _settle(weight: Tensor, search: ScaleSearch, costs: Tensor) -> Tensor:
    """Chooses every scale beforehand, by each column's cost. Returns the steps and drops, [2, out, groups]."""
    found = []
    for first in range(0, weight.shape[1], search.group):
        targets, own = weight[:, first : first + search.group], costs[first : first + search.group]
        steps, drops = (part[:, None] for part in search.offer(first, targets))
        chosen = weight.new_zeros(len(weight), dtype=torch.int64)
        if steps.shape[2] > 1:
            chosen = round_strip(search.levels, targets, steps, drops, own.new_zeros(len(own), len(own)), own, None)[1]
            search.take(first, chosen)
        found.append(torch.stack([picked(steps, chosen), picked(drops, chosen)]))
    return torch.cat(found, 2)


def _by_groups(sizes: Tensor, group: int) -> list[Tensor]:
    """Each group's columns, with the largest inputs first among the groups and within each."""
    groups = sizes.split(group)
    ranking = torch.stack([one.sum() for one in groups]).argsort(descending=True, stable=True).tolist()
    return [groups[index].argsort(descending=True, stable=True) + index * group for index in ranking]


def _between_rows(curvature: Sequence[Tensor], count: int) -> tuple[Tensor, Tensor]:
    """The rows in the order of rounding, and for each the shares of the errors of its band's earlier rows."""
    band = len(curvature[0])
    rows, down = [], curvature[0].new_zeros(count, band)
    for top, block in zip(range(0, count, band), curvature, strict=True):
        size = len(block)
        order = block.diagonal().argsort(descending=True, stable=True)
        down[top : top + size, :size] = factorize(block, order, _CURVATURE_DAMP, by_median=True)[0]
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
