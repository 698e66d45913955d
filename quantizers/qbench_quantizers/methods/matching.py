"""Corrects each weight so that, on the quantized model's inputs, it gives the float model's outputs.

This is the aim of Qronos (Zhang et al., 2025) and GPTAQ (Li et al., 2025). Here it is a least-squares problem that is
solved before the weight is rounded. A layer whose output is added to a residual stream is matched after that sum, so it
also cancels what it can of the stream's error.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qbench_quantizers.forms import Kind
from qbench_quantizers.layers.blocks import blocks_of
from qbench_quantizers.layers.mapped import Read
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.methods.calibration import Inputs, real_rows, watching
from qbench_quantizers.methods.gptq import factorize, median_diagonal
from qbench_quantizers.methods.stages import FinishedError, Group, Stage, tensors_in

# (a batch's index, the matrix of a stack, how many products came before) -> how much each row of the input counts
Weigh = Callable[[int, int | None, int], Tensor | None]

_SUM_TOLERANCE = 0.05
_DAMP = 0.01
_JUDGED_ROWS = 4096  # enough of a head's to judge its correction by


class Sum(NamedTuple):
    """Where a layer's output, times `gain`, has been added to a residual stream."""

    module: nn.Module
    is_output: bool  # of that module; otherwise its input
    gain: float = 1.0

    @contextmanager
    def watching(self, see: Callable[[Tensor], None]) -> Iterator[None]:
        def hook(_: nn.Module, args: Any, kwargs: Any, *output: Any) -> None:
            for tensor in tensors_in(output or (args, kwargs))[:1]:
                see(tensor)

        register = self.module.register_forward_hook if self.is_output else self.module.register_forward_pre_hook
        with register(hook, with_kwargs=True):
            yield


def find_sums(stage: Stage, refs: Mapping[str, ParameterRef]) -> dict[Group, Sum]:
    """Finds the sums by trial: noise that is added to a layer's output must arrive there unchanged but for a factor."""
    alone = {group: refs[group[0]] for group in stage.groups if len(group) == 1}
    layers = {group: ref.layers[0] for group, ref in alone.items() if ref.kind == Kind.LAYER and len(ref.layers) == 1}
    if stage.recording is None or not layers:
        return {}
    widths = {alone[group].shape[0] for group in layers}
    places = [Sum(one, is_output) for one in stage.scope.modules() for is_output in (False, True)]

    def trace(layer: nn.Module | None = None, noise: Tensor | float = 0.0) -> list[tuple[Sum, Tensor]]:
        seen: list[tuple[Sum, Tensor]] = []

        def see(place: Sum, x: Tensor) -> None:
            if x.ndim and x.shape[-1] in widths:
                seen.append((place, x.clone()))

        with ExitStack() as stack:
            if layer is not None:
                stack.enter_context(
                    layer.register_forward_hook(lambda _, __, out: out + noise if torch.is_tensor(out) else out)
                )
            for place in places:
                stack.enter_context(place.watching(partial(see, place)))
            stage.outputs(stage.first_batch)
        return seen

    plain = trace()
    counts = Counter(place for place, _ in plain)
    before = {place: value for place, value in plain if counts[place] == 1 and value.is_floating_point()}
    last, found = before.get(Sum(stage.scope, True)), dict[Group, Sum]()
    for group, layer in layers.items():
        own = before.get(Sum(layer, True))
        if own is None or last is None or own.shape[-1] != last.shape[-1] or own.numel() != last.numel():
            continue
        generator = torch.Generator().manual_seed(0)
        noise = torch.randn(own.shape, generator=generator, dtype=torch.float32, device="cpu").to(own)
        noise *= last.float().square().mean().sqrt() / 4
        for place, value in trace(layer, noise):
            if place in before and value.numel() == own.numel() and value.shape == before[place].shape:
                gain = _factor(value - before[place], noise)
                if gain and not _factor(before[place], own):
                    found[group] = place._replace(gain=gain)
                    break
    return found


