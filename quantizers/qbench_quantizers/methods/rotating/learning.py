"""Chooses the rotations and scales of `spinquant`, which are those with the least estimate in `cost`."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from qbench_quantizers.common import progress
from qbench_quantizers.methods.rotating.changes import STREAM, Changes, Choices, by_head, changes_for
from qbench_quantizers.methods.rotating.cost import BLOCK, Product, Rounding, Source, product_cost
from qbench_quantizers.methods.rotating.descent import Term, descend
from qbench_quantizers.methods.rotating.fixed import keeping_mean, spreading
from qbench_quantizers.methods.rotating.statistics import Seen, Statistics
from qbench_quantizers.methods.rotating.structure import Heads, Hidden, Matrix, Norm, Stream, Structure
from qbench_quantizers.planning.roles import Role

_LINES = 512  # the rows or columns that stand for a weight while the stream's rotation is learned
_BALANCES = (0, 0.25, 0.5)  # the powers of `_balancing` that a head's map may start from
_RIDGE = 0.01


class _Judged(NamedTuple):
    cost: float
    rotation: Tensor
    scales: list[Tensor]  # the best for each norm


class Learner:
    """Chooses the stream's rotation and the norms' gains, and then the rest for the weights as those leave them."""

    def __init__(self, structure: Structure, statistics: Statistics, rounding: Rounding, steps: int) -> None:
        self._structure, self._statistics, self._rounding, self._steps = structure, statistics, rounding, steps
        self._device, self._random = statistics.device, torch.Generator().manual_seed(0)
        self._remaining: dict[Matrix, Tensor] = {}  # of the input that each matrix of values will have
        self._choices: Choices = {}

    def choices(self) -> Choices:
        structure, choices = self._structure, self._choices
        if structure.stream is not None:
            choices[STREAM] = self._learn_stream(structure.stream)
        for norm in structure.norms:
            choices[norm.name] = self._gain(norm)
        earlier = changes_for(structure, choices)
        for hidden in structure.hidden:
            choices[hidden.name] = self._for_hidden(hidden, earlier)
        for done, heads in enumerate(structure.heads, 1):
            choices[heads.name] = self._learn_heads(heads, earlier)
            progress.report("rotating", (1 + done / len(structure.heads)) / 2)
        return choices

    def _product(self, weight: Tensor, seen: Seen | None) -> Product:
        """An input that calibration never gave is taken to be alike in all its columns."""
        weight = weight.to(self._device)
        if seen is None:
            return Product(self._rounding, weight, [torch.eye(weight.shape[1]).to(weight)], None)
        samples = torch.cat(seen.samples).to(weight) if seen.samples else None
        return Product(self._rounding, weight, [band.hessian.to(weight) for band in seen.bands], samples)

    def _after(self, norm: Norm) -> Product:
        """A norm's output, and its readers as they are in the model. A router stays float, and does not count."""
        readers = [one for one in norm.readers if one.role != Role.ROUTER] or norm.readers
        rows = [self._weighed(one.values(), self._statistics.costs(one)).flatten(0, -2) for one in readers]
        return self._product(torch.cat(rows), self._statistics.shared_input(norm.readers))

    def _weighed(self, weight: Tensor, costs: Tensor) -> Tensor:
        return weight.to(self._device) * costs.clamp(min=0).sqrt()[:, None]

    def _without_gain(self, norm: Norm) -> Product:
        return self._after(norm).scaled(torch.where(norm.gain == 0, 1e-6, norm.gain).to(self._device))

    def _gain(self, norm: Norm) -> Tensor:
        is_turned = norm in self._structure.turned
        product = self._without_gain(norm).mapped(self._choices[STREAM][None]) if is_turned else self._after(norm)
        scales = product.best_scales()[0]
        for heads in (one for one in self._structure.heads if one.values in norm.readers):
            self._remaining[heads.values] = product.scaled(scales).remaining()
        return norm.storable((1 if is_turned else norm.gain.to(scales)) / scales)

    def _output(self, matrix: Matrix, earlier: Changes) -> Tensor:
        """A weight that writes to the stream, as the earlier changes leave it, and weighed by its rows' costs."""
        costs, curvature = self._statistics.costs(matrix), self._statistics.curvature(matrix)
        if (rotation := self._choices.get(STREAM)) is not None and curvature is not None:
            costs = ((curvature[0] @ rotation) * rotation).sum(0)
        return self._weighed(earlier.matrix(matrix), costs)

    def _for_hidden(self, hidden: Hidden, earlier: Changes) -> Tensor:
        weight, seen = self._output(hidden.output, earlier), self._statistics.inputs.get(hidden.name, {})
        if not hidden.scales:
            return weight.square().sum(-2).argsort(stable=True)
        if weight.ndim == 2:
            return self._product(weight, seen.get(None)).best_scales()[0]
        return torch.stack([self._product(one, seen.get(index)).best_scales()[0] for index, one in enumerate(weight)])

    def _learn_heads(self, heads: Heads, earlier: Changes) -> Tensor:
        """A map that balances the sizes of a head's values against their costs, and then a learned rotation."""
        (count, size), statistics = heads.rows.shape, self._statistics
        identity = torch.eye(size, dtype=torch.float32, device=self._device).repeat(count, 1, 1)
        if (curvature := statistics.curvature(heads.values)) is None:
            return identity
        values = earlier.matrix(heads.values)[heads.rows.flatten()].to(self._device)
        if (remaining := self._remaining.get(heads.values)) is None:
            remaining = self._product(values, statistics.shared_input([heads.values])).remaining()
        source, rows = Source(values, remaining, curvature), values.view(count, size, -1)
        output = self._product(self._output(heads.output, earlier), statistics.shared_input([heads.output]))

        def under(maps: Tensor) -> tuple[Product, Source]:
            return output.mapped(maps), source.mapped(maps, torch.linalg.inv(maps))

        def cost(maps: Tensor) -> float:
            product, moved = under(maps)
            return product.cost() + float(moved.cost())

        balance, spread = _balancing(rows @ rows.mT, curvature), spreading(size).to(values)
        start = min((_power(balance, power).float() @ spread for power in _BALANCES), key=cost)
        product, moved = under(start)
        terms: list[Term] = [partial(_read_cost, product, product.remaining(), 1.0), partial(_source_cost, moved)]
        return min([start, start @ descend(terms, identity, self._steps)], key=cost)

    def _learn_stream(self, stream: Stream) -> Tensor:
        """The head does not count, as it is usually kept in more bits."""
        inner = [one for one in self._structure.turned if not any(reader.role == Role.HEAD for reader in one.readers)]
        products = [self._thinned(self._without_gain(one)) for one in inner]
        sources = [source for one in stream.writers if (source := self._source(one)) is not None]
        judged = partial(_judge, products, sources)
        starts = [spreading(stream.width), torch.eye(stream.width, dtype=torch.float32)]
        if products and not self._rounding.activations:  # the weights' main axes put like sizes into each block
            moments = sum(one.weight.T @ one.weight * one.remaining().mean() for one in products)
            starts.append(torch.linalg.eigh(moments).eigenvectors)
        start = min((judged(keeping_mean(stream, one.to(self._device))) for one in starts), key=lambda one: one.cost)
        terms: list[Term] = [partial(_source_cost, one) for one in sources]
        for product, scales in zip(products, start.scales, strict=True):
            remaining = product.mapped(start.rotation[None]).scaled(scales).remaining()
            terms.append(partial(_read_cost, product, remaining, scales))
        kept = start.rotation.new_full((stream.width,), stream.width**-0.5) if stream.centres else None
        learned = judged(descend(terms, start.rotation[None], self._steps, kept)[0])
        return (learned if learned.cost < start.cost else start).rotation

    def _thinned(self, product: Product) -> Product:
        lines, factors = self._sample(product.weight.square().sum(1), _LINES)
        return replace(product, weight=self._weighed(product.weight[lines], factors))

    def _source(self, writer: Matrix) -> Source | None:
        """Some of a writer's blocks of columns. The experts of a stack are laid side by side."""
        seen, curvature = self._statistics.inputs.get(writer.name), self._statistics.curvature(writer)
        if not seen or curvature is None or writer.shape[-1] < BLOCK:
            return None
        weight, width = writer.values(), writer.shape[-1] // BLOCK * BLOCK
        parts = [self._product(weight if index is None else weight[index], one) for index, one in seen.items()]
        parts = [one.scaled(one.best_scales()[0]) for one in parts]
        blocks = torch.cat([one.weight[:, :width] for one in parts], 1).unflatten(1, (-1, BLOCK))
        remaining = torch.cat([one.remaining()[:width] for one in parts]).view(-1, BLOCK) / len(parts)
        lines, factors = self._sample(blocks.square().sum((0, 2)) * remaining.sum(1), _LINES // BLOCK)
        return Source(blocks[:, lines].flatten(1), (remaining[lines] * factors[:, None]).flatten(), curvature)

    def _sample(self, costs: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """Picks lines by their share of the cost. The factors make their sum an estimate of all the lines' sum."""
        chances = (count * costs / costs.sum()).clamp(max=1).nan_to_num(1.0)
        chances = chances if len(costs) > count else torch.ones_like(costs)
        [lines] = torch.where(torch.rand(len(costs), generator=self._random).to(costs) < chances)
        return lines, 1 / chances[lines]


def _judge(products: Sequence[Product], sources: Sequence[Source], rotation: Tensor) -> _Judged:
    found = [one.mapped(rotation[None]).best_scales() for one in products]
    cost = sum(cost for _, cost in found) + sum(float(_source_cost(one, rotation[None])) for one in sources)
    return _Judged(cost, rotation, [scales for scales, _ in found])


def _read_cost(product: Product, remaining: Tensor, scales: Tensor | float, turns: Tensor) -> Tensor:
    """The cost of a product whose input is turned and then scaled, with `remaining` taken to stay as it is."""
    samples = None if product.samples is None else by_head(turns, product.samples) / scales
    return product_cost(product.rounding, by_head(turns, product.weight) * scales, remaining, samples)


def _source_cost(source: Source, turns: Tensor) -> Tensor:
    return source.mapped(turns, turns.mT).cost()


def _balancing(moments: Tensor, curvature: Tensor) -> Tensor:
    """The P for which P moments P = curvature. Under its root, the rows' sizes and costs have the least product."""
    root, inverse = (_power(_ridged(moments), power) for power in (0.5, -0.5))
    return inverse @ _power(root @ _ridged(curvature) @ root, 0.5) @ inverse


def _ridged(matrices: Tensor) -> Tensor:
    """In float64, with a mean eigenvalue near 1 and none near 0."""
    means = matrices.diagonal(dim1=1, dim2=2).mean(1)[:, None, None].clamp(min=1e-30)
    return (matrices / means + _RIDGE * torch.eye(matrices.shape[-1]).to(matrices)).double()


def _power(matrices: Tensor, power: float) -> Tensor:
    values, vectors = torch.linalg.eigh(matrices)
    raised: Tensor = (vectors * values[:, None] ** power) @ vectors.mT
    return raised
