"""Estimates the divergence that each weight of a classifier or an embedder would cause in each format.

As for a language model, the backward pass starts from a random vector whose covariance is the divergence's curvature.
For cosine distance that is random signs on the normalized embedding. Squared gradients then price rounding to nearest.
A method's errors are not independent, so its gain is measured for each weight in one format, on items that it was not
calibrated on, and is taken to hold in the others.

ONNX Runtime rounds the inputs of a packed matrix to bytes, in blocks as long as its groups. That is priced too.
"""

import copy
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qbench.backends.torch.loading.modules import WorkloadModule
from qbench.search.items.formats import Speed
from qbench.search.pricing import Pricer, Squares
from qbench.search.space import Candidate, parse_settings
from qbench.standalone.sensitivity import by_rows, tracking
from qbench.workers.calls import Progress
from qbench.workloads import Feed, Workload
from qbench.workloads.built_in import Embeddings
from qbench.workloads.items.division import Items
from qbench.workloads.items.passes import batches
from qbench.workloads.items.sentence_modules import pooled
from qbench_kernels.errors import QbenchError
from qbench_quantizers.compat.onednn import quick_matmuls
from qbench_quantizers.dispatch import quantize
from qbench_quantizers.formats import get_format
from qbench_quantizers.layers.parameters import ParameterRef
from qbench_quantizers.methods.curvature import fisher_sample
from qbench_quantizers.packed import PackedTensor
from qbench_quantizers.plan import PlanEntry
from qbench_quantizers.planning.methods import Qronos, method_applies, steps_of
from qbench_quantizers.planning.scheme import KEEP, parse_scheme

_USUAL_FORMAT = "int4"  # in which a method's gain is measured
_TIMED_ITEMS, _TIMED_WIDTH = 8, 512
_STEP_WEIGHTS = 1 << 20  # in a larger matrix, a column's arithmetic outweighs the cost of its calls
_INPUT_BLOCKS, _ROW_BLOCK = (16, 32, 64, 128, 256), 32  # the groups that it has a kernel for; its block for whole rows


class Rounded(NamedTuple):
    """A weight as a method left it."""

    format: str
    error: Tensor  # [out, in]


def method_errors(model: WorkloadModule, method: str, feeds: Iterable[Feed]) -> dict[str, Rounded]:
    """Runs the method on a copy of the model, and returns the weights that it had a say in."""
    # The errors of these rounders make up for earlier layers', and so cannot be priced alone.
    method, found = "gptq" if isinstance(steps_of(method).rounder, Qronos) else method, {}

    def observe(entry: PlanEntry, weight: Tensor, packed: PackedTensor) -> None:
        if entry.format and method_applies(entry, method, None):
            found[entry.name] = Rounded(entry.format, packed.decode() - weight)

    scheme = parse_scheme({"weights": _USUAL_FORMAT, "method": method})
    inputs = [model.arguments(feed) for _, feed in batches(feeds, None)]
    quantize(copy.deepcopy(model.module), scheme, calibration=inputs, observe=observe)
    return found


