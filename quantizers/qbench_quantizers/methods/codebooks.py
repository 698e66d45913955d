"""GPTQ's feedback for the IQ1, IQ2 and IQ3 types, whose codes each stand for four or eight neighbouring columns.

Such a group is rounded at once, and its errors feed into the groups after it, as in QuIP#'s block LDLQ (Tseng et al.,
2024). A sub-block's scale is chosen when its turn comes, so that it suits the weights as feedback has left them.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from qbench_kernels.encoding import require_finite
from qbench_kernels.ggml import codebooks
from qbench_kernels.ggml.codebook_types import BLOCK, CodebookType, Fields
from qbench_kernels.points import round_to_points
from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import Format
from qbench_quantizers.formats.ggml import codebook_type_of
from qbench_quantizers.packed import PackedTensor

_PANEL = 128
# Feedback makes weights larger, so a block's top scale is this much above what its largest sub-block needs at first.
_HEADROOM = 1.25
# Under its best scale, a bell-shaped sub-block has this share of the root mean square of a codebook's points.
_FILL = {"iq1": 1.0, "iq2": 0.92, "iq3": 0.8}
# Rows of one wave do not feed each other, but each wave reads all the feedback between columns again.
_MOST_WAVES, _LEAST_WAVE = 12, 64


def sub_block_order(format: Format, hessian: Tensor, actorder: bool) -> Tensor:
    """The columns in the order of their rounding. With `actorder`, sub-blocks with larger inputs go first."""
    columns = torch.arange(len(hessian), device=hessian.device).view(-1, _type_of(format).size)
    if not actorder:
        return columns.flatten()
    squares = hessian.diagonal() / hessian.diagonal().mean()
    return columns[(squares + 0.01).log()[columns].sum(1).argsort(descending=True, stable=True)].flatten()


def round_to_codebook(weight: Tensor, format: Format, order: Tensor, feedback: Tensor, pivots: Tensor) -> PackedTensor:
    """Packs a weight [out, in], each row on its own.

    In `order`, the Hessian is Fᵀ diag(pivots) F, where F is `feedback`: lower triangular, with ones on its diagonal.
    """
    type, (rows, width) = _type_of(format), weight.shape
    # A row of `errors` is a column of the weight until it has been rounded.
    errors, pivots = weight.T[order].float().contiguous(), pivots / pivots.max()
    sub_blocks = order[:: type.size] // type.size
    units = _units(type, errors, pivots, sub_blocks)
    if not units.isfinite().all():
        require_finite(errors.cpu().numpy())
        raise QbenchError(
            f"values are too large for {type.kind} (the largest weight is {float(errors.abs().max()):.3g}): "
            "a stored number would not be finite. Use a format with more range, or keep this tensor float."
        )

    panels = []
    for start in range(0, width, _PANEL):
        own = slice(start, start + _PANEL)
        targets = torch.addmm(errors[own], feedback[own, :start], errors[:start])
        own_units = units[sub_blocks[start // type.size : own.stop // type.size] // type.count]
        errors[own], *codes = round_to_points(type, errors[own], targets, feedback[own, own], pivots[own], own_units)
        panels.append(codes)

    def by_block(parts: tuple[Tensor, ...]) -> Tensor:
        in_place = torch.cat(parts).view(len(sub_blocks), -1, rows)[sub_blocks.argsort()]
        return in_place.permute(2, 0, 1).reshape(rows * width // BLOCK, -1).cpu()

    scales, points, signs = map(by_block, zip(*panels, strict=True))
    if type.width == 4:
        signs = signs[:, 0::2] | signs[:, 1::2] << 4
    data = type.write(Fields(units.T.flatten().cpu().numpy(), scales.numpy(), points.numpy(), signs.numpy()))
    return PackedTensor(format, weight.shape, {"data": torch.from_numpy(data).view(rows, -1).to(weight.device)})


def round_in_waves(
    weight: Tensor, format: Format, order: Tensor, feedback: Tensor, pivots: Tensor, rows: Tensor, down: Tensor
) -> PackedTensor:
    """`round_to_codebook`, with feedback between the rows of each band too, as in YAQA.

    `rows` [out] is the order of rounding, band after band. For each of them, `down` [out, band] has the shares of the
    errors of its band's earlier rows. A wave takes the next few rows of every band, and feeds the waves after it.
    """
    band, missing = down.shape[1], -len(rows) % down.shape[1]
    lower = pad(down, (0, 0, 0, missing)).view(-1, band, band)
    places = pad(rows, (0, missing), value=-1).view(-1, band)
    errors = weight.new_zeros(*places.shape, weight.shape[1])
    data = weight.new_empty(len(weight), format.nbytes(1, weight.shape[1]), dtype=torch.uint8)
    step = -(-band // min(_MOST_WAVES, -(-len(rows) // _LEAST_WAVE)))
    for start in range(0, min(band, len(rows)), step):
        own = slice(start, start + step)
        shares = torch.linalg.solve_triangular(
            lower[:, own, own], lower[:, own, :start], upper=False, unitriangular=True
        )
        is_row = places[:, own] >= 0
        wave = places[:, own][is_row]
        packed = round_to_codebook(weight[wave] + (shares @ errors[:, :start])[is_row], format, order, feedback, pivots)
        data[wave], errors[:, own][is_row] = packed.planes["data"], weight[wave] - packed.decode()
    return PackedTensor(format, weight.shape, {"data": data})


def _units(type: CodebookType, columns: Tensor, pivots: Tensor, sub_blocks: Tensor) -> Tensor:
    """Each block's unit as it will be stored, [blocks in a row, rows]."""
    levels = torch.tensor(codebooks.grid(type.kind), dtype=torch.float32) * type.gain
    typical = float(levels.square().mean().sqrt()) * _FILL[type.kind[:3]]
    top = float(levels.max()) + codebooks.IQ1_SHIFT * type.shifts
    weights, costs = columns.view(len(sub_blocks), type.size, -1), pivots.view(-1, 1, type.size)
    spreads = (costs / costs.sum(2, keepdim=True) @ weights.square())[:, 0].sqrt()
    # An outlier needs more than its sub-block's spread suggests, and feedback cannot make up for clipping it.
    steps = torch.maximum(spreads / typical, weights.abs().amax(1) / top)
    largest = steps[sub_blocks.argsort()].view(-1, type.count, columns.shape[1]).amax(1)
    return (largest * (_HEADROOM / (2 * type.top_scale + 1))).half().float()


def _type_of(format: Format) -> CodebookType:
    type = codebook_type_of(format)
    assert type is not None
    return type
