"""Finds where scales on a layer's input can be folded into the norm or linear layer that makes that input.

No architecture is trusted by name. Multiplying by a power of two does not round, so a fold is tried with such factors
and accepted only if no bit of the outputs changes. A residual branch, a second reader, a nonlinearity, a clamp or a
norm that adds 1 to its weight all show.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from enum import Enum
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from qbench_quantizers.kinds import is_transposed, packable_base
from qbench_quantizers.layers.blocks import loaded
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.methods.calibration import changing_input
from qbench_quantizers.methods.stages import Group, Stage, agree, tensors_in

_CANDIDATES = 4  # of the layers that ran last before a group
_LARGEST_EXPONENT = 20  # far enough to run into any clamp
_FLOAT16_ROOM = 2.0**14


@dataclass(frozen=True, eq=False)
class Fold:
    readers: Sequence[nn.Module]
    producer: nn.Module
    sources: Tensor  # for each column of the readers' input, the producer's channel that it comes from
    probe: Tensor  # a power of two for each of the producer's channels

    def divisors(self, scales: Tensor) -> Tensor:
        """The divisor of each of the producer's channels. A norm's is the nearest that its dtype can carry out."""
        weight = self.producer.get_parameter("weight").detach()
        divisors = torch.ones(len(self.probe), dtype=torch.float32, device=weight.device)
        divisors[self.sources] = scales.to(divisors)
        if weight.ndim > 1:
            return divisors
        exact = weight.float() / (weight.float() / divisors).to(weight.dtype).float()
        return torch.where(weight == 0, divisors, torch.where(exact.isfinite() & (exact > 0), exact, 1))

    def apply(self, divisors: Tensor, *, weight_too: bool) -> None:
        for parameter, shape in _channels(self.producer):
            if weight_too or parameter is not self.producer.weight:
                assign(parameter, loaded(parameter).detach() / divisors.view(shape))


def find_folds(
    stages: Sequence[Stage], refs: Mapping[str, ParameterRef], scaled: Callable[[Group], bool], packed: set[nn.Module]
) -> dict[Group, Fold]:
    """Finds a fold for each group that is `scaled`, without changing the model. `packed` has the layers to pack."""
    model = stages[0].model
    folds: dict[Group, Fold] = {}
    names = {module: name for name, module in model.named_modules()}
    holders = Counter(id(one) for module in names for one in module.parameters(recurse=False))
    recordings = {stage.recording for stage in stages}
    samples = {one: max(stage.first_batch for stage in stages if stage.recording is one) for one in recordings}
    for stage in stages:
        own = {layer for name in stage.names for layer in refs[name].layers}
        producers = [
            module
            for module in stage.scope.modules()
            if _can_produce(module, holders) and (module in own or module not in packed)
        ]
        groups = {group: [layer for name in group for layer in refs[name].layers] for group in stage.groups}
        groups = {
            group: readers
            for group, readers in groups.items()
            if scaled(group) and len(readers) == len(group) and all(map(_is_linear, readers))
        }
        batch = samples[stage.recording] if stage.recording else stage.first_batch
        if groups and producers:
            folds |= _Prober(stage, batch, producers, names).find(groups)
        if stage.recording:
            stage.recording.advance(stage.scope, [batch])

    # A block may also hand values to others behind its outputs' back, as those that share keys and values do. And
    # another kind of input may take another path through the model.
    whole = Stage(model, stages[0].batches, model)
    unlike = {_outline((one.args, one.kwargs)): index for index, one in reversed(list(enumerate(whole.batches)))}
    for batch in sorted({*samples.values(), *unlike.values()}):
        if folds and not _hold_together(whole, batch, list(folds.values())):
            kinds = defaultdict(list)
            for fold in folds.values():
                kinds[re.sub(r"\d+", "", names[fold.producer])].append(fold)
            sound = {fold for kind in kinds.values() if _hold_together(whole, batch, kind) for fold in kind}
            folds = {group: fold for group, fold in folds.items() if fold in sound}
    return folds


class _Prober:
    """Tries folds on one batch in one stage."""

    def __init__(
        self, stage: Stage, batch: int, producers: Sequence[nn.Module], names: Mapping[nn.Module, str]
    ) -> None:
        self._stage, self._batch, self._producers, self._names = stage, batch, producers, names
        self._expected: list[Tensor] = []

    def find(self, groups: Mapping[Group, Sequence[nn.Module]]) -> dict[Group, Fold]:
        ran: list[nn.Module] = []
        before: dict[nn.Module, list[nn.Module]] = {}
        peaks: dict[nn.Module, float] = {}

        def produced(module: nn.Module, args: Any, output: Any) -> None:
            if torch.is_tensor(output) and output.numel() and output.shape[-1:] == (_width(module, out=True),):
                ran.append(module)
                peaks[module] = max(peaks.get(module, 0), float(output.abs().max()))

        def read(module: nn.Module, x: Tensor) -> None:
            before.setdefault(module, list(dict.fromkeys(reversed(ran))))
            peaks[module] = max(peaks.get(module, 0), float(x.abs().max()) if x.numel() else 0)

        idle = {one for one in self._stage.scope.modules() if any(True for _ in one.parameters(recurse=False))}
        with ExitStack() as hooks:
            for module in list(idle):
                hooks.enter_context(module.register_forward_pre_hook(lambda one, _: idle.discard(one)))
            for producer in self._producers:
                hooks.enter_context(producer.register_forward_hook(produced))
            for readers in groups.values():
                hooks.enter_context(changing_input(readers[0], partial(read, readers[0])))
            self._expected = tensors_in(self._stage.outputs(self._batch))
        if idle:  # A layer that did not run, such as an expert that had no token, might read any of these values.
            return {}

        folds: dict[Group, Fold] = {}
        for group, readers in groups.items():
            taken = {fold.producer for fold in folds.values()}
            options = [
                Fold(readers, producer, sources, _probe(producer, max(peaks[producer], peaks[readers[0]])))
                for producer in before.get(readers[0], [])[:_CANDIDATES]
                for sources in self._ways(producer, readers[0])
                if producer not in taken
            ]
            if fold := next(filter(self._is_exact, options), None):
                folds[group] = fold
        return folds

    def _ways(self, producer: nn.Module, reader: nn.Module) -> Iterator[Tensor]:
        """Possible `sources`: all the producer's channels, or the end of a fused layer's, with heads repeated."""
        channels, width = _width(producer, out=True), _width(reader, out=False)
        if channels == width:
            yield torch.arange(width)
        if not _is_linear(producer):
            return
        attention = self._stage.model.get_submodule(self._names[reader].rpartition(".")[0])
        head, repeats = getattr(attention, "head_dim", None), getattr(attention, "num_key_value_groups", None)
        if isinstance(head, int) and isinstance(repeats, int) and repeats > 1 and not width % (head * repeats):
            if channels >= width // repeats:
                values = torch.arange(channels - width // repeats, channels)
                yield values.view(-1, head).repeat_interleave(repeats, 0).flatten()
        elif channels > width:
            yield torch.arange(channels - width, channels)

    def _is_exact(self, fold: Fold) -> bool:
        """Whether the fold leaves the outputs unchanged. The readers' weights change too, as others may use them."""
        fold.probe[~torch.isin(torch.arange(len(fold.probe)), fold.sources)] = 1
        columns = 1.0 + torch.arange(len(fold.sources)) % 2
        with ExitStack() as stack:
            for parameter, shape in _channels(fold.producer):
                stack.enter_context(_multiplied(parameter, fold.probe.view(shape)))
            for reader in fold.readers:
                weight = reader.get_parameter("weight")
                stack.enter_context(_multiplied(weight, columns[:, None] if is_transposed(reader) else columns))
                stack.enter_context(changing_input(reader, partial(_times, 1 / (fold.probe[fold.sources] * columns))))
            return _gives(self._stage, self._batch, self._expected, [fold])