def _factor(found: Tensor, source: Tensor) -> float | None:
    """The number by which `found` is a multiple of `source`, if there is one."""
    found, source = found.flatten().float(), source.flatten().float()
    factor = found.dot(source) / source.dot(source)
    return float(factor) if (found - factor * source).norm() < _SUM_TOLERANCE * found.norm() else None


class FloatValues:
    """What the float model has at the inputs of weights, or at their sums: by weight and batch, for each product."""

    def __init__(self, model: nn.Module, most_bytes: int) -> None:
        """No batch is begun once `most_bytes` are held. A split model's values wait on disk, under the same bound."""
        self._most_bytes = most_bytes
        self._scratch = split.scratch if (split := blocks_of(model)) else None
        self._reads: dict[tuple[str, int], list[Read]] = {}
        self._bytes, self.batch_count = 0, 0

    def add(self, name: str, batch: int, rows: Tensor) -> None:
        if batch >= self.batch_count and self._bytes > self._most_bytes:
            return
        self._bytes, self.batch_count = self._bytes + rows.nbytes, max(self.batch_count, batch + 1)
        reads = self._reads.setdefault((name, batch), [])
        if self._scratch is None:
            reads.append(rows.detach().to("cpu", copy=True).detach)
        else:
            slot = id(self), sum(map(len, self._reads.values()))  # the next stage writes over this one's
            reads.append(self._scratch.put(rows, slot))

    def get(self, name: str, batch: int, number: int, like: Tensor) -> Tensor | None:
        """None unless the float model had a tensor of that shape there."""
        reads = self._reads.get((name, batch), [])
        rows = reads[number]() if number < len(reads) else None
        return None if rows is None or rows.shape != like.shape else rows.to(like.device, torch.float32)

    def batches(self, name: str) -> Iterator[tuple[int, int, Tensor]]:
        for (own, batch), reads in self._reads.items():
            yield from ((batch, number, read()) for number, read in enumerate(reads) if own == name)

    def clear(self) -> None:
        self._reads, self._bytes, self.batch_count = {}, 0, 0

    def watch(
        self, stack: ExitStack, stage: Stage, refs: Mapping[str, ParameterRef], sums: Mapping[Group, Sum], index: int
    ) -> None:
        """Records one batch's run of the stage, until the stack is closed."""
        batch = stage.batches[index]
        plain = {
            group[0]: refs[group[0]] for group in stage.groups if group not in sums and len(refs[group[0]].shape) == 2
        }
        stack.enter_context(watching(plain, batch, lambda name, rows, _: self.add(name, index, rows)))
        for group, place in sums.items():
            see = partial(lambda name, x: self.add(name, index, real_rows(batch, x, None)), group[0])
            stack.enter_context(place.watching(see))


class Factors(NamedTuple):
    """A Hessian as `factorize` gives it. The strong columns come last, where they take all that they can explain."""

    order: Tensor
    shares: Tensor
    pivots: Tensor

    @classmethod
    def of(cls, hessian: Tensor) -> "Factors":
        order = hessian.diagonal().argsort(stable=True)
        shares, pivots = factorize(hessian, order, _DAMP, by_median=True)
        return cls(order, shares, pivots * median_diagonal(hessian))


