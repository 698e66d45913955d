"""Changes of a model's parameters that leave its outputs as they were. They are recorded first, and made later."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from qbench_quantizers.layers.blocks import loaded
from qbench_quantizers.methods.folding import assign
from qbench_quantizers.methods.rotating.structure import Heads, Hidden, Matrix, Norm, Stream

Change = Callable[[Tensor], Tensor]  # along the last axis, in float32. It does not write to its argument


class Changes:
    """For each parameter, what is to be done to it, in order."""

    def __init__(self) -> None:
        self._steps: dict[nn.Parameter, list[Change]] = defaultdict(list)

    def __bool__(self) -> bool:
        return bool(self._steps)

    def values(self, parameter: nn.Parameter) -> Tensor:
        """A loaded parameter's new values, in at least float32."""
        values = parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))
        for change in self._steps.get(parameter, ()):
            values = change(values.float()).to(values.dtype)
        return values

    def make(self, model: nn.Module) -> None:
        for parameter in (one for one in model.parameters() if one in self._steps):
            assign(parameter, self.values(loaded(parameter)))

    def gains(self, norm: Norm, gain: Tensor) -> None:
        """Gives a norm another gain, of which no channel is zero."""
        self._without_gain(norm)
        self._with_gain(norm, gain)

    def stream(self, stream: Stream, change: Change, gains: Mapping[Norm, Tensor]) -> None:
        """Rotates or permutes the residual stream. `gains` holds the new gain of each norm that can take one."""
        for norm in gains:
            self._without_gain(norm)
        for reader in stream.readers:
            self._columns(reader, change)
        for writer in stream.writers:
            self._rows(writer, change)
        for norm in stream.norms:
            if norm.bias is not None:
                self._steps[norm.bias].append(change)
            if norm in gains:
                self._with_gain(norm, gains[norm])
            else:
                self._steps[norm.weight].append(partial(_moved, change))

    def heads(self, heads: Heads, maps: Tensor) -> None:
        """Multiplies each head's values, as a row, by its invertible matrix in `maps` [heads, size, size]."""
        self._rows(heads.values, partial(_at, heads.rows.flatten(), partial(by_head, maps)))
        self._columns(heads.output, partial(by_head, torch.linalg.inv(maps.double()).mT.float()))

    def hidden(self, hidden: Hidden, scales: Tensor, order: Tensor) -> None:
        """Multiplies the output's columns by `scales`, and then puts them in `order`. Each is [..., channels]."""
        scales, reorder = scales.unsqueeze(-2), partial(_in_order, order.unsqueeze(-2))
        if hidden.scales:
            up, rows = hidden.makers[-1]
            self._rows(up, partial(_at, rows, scales.reciprocal().mul))
            self._columns(hidden.output, scales.mul)
        for maker, rows in hidden.makers:
            self._rows(maker, partial(_at, rows, reorder))
        self._columns(hidden.output, reorder)

    def _without_gain(self, norm: Norm) -> None:
        """Moves a norm's gain into its readers, and its bias too if each of them has one."""
        gain = norm.gain
        for reader in norm.readers:
            self._columns(reader, gain.mul)
        if norm.bias is None:
            return
        bias = norm.bias.detach().float()
        biases = {one: one.bias for one in norm.readers if one.bias is not None}
        if len(biases) < len(norm.readers):
            self._steps[norm.bias].append(gain.reciprocal().mul)
            return
        for reader, own in biases.items():
            self._steps[own].insert(0, (reader.values() @ bias).add)
        self._steps[norm.bias].append(torch.zeros_like)

    def _with_gain(self, norm: Norm, gain: Tensor) -> None:
        self._steps[norm.weight].append(lambda _: gain - norm.offset)
        if norm.bias is not None:
            self._steps[norm.bias].append(gain.mul)
        for reader in norm.readers:
            self._columns(reader, gain.reciprocal().mul)

    def _columns(self, matrix: Matrix, change: Change) -> None:
        self._steps[matrix.parameter].append(partial(_across, change) if matrix.ref.form.transposed else change)

    def _rows(self, matrix: Matrix, change: Change) -> None:
        self._steps[matrix.parameter].append(change if matrix.ref.form.transposed else partial(_across, change))
        if matrix.bias is not None:
            self._steps[matrix.bias].append(lambda bias: change(bias.unsqueeze(-2)).squeeze(-2))


def by_head(maps: Tensor, x: Tensor) -> Tensor:
    """Multiplies each head of x [rows, heads * size] by its matrix. With fewer matrices, neighbours share one."""
    heads = x.unflatten(-1, (len(maps), -1, maps.shape[-1]))
    return torch.einsum("rhgi,hij->rhgj", heads, maps).flatten(1)


def _across(change: Change, matrix: Tensor) -> Tensor:
    return change(matrix.mT).mT


def _at(places: Tensor, change: Change, x: Tensor) -> Tensor:
    """Changes only some channels."""
    is_all = len(places) == x.shape[-1]
    return change(x) if is_all else x.index_copy(-1, places, change(x.index_select(-1, places)))


def _in_order(order: Tensor, x: Tensor) -> Tensor:
    return x.take_along_dim(order, -1)


def _moved(change: Change, gain: Tensor) -> Tensor:
    """A gain that no reader takes. It follows a permutation, and a rotation needs it to be the same everywhere."""
    return gain if (gain == gain[0]).all() else change(gain)
