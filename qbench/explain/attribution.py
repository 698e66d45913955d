"""What a scheme changes in each weight, and the share of its damage that each causes: estimated, and by ablation."""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from qbench.backends.torch.scoring.reference import window_logits
from qbench.measurements.divergence import compare_logits
from qbench.standalone.sensitivity import backpropagate, by_rows
from qbench.workers.calls import Progress
from qbench_quantizers.dispatch import quantize
from qbench_quantizers.forms import Kind
from qbench_quantizers.layers.parameters import ParameterRef, parameter_ref
from qbench_quantizers.methods.calibration import watch_rows
from qbench_quantizers.methods.packing import whole_transform
from qbench_quantizers.methods.rotating.api import rotate_model
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.plan import Plan, PlanEntry
from qbench_quantizers.planning.scheme import Scheme
from qbench_quantizers.third_party.running import quantize_third_party

Windows = Sequence[Sequence[int]]

_PROFILED_TOKENS = 1024


@dataclass(frozen=True)
class Change:
    """What a scheme does to one weight and its input, in the float model's terms, so that it can be tried alone."""

    site: ParameterRef  # in the float model
    values: Callable[[], Tensor]  # float32 [..., out, in], decoded at each call
    round_input: Callable[[Tensor], Tensor] | None = None

    @property
    def matmuls(self) -> list[nn.Module]:
        return [layer for layer in self.site.layers if not isinstance(layer, nn.Embedding)]

    def error(self) -> Tensor:
        return self.values() - self.site.weight()

    @contextmanager
    def applied(self, model: nn.Module) -> Iterator[None]:
        """A context in which the float model has this change and no other."""
        parameter = model.get_parameter(self.site.entry.name)
        with ExitStack() as stack:
            stack.callback(setattr, parameter, "data", parameter.data)
            parameter.data = self.site.form.restore(self.values()).to(parameter.dtype)
            if (round_input := self.round_input) is not None:
                for layer in self.matmuls:
                    stack.enter_context(layer.register_forward_pre_hook(lambda _, x: (round_input(x[0]), *x[1:])))
            yield


def quantize_copy(model: Any, scheme: Scheme, calibration: Iterable[Any] | None) -> tuple[Any, Plan, dict[str, Change]]:
    """Returns the quantized copy, its plan, and a change for each packed weight whose values can be read.

    A method's rotations are made in the float model too, so that each packed weight can stand in for its own.
    """
    rotate_model(model, scheme, calibration)
    quantized = copy.deepcopy(model)
    seen: dict[str, Any] = {}

    def observe(entry: PlanEntry, _: Tensor, stored: PackedTensor | Tensor | None) -> None:
        seen[entry.name] = stored

    if scheme.outside:
        plan = quantize_third_party(quantized, scheme.outside, observe=observe)
    else:
        plan = quantize(quantized, scheme, calibration=calibration, observe=observe)
    _untie_as_planned(model, plan)
    changes = {}
    for entry in (one for one in plan.entries if seen.get(one.name) is not None):
        site, stored = parameter_ref(model, entry), seen[entry.name]
        if isinstance(stored, PackedTensor):
            changes[entry.name] = Change(site, stored.decode, _input_rounding(parameter_ref(quantized, entry), stored))
        else:  # another library gives a layer's values as [out, in], and any others as they are stored
            changes[entry.name] = Change(site, (stored if site.kind == Kind.LAYER else site.form.arrange(stored)).float)
    return quantized, plan, changes


def _input_rounding(site: ParameterRef, stored: PackedTensor) -> Callable[[Tensor], Tensor] | None:
    weight, transform = site.installed(), whole_transform(stored)
    if weight is None or site.kind != Kind.LAYER or getattr(weight.activations, "format", None) is None:
        return None
    return lambda x: transform.undo(weight.activations(transform(x)))


def _untie_as_planned(model: nn.Module, plan: Plan) -> None:
    """Unties the parameters that the plan lists apart, as a file may store a tied embedding and head."""
    owners: set[int] = set()
    for entry in plan.entries:
        if id(parameter := model.get_parameter(entry.name)) in owners:
            path, _, attribute = entry.name.rpartition(".")
            setattr(model.get_submodule(path), attribute, nn.Parameter(torch.clone(parameter), requires_grad=False))
        owners.add(id(parameter))