def timed(model: WorkloadModule, workload: Workload, items: Items) -> Speed:
    """Times a few items, and GPTQ on one small layer."""
    sample = items.at(items.indices[:: max(len(items) // _TIMED_ITEMS, 1)])
    feeds = [feed for _, feed in batches(sample.feeds(workload, model.processor), None)]
    shapes = {
        one: one.weight.flatten(1).shape for one in model.module.modules() if isinstance(one, nn.Linear | nn.Conv2d)
    }
    products, squares, inputs = [1], [0], [0]

    def count(layer: Any, _: object, output: Tensor) -> None:
        rows, columns = shapes[layer]
        products.append(output.numel() * columns)
        inputs.append(output.numel() // rows * columns)
        squares.append(inputs[-1] * columns)

    with ExitStack() as stack:
        for layer in shapes:
            stack.enter_context(layer.register_forward_hook(count))
        model.run(feeds[0])
    start = time.perf_counter()
    for feed in feeds:
        model.run(feed)
    forward = (time.perf_counter() - start) / len(sample)
    # GPTQ's time goes by the columns, of which each is a few small steps.
    small, start = nn.Sequential(nn.Linear(_TIMED_WIDTH, _TIMED_WIDTH, device=model.device)), time.perf_counter()
    rows = [torch.eye(_TIMED_WIDTH, device=model.device)]
    quantize(small, parse_scheme({"weights": _USUAL_FORMAT, "method": "gptq"}), calibration=rows)
    steps = sum(shape[1] * max(1, shape.numel() / _STEP_WEIGHTS) for shape in shapes.values())
    rounding = (time.perf_counter() - start) * steps / _TIMED_WIDTH
    kept = 4 * sum(inputs) // len(next(iter(feeds[0].values())))
    return Speed(forward, forward * sum(squares) / sum(products), rounding, kept)


def estimates(
    model: WorkloadModule,
    workload: Workload,
    items: Items,
    sites: Mapping[str, ParameterRef],
    formats: Mapping[str, Sequence[str]],
    rounded: Mapping[str, Rounded],
    progress: Progress,
) -> dict[str, dict[str, float]]:
    """Returns, by weight and format, the mean divergence over the items."""
    squares = {name: Squares(site, model.device) for name, site in sites.items()}
    measured, done = dict.fromkeys(rounded, 0.0), 0

    def see(name: str, gradient: Tensor) -> None:
        squares[name].add(gradient)
        if name in rounded:
            measured[name] += by_rows(gradient, rounded[name].error)

    generator = torch.Generator(model.device).manual_seed(0)
    with tracking(model.module, sites, see), _input_rounding(sites) as inputs, torch.enable_grad(), quick_matmuls():
        for numbers, feed in batches(items.feeds(workload, model.processor), None):
            tensors = model.tensors(feed)
            output, direction = _start(model.call(tensors)[-1], tensors, model, workload, generator)
            if not (output.sum() + direction.sum()).isfinite():
                raise QbenchError("the float model's output holds NaN or Inf. Check its weights.")
            output.backward(direction)
            progress((done := done + len(numbers)) / len(items))
    priced = {name: {*formats[name], rounded[name].format if name in rounded else KEEP} for name in sites}
    candidates = {
        name: Candidate(name, site.entry.role, site.entry.numel, False, [], dict.fromkeys(priced[name], 0), [])
        for name, site in sites.items()
    }
    pricer, found = Pricer(parse_settings(None, None, None), candidates, sites), {}
    for name in sites:
        pricer.take(name, squares.pop(name))
        nearest = pricer.costs(name)
        usual = nearest.get(rounded[name].format) if name in rounded else None
        gain = measured[name] / usual if usual else 1.0
        own = {one: gain * nearest[one] + inputs[name, _input_block(one)] for one in formats[name] if one in nearest}
        found[name] = {one: cost / (2 * len(items)) for one, cost in own.items()}
    return found


def _input_block(format: str) -> int | None:
    if format == KEEP or not format.startswith("int"):
        return None
    return block if (block := get_format(format).block) > 1 else _ROW_BLOCK


@contextmanager
def _input_rounding(sites: Mapping[str, ParameterRef]) -> Iterator[dict[tuple[str, int | None], float]]:
    """Sums, by weight and block, each input's squared gradient times the variance of its rounding to a byte."""
    sums: dict[tuple[str, int | None], float] = defaultdict(float)

    def add(name: str, inputs: Tensor, gradient: Tensor) -> None:
        peaks, squares = inputs.abs(), (gradient @ sites[name].weight()).square_()
        for block in (one for one in _INPUT_BLOCKS if not inputs.shape[-1] % one):
            # From the last size's blocks, which are shorter.
            shape = (*inputs.shape[:-1], inputs.shape[-1] // block, -1)
            peaks, squares = peaks.reshape(shape).amax(-1), squares.reshape(shape).sum(-1)
            sums[name, block] += float(((peaks / 127).square() * squares).sum()) / 12

    def watch(name: str, _: nn.Module, arguments: tuple[Tensor, ...], output: Tensor) -> None:
        if arguments and output.requires_grad:
            output.register_hook(partial(add, name, arguments[0].detach()))

    with ExitStack() as stack:
        for name, site in sites.items():
            for layer in (one for one in site.layers if isinstance(one, nn.Linear)):
                stack.enter_context(layer.register_forward_hook(partial(watch, name)))
        yield sums


def _start(
    output: Tensor, inputs: Mapping[str, Tensor], model: WorkloadModule, workload: Workload, generator: torch.Generator
) -> tuple[Tensor, Tensor]:
    """Returns what the divergence is a function of, and the random vector to go back from."""
    if isinstance(workload, Embeddings):
        if output.ndim == 3:
            mask = inputs.get("attention_mask", torch.ones_like(output[..., 0]))
            output = pooled(output, mask.float(), workload.pooling or "mean", 0)
        signs = torch.randint(2, output.shape, generator=generator, device=output.device) * 2.0 - 1
        return torch.nn.functional.normalize(output, dim=1), signs
    logits = output.flatten(1)
    if model.classes.multi_label or getattr(workload, "multi_label", False):
        logits = torch.stack([torch.zeros_like(logits), logits], -1)
    return logits, fisher_sample(logits.detach(), generator)