def _outline(value: Any) -> object:
    """What a forward is likely to branch on: which arguments it gets, its flags, and sizes to a factor of two."""
    if torch.is_tensor(value):
        return value.dtype, tuple(size.bit_length() for size in value.shape)
    if isinstance(value, Mapping):
        return tuple((key, _outline(part)) for key, part in value.items())
    if isinstance(value, tuple | list):
        return tuple(map(_outline, value))
    return value if isinstance(value, int | float | str | Enum) else type(value)


def _hold_together(whole: Stage, batch: int, folds: Sequence[Fold]) -> bool:
    expected = tensors_in(whole.outputs(batch))
    with ExitStack() as hooks:
        for fold in folds:
            hooks.enter_context(fold.producer.register_forward_hook(partial(_output_times, fold.probe)))
            for reader in fold.readers:
                hooks.enter_context(changing_input(reader, partial(_times, 1 / fold.probe[fold.sources])))
        return _gives(whole, batch, expected, folds)


def _gives(stage: Stage, batch: int, expected: Sequence[Tensor], folds: Sequence[Fold]) -> bool:
    # Only float16 has values so near its subnormals that a power of two moves their rounding.
    is_half = any(fold.producer.get_parameter("weight").dtype == torch.float16 for fold in folds)
    try:
        found = tensors_in(stage.outputs(batch))
    except torch.OutOfMemoryError:
        raise
    except Exception:  # A wrong guess can give values that the model refuses.
        return False
    return agree(found, expected, 2 * torch.finfo(torch.float16).eps if is_half else 0)


