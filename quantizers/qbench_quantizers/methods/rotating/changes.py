"""Changes of a model's parameters that leave its outputs as they were. They are recorded first, and made later."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor, nn

from qbench_quantizers.layers.blocks import loaded
from qbench_quantizers.methods.folding import assign
from qbench_quantizers.methods.rotating.structure import Heads, Hidden, Matrix, Norm, Stream, Structure

# By the name of each place: the argument of the method of `Changes` that acts on it.
Choices = dict[str, Tensor]
STREAM = "the residual stream"

_Change = Callable[[Tensor], Tensor]  # along the last axis, in float32. It does not write to its argument


class Changes:
    """For each parameter, what is to be done to it, in order."""

    def __init__(self) -> None:
        self._steps: dict[nn.Parameter, list[_Change]] = defaultdict(list)

    def values(self, parameter: nn.Parameter) -> Tensor:
        """A loaded parameter's new values, in at least float32."""
        values = parameter.detach().to(torch.promote_types(parameter.dtype, torch.float32))
        for change in self._steps.get(parameter, ()):
            values = change(values.float()).to(values.dtype)
        return values

    def matrix(self, matrix: Matrix) -> Tensor:
        """A weight's new values, as float32 [..., out, in]."""
        return matrix.ref.form.arrange(self.values(loaded(matrix.parameter))).float()

    def make(self, model: nn.Module) -> None:
        for parameter in (one for one in model.parameters() if one in self._steps):
            assign(parameter, self.values(loaded(parameter)))

    def norm(self, norm: Norm, gain: Tensor) -> None:
        """Gives a norm a gain of which no channel is zero. A channel whose gain is zero keeps that."""
        is_zero, gain = norm.gain == 0, gain.to(norm.gain)
        self._steps[norm.weight].append(lambda weight: torch.where(is_zero, weight, gain - norm.offset))
        self._amplify(norm, torch.where(is_zero, 1, gain / norm.gain))

    def stream(self, stream: Stream, rotation: Tensor, gains: Mapping[Norm, Tensor]) -> None:
        """Multiplies the stream, as a row, by `rotation`. `gains` has the new gain of each norm that can take one."""
        turn = partial(by_head, rotation[None])
        for norm in gains:
            self._move_to_readers(norm)
        for reader in stream.readers:
            self._columns(reader, turn)
        for writer in stream.writers:
            self._rows(writer, turn)
        for norm in stream.norms:
            if norm.bias is not None:
                self._steps[norm.bias].append(turn)
            if norm in gains:
                self._steps[norm.weight].append(partial(_replaced, gains[norm] - norm.offset))
                self._amplify(norm, gains[norm])

    def heads(self, heads: Heads, maps: Tensor) -> None:
        """Multiplies each head's values, as a row, by its invertible matrix in `maps` [heads, size, size]."""
        self._rows(heads.values, partial(_at, heads.rows.flatten(), partial(by_head, maps)))
        self._columns(heads.output, partial(by_head, torch.linalg.inv(maps.cpu().double()).mT))

    def hidden(self, hidden: Hidden, choice: Tensor) -> None:
        """`choice` [..., channels] has a factor for each of the output's columns; where none passes, their order."""
        if hidden.scales:
            up, rows = hidden.makers[-1]
            self._rows(up, partial(_at, rows, partial(_times, 1 / choice.unsqueeze(-2))))
            self._columns(hidden.output, partial(_times, choice.unsqueeze(-2)))
            return
        reorder = partial(_in_order, choice.unsqueeze(-2))
        for maker, rows in hidden.makers:
            self._rows(maker, partial(_at, rows, reorder))
        self._columns(hidden.output, reorder)

    def _move_to_readers(self, norm: Norm) -> None:
        """Moves a norm's gain into its readers, and its bias too if each of them has one."""
        for reader in norm.readers:
            self._columns(reader, partial(_times, norm.gain))
        if norm.bias is None:
            return
        biases = {one: one.bias for one in norm.readers if one.bias is not None}
        if len(biases) < len(norm.readers):
            self._steps[norm.bias].append(partial(_times, 1 / norm.gain))
            return
        for reader, own in biases.items():
            self._steps[own].append((reader.values() @ norm.bias.detach().to(own.device, torch.float32)).add)
        self._steps[norm.bias].append(torch.zeros_like)

    def _amplify(self, norm: Norm, factors: Tensor) -> None:
        """All that goes with multiplying a norm's gain by `factors`."""
        if norm.bias is not None:
            self._steps[norm.bias].append(partial(_times, factors))
        for reader in norm.readers:
            self._columns(reader, partial(_times, 1 / factors))

    def _columns(self, matrix: Matrix, change: _Change) -> None:
        self._steps[matrix.parameter].append(partial(_across, change) if matrix.ref.form.transposed else change)

    def _rows(self, matrix: Matrix, change: _Change) -> None:
        self._steps[matrix.parameter].append(change if matrix.ref.form.transposed else partial(_across, change))
        if matrix.bias is not None:
            self._steps[matrix.bias].append(lambda bias: change(bias.unsqueeze(-2)).squeeze(-2))


def changes_for(structure: Structure, choices: Choices) -> Changes:
    """A place that has no choice stays as it is."""
    changes, turned = Changes(), structure.turned
    if structure.stream is not None:
        changes.stream(structure.stream, choices[STREAM], {one: choices[one.name] for one in turned})
    for norm in (one for one in structure.norms if one.name in choices and one not in turned):
        changes.norm(norm, choices[norm.name])
    for heads in (one for one in structure.heads if one.name in choices):
        changes.heads(heads, choices[heads.name])
    for hidden in (one for one in structure.hidden if one.name in choices):
        changes.hidden(hidden, choices[hidden.name])
    return changes


def by_head(maps: Tensor, x: Tensor) -> Tensor:
    """Multiplies each head of x [..., heads * size] by its matrix. With fewer matrices, neighbours share one."""
    count, size, maps = len(maps), maps.shape[-1], maps.to(x)
    if count == 1:
        return (x.reshape(-1, size) @ maps[0]).view(x.shape)
    return torch.einsum("...hgi,hij->...hgj", x.unflatten(-1, (count, -1, size)), maps).reshape(x.shape)


def _across(change: _Change, matrix: Tensor) -> Tensor:
    return change(matrix.mT).mT


def _at(places: Tensor, change: _Change, x: Tensor) -> Tensor:
    """Changes only some channels."""
    is_all = len(places) == x.shape[-1]
    return change(x) if is_all else x.index_copy(-1, places, change(x.index_select(-1, places)))


def _in_order(order: Tensor, x: Tensor) -> Tensor:
    return x.take_along_dim(order.to(x.device), -1)


def _times(factors: Tensor, x: Tensor) -> Tensor:
    return x * factors.to(x)


def _replaced(values: Tensor, x: Tensor) -> Tensor:
    return values.to(x)
