"""OmniQuant's learned clipping (Shao et al., 2023): each group's range shrinks to where its block errs least."""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qbench_kernels.reference.tiles import tile_ranges
from qbench_quantizers.formats import get_format
from qbench_quantizers.grids import grid_of
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.methods.calibration import CalibrationResult
from qbench_quantizers.methods.distilling.losses import output_floats
from qbench_quantizers.methods.distilling.student import quick_dtype
from qbench_quantizers.methods.packing import transform_of
from qbench_quantizers.methods.stages import Stage
from qbench_quantizers.planning.methods import Steps
from qbench_quantizers.planning.omniquant import OmniQuant
from qbench_quantizers.simulated_weight import fake_quantized

_LEAST_SHARE = 0.2
# A block keeps its clipping only if its error on this many inputs has fallen.
_PROBES = 4


class _Clipped:
    """A weight that is rounded to nearest within learned shares of each tile's least and largest value."""

    def __init__(self, ref: ParameterRef, result: CalibrationResult, steps: Steps) -> None:
        weight, grid = ref.weight(), grid_of(get_format(str(ref.entry.format)))
        assert grid is not None
        self.ref, self._grid, self._dtype = ref, grid, weight.dtype
        self._transform, self._rows = transform_of(ref.entry, weight, steps, result), result.row_divisors
        divided = weight.float() if self._rows is None else weight.float() / self._rows[:, None]
        self._weight = self._transform.weight(divided).clone(memory_format=torch.contiguous_format)
        self._range = torch.stack(tile_ranges(self._weight, (grid.tile.rows, grid.tile.cols)), -1)
        self.shares = torch.ones_like(self._range, requires_grad=True)

    def parameter(self) -> Tensor:
        """What the float parameter has become, with gradients to the shares."""
        grid, (low, high) = self._grid, (self._range * self.shares).unbind(-1)
        step = (2 * torch.maximum(-low, high) if grid.symmetric else high - low) / (grid.highest - grid.lowest)
        zero = None if grid.symmetric else -low / torch.where(step > 0, step, 1)
        values = self._transform.restore(fake_quantized(self._weight, grid, step, zero))
        return self.ref.form.restore((values if self._rows is None else values * self._rows[:, None]).to(self._dtype))


def learn_clipping(
    stage: Stage,
    refs: Mapping[str, ParameterRef],
    results: Mapping[str, CalibrationResult],
    steps: Steps,
    options: OmniQuant,
) -> None:
    """Sets the `clipping` of each weight's result, unless it would bring the stage no nearer to its float outputs."""
    wanted: dict[int, list[Tensor]] = {}
    for index in range(stage.first_batch, len(stage.batches)):
        if len(wanted) < options.steps and (outputs := output_floats(stage.outputs(index), stage.batches[index])):
            wanted[index] = outputs
    if not wanted:
        return
    with torch.inference_mode(False):
        weights = {name: _Clipped(ref, results[name], steps) for name, ref in refs.items()}
        shares = [one.shares for one in weights.values()]
        device, dtype = shares[0].device, quick_dtype(shares[0].device)

        def error(index: int) -> Tensor:
            with _in_place(stage.model, weights), torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
                got = output_floats(stage.outputs(index), stage.batches[index])
            pairs = zip(got, wanted[index], strict=True)
            return torch.stack([(own - target).square().mean() for own, target in pairs]).sum()

        @torch.no_grad()
        def probe() -> float:
            return sum(float(error(index)) for index in itertools.islice(wanted, _PROBES))

        if not (before := probe()):
            return
        optimizer = torch.optim.Adam(shares, betas=(0.9, 0.99), eps=1e-12)
        for step, index in zip(range(options.steps), itertools.cycle(wanted)):
            with torch.enable_grad():
                if (loss := error(index) / before).requires_grad and loss.isfinite():
                    loss.backward(inputs=shares)
            optimizer.param_groups[0]["lr"] = options.lr * (1 - step / options.steps)
            optimizer.step()
            optimizer.zero_grad()
            for one in shares:
                one.data.clamp_(_LEAST_SHARE, 1)
        if probe() < before:
            for name, weight in weights.items():
                results[name].clipping = weight.shares.detach()


@contextmanager
def _in_place(model: nn.Module, weights: Mapping[str, _Clipped]) -> Iterator[None]:
    """Hides each float parameter behind its rounded values, which attribute access finds first."""
    with ExitStack() as stack:
        for weight in weights.values():
            values, entry = weight.parameter(), weight.ref.entry
            for path, _, attribute in (name.rpartition(".") for name in (entry.name, *entry.aliases)):
                state: dict[str, Any] = vars(model.get_submodule(path))
                state[attribute] = values
                stack.callback(state.pop, attribute, None)
        yield