def _probe(producer: nn.Module, peak: float) -> Tensor:
    weight, largest = producer.get_parameter("weight"), _LARGEST_EXPONENT
    if weight.dtype == torch.float16:
        largest = min(max(1, int(math.log2(_FLOAT16_ROOM / max(peak, float(loaded(weight).abs().max()), 1e-3)))), 13)
    exponents = torch.randint(largest + 1, (_width(producer, out=True),), generator=torch.Generator().manual_seed(0))
    exponents[-1] = largest
    return (1 << exponents).float()


def _is_linear(module: nn.Module) -> bool:
    weight = module._parameters.get("weight")
    return weight is not None and weight.ndim == 2 and packable_base(module) not in (None, nn.Embedding)


def _can_produce(module: nn.Module, holders: Counter[int]) -> bool:
    weight, bias = module._parameters.get("weight"), module._parameters.get("bias")
    if weight is None or type(weight) is not nn.Parameter or weight.is_meta or not weight.is_floating_point():
        return False
    if not (weight.ndim == 1 or _is_linear(module)) or holders[id(weight)] > 1:
        return False
    return bias is None or (holders[id(bias)] == 1 and bias.shape == (_width(module, out=True),))


def _width(module: nn.Module, *, out: bool) -> int:
    return module.get_parameter("weight").shape[-1 if out == is_transposed(module) else 0]


def _channels(producer: nn.Module) -> Iterator[tuple[nn.Parameter, tuple[int, ...]]]:
    """The producer's weight and bias, each with the shape in which a factor for each channel multiplies it."""
    for name in ("weight", "bias"):
        if (parameter := producer._parameters.get(name)) is not None:
            yield parameter, (-1, 1) if parameter.ndim == 2 and not is_transposed(producer) else (-1,)


def assign(parameter: nn.Parameter, values: Tensor) -> None:
    """Gives a parameter its values in new memory, since the old may be a mapped file, or another model's too."""
    with torch.inference_mode(parameter.is_inference()):
        parameter.data = torch.empty_like(parameter, requires_grad=False).copy_(values.detach())


@contextmanager
def _multiplied(parameter: nn.Parameter, factors: Tensor) -> Iterator[None]:
    original = loaded(parameter).data
    try:
        assign(parameter, _times(factors, original))
        yield
    finally:
        parameter.data = original


def _times(factors: Tensor, x: Tensor) -> Tensor:
    return x * factors.to(x)


def _output_times(factors: Tensor, _: nn.Module, args: Any, output: Tensor) -> Tensor:
    return _times(factors, output)