class Misses:
    """The products of what the quantized model misses with a layer's inputs, for each half of the data."""

    def __init__(self, *, in_outputs: bool) -> None:
        """What is missed is the layer's output, or else its input."""
        self._in_outputs = in_outputs
        self._products: dict[int, Tensor] = {}
        self._tokens: Counter[int] = Counter()

    def add(self, half: int, missed: Tensor, rows: Tensor) -> None:
        with torch.autocast(rows.device.type, enabled=False):
            product = missed.T @ rows
        self._products[half] = self._products[half].add_(product) if half in self._products else product
        self._tokens[half] += len(rows)

    def corrected(self, weights: Sequence[Tensor], factors: Factors) -> list[Tensor]:
        """The weights that make up for it best. A change is trusted only as far as the two halves agree on it."""
        if len(self._tokens) < 2:
            return list(weights)
        (order, shares, pivots), whole = factors, torch.cat([weight.float() for weight in weights])
        solve = partial(torch.linalg.solve_triangular, left=False, unitriangular=True)
        # Against inputs that are made uncorrelated and equally strong, each column is fitted by itself.
        halves = [
            solve(shares, self._products.pop(half)[:, order], upper=False).div_(count * pivots.sqrt())
            for half, count in self._tokens.items()
        ]
        first, second = (count / self._tokens.total() for count in self._tokens.values())
        mean, noise = first * halves[0] + second * halves[1], (halves[0] - halves[1]).mul_((first * second) ** 0.5)
        sample = whole[:: -(-len(whole) // _JUDGED_ROWS)]
        trust = _trust(*((one if self._in_outputs else sample @ one).square() for one in (mean, noise)))
        change = solve(shares.T, mean.mul_(trust / pivots.sqrt()), upper=True)[:, order.argsort()]
        whole += change if self._in_outputs else whole @ change
        return list(whole.split([len(weight) for weight in weights]))


def _trust(squares: Tensor, noise: Tensor) -> Tensor:
    """The share of each column's squares that is not noise: a Wiener filter. Each row has an equal say.

    Columns of like strength are judged together, in runs that grow longer from the last.
    """
    says = squares.sum(1).reciprocal().nan_to_num(0.0, 0.0)
    total, noisy = says @ squares, says @ noise
    trust, stop, size = torch.empty_like(total), len(total), 1
    while stop:
        run = slice(max(stop - size, 0), stop)
        trust[run] = 1 - noisy[run].sum() / total[run].sum()
        stop, size = run.start, 2 * size
    return trust.nan_to_num(0.0, 0.0, 0.0).clamp(min=0)


def collect(
    stage: Stage, group: Group, ref: ParameterRef, place: Sum | None, floats: FloatValues, weigh: Weigh
) -> tuple[dict[int | None, Inputs], Misses]:
    """Runs the stage as far as the group needs, for its inputs and what those miss."""
    seen, misses = dict[int | None, Inputs](), Misses(in_outputs=place is not None)
    waiting: list[tuple[Tensor, Tensor | float]] = []  # the inputs and the roots of their weights, until the sum

    def compare(index: int, number: int, found: Tensor, rows: Tensor, roots: Tensor | float) -> None:
        if (wanted := floats.get(group[0], index, number, found)) is None:
            return
        missed = (wanted - found).mul_(roots / (place.gain if place else 1))
        if floats.batch_count > 1:
            misses.add(2 * index // floats.batch_count, missed, rows)
            return
        for half, parts in enumerate(zip(missed.chunk(2), rows.chunk(2), strict=True)):
            misses.add(half, *parts)

    def see(index: int, counts: Counter[int | None], _: str, found: Tensor, matrix: int | None) -> None:
        number, counts[matrix] = counts[matrix], counts[matrix] + 1
        weights = weigh(index, matrix, number)
        roots = 1.0 if weights is None or len(weights) != len(found) else weights.to(found.device).sqrt()[:, None]
        rows = found.float() * roots
        if matrix not in seen:
            seen[matrix] = Inputs(rows, keeps_hessian=True)
        seen[matrix].add(rows)
        if place is not None:
            waiting.append((rows, roots))
        elif matrix is None:
            compare(index, number, found, rows, roots)
            if counts[None] == stage.products[group[0]][index]:
                raise FinishedError

    def see_sum(index: int, total: Tensor) -> None:
        found = real_rows(stage.batches[index], total, None)
        if len(waiting) == 1 and len(waiting[0][0]) == len(found):
            compare(index, 0, found, *waiting[0])
        raise FinishedError

    for index, batch in enumerate(stage.batches):
        waiting.clear()
        with ExitStack() as stack, suppress(FinishedError):
            stack.enter_context(watching({group[0]: ref}, batch, partial(see, index, Counter())))
            if place is not None:
                stack.enter_context(place.watching(partial(see_sum, index)))
            stage.run(index)
    return seen, misses
