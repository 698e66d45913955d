"""Chooses a weight's scales and packs it as a method says, and shows an observer the result in the original's terms."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.formats import Format, get_format, needs_importance
from qbench_quantizers.grids.integer import Clipped
from qbench_quantizers.methods.calibration import CalibrationResult, Inputs
from qbench_quantizers.methods.joined import at_peak
from qbench_quantizers.methods.transforms import Transform, rotation_block
from qbench_quantizers.packed import PackedTensor, encode
from qbench_quantizers.packed_weight import PackedWeight
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.planning import methods
from qbench_quantizers.planning.methods import Qronos, Scaler, Steps

# (the entry, its original float weight, what that weight now is: `decode` and `decode_rows` compare with it)
Observer = Callable[[PlanEntry, Tensor, PackedTensor], None]
# Either way from a typical column. It keeps a scaled input, norm or weight within float16.
_LIMIT = 256.0


def block_of(steps: Steps, entry: PlanEntry, width: int) -> int | None:
    return rotation_block(width, steps.rotation.block) if steps.rotation and methods.transforms(entry) else None


def balances(steps: Steps, entry: PlanEntry, width: int) -> bool:
    """Whether the rotation brings scales of its own. A scaling method's take their place."""
    return bool(steps.rotation and steps.rotation.balance and not steps.scaler and block_of(steps, entry, width))


def transform_of(entry: PlanEntry, weight: Tensor, steps: Steps, calibration: CalibrationResult) -> Transform:
    """All that the method does to a weight's columns before it is rounded."""
    scales = calibration.scales
    if steps.rotation and balances(steps, entry, weight.shape[-1]):
        scales = balancing_scales(weight, steps.rotation.balance)
    return Transform(scales, block_of(steps, entry, weight.shape[-1]), weight.device)


def pack(
    entry: PlanEntry,
    weight: Tensor,
    steps: Steps,
    calibration: CalibrationResult,
    observe: Observer | None,
    keep_float: bool,
) -> PackedWeight:
    """Packs the original `weight`, [..., out, in], which is not written to."""
    plain, block = get_format(str(entry.format)), block_of(steps, entry, weight.shape[-1])
    format = plain if block else at_peak(plain, calibration.peak)  # no runtime joins rotated weights
    whole, rows = transform_of(entry, weight, steps, calibration), calibration.row_divisors
    scales = whole.scales
    is_moved = scales is not None or block is not None or rows is not None
    divided = weight if rows is None else weight.float() / rows[:, None]

    if calibration.ready is not None:
        packed = calibration.ready.to(weight.device)
    elif methods.rounds(entry, steps.name) or calibration.clipping is not None or (is_moved and weight.ndim == 3):
        target = divided
        if calibration.target is not None and methods.rounds(entry, steps.name):
            target = calibration.target if rows is None else calibration.target / rows[:, None]
        # One matrix at a time, so that a stack of experts never exists in float32.
        indices = range(len(weight)) if weight.ndim == 3 else [None]
        parts = [_encode_matrix(entry, target, index, format, steps, whole, calibration) for index in indices]
        planes = {name: torch.cat([part.planes[name] for part in parts]) for name in parts[0].planes}
        packed = PackedTensor(format, weight.shape, planes)
    else:
        packed = encode(whole.weight(divided) if is_moved else weight, format, calibration.importance, name=entry.name)
    if format is not plain:
        packed = PackedTensor(plain, packed.shape, packed.planes)

    floats = weight
    if keep_float and (calibration.folded or rows is not None):
        floats = Transform(scales if calibration.folded else None).weight(divided).to(weight.dtype)
    result = PackedWeight(packed, like=floats, keep_float=keep_float)
    held = None if scales is None or calibration.folded else scales.clone()  # siblings must not share a buffer
    if held is not None or block is not None:
        result.transform = Transform(held, block, weight.device)
    if observe is not None:
        observe(entry, weight, as_original(result, calibration))
    return result


def as_original(weight: PackedWeight, calibration: CalibrationResult) -> PackedTensor:
    """A packed weight as an observer gets it: it decodes with the method's scales and rotation undone."""
    packed, held = weight.tensor(), weight.transform or Transform()
    whole = Transform(calibration.scales if calibration.folded else held.scales, held.block, packed.device)
    is_moved = weight.transform is not None or calibration.folded or calibration.row_divisors is not None
    return _AsOriginal(packed, whole, calibration.row_divisors) if is_moved else packed


def whole_transform(observed: PackedTensor) -> Transform:
    """All that is done to the input of a weight from `as_original`, whether it is folded or held."""
    return observed._transform if isinstance(observed, _AsOriginal) else Transform()