def estimate(
    model: Any, changes: Mapping[str, Change], windows: Windows, progress: Progress, scored: Windows | None = None
) -> dict[str, float]:
    """Returns the mean KL that each change would cause alone, over each window's `scored` positions, or all.

    A window's position 0 is measured, not estimated. Many models hold huge values there, which later layers cancel,
    and the damage then lies far beyond the reach of a second-order estimate. It depends on one token, so it is cheap.
    """
    sums, scored = dict.fromkeys(changes, 0.0), scored or [range(len(ids) - 1) for ids in windows]

    def see(name: str, gradient: Tensor) -> None:
        sums[name] += by_rows(gradient, changes[name].error())

    sites = {name: change.site for name, change in changes.items()}
    with _watching_inputs(changes, sums):
        later = [[position for position in one if position] for one in scored]
        backpropagate(model, sites, windows, see, lambda done: progress(0.8 * done), later)
    measured = dict.fromkeys(changes, 0.0)
    if firsts := [ids[:1] for ids, one in zip(windows, scored, strict=True) if one[0] == 0]:
        starts = torch.tensor(firsts, device=model.device)
        measured = _ablate(model, changes, starts, [0], lambda done: progress(0.8 + 0.2 * done))
    return {name: (sums[name] / 2 + measured[name]) / sum(map(len, scored)) for name in changes}


def ablate(
    model: Any, changes: Mapping[str, Change], windows: Windows, progress: Progress, scored: Windows | None = None
) -> dict[str, float]:
    """Measures what `estimate` estimates, with one pass over the windows for each change."""
    sums, scored = dict.fromkeys(changes, 0.0), scored or [range(len(ids) - 1) for ids in windows]
    for number, ids in enumerate(windows):
        batch, within = torch.tensor([ids], device=model.device), partial(_within, progress, number, len(windows))
        for name, total in _ablate(model, changes, batch, list(scored[number]), within).items():
            sums[name] += total
    return {name: total / sum(map(len, scored)) for name, total in sums.items()}


def _within(progress: Progress, part: int, parts: int, done: float) -> None:
    progress((part + done) / parts)


@torch.no_grad()
def _ablate(
    model: Any, changes: Mapping[str, Change], ids: Tensor, scored: list[int], progress: Progress
) -> dict[str, float]:
    """The KL summed over the `scored` positions of each row."""

    def logits() -> Tensor:
        return window_logits(model, ids)[:, scored].flatten(0, 1)

    expected, sums = logits(), {}
    for name, change in changes.items():
        with change.applied(model):
            sums[name] = float(compare_logits(expected, logits(), ids.new_zeros(len(expected)))[0].sum())
        progress(len(sums) / len(changes))
    return sums


@contextmanager
def _watching_inputs(changes: Mapping[str, Change], sums: dict[str, float]) -> Iterator[None]:
    """Adds the damage of rounding each layer's input to `sums`. Tokens round independently, so each is a sample."""

    def watch(name: str, _: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
        change, x = changes[name], inputs[0].detach()
        assert change.round_input is not None
        with torch.no_grad():
            moved = nn.functional.linear(change.round_input(x) - x, change.site.weight())

        def add(gradient: Tensor) -> None:
            sums[name] += by_rows(gradient, moved)

        output.register_hook(add)

    with ExitStack() as stack:
        for name, change in changes.items():
            for layer in change.matmuls if change.round_input else ():
                stack.enter_context(layer.register_forward_hook(partial(watch, name)))
        yield


def profile(model: Any, changes: Mapping[str, Change], windows: Windows) -> dict[str, dict[str, float | None]]:
    """Returns each change's relative errors, and how far its largest weight and input stand above their RMS."""
    sums: dict[str, Tensor] = defaultdict(lambda: torch.zeros(4, dtype=torch.float64))
    peaks: dict[str, float] = defaultdict(float)

    values = lru_cache(2)(lambda name: changes[name].values())  # a layer's two stacks of experts take turns

    def see(name: str, rows: Tensor, matrix: int | None) -> None:
        change, index = changes[name], ... if matrix is None else matrix
        rounded = rows if change.round_input is None else change.round_input(rows)
        rows, expected = rows.float(), rows.float() @ change.site.weight()[index].float().T
        missed = rounded.float() @ values(name)[index].T - expected
        sums[name] += torch.tensor([_power(missed), _power(expected), _power(rows), rows.numel()])
        peaks[name] = max(peaks[name], float(rows.abs().max()))

    used = windows[: max(1, _PROFILED_TOKENS // len(windows[0]))]
    sites = {name: change.site for name, change in changes.items()}
    watch_rows(model, sites, (torch.tensor([ids]) for ids in used), see)
    found = {}
    for name, change in changes.items():
        weight = change.site.weight().float()
        power, (missed, output, inputs, count) = _power(weight), sums[name].tolist()
        found[name] = {
            "weight_error": _root_ratio(_power(change.error()), power),
            "output_error": _root_ratio(missed, output),
            "weight_outlier": _root_ratio(float(weight.abs().max()) ** 2 * weight.numel(), power),
            "input_outlier": _root_ratio(peaks[name] ** 2 * count, inputs),
        }
    return found


def _power(values: Tensor) -> float:
    return float(torch.linalg.vector_norm(values, dim=-1).cpu().double().square().sum())


def _root_ratio(top: float, bottom: float) -> float | None:
    return float((top / bottom) ** 0.5) if bottom > 0 else None
