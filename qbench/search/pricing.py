"""Estimates the KL that a weight would cause in each format, as a method will leave it.

The weight's gradients say how much each of its errors counts (see `standalone.sensitivity`). The errors come from
encoding a sample of its rows, in which a row is the likelier the more it counts.

A rounder such as GPTQ moves errors to where the inputs hardly reach, and gains far more in some weights than in
others. So it is run on every weight's sample in one format. It is run in all formats only on a few weights of each
kind, which show how its gain differs between formats.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import geometric_mean
from typing import NamedTuple

import torch
from torch import Tensor, nn

from qbench.search.space import Candidate, Settings
from qbench_quantizers.common.errors import QbenchError, at
from qbench_quantizers.formats import get_format, needs_importance
from qbench_quantizers.formats.ggml import codebook_type_of, with_effort
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.methods import packing
from qbench_quantizers.methods.calibration import Batch, Inputs, calibrating
from qbench_quantizers.methods.curvature import Curvature
from qbench_quantizers.methods.gptq import factorize
from qbench_quantizers.methods.transforms import Transform
from qbench_quantizers.packed import encode
from qbench_quantizers.planning import methods
from qbench_quantizers.planning.scheme import KEEP

_SAMPLED_WEIGHTS, _LEAST_ROWS, _SAMPLED_MATRICES = 1 << 16, 16, 6
_SAMPLED_OF = 64  # at least one weight in so many, since a large tensor's price decides on many bytes
_SKETCH_ROWS, _EXPERT_SKETCH_ROWS = 128, 32
_USUAL_BITS = 4.5
_CURVATURE_DAMP = 0.1
_WIDE = 4096  # columns, beyond which a rounder's factorization takes seconds


class Squares:
    """A weight's squared gradients. They are all that errors need which are independent from weight to weight."""

    def __init__(self, ref: ParameterRef, device: torch.device) -> None:
        self._sums = torch.zeros(ref.shape, dtype=torch.float32, device=device).view(-1, *ref.shape[-2:])

    def add(self, gradient: Tensor) -> None:
        self._sums.addcmul_(wide := gradient.float().reshape(self._sums.shape), wide)

    @property
    def rows(self) -> Tensor:
        """How much each row counts, [matrices, out]."""
        return self._sums.sum(-1)

    def counts(self, matrix: int, rows: Tensor, transform: Transform) -> Tensor:
        """How much the squared error of each weight in these rows counts."""
        return self._sums[matrix, rows]


class Sketch:
    """A weight's gradients G in little memory: the squared norm of each row, and S with SᵀS near the sum of GᵀG."""

    def __init__(self, ref: ParameterRef, device: torch.device) -> None:
        *stack, out, cols = ref.shape
        self.rows = torch.zeros(math.prod(stack), out, dtype=torch.float32, device=device)
        self._sketch = self.rows.new_zeros(len(self.rows), _EXPERT_SKETCH_ROWS if stack else _SKETCH_ROWS, cols)
        self._generator = torch.Generator(device).manual_seed(0)

    def add(self, gradient: Tensor) -> None:
        wide, count = gradient.float().reshape(*self.rows.shape, -1), self._sketch.shape[1]
        self.rows += torch.linalg.vector_norm(wide, dim=-1).square()
        signs = wide.new_empty(count, wide.shape[1]).random_(2, generator=self._generator).sub_(0.5)
        self._sketch += signs.mul_(2 / math.sqrt(count)) @ wide.squeeze(0)

    def counts(self, matrix: int, rows: Tensor, transform: Transform) -> Tensor:
        return torch.outer(self._shares(matrix, rows), transform(self._sketch[matrix]).square().sum(0))

    def costs(self, matrix: int, rows: Tensor, transform: Transform, errors: Tensor) -> Tensor:
        """How much each row's errors count together, where they make up for each other."""
        return self._shares(matrix, rows) * torch.mm(errors, transform(self._sketch[matrix]).T).square().sum(1)

    def _shares(self, matrix: int, rows: Tensor) -> Tensor:
        return (self.rows[matrix, rows] / self.rows[matrix].sum()).nan_to_num(0.0)


