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
T = {"sums": True, "damp": 0.01, "parts": True, "log": None}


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
    if stage.recording is None or not layers or not T["sums"]:
        return {}
    places = [Sum(one, is_output) for one in stage.scope.modules() for is_output in (False, True)]

    def trace(layer: nn.Module | None = None, noise: Tensor | None = None) -> list[tuple[Sum, Tensor]]:
        seen: list[tuple[Sum, Tensor]] = []
        with ExitStack() as stack:
            if layer is not None:
                stack.enter_context(layer.register_forward_hook(lambda _, __, output: output + noise))
            for place in places:
                stack.enter_context(place.watching(partial(lambda at, x: seen.append((at, x.clone())), place)))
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
            for one in _after(refs[group[0]], place):
                stack.enter_context(one.watching(see))


class Factors(NamedTuple):
    """A Hessian as `factorize` gives it. The strong columns come last, where they take all that they can explain."""

    order: Tensor
    shares: Tensor
    pivots: Tensor

    @classmethod
    def of(cls, hessian: Tensor) -> "Factors":
        order = hessian.diagonal().argsort(stable=True)
        shares, pivots = factorize(hessian, order, T["damp"], by_median=True)
        return cls(order, shares, pivots * median_diagonal(hessian))


class Misses:
    """The products of what the quantized model misses with a layer's inputs, for each half of the data.

    They are kept in two parts that add up to the whole, since one is far less noisy than the other.
    """

    def __init__(self, *, in_outputs: bool) -> None:
        """What is missed is the layer's output, or else its input."""
        self._in_outputs = in_outputs
        self._products: dict[int, Tensor] = {}  # each is [parts, width of what is missed, in]
        self._tokens: Counter[int] = Counter()

    def add(self, half: int, parts: Sequence[tuple[Tensor, Tensor]]) -> None:
        """Each part is what is missed [tokens, width], and the inputs [tokens, in]."""
        if half not in self._products:
            self._products[half] = parts[0][0].new_zeros(len(parts), *(one.shape[1] for one in parts[0]))
        for total, (missed, rows) in zip(self._products[half], parts, strict=True):
            total += missed.T @ rows
        self._tokens[half] += len(parts[0][0])

    def corrected(self, weights: Sequence[Tensor], factors: Factors) -> list[Tensor]:
        """The weights that make up for it best. A change is trusted only as far as the two halves agree on it."""
        if len(self._products) < 2:
            return list(weights)
        (order, shares, pivots), whole = factors, torch.cat([weight.float() for weight in weights])
        solve = partial(torch.linalg.solve_triangular, left=False, unitriangular=True)
        halves = []
        for half, count in self._tokens.items():
            products = self._products.pop(half)
            # Against inputs that are made uncorrelated and equally strong, each column is fitted by itself.
            own = solve(shares, products.flatten(0, 1)[:, order], upper=False).div_(count * pivots.sqrt())
            own = own.view(products.shape)
            halves.append(own if self._in_outputs else torch.stack([whole @ part for part in own]))
        first, second = (count / self._tokens.total() for count in self._tokens.values())
        mean, noise = first * halves[0] + second * halves[1], (halves[0] - halves[1]).mul_((first * second) ** 0.5)
        if not T["parts"]:
            mean, noise = mean.sum(0, keepdim=True), noise.sum(0, keepdim=True)
        whole[:, order] += solve(shares.T, _trusted(mean, noise) / pivots.sqrt(), upper=True)
        return list(whole.split([len(weight) for weight in weights]))


def _trusted(parts: Tensor, noise: Tensor) -> Tensor:
    """The best guess at the sum of `parts` [parts, out, in], given a sample of their noise: a Wiener filter.

    Columns of like strength are judged together, in runs that grow from the last. Each row has an equal say.
    """
    says = parts.square().sum((0, 2)).rsqrt().nan_to_num(0.0, 0.0)[:, None]
    found, stop, size = torch.empty_like(parts[0]), parts.shape[2], 1
    while stop:
        run = slice(max(stop - size, 0), stop)
        total, noisy = (one @ one.T for one in ((part[..., run] * says).flatten(1).double() for part in (parts, noise)))
        trust = (1 - torch.linalg.pinv(total, hermitian=True, rtol=1e-6) @ noisy.sum(1)).clamp(0, 1)
        if T["log"] is not None and size in (1, 8, 128):
            T["log"].append([round(float(p), 2) for p in trust])
        found[:, run] = (parts[..., run] * trust.to(parts)[:, None, None]).sum(0)
        stop, size = run.start, 2 * size
    return found


def collect(
    stage: Stage, group: Group, ref: ParameterRef, place: Sum | None, floats: FloatValues, weigh: Weigh
) -> tuple[dict[int | None, Inputs], Misses]:
    """Runs the stage as far as the group needs, for its inputs and what those miss."""
    seen, misses = dict[int | None, Inputs](), Misses(in_outputs=place is not None)
    waiting: list[tuple[Tensor, Tensor | float]] = []  # the inputs and the roots of their weights, until the sum
    at_sum: list[Tensor] = []  # what is missed in the layer's own output, then in the sum

    def missed(index: int, number: int, found: Tensor, roots: Tensor | float) -> Tensor | None:
        wanted = floats.get(group[0], index, number, found)
        return None if wanted is None else (wanted - found).mul_(roots)

    def add(index: int, *parts: tuple[Tensor, Tensor]) -> None:
        with torch.autocast(parts[0][0].device.type, enabled=False):
            if floats.batch_count > 1:
                misses.add(2 * index // floats.batch_count, parts)
                return
            for half in range(min(2, len(parts[0][0]))):
                misses.add(half, [(left.chunk(2)[half], right.chunk(2)[half]) for left, right in parts])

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
            if (lost := missed(index, number, found, roots)) is not None:
                add(index, (lost, -lost), (lost, rows + lost))  # the inputs are noise plus the float model's
            if counts[None] == stage.products[group[0]][index]:
                raise FinishedError

    def see_after(index: int, gain: float, value: Tensor) -> None:
        if len(waiting) != 1:
            raise FinishedError
        (rows, roots), found = waiting[0], real_rows(stage.batches[index], value, None)
        if len(rows) != len(found) or (lost := missed(index, len(at_sum), found, roots)) is None:
            raise FinishedError
        at_sum.append(lost / gain)
        if len(at_sum) == 2:
            add(index, (at_sum[0], rows), (at_sum[1] - at_sum[0], rows))
            raise FinishedError

    for index, batch in enumerate(stage.batches):
        waiting.clear()
        at_sum.clear()
        with ExitStack() as stack, suppress(FinishedError):
            stack.enter_context(watching({group[0]: ref}, batch, partial(see, index, Counter())))
            for one in _after(ref, place) if place is not None else ():
                stack.enter_context(one.watching(partial(see_after, index, one.gain)))
            stage.run(index)
    return seen, misses


def _after(ref: ParameterRef, place: Sum) -> tuple[Sum, Sum]:
    """A layer's own output, and its sum."""
    return Sum(ref.layers[0], is_output=True), place
