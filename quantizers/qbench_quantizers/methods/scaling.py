"""Turns a scaling method's candidates into the scales of a group of weights that share one input."""

from collections.abc import Sequence

import torch
from torch import Tensor

from qbench_quantizers.common.errors import QbenchError
from qbench_quantizers.formats import Format
from qbench_quantizers.methods.statistics import Inputs
from qbench_quantizers.methods.transforms import Transform
from qbench_quantizers.packed import encode
from qbench_quantizers.planning.methods.base import Scaler

# Either way from a typical column. It keeps a scaled input, norm or weight within float16.
_LIMIT = 256.0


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