class OutputFeedback:
    """What `yaqa` makes of the curvature at the weights' outputs."""

    def __init__(self, model: nn.Module, refs: Mapping[str, ParameterRef], batches: Sequence[Batch]) -> None:
        curvature = Curvature(model, refs)
        with calibrating(model):
            for index, batch in enumerate(batches):
                curvature.run(index, batch)
        self.lookups = curvature.lookups  # by table, the gradients at the rows that it gives
        self.head_sizes = {name: curvature.mean_size(name) for name in self.lookups}
        # By weight, the share of each row's cost that is left once later rows have made up for its errors.
        self.shares = {name: torch.cat(list(map(_left, blocks))) for name in refs if (blocks := curvature.take(name))}


class _Sample(NamedTuple):
    rows: Tensor
    stands_for: Tensor  # how many rows of the whole weight each one stands for


class _Priced(NamedTuple):
    """One matrix's costs, by format."""

    nearest: dict[str, float]
    rounded: dict[str, float]  # if the rounder gained as much in every format as in the usual one


class Pricer:
    """Prices weights one matrix at a time, so that a caller can hand over each one's inputs as the model runs."""

    def __init__(self, settings: Settings, tensors: Mapping[str, Candidate], refs: Mapping[str, ParameterRef]) -> None:
        self._settings, self._tensors, self._refs = settings, tensors, refs
        self.feedback: OutputFeedback | None = None
        self._steps = methods.steps_of(settings.method)
        self._gradients: dict[str, Squares | Sketch] = {}
        self._samples: dict[str, dict[int, _Sample]] = {}  # by matrix, of those that are not priced yet
        self._priced: dict[str, list[_Priced]] = defaultdict(list)
        self._faults: dict[str, QbenchError] = {}
        self._by_format: dict[tuple[object, str], list[float]] = defaultdict(list)  # factors on a kind's gains
        kinds = defaultdict(list)
        for name in tensors:
            kinds[self._kind(name)].append(name)
        self._in_every_format = {
            own[int(place * len(own))]
            for own in kinds.values()
            for place in ((0.5,) if refs[own[0]].shape[-1] > _WIDE else (0.25, 0.75))
        }

    def take(self, name: str, gradients: Squares | Sketch) -> None:
        """Takes a weight's finished gradients, and draws the sample of its rows."""
        if not (counts := gradients.rows).sum().isfinite():
            raise QbenchError(f"{name}: its gradient is not finite. Check the weights, or use --device cpu.")
        weight = self._weight(name)
        scores = counts * torch.linalg.vector_norm(weight, dim=-1, dtype=torch.float32).square()
        is_small, peaks = weight.numel() <= _SAMPLED_WEIGHTS, torch.stack(weight.aminmax(dim=-1)).abs().amax(0)
        matrices = _drawn(scores.sum(1), len(weight) if is_small else _SAMPLED_MATRICES, peaks.amax(1))
        sampled = max(_SAMPLED_WEIGHTS, weight.numel() // _SAMPLED_OF)
        count = max(sampled // (weight.shape[-1] * len(matrices.rows)), _LEAST_ROWS)
        self._gradients[name], self._samples[name] = gradients, {}
        for matrix, times in zip(matrices.rows.tolist(), matrices.stands_for, strict=True):
            rows, stands_for = _drawn(scores[matrix], count, peaks[matrix])
            self._samples[name][matrix] = _Sample(rows, stands_for * times)

    def wants(self, name: str, matrix: int | None) -> bool:
        return (matrix or 0) in self._samples.get(name, ())

    def price(self, name: str, matrix: int | None, inputs: Inputs | None, importance: Tensor | None) -> None:
        """Prices one matrix that it `wants`. `importance` is the mean square of each input."""
        matrix, steps = matrix or 0, self._steps
        (rows, stands_for), gradients = self._samples[name].pop(matrix), self._gradients[name]
        weight = self._weight(name)[matrix, rows].float()
        transform = self._transform(name, weight, inputs)
        weight = transform.weight(weight).contiguous()
        rounded, hessian = self._rounded(name), None
        if rounded and steps.rounds_with_data:
            hessian = self._hessian(name, inputs, weight)
            rounded, hessian = ([], None) if hessian is None else (rounded, transform(transform(hessian).T))
        importance = importance if hessian is None else hessian.diagonal()
        counts = gradients.counts(matrix, rows, transform) * stands_for[:, None]

        @functools.cache
        def error_of(format: str, is_rounded: bool) -> float:
            return float(self._nearest(name, weight, format, importance, is_rounded).square_().mul_(counts).sum())

        nearest = {}
        for format in self._tensors[name].sizes:
            try:
                nearest[format] = error_of(*((_stand_in(format), True) if format in rounded else (format, False)))
            except QbenchError as error:
                self._faults[name] = error
        if not (rounded := [format for format in rounded if nearest.get(format)]):
            self._priced[name].append(_Priced(nearest, {}))
            return

        def gain(format: str) -> float:
            assert steps.rounder is not None
            assert isinstance(gradients, Sketch)
            with at(name):
                errors = steps.rounder.encode(weight, get_format(self._raised(format)), hessian).decode() - weight
            costs = gradients.costs(matrix, rows, transform, errors)
            if self.feedback is not None and name in self.feedback.shares:
                costs *= self.feedback.shares[name][rows]
            return float(costs @ stands_for) / nearest[format]

        usual = gain(first := self._usual(name, rounded))
        if name in self._in_every_format and usual:
            self._in_every_format.remove(name)
            for format in rounded:
                self._by_format[self._kind(name), format].append(1 if format == first else gain(format) / usual or 1)
        self._priced[name].append(_Priced(nearest, {format: nearest[format] * usual for format in rounded}))

    def costs(self, name: str, importance: Tensor | None = None) -> dict[str, float]:
        """Returns each format's errors times how much they count. One that cannot hold the values is left out.

        Matrices that were given no inputs are priced now, with `importance` [in] or [matrices, in].
        """
        for matrix in list(self._samples[name]):
            is_stacked = importance is not None and importance.ndim == 2
            self.price(name, matrix, None, importance[matrix] if importance is not None and is_stacked else importance)
        del self._gradients[name]
        parts, tensor = self._priced.pop(name), self._tensors[name]

        def cost(part: _Priced, format: str) -> float:
            if format not in part.rounded:
                return part.nearest[format]
            if factors := self._by_format.get((self._kind(name), format)):
                return part.rounded[format] * geometric_mean(factors)
            # No token reached the weights that were to show it. A bit less makes four times the squared error.
            fewer = 0 if _stand_in(format) == format else _USUAL_BITS - 8 * tensor.sizes[format] / tensor.numel
            return float(part.rounded[format] * 4**fewer)

        held = [format for format in tensor.sizes if all(format in part.nearest for part in parts)]
        if not held:
            raise self._faults[name]
        return {format: sum(cost(part, format) for part in parts) for format in held}

    def _kind(self, name: str) -> object:
        return self._tensors[name].role, self._refs[name].shape

    def _weight(self, name: str) -> Tensor:
        weight = self._refs[name].weight()
        return weight if weight.ndim == 3 else weight[None]

    def _hessian(self, name: str, inputs: Inputs | None, weight: Tensor) -> Tensor | None:
        """What the rounder is given. A table's rows also count where they are looked up."""
        lookups = self.feedback.lookups.get(name) if self.feedback else None
        if self.feedback is not None and lookups is not None and lookups.peaks.any():
            size = self.feedback.head_sizes[name]
            return inputs.hessian + lookups.hessian / size if inputs and size else lookups.hessian
        if inputs is None and methods.is_lookup(self._refs[name].entry):
            return torch.eye(weight.shape[-1], device=weight.device)
        return None if inputs is None else inputs.hessian

    def _raised(self, format: str) -> str:
        return with_effort(format, self._settings.effort)

    def _rounded(self, name: str) -> list[str]:
        """The formats whose codes the method's rounder chooses."""
        entry, formats = self._refs[name].entry, self._tensors[name].steered
        return [one for one in formats if methods.rounds(replace(entry, format=self._raised(one)), self._steps.name)]

    def _usual(self, name: str, formats: list[str]) -> str:
        tensor = self._tensors[name]
        return min(formats, key=lambda format: abs(8 * tensor.sizes[format] / tensor.numel - _USUAL_BITS))

    def _nearest(self, name: str, weight: Tensor, format: str, importance: Tensor | None, is_rounded: bool) -> Tensor:
        """The errors of rounding to nearest. Where they only lead to a rounder's, they need no high effort."""
        if format == KEEP:
            return torch.zeros_like(weight)
        is_weighed = is_rounded or self._tensors[name].has_importance or needs_importance(get_format(format))
        if is_weighed and (importance is None or not importance.any()):
            importance = torch.ones_like(weight[0])
        format = format if is_rounded else self._raised(format)
        return encode(weight, format, importance if is_weighed else None, name=name).decode().sub_(weight)

    def _transform(self, name: str, weight: Tensor, inputs: Inputs | None) -> Transform:
        """What the method does to the weight's columns before it rounds them."""
        steps, entry, scales = self._steps, self._refs[name].entry, None
        formats = [one for one in self._tensors[name].steered if not needs_importance(get_format(one))]
        block = packing.block_of(steps, entry, weight.shape[-1])
        if steps.scaler is not None and inputs is not None and formats and methods.transforms(entry):
            format = get_format(self._usual(name, formats))
            scales = packing.choose_scales(steps.scaler, [weight], [format], inputs, None, block)
        elif steps.rotation is not None and packing.balances(steps, entry, weight.shape[-1]):
            scales = packing.balancing_scales(weight, steps.rotation.balance)
        return Transform(scales, block, weight.device)


def _left(curvature: Tensor) -> Tensor:
    """Each row's pivot, as a share of its entry on the diagonal."""
    order, shares = curvature.diagonal().argsort(descending=True, stable=True), torch.empty_like(curvature[0])
    feedback, pivots = factorize(curvature, order, _CURVATURE_DAMP, by_median=True)
    shares[order] = pivots / (pivots @ feedback.square())
    return shares


def _stand_in(format: str) -> str:
    """The format whose nearest rounding leads to a rounder's errors. A codebook's own would take longer than that."""
    return "q4_0" if codebook_type_of(get_format(format)) else format


def _drawn(scores: Tensor, count: int, peaks: Tensor) -> _Sample:
    """Draws about `count` indices, each with a chance in proportion to its score. The same scores give the same ones.

    The index with the largest peak is always among them, since it shows whether a format can hold the values.
    """
    if len(scores) <= count:
        return _Sample(torch.arange(len(scores), device=scores.device), torch.ones_like(scores))
    ranked, order = scores.cpu().double().nan_to_num(0.0, 0.0).sort(descending=True, stable=True)
    # The largest are certain, and the rest share the draws that are left.
    tails, left = ranked.flip(0).cumsum(0).flip(0)[:count], count - torch.arange(count)
    factor = (left / tails)[ranked[:count] * left <= tails][0]
    chances = (ranked * factor).nan_to_num(0.0, 1.0).clamp(max=1)
    chances[order == int(peaks.argmax())] = 1
    marks = (chances.cumsum(0) + 0.5).floor()
    taken = marks.diff(prepend=marks.new_zeros(1)) > 0
    return _Sample(order[taken].to(scores.device), chances[taken].reciprocal().to(scores))