def _encode_matrix(
    entry: PlanEntry,
    stack: Tensor,
    index: int | None,
    format: Format,
    steps: Steps,
    whole: Transform,
    calibration: CalibrationResult,
) -> PackedTensor:
    weight, inputs = whole.weight(stack if index is None else stack[index], index), calibration.inputs.get(index)
    is_blind = steps.rounds_with_data and (inputs is None or not inputs.peaks.any())
    if (shares := calibration.clipping) is not None:
        format = Clipped.of(format, shares if index is None else shares[index])
    if steps.rounder is None or is_blind or not methods.rounds(entry, steps.name):
        if isinstance(format, Clipped):
            with at(entry.name):
                return format.nearest(weight)
        uniform = torch.ones(weight.shape[-1]) if needs_importance(format) else None
        return encode(weight, format, uniform, name=entry.name)
    hessian = whole(whole(inputs.hessian, index).T, index) if inputs and steps.rounds_with_data else None
    with at(entry.name), torch.autocast(weight.device.type, enabled=False):
        if isinstance(steps.rounder, Qronos):
            packed = steps.rounder.encode(weight, format, hessian, _curvature(calibration))
        else:
            packed = steps.rounder.encode(weight, format, hessian)
    if not isinstance(packed, PackedTensor) or (packed.format.name, packed.shape) != (format.name, weight.shape):
        raise QbenchError(
            f'{entry.name}: the method "{steps.name}" must return this weight packed as {format.name}. Repair it.'
        )
    return packed


def _curvature(calibration: CalibrationResult) -> Sequence[Tensor] | None:
    """The curvature at the output of the weight that is packed, whose rows may have been divided."""
    blocks, rows = calibration.curvature, calibration.row_divisors
    if blocks is None or rows is None:
        return blocks
    return [block * part * part[:, None] for block, part in zip(blocks, rows.split(len(blocks[0])), strict=True)]


class _AsOriginal(PackedTensor):
    """Decodes with every scale and rotation undone."""

    def __init__(self, packed: PackedTensor, transform: Transform, rows: Tensor | None) -> None:
        super().__init__(packed.format, packed.shape, packed.planes)
        self._transform, self._row_divisors = transform, rows

    def decode(self, dtype: torch.dtype = torch.float32) -> Tensor:
        values = self._transform.restore(super().decode())
        return (values if self._row_divisors is None else values * self._row_divisors[:, None]).to(dtype)

    def decode_rows(self, indices: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        values, scales = super().decode_rows(indices), self._transform.scales
        if scales is not None and scales.ndim > 1:  # a stack's rows are numbered through all its matrices
            unrotated = Transform(None, self._transform.block, values.device).restore(values)
            return (unrotated / scales[indices // self.shape[-2]]).to(dtype)
        values = self._transform.restore(values)
        return (values if self._row_divisors is None else values * self._row_divisors[indices, None]).to(dtype)


def choose_scales(
    scaler: Scaler,
    weights: Sequence[Tensor],
    formats: Sequence[Format],
    inputs: Inputs,
    sources: Tensor | None,
    block: int | None,
) -> Tensor:
    """Picks the candidate with the least error. Equal `sources` share a scale, and `block` is any later rotation's."""
    weights = [weight.float() for weight in weights]
    candidates = []
    for raw in scaler.scales(weights, inputs):
        if not torch.is_tensor(raw) or raw.shape != inputs.peaks.shape:
            raise QbenchError(f"`scales` must give tensors of shape {list(inputs.peaks.shape)}. Repair the method.")
        candidates.append(tidy_scales(torch.where(inputs.peaks > 0, raw.to(inputs.peaks), 0), sources))
    if len(candidates) < 2:
        return candidates[0] if candidates else torch.ones_like(inputs.peaks)
    hessian = inputs.hessian

    def output_error(scales: Tensor) -> float:
        transform, total = Transform(scales, block, scales.device), 0.0
        for weight, format in zip(weights, formats, strict=True):
            error = transform.restore(encode(transform.weight(weight), format).decode()) - weight
            total += float(((error @ hessian) * error).sum())
        return total

    return min(candidates, key=output_error)


def balancing_scales(weight: Tensor, strength: float) -> Tensor:
    """Scales that even out the columns of [..., out, in], since a rotation spreads a large column's error."""
    sizes = torch.linalg.vector_norm(weight, dim=-2, dtype=torch.promote_types(weight.dtype, torch.float32)).float()
    return torch.stack([tidy_scales(one**-strength) for one in sizes.view(-1, sizes.shape[-1])]).view(sizes.shape)


def tidy_scales(raw: Tensor, sources: Tensor | None = None) -> Tensor:
    """Centres scales on 1 and bounds them. A scale of 0, Inf or NaN, as an idle column has, becomes 1."""
    logs = raw.log()
    known = logs.isfinite()
    if not known.any():
        return torch.ones_like(raw)
    logs = torch.where(known, logs - logs[known].median(), 0)
    if sources is not None:
        # Each source feeds equally many columns. Sorting, unlike a scatter, adds in a fixed order on a GPU too.
        order = sources.argsort(stable=True).to(raw.device)
        shared = logs[order].view(len(sources.unique()), -1)
        logs[order] = shared.mean(1, keepdim=True).expand_as(shared).flatten()
    return logs.exp().clamp(1 / _LIMIT, _LIMIT)
